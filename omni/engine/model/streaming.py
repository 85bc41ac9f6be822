"""A transformer for streams with no end: each has a ring of KV blocks, in which its window slides."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni.engine.kernels.attention import Layout
from omni.engine.kernels.base import Dimensions, Kernels
from omni.engine.model.cache import BlockTables, KVCache
from omni.engine.model.linear import Linear, Norm
from omni.engine.scheduling.plan import BLOCK_SIZE, NewRows, Paging, bucket
from omni.engine.transfer import Transfer
from omni.models.sizes import ring_tokens


class StreamingLayer(NamedTuple):
    """With RMS norms its MLP is gated by SiLU. With layer norms, each a weight and a bias, it is plain GELU."""

    norms: Sequence[Norm | tuple[Tensor, Tensor]]
    qkv: Linear
    out: Linear
    up: Linear
    down: Linear
    scales: Sequence[Tensor | None] = (None, None)  # of the two residual branches


class Rings:
    """The KV cache of `slots` streams. A step has at most `max_rows` tokens, and `run` of one stream."""

    def __init__(
        self, kernels: Kernels, layers: int, heads: int, head_dim: int, window: int, theta: float | None,
        slots: int, max_rows: int, run: int = 1,
    ) -> None:  # fmt: skip
        """Without `theta` there is no RoPE."""
        kernels.check(Dimensions(heads * head_dim, heads, heads, head_dim, False, heads * head_dim, window=window))
        kernels.bucketed |= kernels.name == "torch"  # its layouts are then nothing but tensors
        self.kernels = kernels
        self.heads = heads
        self.head_dim = head_dim
        self.window = window
        self.pairs = range(head_dim // 2 if theta else 0)
        self._frequencies = (theta or 1) ** -(np.arange(0, head_dim, 2) / head_dim)
        self._blocks = ring_tokens(window, run) // BLOCK_SIZE
        self.cache = KVCache(slots * self._blocks, layers, heads, head_dim, kernels.dtype, kernels.device)
        self.cache.data.zero_()  # a timed step reads rings that were never filled
        self.resident: list[Tensor] = []  # for `Graphed`
        if kernels.reads_tables:
            self.cache.tables = BlockTables(bucket(max_rows), self._blocks, kernels.device)
            self.resident.append(self.cache.tables.data)

    def lay_out(self, rows: Sequence[tuple[int, int]], transfer: Transfer | None = None) -> list[Tensor]:
        """For each token, its slot and position -> cos, sin and the layout, padded as the kernels want it.

        Without a `transfer` the tensors may be kept for good.
        """
        paging = Paging.of([self._rebased(*row) for row in rows])
        layout = self.kernels.lay_out(self.cache, paging, transfer, self.window)
        angles = np.zeros((len(layout.slots), len(self._frequencies)))  # in float64, since positions grow for hours
        angles[: len(rows)] = np.outer([position for _, position in rows], self._frequencies)
        tables = [torch.from_numpy(turn(angles)).to(self.kernels.dtype) for turn in (np.cos, np.sin)]
        uploaded = [transfer.add(table) if transfer else table.to(self.kernels.device) for table in tables]
        return [*uploaded, *layout.tensors]

    def _rebased(self, slot: int, position: int) -> NewRows:
        """One token as a sequence of its own, which begins with the first block of its window."""
        first = max(0, position + 1 - self.window) // BLOCK_SIZE
        table = [slot * self._blocks + block % self._blocks for block in range(first, position // BLOCK_SIZE + 1)]
        start = position - first * BLOCK_SIZE
        return range(start, start + 1), table


def streaming_transformer(layers: Sequence[StreamingLayer], rings: Rings) -> Callable[..., Tensor]:
    """A function of x [tokens, width] and the result of `Rings.lay_out`. It has no final norm."""
    k = rings.kernels

    def normed(x: Tensor, norm: Norm | tuple[Tensor, Tensor]) -> Tensor:
        return k.norm(x, norm) if isinstance(norm, Norm) else k.layer_norm(x, *norm)

    def step(x: Tensor, cos: Tensor, sin: Tensor, *tensors: Tensor) -> list[Tensor]:
        layout = Layout(tensors)
        for layer, cache in zip(layers, rings.cache.layers, strict=True):
            qkv = k.matmul(normed(x, layer.norms[0]), layer.qkv).view(len(x), -1, rings.head_dim)
            k.rotate(qkv, rings.heads, cos, sin, None, cache, layout, rings.pairs)
            attended = k.attend(qkv, rings.heads, cache, layout, window=rings.window)
            x = k.add(x, k.matmul(attended, layer.out), layer.scales[0])
            inner = k.matmul(normed(x, layer.norms[1]), layer.up)
            inner = k.silu_mul(inner) if isinstance(layer.norms[1], Norm) else k.gelu(inner)
            x = k.add(x, k.matmul(inner, layer.down), layer.scales[1])
        return [x]

    recorded = k.record(step)
    return lambda *inputs: recorded(*inputs)[0]


def with_rotated_halves(qkv: Tensor, heads: int) -> Tensor:
    """For a fused weight whose RoPE turns adjacent pairs. The kernels turn a head's first half with its second."""
    query_key, value = qkv.tensor_split([len(qkv) // 3 * 2])
    return torch.cat([query_key.unflatten(0, (2 * heads, -1, 2)).transpose(1, 2).flatten(0, 2), value])
