"""`omni bench`: load on any server with OpenAI's or vLLM-Omni's streamed chat."""
