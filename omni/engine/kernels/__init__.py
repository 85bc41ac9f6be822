"""The sets of kernels: `reference` in plain torch, and `cpu` in numba."""
