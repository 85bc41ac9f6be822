"""Qwen2.5-Omni: thinker, talker and codec."""

from stages.qwen2_5_omni.graph import build

__all__ = ["build"]
