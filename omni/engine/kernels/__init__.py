"""The backends: `base` in plain torch, `cpu` in numba and `gpu` in Triton."""
