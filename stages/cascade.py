"""listener -> thinker -> talker -> codec, from separate models. Each is chosen by its checkpoint's `model_type`."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from omni import Config, ConfigError, Graph, StageSpec, quote
from omni.models import hub
from stages import endpoint, llm, piper, smolvlm, whisper
from stages.qwen import tts as qwen3_tts

# The preset `lite`, for any laptop. Its voice is Piper's.
LISTENER = "openai/whisper-base"
THINKER = "HuggingFaceTB/SmolLM2-135M-Instruct"

_CAN_SEE = "a small model that sees is HuggingFaceTB/SmolVLM-256M-Instruct"
_HINTS = {
    "images": _CAN_SEE,
    "videos": _CAN_SEE,
    "voice_reference": "a model that does is Qwen/Qwen3-TTS-12Hz-0.6B-Base, as MODEL or as talker.model",
}

_LISTENERS = {"whisper": whisper.listener_spec}
_THINKERS: dict[str, Callable[[Config, str], list[StageSpec]]] = {
    "idefics3": smolvlm.specs,
    "llama": llm.specs,
    "qwen2": llm.specs,
    "qwen3": llm.specs,
}
_VOICES = {"qwen3_tts": qwen3_tts.specs}


def lite(config: Config) -> Graph:
    return _cascade(config, THINKER)


def build(config: Config) -> Graph:
    """For a language model as MODEL: `lite` with that thinker."""
    return _cascade(config, config.model)


def _cascade(config: Config, default_thinker: str) -> Graph:
    speaking = _speaking(config)
    *encoders, thinker = _thinking(config, default_thinker)
    clones = "voice_reference" in speaking[0].inputs
    model = config.stage("listener").model or LISTENER
    make_listener = _LISTENERS[_model_type(config, "listener", model, list(_LISTENERS))]
    listener = make_listener(config, model, hears_voices=clones, hears_videos="soundtracks" in thinker.inputs)

    edges = [(spec.name, "thinker") for spec in [*encoders, listener]]
    edges.append(("thinker", "talker"))
    edges += pairwise(spec.name for spec in speaking)
    if clones:
        edges.append(("listener", "talker"))  # the words of the voice's clip
    stages = [listener, *encoders, replace(thinker, hints=_HINTS), *speaking]
    return Graph(stages, edges, outputs=["transcript", "text", "audio"])


def _thinking(config: Config, default: str) -> list[StageSpec]:
    """The thinker, after its encoders."""
    stage = config.stage("thinker")
    if getattr(stage, "url", None):
        return endpoint.specs(config)
    model = stage.model or default
    return _THINKERS[_model_type(config, "thinker", model, list(_THINKERS))](config, model)


def _speaking(config: Config) -> list[StageSpec]:
    """A chain that ends in the codec."""
    stage = config.stage("talker")
    if stage.model is None or piper.is_piper(stage.model) or piper.is_collection(config, stage.model):
        return piper.specs(config, stage.model)
    return _VOICES[_model_type(config, "talker", stage.model, list(_VOICES))](config, streams=True)


def _model_type(config: Config, stage: str, model: str, supported: list[str]) -> str:
    found = hub.read_config(model, config.stage(stage).revision).get("model_type")
    if found not in supported:
        problem = f"{model} has the architecture {quote(found)}, so it cannot be the {stage}"
        raise ConfigError(f"{problem}; those supported are: {', '.join(supported)}")
    return str(found)
