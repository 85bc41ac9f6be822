"""Stages, and the graphs that join them."""

from omni.graph.graph import Graph, Signature

__all__ = ["Graph", "Signature"]
