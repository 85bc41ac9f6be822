"""The paged KV cache, and the index tensors that tell one step where to write and read."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK_SIZE = 32


@dataclass(frozen=True)
class Prefill:
    """Several rows of one sequence."""

    rows: slice  # within the step
    pages: Tensor  # [pages] its blocks, in order
    mask: Tensor  # [rows, pages * BLOCK_SIZE] True where a row may look


@dataclass(frozen=True)
class Layout:
    """One step's rows: first `singles` sequences with one row each, then the prefills.

    The singles' blocks are listed flat, so the work follows the sum of their contexts.
    """

    write_block: Tensor  # [rows]
    write_slot: Tensor  # [rows]
    singles: int
    pages: Tensor  # [pages]
    owner: Tensor  # [pages] the row that reads each page
    bias: Tensor  # [pages, 1, BLOCK_SIZE] 0 for a filled slot, -inf for an empty one
    prefills: tuple[Prefill, ...]


def bucket(count: int) -> int:
    return 1 << (count - 1).bit_length()


class KVCache:
    def __init__(
        self,
        megabytes: float,
        layers: int,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        block_bytes = layers * 2 * kv_heads * BLOCK_SIZE * head_dim * dtype.itemsize
        self.blocks = max(1, int(megabytes * 2**20) // block_bytes - 1)
        self._scratch = self.blocks  # one more block, where padding writes and reads
        # [layers, key heads then value heads, blocks, slots, head_dim]; on the CPU, untouched pages cost nothing
        shape = (layers, 2 * kv_heads, self.blocks + 1, BLOCK_SIZE, head_dim)
        self.data = torch.empty(shape, dtype=dtype, device=device)
        self.data[:, :, self._scratch] = 0
        self.layers = self.data.unbind()

    def lay_out(self, spans: Sequence[tuple[range, list[int]]], padded: bool = False) -> Layout:
        """`spans` holds each sequence's (new rows, blocks), those with one row first.

        With `padded`, a step of singles is filled up to a power of two of rows and of pages, so that
        a few shapes cover every decode step.
        """
        singles = [span for span in spans if len(span[0]) == 1]
        if padded and len(singles) == len(spans):
            spans = singles = singles + [(range(1), [self._scratch])] * (bucket(len(singles)) - len(singles))
        write_block = [blocks[row // BLOCK_SIZE] for rows, blocks in spans for row in rows]
        write_slot = [row % BLOCK_SIZE for rows, _ in spans for row in rows]
        # Attention reads whole blocks, and a masked NaN left by another request would still poison the sum.
        if fresh := [block for block, slot in zip(write_block, write_slot, strict=True) if slot == 0]:
            self.data.index_fill_(2, self._tensor(fresh), 0)

        pages = [  # (block, owner, filled slots)
            (blocks[start // BLOCK_SIZE], owner, rows.stop - start)
            for owner, (rows, blocks) in enumerate(singles)
            for start in range(0, rows.stop, BLOCK_SIZE)
        ]
        if padded and pages:
            pages += [(self._scratch, 0, 0)] * (bucket(len(pages)) - len(pages))
        blocks, owner, filled = self._tensor(pages).view(-1, 3).T.contiguous()
        empty = torch.arange(BLOCK_SIZE, device=self.data.device) >= filled[:, None, None]
        bias = torch.zeros_like(empty, dtype=torch.float32).masked_fill_(empty, -torch.inf)

        prefills, row = [], len(singles)
        for rows, own in spans[len(singles) :]:
            used = own[: -(-rows.stop // BLOCK_SIZE)]
            mask = torch.ones(len(rows), len(used) * BLOCK_SIZE, dtype=torch.bool, device=self.data.device)
            prefills.append(Prefill(slice(row, row + len(rows)), self._tensor(used), mask.tril_(rows.start)))
            row += len(rows)
        return Layout(
            self._tensor(write_block),
            self._tensor(write_slot),
            len(singles),
            blocks,
            owner,
            bias,
            tuple(prefills),
        )

    def _tensor(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.data.device)
