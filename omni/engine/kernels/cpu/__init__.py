"""The numba kernels. `compiler` imports numba only when asked, and `convolutions` needs no torch."""
