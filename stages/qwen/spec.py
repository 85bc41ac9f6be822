"""What a request may set for the codec of Qwen3-Omni or Qwen3-TTS."""

from typing import Annotated

from pydantic import Field

from omni import Sampling
from omni.models import BatchSettings, KernelSettings


class Code2WavSampling(Sampling):
    # The frames of each chunk, 80 ms each; the last repeats. These grow slowly enough that a talker
    # at 0.7 of real time leaves no gap.
    chunk_frames: list[Annotated[int, Field(ge=1, le=512)]] = Field(
        [1, 1, 1, 2, 2, 3, 4, 6, 8], min_length=1, max_length=64
    )


class Code2WavSettings(BatchSettings, KernelSettings):
    pass
