"""Qwen3-Omni: thinker, talker and codec."""

from stages.qwen.omni3.spec import build

__all__ = ["build"]
