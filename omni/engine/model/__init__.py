"""The transformer: its weights, its KV cache, and its shards under tensor parallelism."""
