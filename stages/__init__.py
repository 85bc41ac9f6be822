"""Model families. Each is found through the `omni.graph.families` entry points."""
