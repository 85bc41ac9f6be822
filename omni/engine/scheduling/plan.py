"""One step as flat arrays. It names no request, so anything that holds the same weights can run it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from omni.types.sampling import TokenSampling

if TYPE_CHECKING:
    from torch import Tensor

    from omni.engine.model.linear import Adapter

BLOCK_SIZE = 32
GRAPHED_TOKENS = 128  # a GPU replays a graph for any step of up to this many, also one with a short prompt
DRAFT_ROWS = 12  # the most in a step with drafts; up to here a row costs little beside reading the weights

Indices = NDArray[np.int64]
NewRows = tuple[range, list[int]]  # a sequence's new tokens, and its blocks


def bucket(count: int) -> int:
    return 1 << (count - 1).bit_length()


def buckets(count: int) -> list[int]:
    """Those of all counts up to `count`, largest first."""
    return [1 << power for power in reversed(range(bucket(count).bit_length()))]


def common_prefix_length(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(takewhile(bool, map(operator.eq, one, other)))


def slots_of(positions: Iterable[int], blocks: Sequence[int]) -> list[int]:
    return [blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for position in positions]


@dataclass(frozen=True)
class Paging:
    """Where each token writes in the cache, and what it reads. Sequences with one token come first."""

    slots: Indices  # [tokens]: block * BLOCK_SIZE + slot
    lengths: Indices  # [tokens]: the positions that it attends to, its own among them
    starts: Indices  # [tokens]: where its sequence's block table begins in `blocks`
    blocks: Indices  # the block tables, end to end
    local: Indices | None = None  # the same for `LocalBlocks`; without, its layers use the blocks of the same numbers

    @classmethod
    def of(cls, spans: Sequence[NewRows], local: Sequence[list[int]] = ()) -> Paging:
        slots, lengths, starts, blocks = (list[int]() for _ in range(4))
        for span, table in spans:
            slots += slots_of(span, table)
            lengths += range(span.start + 1, span.stop + 1)
            starts += [len(blocks)] * len(span)
            blocks += table[: -(-span.stop // BLOCK_SIZE)]
        paging = cls(*(np.array(values, np.int64) for values in (slots, lengths, starts, blocks)))
        return replace(paging, local=np.concatenate(local)) if local else paging

    def windowed(self) -> Paging:
        """For the layers with a sliding window."""
        if self.local is None:
            return self
        indices, offsets = np.divmod(self.lengths - 1, BLOCK_SIZE)
        return Paging(self.local[self.starts + indices] * BLOCK_SIZE + offsets, self.lengths, self.starts, self.local)

    def recurrent(self, size: int, zeros: int) -> Indices:
        """[3, size] for the layers with a state. `zeros` is the block of a sequence's first state.

        At each sequence's first token: its count of tokens, the block to read, and the block to write. Elsewhere 0.
        """
        _, firsts, counts = np.unique(self.starts, return_index=True, return_counts=True)
        runs = np.zeros((3, size), np.int64)
        runs[0, firsts] = counts
        runs[1:, firsts] = [[zeros], [0]] if self.local is None else self.local.reshape(-1, 2).T
        return runs

    def spans(self) -> list[NewRows]:
        starts, firsts = np.unique(self.starts, return_index=True)
        spans = [range(self.lengths[a] - 1, self.lengths[b - 1]) for a, b in pairwise([*firsts, len(self.starts)])]
        return list(zip(spans, (table.tolist() for table in np.split(self.blocks, starts[1:])), strict=True))


@dataclass(frozen=True)
class Inputs:
    """The embeddings of a step: its `tokens` looked up, with `x` written over those `at`; or else just `x`."""

    tokens: Indices | None = None  # [tokens]
    x: Tensor | None = None  # [tokens, width], or one row for each of `at`
    at: Tensor | None = None
    # [tokens, 3], on the CPU; by default each token's place in its sequence
    positions: NDArray[np.float32] | Tensor | None = None
    deepstack: Tensor | None = None  # [layers, one row for each of `at`, width], added after the first layers
    # In place of `x`: values on the host, which go in the step's one copy, and what makes `x` of them on the device.
    parts: Sequence[NDArray[Any] | Tensor] = ()
    build: Callable[..., Tensor] | None = None
    adapters: Sequence[Adapter | None] = ()  # one for each token, or none at all


class Draw(NamedTuple):
    """How to choose one token."""

    settings: TokenSampling
    seed: int
    prompt: Sequence[int] = ()
    reply: Sequence[int] = ()
    banned: Sequence[int] = ()
    key: Hashable | None = None  # the same in all draws whose `reply` only grows, so that its counts can be kept
    allowed: bytes | None = None  # a bit for each token, lowest first
    bias: Mapping[str, float] = {}  # by token id


@dataclass(frozen=True)
class StepPlan:
    inputs: Inputs
    paging: Paging
    last: Indices  # the step's rows after which a token is sampled
    draws: Sequence[Draw]  # one for each of those
