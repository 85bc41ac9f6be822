"""The paged KV cache."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from omni.engine.cuda_graphs import to_device
from omni.engine.plan import BLOCK_SIZE, slots_of


class KVCache:
    def __init__(
        self,
        blocks: int,
        layers: int,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        device: torch.device,
        state_width: int = 0,
    ) -> None:
        self.blocks = blocks
        self.spare_block = blocks  # one more, where padding writes and reads
        # [layers, key heads then value heads, blocks * BLOCK_SIZE, head_dim]. On the CPU, untouched pages are free.
        # The order of the values within one head's block is the kernels' own.
        shape = (layers, 2 * kv_heads, (blocks + 1) * BLOCK_SIZE, head_dim)
        self.data = torch.empty(shape, dtype=dtype, device=device)
        self.data[:, :, -BLOCK_SIZE:] = 0
        self.layers = self.data.unbind()
        # [slots, state_width]: what a talker reads of each row. It lies here so that it is reused with its block.
        self.states = torch.empty(shape[2], state_width, dtype=dtype, device=device)

    def slots(self, rows: Iterable[int], blocks: list[int]) -> Tensor:
        return self.indices(slots_of(rows, blocks))

    def copy(self, sources: list[int], targets: list[int]) -> None:
        """Copy blocks' keys and values. All are read before any is written, a layer at a time."""
        read, written = self.indices(sources), self.indices(targets)
        for paged in self.data.unflatten(2, (-1, BLOCK_SIZE)):
            paged.index_copy_(1, written, paged.index_select(1, read))

    def indices(self, values: Sequence[object]) -> Tensor:
        return to_device(torch.tensor(values, dtype=torch.long), self.data.device)
