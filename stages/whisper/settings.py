"""What a request and the config may set for the listener."""

from typing import Annotated

from pydantic import Field

from omni import Sampling
from omni.models import CheckpointSettings, KernelSettings


class ListenerSettings(CheckpointSettings, KernelSettings):
    max_batch: int = Field(16, ge=1, le=64)  # windows that are decoded together


class ListenerSampling(Sampling):
    language: str = Field("", max_length=16)  # by default it is recognised
    prompt: str = Field("", max_length=4096)  # earlier text, or names to spell right
    prefix: str = Field("", max_length=4096)  # words that a clip is known to begin with
    exact: bool = False  # always encode all of the padding
    translate: bool = False  # write English, whatever is spoken
    languages: list[Annotated[str, Field(max_length=16)]] = Field([], max_length=128)  # to recognise it among
    timestamps: bool = False  # the pipeline sets it for a request that asks for them
