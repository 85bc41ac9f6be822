"""The `omni` command."""

from deployments.cli.commands import app, main

__all__ = ["app", "main"]
