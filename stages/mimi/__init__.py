"""Mimi, Kyutai's streaming codec: 24 kHz sound to frames of codes every 80 ms, and back."""

from stages.mimi.checkpoint import FRAME_SECONDS, Checkpoint
from stages.mimi.spec import CODES, STEP_SECONDS, build, specs

__all__ = ["CODES", "FRAME_SECONDS", "STEP_SECONDS", "Checkpoint", "build", "specs"]
