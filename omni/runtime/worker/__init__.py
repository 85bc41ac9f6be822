"""The loop that drives one stage."""
