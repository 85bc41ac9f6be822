"""A thinker that asks any server with OpenAI's chat API."""
