"""What the listeners share: where a recording has speech, their ports and hints, and their count of streams."""
