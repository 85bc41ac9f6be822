"""Stages, and the graphs that join them."""
