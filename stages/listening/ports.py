"""What a listener takes and makes, and the hints that a request may give it."""

from typing import Annotated

from pydantic import Field

from omni import Port, Sampling


class ListenerHints(Sampling):
    language: str = Field("", max_length=16)  # by default it is recognised
    languages: list[Annotated[str, Field(max_length=16)]] = Field([], max_length=128)  # to recognise it among
    prompt: str = Field("", max_length=4096)  # earlier text, or names to spell right
    prefix: str = Field("", max_length=4096)  # words that a clip is known to begin with


def listener_ports(timed: bool, hears_voices: bool, hears_videos: bool) -> tuple[dict[str, Port], dict[str, Port]]:
    """The inputs and the outputs."""
    inputs = {"clips": Port("list", optional=True), "audio": Port("audio", optional=True, stream=True)}
    outputs = {"transcript": Port("text", detailed=timed), "transcripts": Port("list"), "passages": Port("list")}
    if hears_voices:
        inputs["voice_reference_clip"] = Port("dict", optional=True)
        outputs["reference_text"] = Port("text")
    if hears_videos:
        inputs["videos"] = Port("list", optional=True)
        outputs["soundtracks"] = Port("list")
    return inputs, outputs
