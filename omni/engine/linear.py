"""Weights as data. A set of kernels makes them, in the layout that it reads."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Linear:
    """A matrix, or one for each expert."""

    weight: Tensor  # its dtype is the format
    bias: Tensor | None
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Norm:
    """An RMS norm over the last axis."""

    weight: Tensor
    eps: float
