"""The paged KV cache, and the index tensors that tell one step where to write and read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from omni.engine.graphs import to_device

BLOCK_SIZE = 32

Span = tuple[range, list[int]]  # a sequence's new rows, and its blocks


@dataclass(frozen=True)
class Context:
    """What one sequence's rows attend to."""

    rows: slice  # within the step
    blocks: Tensor | None  # None when they lie side by side, which saves gathering them
    length: int
    mask: Tensor | None  # [rows, length] True where a row may look; a single row sees everything
    folded: bool  # CUDA's fused kernels take a mask or shared key heads, not both
    # Without `blocks`, each layer's keys and values [1, kv_heads, length, dim]: views, made for all layers at once.
    views: Sequence[tuple[Tensor, Tensor]] = ()


@dataclass(frozen=True)
class Pages:
    """The blocks of sequences with one row each, listed flat, so the work follows the sum of their contexts."""

    blocks: Tensor  # [pages]
    owner: Tensor  # [pages] the row that reads each page
    bias: Tensor  # [pages, 1, BLOCK_SIZE] 0 for a filled slot, -inf for an empty one
    rows: int


@dataclass(frozen=True)
class Layout:
    """One step's rows: first those of `pages`, then those of `contexts`."""

    slots: Tensor  # [rows] where each row's key and value go: block * BLOCK_SIZE + slot
    pages: Pages | None
    contexts: tuple[Context, ...]


def bucket(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _slots(rows: Iterable[int], blocks: list[int]) -> list[int]:
    return [blocks[row // BLOCK_SIZE] * BLOCK_SIZE + row % BLOCK_SIZE for row in rows]


class KVCache:
    def __init__(
        self,
        megabytes: float,
        layers: int,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        device: torch.device,
        state_width: int = 0,
    ) -> None:
        block_bytes = (layers * 2 * kv_heads * head_dim + state_width) * BLOCK_SIZE * dtype.itemsize
        self.blocks = max(1, int(megabytes * 2**20) // block_bytes - 1)
        self._scratch = self.blocks  # one more block, where padding writes and reads
        # [layers, key heads then value heads, blocks * BLOCK_SIZE, head_dim]. On the CPU, untouched pages are free.
        shape = (layers, 2 * kv_heads, (self.blocks + 1) * BLOCK_SIZE, head_dim)
        self.data = torch.empty(shape, dtype=dtype, device=device)
        self.data[:, :, -BLOCK_SIZE:] = 0
        self.layers = self.data.unbind()
        # [slots, state_width]: what a talker reads of each row. It lies here so that it is reused with its block.
        self.states = torch.empty(shape[2], state_width, dtype=dtype, device=device)

    def slots(self, rows: Iterable[int], blocks: list[int]) -> Tensor:
        return self._tensor(_slots(rows, blocks))

    def copy(self, sources: list[int], targets: list[int]) -> None:
        """Copy blocks' keys and values. All are read before any is written, a layer at a time."""
        read, written = self._tensor(sources), self._tensor(targets)
        for paged in self.data.unflatten(2, (-1, BLOCK_SIZE)):
            paged.index_copy_(1, written, paged.index_select(1, read))

    def lay_out(self, spans: Sequence[Span], bucketed: bool = False) -> Layout:
        """`spans` with one row come first.

        With `bucketed`, those go through flat pages, and a step of nothing else is padded to a power of two
        of rows and of pages, so that a few shapes cover every decode step. A GPU needs that; on the CPU, one
        fused call for each sequence is faster.
        """
        singles = [span for span in spans if bucketed and len(span[0]) == 1]
        others = spans[len(singles) :]
        if not others:
            singles += [(range(1), [self._scratch])] * (bucket(len(singles)) - len(singles))
        slots = [slot for span in [*singles, *others] for slot in _slots(*span)]
        # Pages are read whole, and a masked NaN left by another request would still poison the sum.
        if bucketed and (fresh := [slot // BLOCK_SIZE for slot in slots if slot % BLOCK_SIZE == 0]):
            self.data.unflatten(2, (-1, BLOCK_SIZE)).index_fill_(2, self._tensor(fresh), 0)
        contexts, start = [], len(singles)
        for rows, blocks in others:
            contexts.append(self._context(slice(start, start := start + len(rows)), rows, blocks, bucketed))
        return Layout(self._tensor(slots), self._pages(singles) if singles else None, tuple(contexts))

    def _context(self, place: slice, rows: range, blocks: list[int], folded: bool) -> Context:
        used = blocks[: -(-rows.stop // BLOCK_SIZE)]
        run = range(used[0], used[0] + len(used))
        mask = None
        if len(rows) > 1:
            mask = torch.ones(len(rows), rows.stop, dtype=torch.bool, device=self.data.device).tril_(rows.start)
        if used != list(run):
            return Context(place, self._tensor(used), rows.stop, mask, folded)
        keys, values = self.data.narrow(2, run.start * BLOCK_SIZE, rows.stop).unsqueeze(1).chunk(2, 2)
        return Context(place, None, rows.stop, mask, folded, list(zip(keys.unbind(), values.unbind(), strict=True)))

    def _pages(self, singles: Sequence[Span]) -> Pages:
        pages = [  # (block, owner, filled slots)
            (blocks[start // BLOCK_SIZE], owner, rows.stop - start)
            for owner, (rows, blocks) in enumerate(singles)
            for start in range(0, rows.stop, BLOCK_SIZE)
        ]
        pages += [(self._scratch, 0, 0)] * (bucket(len(pages)) - len(pages))
        blocks, owner, filled = self._tensor(pages).T.contiguous()
        empty = torch.arange(BLOCK_SIZE, device=self.data.device) >= filled[:, None, None]
        bias = torch.zeros_like(empty, dtype=torch.float32).masked_fill_(empty, -torch.inf)
        return Pages(blocks, owner, bias, len(singles))

    def _tensor(self, values: Sequence[object]) -> Tensor:
        return to_device(torch.tensor(values, dtype=torch.long), self.data.device)
