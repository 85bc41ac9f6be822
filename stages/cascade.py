"""listener -> thinker -> talker -> codec. Each stage's module is imported only where that stage runs."""

import contextlib
import importlib.util
import re
from functools import partial
from itertools import pairwise
from pathlib import Path

from omni import Config, ConfigError, Graph, Limits, Port, Stage, StageContext, StageSpec, TextSampling
from omni.models import (
    THINKER_OUTPUTS,
    THINKER_SETTINGS,
    Sizing,
    cache_bytes,
    check_supported,
    decoder_parameters,
    hub,
    language_model_parameters,
    max_cache_bytes,
    weight_bytes,
)
from stages.lite.sampling import EndpointSampling, ListenerSampling, SpeechSampling, VisionSampling
from stages.piper import voices
from stages.piper.voices import Voice
from stages.qwen.tts import graph as qwen3_tts

LISTENER = "openai/whisper-base"
THINKER = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SOURCE = frozenset({"model", "revision"})
_WHISPER_FILES = ("generation_config.json", "preprocessor_config.json")
_OPTIONAL = Port("list", optional=True)
_TO_THINKER = {"messages": Port("list"), "transcripts": _OPTIONAL, "tools": _OPTIONAL}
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
    speaking = qwen3_tts.specs(config, streams=True) if _is_qwen3_tts(config) else _piper_specs(config)
    thinking = [_endpoint_spec(config)] if config.stage("thinker").url else _model_specs(config)
    clones = speaking[0].name == "encoder"
    edges = [(spec.name, "thinker") for spec in thinking[:-1]] + [("listener", "thinker"), ("thinker", "talker")]
    edges += [*pairwise(spec.name for spec in speaking), *[("listener", "talker")] * clones]
    stages = [_listener_spec(config, clones, "soundtracks" in thinking[-1].inputs), *thinking, *speaking]
    return Graph(stages, edges, outputs=["transcript", "text", "audio"])


def _listener_spec(config: Config, clones: bool, hears_videos: bool) -> StageSpec:
    """It also writes down the clips of voices to clone, and the sound of videos for a thinker that sees."""
    ears = config.stage("listener")
    source = (ears.model or LISTENER, ears.revision)
    if (stated := hub.read_config(*source)).get("model_type") != "whisper":
        raise ConfigError(f"the listener must be a Whisper model, and {source[0]} is not")
    inputs = {"clips": _OPTIONAL if clones or hears_videos else Port("list")}
    outputs = dict(_HEARD)
    if clones:
        inputs["voice_reference_clip"], outputs["reference_text"] = Port("dict", optional=True), Port("text")
    if hears_videos:
        inputs["videos"], outputs["soundtracks"] = _OPTIONAL, Port("list")
    return StageSpec(
        name="listener",
        load=partial(_listener, source, config.limits, clones),
        fetch=partial(hub.fetch_checkpoint, *source, needed=_WHISPER_FILES),
        inputs=inputs,
        outputs=outputs,
        sampling=ListenerSampling,
        settings=_SOURCE | {"dtype", "kernels"},
        size=weight_bytes(_whisper_parameters(stated), ears.dtype),
        working=200_000_000,
    )


def _is_qwen3_tts(config: Config) -> bool:
    talker = config.stage("talker")
    if talker.model in (None, voices.REPOSITORY):
        return False
    try:
        return hub.read_config(str(talker.model), talker.revision).get("model_type") == "qwen3_tts"
    except ConfigError:  # a collection of Piper voices has no config.json
        if "qwen" in Path(str(talker.model)).name.lower():
            raise
        return False


def _piper_specs(config: Config) -> list[StageSpec]:
    for module in ("onnx", "onnxruntime", "piper", "unicode_rbnf"):
        if importlib.util.find_spec(module) is None:
            raise ConfigError(f"the lite pipeline needs {module}; install ray-omni with the extra [lite]")
    speakers = voices.configured(config)
    with contextlib.suppress(ConfigError):  # the talker reports it, if it stays in the graph
        next(iter(speakers.values())).settings()  # resolves the voices' revision once, for the talker and the codec
    talker = StageSpec(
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
    )
    codec = StageSpec(
        name="codec",
        load=partial(_codec, speakers),
        inputs=_SPEECH,
        outputs={"audio": Port("audio")},
        settings=frozenset({"kernels"}),
        voices=tuple(speakers),
        size=7_000_000 * len(speakers),
    )
    return [talker, codec]


def _model_specs(config: Config) -> list[StageSpec]:
    """The thinker, after its vision stage if it sees."""
    mind = config.stage("thinker")
    source = (mind.model or (config.model if _is_checkpoint(config.model) else THINKER), mind.revision)
    whole = hub.read_config(*source)
    sees = whole.get("model_type") == "idefics3"
    text = whole | {"model_type": "llama"} | whole["text_config"] if sees else whole
    check_supported(source[0], text)
    sizing = Sizing.read(*source, text, language_model_parameters(text), "model.text_model." if sees else "model.")
    thinker = StageSpec(
        name="thinker",
        load=partial(_thinker, source, config.system_prompt, sees),
        fetch=partial(hub.fetch_checkpoint, *source),
        inputs=_TO_THINKER | ({"sight": Port("dict", optional=True), "soundtracks": _OPTIONAL} if sees else {}),
        outputs=THINKER_OUTPUTS,
        sampling=TextSampling,
        settings=THINKER_SETTINGS,
        size=sizing("thinker", mind).total,
        sizing=sizing,
        working=10**9,
        cache=cache_bytes(text, mind.max_batch * 1024, mind.dtype),
        max_cache=max_cache_bytes(text, mind),
    )
    if not sees:
        return [thinker]
    vision = StageSpec(
        name="vision",
        load=partial(_vision, source, config.limits),
        inputs=dict.fromkeys(["images", "details", "videos"], _OPTIONAL),
        outputs={"sight": Port("dict")},
        sampling=VisionSampling,
        settings=frozenset({"dtype", "kernels"}),
        size=weight_bytes(decoder_parameters(whole["vision_config"]), config.stage("vision").dtype),
        working=200_000_000,
    )
    return [vision, thinker]


def _endpoint_spec(config: Config) -> StageSpec:
    mind = config.stage("thinker")
    if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[^?#\s]*)?", str(mind.url)):
        raise ConfigError("thinker.url is like http://127.0.0.1:11434/v1; a key goes in the variable api_key_env names")
    if not mind.model:
        raise ConfigError("thinker.url needs thinker.model, the name that the endpoint knows the model by")
    if mind.replicas > 1:
        raise ConfigError("one thinker with a url serves all requests, and alone can resume them; remove its replicas")
    return StageSpec(
        name="thinker",
        load=partial(_endpoint, config.limits),
        inputs=_TO_THINKER | dict.fromkeys(["images", "details"], _OPTIONAL),
        outputs={name: port for name, port in THINKER_OUTPUTS.items() if name != "tokens"},
        sampling=EndpointSampling,
        settings=frozenset({"url", "model", "api_key_env"}),
    )


def _is_checkpoint(model: str) -> bool:
    """A hub id or a folder, and not the name of a family or of a function that builds on this one."""
    return "/" in model


def _whisper_parameters(config: dict[str, int]) -> int:
    width = config["d_model"]
    return width * (config["vocab_size"] + width * (12 * config["encoder_layers"] + 16 * config["decoder_layers"]))


def _listener(source: tuple[str, str | None], limits: Limits, clones: bool, context: StageContext) -> Stage:
    from stages.whisper.listener import Listener
    from stages.whisper.reference import ReferenceListener

    folder = hub.fetch_checkpoint(*source, needed=_WHISPER_FILES)
    return (ReferenceListener if clones else Listener)(context, folder, limits)


def _thinker(source: tuple[str, str | None], system_prompt: str | None, sees: bool, context: StageContext) -> Stage:
    from omni.engine.text.chat import ChatThinker
    from stages.smolvlm.thinker import SeeingThinker

    return (SeeingThinker if sees else ChatThinker)(context, hub.fetch_checkpoint(*source), system_prompt)


def _vision(source: tuple[str, str | None], limits: Limits, context: StageContext) -> Stage:
    from stages.smolvlm.encoder import Encoder

    return Encoder(context, hub.fetch_checkpoint(*source, needed=["preprocessor_config.json"]), limits)


def _endpoint(limits: Limits, context: StageContext) -> Stage:
    from stages.endpoint.stage import EndpointThinker

    return EndpointThinker(context, limits)


def _talker(speakers: dict[str, Voice], context: StageContext) -> Stage:
    from stages.piper.talker import Talker

    return Talker(context, speakers)


def _codec(speakers: dict[str, Voice], context: StageContext) -> Stage:
    from stages.piper.codec import Codec

    return Codec(context, speakers)
