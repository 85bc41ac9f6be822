"""The listener: Whisper, the gate around it, and the times of its words."""
