"""What a request and the config may set for the talker and the codec."""

from typing import Literal

from pydantic import Field

from omni import Settings
from stages.speaking.settings import PhraseSampling


class SpeechSampling(PhraseSampling):
    temperature: float = Field(1.0, ge=0, le=2)  # scales the voice's own noise; 0 gives the same speech for any seed


class CodecSettings(Settings):
    kernels: Literal["auto", "torch", "numba", "triton"] = "auto"
