"""The stages as Ray actors."""
