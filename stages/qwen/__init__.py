"""The Qwen models, a folder for each. The modules here are what Qwen3-TTS shares with the Omni models."""
