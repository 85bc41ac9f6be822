"""Runs stages: on Ray actors, or on threads of this process."""
