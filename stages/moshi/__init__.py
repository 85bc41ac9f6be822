"""Moshi and PersonaPlex, which listen while they speak: a thinker between Mimi's two halves."""

from stages.moshi.checkpoint import is_moshi
from stages.moshi.spec import build

__all__ = ["build", "is_moshi"]
