"""What clients of vLLM-Omni send and expect, as translations of the one event stream."""
