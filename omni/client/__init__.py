"""How callers reach a pipeline."""

from omni.client.client import Client

__all__ = ["Client"]
