"""Model families. Each is found through the `omni.families` entry points."""
