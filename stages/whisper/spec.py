"""The listener as a graph sees it. The model is imported only where the stage runs."""

from functools import partial
from typing import Annotated

from pydantic import Field

from omni import Config, Graph, Port, Sampling, Stage, StageContext, StageSpec
from omni.models import CheckpointSettings, KernelSettings, hub, weight_bytes

_FILES = ("generation_config.json", "preprocessor_config.json")


class ListenerSettings(CheckpointSettings, KernelSettings):
    pass


class ListenerSampling(Sampling):
    language: str = Field("", max_length=16)  # by default it is recognised
    prompt: str = Field("", max_length=4096)  # earlier text, or names to spell right
    exact: bool = False  # always encode all of the padding
    translate: bool = False  # write English, whatever is spoken
    languages: list[Annotated[str, Field(max_length=16)]] = Field([], max_length=128)  # to recognise it among
    timestamps: bool = False  # the pipeline sets it for a request that asks for them


def build(config: Config) -> Graph:
    return Graph([listener_spec(config, config.stage("listener").model or config.model)], outputs=["transcript"])


def listener_spec(config: Config, model: str, hears_voices: bool = False, hears_videos: bool = False) -> StageSpec:
    """It can also write down the clips of voices to clone, and the sound of videos."""
    settings = config.settings("listener", ListenerSettings)
    inputs = {"clips": Port("list", optional=hears_voices or hears_videos)}
    outputs = {"transcript": Port("text", detailed=True), "transcripts": Port("list"), "passages": Port("list")}
    if hears_voices:
        inputs["voice_reference_clip"] = Port("dict", optional=True)
        outputs["reference_text"] = Port("text")
    if hears_videos:
        inputs["videos"] = Port("list", optional=True)
        outputs["soundtracks"] = Port("list")
    return StageSpec(
        name="listener",
        load=partial(_load, model, settings.revision, hears_voices),
        fetch=partial(hub.fetch_checkpoint, model, settings.revision, needed=_FILES),
        inputs=inputs,
        outputs=outputs,
        sampling=ListenerSampling,
        settings=ListenerSettings,
        size=weight_bytes(_parameters(hub.read_config(model, settings.revision)), settings.dtype),
        working=200_000_000,
    )


def _parameters(config: dict[str, int]) -> int:
    width = config["d_model"]
    return width * (config["vocab_size"] + width * (12 * config["encoder_layers"] + 16 * config["decoder_layers"]))


def _load(model: str, revision: str | None, hears_voices: bool, context: StageContext) -> Stage:
    from stages.whisper.listener import Listener
    from stages.whisper.reference import ReferenceListener

    folder = hub.fetch_checkpoint(model, revision, needed=_FILES)
    return ReferenceListener(context, folder) if hears_voices else Listener(context, folder)
