"""Qwen3-TTS at 12 Hz: a talker and a codec with no thinker, and for the Base checkpoints an encoder of voices."""

from stages.qwen.tts.spec import build, specs

__all__ = ["build", "specs"]
