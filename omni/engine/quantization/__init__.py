"""Quantized checkpoints, read into one layout that all kernels take."""
