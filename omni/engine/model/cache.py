"""The paged KV cache."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from omni.engine.scheduling.plan import BLOCK_SIZE, Indices, Paging, slots_of
from omni.engine.transfer import Transfer, to_device


class BlockTables:
    """The block tables of a step's sequences, kept on the device. A sequence's batch slot is its place in the step.

    From one step to the next that seldom changes, so only the few entries that differ are uploaded.
    """

    def __init__(self, batch_slots: int, width: int, device: torch.device) -> None:
        self.data = torch.zeros(batch_slots, width, dtype=torch.int32, device=device)
        self._on_host = np.zeros((batch_slots, width), np.int32)  # the same, on the host

    @classmethod
    def fitting(cls, paging: Paging, device: torch.device) -> "BlockTables":
        return cls(len(np.unique(paging.starts)), -(-int(paging.lengths.max()) // BLOCK_SIZE), device)

    def place(self, paging: Paging, transfer: Transfer) -> Indices:
        """Returns each token's batch slot."""
        starts, batch_slots = np.unique(paging.starts, return_inverse=True)
        sizes = np.diff(starts, append=len(paging.blocks))
        owners = np.repeat(np.arange(len(starts)), sizes)
        columns = np.arange(len(paging.blocks)) - starts.repeat(sizes)
        changed = self._on_host[owners, columns] != paging.blocks
        if changed.any():
            at = owners[changed] * self._on_host.shape[1] + columns[changed]
            blocks = paging.blocks[changed]
            places = transfer.add(at)
            values = transfer.add(blocks.astype(np.int32))

            def write() -> None:
                self.data.view(-1).index_copy_(0, places, values)
                self._on_host.flat[at] = blocks

            transfer.then(write)
        return batch_slots


class StateCache:
    """For layers with a recurrent state. Each block holds one of every layer, in float32."""

    def __init__(self, blocks: int, layers: int, width: int, device: torch.device) -> None:
        self.blocks = blocks
        self.spare_block = blocks  # all zeros, and never written
        self.data = torch.empty(layers, blocks + 1, width, device=device)
        self.data[:, -1] = 0
        self.layers = self.data.unbind()

    def copy(self, sources: list[int], targets: list[int]) -> None:
        read, written = (to_device(torch.tensor(blocks), self.data.device) for blocks in (sources, targets))
        for states in self.layers:
            states.index_copy_(0, written, states.index_select(0, read))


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
        self.spare_slot = blocks * BLOCK_SIZE
        self.tables: BlockTables | None = None  # for kernels that read them
        self.local: KVCache | StateCache | None = None  # of the layers with a window or a state
        # [layers, key heads then value heads, blocks * BLOCK_SIZE, head_dim]. On the CPU, untouched pages are free.
        # The order of the values within one head's block is the kernels' own.
        shape = (layers, 2 * kv_heads, (blocks + 1) * BLOCK_SIZE, head_dim)
        self.data = torch.empty(shape, dtype=dtype, device=device)
        self.data[:, :, -BLOCK_SIZE:] = 0
        self.layers = self.data.unbind()
        # [slots, state_width]: what a talker reads of each token. It lies here so that it is reused with its block.
        self.states = torch.empty(shape[2], state_width, dtype=dtype, device=device)

    def slots(self, positions: Iterable[int], blocks: list[int]) -> Tensor:
        return self.indices(slots_of(positions, blocks))

    def block(self, index: int) -> Tensor:
        return self.data.narrow(2, index * BLOCK_SIZE, BLOCK_SIZE)

    def copy(self, sources: list[int], targets: list[int]) -> None:
        """Copy blocks' keys and values. All are read before any is written, a layer at a time."""
        read = self.indices(sources)
        written = self.indices(targets)
        for paged in self.data.unflatten(2, (-1, BLOCK_SIZE)):
            paged.index_copy_(1, written, paged.index_select(1, read))

    def indices(self, values: Sequence[object]) -> Tensor:
        return to_device(torch.tensor(values, dtype=torch.long), self.data.device)
