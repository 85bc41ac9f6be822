"""Autoregressive decoding: scheduler, paged KV cache, decoder and sampler."""
