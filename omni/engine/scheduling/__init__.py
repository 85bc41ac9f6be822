"""Which tokens run in a step, and in which blocks of the KV cache. It needs no tensors."""
