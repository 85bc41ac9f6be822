"""The kernels of a GPU, in Triton. None uses atomics, so a step gives the same bits each time."""
