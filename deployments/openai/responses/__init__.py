"""POST /v1/responses, on top of chat."""
