"""OpenAI's Realtime protocol over a WebSocket."""
