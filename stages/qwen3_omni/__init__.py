"""Qwen3-Omni: thinker, talker and codec."""

from stages.qwen3_omni.graph import build

__all__ = ["build"]
