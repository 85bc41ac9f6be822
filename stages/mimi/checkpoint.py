"""What is known of Mimi before its weights are read."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from omni import Sampling
from omni.models import hub

RATE = 24_000
FRAME = 1920  # samples
FRAME_SECONDS = FRAME / RATE


class EncoderSampling(Sampling):
    codebooks: int = Field(8, ge=1, le=32)


@dataclass(frozen=True)
class Checkpoint:
    """Its file may be in transformers' layout or in Kyutai's."""

    model: str
    revision: str | None
    file: str = "model.safetensors"
    heads: int = 8
    window: int = 250
    theta: float = 10_000

    def fetch(self) -> Path:
        return hub.fetch_file(self.model, self.file, self.revision)
