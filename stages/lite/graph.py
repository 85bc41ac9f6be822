"""listener -> thinker -> talker -> codec. Each stage's module is imported only where that stage runs."""

import contextlib
import importlib.util
from functools import partial

from omni import Config, ConfigError, Graph, Port, Stage, StageContext, StageSpec, TextSampling
from omni.models import (
    THINKER_OUTPUTS,
    THINKER_SETTINGS,
    cache_bytes,
    check_supported,
    hub,
    language_model_parameters,
    weight_bytes,
)
from stages.lite import voices
from stages.lite.sampling import ListenerSampling, SpeechSampling
from stages.lite.voices import Voice

LISTENER = "openai/whisper-base"
THINKER = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SOURCE = frozenset({"model", "revision"})
_OPTIONAL = Port("list", optional=True)
_HEARD = {
    "transcript": Port("text"),
    "transcripts": Port("list"),
    "passages": Port("list"),
    "transcript_info": Port("dict"),
}
_SPEECH = {
    "latents": Port("float32", (-1, -1)),
    "marks": _OPTIONAL,
    "pause": Port("float32", (1,), optional=True),
    "voice": Port("text", optional=True),
}


def build(config: Config) -> Graph:
    for module in ("onnx", "onnxruntime", "piper", "unicode_rbnf"):
        if importlib.util.find_spec(module) is None:
            raise ConfigError(f"the lite pipeline needs {module}; install ray-omni with the extra [lite]")
    ears, mind = config.stage("listener"), config.stage("thinker")
    listener = (ears.model or LISTENER, ears.revision)
    thinker = (mind.model or (config.model if _is_checkpoint(config.model) else THINKER), mind.revision)
    thinker_config, listener_config = hub.read_config(*thinker), hub.read_config(*listener)
    check_supported(thinker[0], thinker_config)
    if listener_config.get("model_type") != "whisper":
        raise ConfigError(f"the listener must be a Whisper model, and {listener[0]} is not")
    speakers = voices.configured(config)
    with contextlib.suppress(ConfigError):  # the talker reports it, if it stays in the graph
        next(iter(speakers.values())).settings()  # resolves the voices' revision once, for the talker and the codec
    stages = [
        StageSpec(
            name="listener",
            load=partial(_listener, listener, config.limits.max_audio_seconds),
            fetch=partial(hub.fetch_checkpoint, *listener),
            inputs={"clips": Port("list")},
            outputs=_HEARD,
            sampling=ListenerSampling,
            settings=_SOURCE | {"dtype", "kernels"},
            size=weight_bytes(_whisper_parameters(listener_config), ears.dtype),
        ),
        StageSpec(
            name="thinker",
            load=partial(_thinker, thinker, config.system_prompt),
            fetch=partial(hub.fetch_checkpoint, *thinker),
            inputs={"messages": Port("list"), "transcripts": _OPTIONAL, "tools": _OPTIONAL},
            outputs=THINKER_OUTPUTS,
            sampling=TextSampling,
            settings=THINKER_SETTINGS,
            size=weight_bytes(language_model_parameters(thinker_config), mind.dtype),
            working=10**9,
            cache=cache_bytes(thinker_config, mind.max_batch * 1024, mind.dtype),
        ),
        StageSpec(
            name="talker",
            load=partial(_talker, speakers),
            fetch=lambda: [voice.fetch() for voice in speakers.values()],
            inputs={"text": Port("text")},
            outputs=_SPEECH,
            sampling=SpeechSampling,
            settings=_SOURCE,
            voices=tuple(speakers),
            cores=0.5,  # it runs beside the thinker and the codec, and gains little from more threads
            size=56_000_000 * len(speakers),  # as for a medium voice
        ),
        StageSpec(
            name="codec",
            load=partial(_codec, speakers),
            inputs=_SPEECH,
            outputs={"audio": Port("audio")},
            settings=frozenset({"kernels"}),
            voices=tuple(speakers),
            size=7_000_000 * len(speakers),
        ),
    ]
    return Graph(stages, outputs=["transcript", "text", "audio"])


def _is_checkpoint(model: str) -> bool:
    """A hub id or a folder, and not the name of a family or of a function that builds on this one."""
    return "/" in model


def _whisper_parameters(config: dict[str, int]) -> int:
    width = config["d_model"]
    return width * (config["vocab_size"] + width * (12 * config["encoder_layers"] + 16 * config["decoder_layers"]))


def _listener(source: tuple[str, str | None], max_seconds: float, context: StageContext) -> Stage:
    from stages.lite.hearing.listener import Listener

    return Listener(context, hub.fetch_checkpoint(*source), max_seconds)


def _thinker(source: tuple[str, str | None], system_prompt: str | None, context: StageContext) -> Stage:
    from stages.lite.thinker import ChatThinker

    return ChatThinker(context, hub.fetch_checkpoint(*source), system_prompt)


def _talker(speakers: dict[str, Voice], context: StageContext) -> Stage:
    from stages.lite.talker import Talker

    return Talker(context, speakers)


def _codec(speakers: dict[str, Voice], context: StageContext) -> Stage:
    from stages.lite.codec import Codec

    return Codec(context, speakers)
