"""The pipeline for any laptop: Whisper hears, a small language model answers, and Piper speaks."""

from stages.cascade import build

__all__ = ["build"]
