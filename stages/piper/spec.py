"""talker -> codec. Each stage's module is imported only where that stage runs."""

import contextlib
import importlib.util
from functools import partial

from omni import Config, ConfigError, Graph, Port, Stage, StageContext, StageSpec
from omni.models import CheckpointSettings
from stages.piper.settings import CodecSettings, SpeechSampling
from stages.piper.voices import VoiceFiles, configured, is_piper

_LATENTS = {
    "latents": Port("float32", (-1, -1)),
    "marks": Port("list", optional=True),
    "pause": Port("float32", (1,), optional=True),
    "voice": Port("text", optional=True),
}


def build(config: Config) -> Graph:
    model = config.stage("talker").model or (config.model if is_piper(config.model) else None)
    return Graph(specs(config, model), outputs=["audio"])


def specs(config: Config, model: str | None) -> list[StageSpec]:
    """`model` is one voice, or a collection of them."""
    for module in ("onnx", "onnxruntime", "piper", "unicode_rbnf"):
        if importlib.util.find_spec(module) is None:
            raise ConfigError(f"a Piper voice needs {module}; install ray-omni with the extra [lite]")
    voices = configured(config, model)
    with contextlib.suppress(ConfigError):  # the talker reports it, if it stays in the graph
        next(iter(voices.values())).settings()  # resolves the voices' revision once, for the talker and the codec
    talker = StageSpec(
        name="talker",
        load=partial(_load_talker, voices),
        fetch=lambda: [voice.fetch() for voice in voices.values()],
        inputs={"text": Port("text", stream=True)},
        outputs=_LATENTS,
        sampling=SpeechSampling,
        settings=CheckpointSettings,
        voices=tuple(voices),
        size=56_000_000 * len(voices),  # as for a medium voice
    )
    codec = StageSpec(
        name="codec",
        load=partial(_load_codec, voices),
        inputs=_LATENTS,
        outputs={"audio": Port("audio")},
        settings=CodecSettings,
        voices=tuple(voices),
        size=7_000_000 * len(voices),
    )
    return [talker, codec]


def _load_talker(voices: dict[str, VoiceFiles], context: StageContext) -> Stage:
    from stages.piper.talker import PiperTalker

    return PiperTalker(context, voices)


def _load_codec(voices: dict[str, VoiceFiles], context: StageContext) -> Stage:
    from stages.piper.codec import PiperCodec

    return PiperCodec(context, voices)
