"""Whisper as a listener: the model, the gate that decides what is speech, and the times of its words."""

from stages.whisper.spec import build, listener_spec

__all__ = ["build", "listener_spec"]
