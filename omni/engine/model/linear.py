"""Weights as data. A set of kernels makes them, in the layout that it reads."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from omni.engine.model.lora import Update
from omni.engine.quantization.quantized import Quantized


@dataclass(frozen=True)
class Linear:
    """A matrix, or one for each expert."""

    weight: Tensor  # its dtype is the format, or uint8 if it is quantized
    bias: Tensor | None
    inputs: int
    outputs: int
    quantized: Quantized | None = None  # on the meta device if `weight` holds all its values in another order


@dataclass(frozen=True)
class Norm:
    """An RMS norm over the last axis."""

    weight: Tensor
    eps: float


@dataclass(frozen=True)
class LowRank:
    """Adds x @ down.T @ up to a matmul's columns from `offset` on."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [rank, its columns]
    offset: int


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter for one decoder, whose matmuls are numbered as its `sites`."""

    key: bytes  # tells it from all others in the prefix cache
    parts: dict[int, list[LowRank]]  # by site; up to three, since matmuls are fused
    sites: int
    updates: dict[tuple[int, str], Update]  # whole and on the host, by layer and projection, for other ranks

    @cached_property
    def table(self) -> Tensor:
        """[sites, 3, 5] for compiled code: the addresses of down and up, the rank, the offset and the columns."""
        rows = [[[0] * 5 for _ in range(3)] for _ in range(self.sites)]
        for site, parts in self.parts.items():
            for row, part in zip(rows[site], parts, strict=False):
                row[:] = part.down.data_ptr(), part.up.data_ptr(), len(part.up), part.offset, part.up.shape[1]
        return torch.tensor(rows)
