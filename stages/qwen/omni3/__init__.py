"""Qwen3-Omni: thinker, talker and codec."""

from stages.qwen.omni3.graph import build

__all__ = ["build"]
