"""The listener as a graph sees it. The model is imported only where the stage runs."""

from functools import partial

from omni import Config, Graph, Stage, StageContext, StageSpec
from omni.models import hub, weight_bytes
from stages.listening.ports import listener_ports
from stages.whisper.settings import ListenerSampling, ListenerSettings

_FILES = ("generation_config.json", "preprocessor_config.json")


def build(config: Config) -> Graph:
    return Graph([listener_spec(config, config.stage("listener").model or config.model)], outputs=["transcript"])


def listener_spec(config: Config, model: str, hears_voices: bool = False, hears_videos: bool = False) -> StageSpec:
    """It can also write down the clips of voices to clone, and the sound of videos."""
    settings = config.settings("listener", ListenerSettings)
    stated = hub.read_config(model, settings.revision)
    inputs, outputs = listener_ports(True, hears_voices, hears_videos)
    return StageSpec(
        name="listener",
        load=partial(_load, model, settings.revision, hears_voices),
        fetch=partial(hub.fetch_checkpoint, model, settings.revision, needed=_FILES),
        inputs=inputs,
        outputs=outputs,
        sampling=ListenerSampling,
        settings=ListenerSettings,
        size=weight_bytes(_parameters(stated), settings.dtype),
        working=weight_bytes(_working_values(stated, settings.max_batch), settings.dtype) + 150_000_000,
    )


def _parameters(config: dict[str, int]) -> int:
    width = config["d_model"]
    return width * (config["vocab_size"] + width * (12 * config["encoder_layers"] + 16 * config["decoder_layers"]))


def _working_values(config: dict[str, int], slots: int) -> int:
    """Each slot's encoder output and KV cache, and the copies of the first that a step of 64 tokens makes on a GPU."""
    tokens = (slots + 1) * (1500 + 448 * 2 * config["decoder_layers"]) + 3 * 64 * 1500
    return tokens * config["d_model"]


def _load(model: str, revision: str | None, hears_voices: bool, context: StageContext) -> Stage:
    from stages.whisper.listener import Listener
    from stages.whisper.reference import ReferenceListener

    folder = hub.fetch_checkpoint(model, revision, needed=_FILES)
    return ReferenceListener(context, folder) if hears_voices else Listener(context, folder)
