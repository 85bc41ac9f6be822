"""The numba kernels. `compiler` loads neither numba nor torch until asked, and only `kernels` and `program` need torch."""
