"""A thinker: chat messages in, and text and tool calls out."""
