"""Piper voices: the ONNX model cut in two, as a talker that makes latents and a codec that streams their sound."""

from stages.piper.spec import build, specs
from stages.piper.voices import is_collection, is_piper

__all__ = ["build", "is_collection", "is_piper", "specs"]
