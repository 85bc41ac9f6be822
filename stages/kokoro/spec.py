"""talker -> codec. Each stage's module is imported only where that stage runs."""

import importlib.util
from functools import partial

from omni import Config, ConfigError, Graph, Port, Stage, StageContext, StageSpec
from omni.models import CheckpointSettings
from stages.kokoro.files import Files
from stages.speaking.settings import PhraseSampling

_LATENTS = {
    "latents": Port("float32", (-1, 512)),
    "harmonics": Port("float32", (-1, 22)),
    "style": Port("float32", (128,)),
    "marks": Port("list", optional=True),
    "pause": Port("float32", (1,), optional=True),
    "pause_after": Port("float32", (1,), optional=True),
    "voice": Port("text", optional=True),
}


def build(config: Config) -> Graph:
    return Graph(specs(config, config.stage("talker").model or config.model), outputs=["audio"])


def specs(config: Config, model: str) -> list[StageSpec]:
    for module in ("onnx", "piper", "unicode_rbnf"):
        if importlib.util.find_spec(module) is None:
            raise ConfigError(f"Kokoro needs {module}; install ray-omni with the extra [lite]")
    files = Files(model, config.stage("talker").revision)
    talker = StageSpec(
        name="talker",
        load=partial(_load_talker, files),
        fetch=files.fetch,
        inputs={"text": Port("text", stream=True)},
        outputs=_LATENTS,
        sampling=PhraseSampling,
        settings=CheckpointSettings,
        voices=tuple(files.voices),
        size=0,  # so it gets no GPU, which onnxruntime as a rule cannot use
        cores=0.5,  # it works beside the codec, which has four times as much to do
    )
    codec = StageSpec(
        name="codec",
        load=partial(_load_codec, files),
        inputs=_LATENTS,
        outputs={"audio": Port("audio")},
        size=80_000_000,
        working=600_000_000,  # for a phrase of 30 s
    )
    return [talker, codec]


def _load_talker(files: Files, context: StageContext) -> Stage:
    from stages.kokoro.talker import KokoroTalker

    return KokoroTalker(context, files)


def _load_codec(files: Files, context: StageContext) -> Stage:
    from stages.kokoro.codec import KokoroCodec

    return KokoroCodec(context, files)
