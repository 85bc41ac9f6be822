"""What passes between callers, the front and the stages."""
