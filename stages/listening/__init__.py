"""What the listeners share: where a recording has speech, and their ports and hints."""
