"""Qwen3-ASR as a listener: Qwen3-Omni's audio encoder before a Qwen3 decoder."""

from stages.qwen.asr.spec import build, listener_spec

__all__ = ["build", "listener_spec"]
