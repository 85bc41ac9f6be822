"""What a request may set for a talker that speaks phrases."""

from pydantic import Field

from omni import Sampling


class PhraseSampling(Sampling):
    speed: float = Field(1.0, ge=0.25, le=4)
    normalize: bool = True  # say numbers, dates, units and symbols as a person would
    check_scripts: bool = False  # refuse a script that no voice reads; in a whole text, before any sound
    skip_scripts: bool = False  # leave such a script out with a warning, even so

    @property
    def refuses_scripts(self) -> bool:
        return self.check_scripts and not self.skip_scripts
