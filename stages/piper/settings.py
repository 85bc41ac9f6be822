"""What a request and the config may set for the talker and the codec."""

from typing import Literal

from pydantic import Field

from omni import Sampling, Settings


class SpeechSampling(Sampling):
    temperature: float = Field(1.0, ge=0, le=2)  # scales the voice's own noise; 0 gives the same speech for any seed
    speed: float = Field(1.0, ge=0.25, le=4)
    normalize: bool = True  # say numbers, dates, units and symbols as a person would
    check_scripts: bool = False  # refuse a script that no voice reads; in a whole text, before any sound
    skip_scripts: bool = False  # leave such a script out with a warning, even so

    @property
    def refuses_scripts(self) -> bool:
        return self.check_scripts and not self.skip_scripts


class CodecSettings(Settings):
    kernels: Literal["auto", "torch", "numba", "triton"] = "auto"
