"""Qwen2.5-Omni: thinker, talker and codec."""

from stages.qwen.omni2_5.spec import build

__all__ = ["build"]
