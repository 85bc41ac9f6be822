"""Piper voices: the ONNX model split in two, with its text encoder and flow as talker and its vocoder as codec."""

from stages.piper.spec import build, specs
from stages.piper.voices import is_collection, is_piper

__all__ = ["build", "is_collection", "is_piper", "specs"]
