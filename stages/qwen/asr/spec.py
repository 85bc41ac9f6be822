"""The listener as a graph sees it. The model is imported only where the stage runs."""

from functools import partial

from omni import Config, ConfigError, Graph, Stage, StageContext, StageSpec
from omni.models import EngineSettings, cache_bytes, check_supported, hub, language_model_parameters, weight_bytes
from stages.listening.ports import ListenerHints, listener_ports

_WINDOW_TOKENS = 1024  # for the sound and the words of 30 s


def build(config: Config) -> Graph:
    return Graph([listener_spec(config, config.stage("listener").model or config.model)], outputs=["transcript"])


def listener_spec(config: Config, model: str, hears_voices: bool = False, hears_videos: bool = False) -> StageSpec:
    """It does not hear videos, and a thinker that sees them says so."""
    settings = config.settings("listener", EngineSettings)
    stated = hub.read_config(model, settings.revision)
    if "text_config" not in stated:
        raise ConfigError(f"{model} is in the qwen-asr package's layout; use the checkpoint whose name ends in -hf")
    decoder = {"model_type": "qwen3"} | stated["text_config"]
    check_supported(model, decoder)
    encoder = stated["audio_config"]
    encoder_layer = encoder["d_model"] * (4 * encoder["d_model"] + 2 * encoder["encoder_ffn_dim"])
    parameters = language_model_parameters(decoder) + (encoder["encoder_layers"] + 1) * encoder_layer
    inputs, outputs = listener_ports(False, hears_voices, hears_videos=False)
    return StageSpec(
        name="listener",
        load=partial(_load, model, settings.revision),
        fetch=partial(hub.fetch_checkpoint, model, settings.revision),
        inputs=inputs,
        outputs=outputs,
        sampling=ListenerHints,
        settings=EngineSettings,
        size=weight_bytes(parameters, settings.dtype),
        working=10**9,
        cache=cache_bytes(decoder, settings.max_batch * _WINDOW_TOKENS // 2, settings.dtype),
        max_cache=cache_bytes(decoder, settings.max_batch * _WINDOW_TOKENS, settings.dtype),
    )


def _load(model: str, revision: str | None, context: StageContext) -> Stage:
    from stages.qwen.asr.listener import Listener

    return Listener(context, hub.fetch_checkpoint(model, revision))
