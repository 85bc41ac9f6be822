"""listener -> thinker -> talker -> codec, from separate models. Each is chosen by its checkpoint's `model_type`."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from omni import Config, ConfigError, Graph, StageSpec, quote
from omni.models import SUPPORTED, hub
from stages import endpoint, kokoro, llm, piper, smolvlm, whisper
from stages.qwen import asr as qwen3_asr
from stages.qwen import tts as qwen3_tts


class Preset(NamedTuple):
    listener: str
    thinker: str
    talker: str | None = None  # by default Piper's built-in voices


LITE = Preset("openai/whisper-base", "HuggingFaceTB/SmolLM2-135M-Instruct")  # for any laptop
# For one 12 GB card, or a strong CPU.
PLUS = Preset("openai/whisper-small", "HuggingFaceTB/SmolLM3-3B", "onnx-community/Kokoro-82M-v1.0-ONNX")

_CAN_SEE = "a small model that sees is HuggingFaceTB/SmolVLM-256M-Instruct"
_HINTS = {
    "images": _CAN_SEE,
    "videos": _CAN_SEE,
    "voice_reference": "a model that does is Qwen/Qwen3-TTS-12Hz-0.6B-Base, as MODEL or as talker.model",
}

_LISTENERS = {"whisper": whisper.listener_spec, "qwen3_asr": qwen3_asr.listener_spec}
_THINKERS: dict[str, Callable[[Config, str], list[StageSpec]]] = {
    "idefics3": smolvlm.specs,
    **dict.fromkeys(SUPPORTED, llm.specs),
}
_VOICES: dict[str, Callable[[Config, str], list[StageSpec]]] = {
    "qwen3_tts": lambda config, model: qwen3_tts.specs(config, streams=True),
    "style_text_to_speech_2": kokoro.specs,
}


def lite(config: Config) -> Graph:
    return _cascade(config, LITE)


def plus(config: Config) -> Graph:
    return _cascade(config, PLUS)


def build(config: Config) -> Graph:
    """For a language model as MODEL: `lite` with that thinker."""
    return _cascade(config, LITE._replace(thinker=config.model))


def _cascade(config: Config, preset: Preset) -> Graph:
    speaking = _speaking(config, preset.talker)
    *encoders, thinker = _thinking(config, preset.thinker)
    clones = "voice_reference" in speaking[0].inputs
    model = config.stage("listener").model or preset.listener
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


def _speaking(config: Config, default: str | None) -> list[StageSpec]:
    """A chain that ends in the codec."""
    model = config.stage("talker").model or default
    if model is None or piper.is_piper(model) or piper.is_collection(config, model):
        return piper.specs(config, model)
    return _VOICES[_model_type(config, "talker", model, list(_VOICES))](config, model)


def _model_type(config: Config, stage: str, model: str, supported: list[str]) -> str:
    found = hub.read_config(model, config.stage(stage).revision).get("model_type")
    if found not in supported:
        problem = f"{model} has the architecture {quote(found)}, so it cannot be the {stage}"
        raise ConfigError(f"{problem}; those supported are: {', '.join(supported)}")
    return str(found)
