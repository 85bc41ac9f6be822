"""Kokoro: its ONNX model split in two, with all before its generator as the talker, and that as the codec."""

from stages.kokoro.spec import build, specs

__all__ = ["build", "specs"]
