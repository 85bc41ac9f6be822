"""How callers reach a pipeline."""
