"""What a request may set for the listener and the talker."""

from typing import Annotated

from pydantic import Field

from omni import Sampling


class ListenerSampling(Sampling):
    language: str = Field("", max_length=16)  # by default it is recognised
    prompt: str = Field("", max_length=4096)  # earlier text, or names to spell right
    exact: bool = False  # always encode all of the padding
    translate: bool = False  # write English, whatever is spoken
    languages: list[Annotated[str, Field(max_length=16)]] = Field([], max_length=128)  # to recognise it among


class SpeechSampling(Sampling):
    temperature: float = Field(1.0, ge=0, le=2)  # scales the voice's own noise; 0 gives the same speech for any seed
    speed: float = Field(1.0, ge=0.25, le=4)
    normalize: bool = True  # say numbers, dates, units and symbols as a person would
