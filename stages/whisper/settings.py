"""What a request and the config may set for the listener."""

from pydantic import Field

from omni.models import CheckpointSettings, KernelSettings
from stages.listening.ports import ListenerHints


class ListenerSettings(CheckpointSettings, KernelSettings):
    max_batch: int = Field(16, ge=1, le=64)  # windows that are decoded together


class ListenerSampling(ListenerHints):
    exact: bool = False  # always encode all of the padding
    translate: bool = False  # write English, whatever is spoken
    timestamps: bool = False  # the pipeline sets it for a request that asks for them
