"""Continuous batching over paged KV blocks. It counts rows and blocks, and never sees a tensor."""

from collections import deque
from dataclasses import dataclass, field


@dataclass(eq=False)
class Sequence:
    """0 <= computed <= known <= limit, in input rows. With computed == known it waits for its next row."""

    limit: int
    known: int = 0
    computed: int = 0
    blocks: list[int] = field(default_factory=list)


class Scheduler:
    """Admits in order of arrival, and only a sequence whose worst case fits, so none is ever evicted."""

    def __init__(self, blocks: int, block_size: int, max_batch: int, prefill_chunk: int) -> None:
        self.blocks = blocks
        self.block_size = block_size
        self.max_batch = max_batch
        self.prefill_chunk = prefill_chunk
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # least recently scheduled first
        self._reserved = 0
        self._free = list(reversed(range(blocks)))  # a stack, so that little of the cache is ever touched

    @property
    def capacity(self) -> int:
        return self.blocks * self.block_size

    @property
    def blocks_used(self) -> int:
        return self.blocks - len(self._free)

    def add(self, sequence: Sequence) -> None:
        if sequence.limit > self.capacity:
            raise ValueError(f"a sequence of {sequence.limit} rows can never fit a cache of {self.capacity}")
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._reserved -= self._blocks_for(sequence.limit)
            self._free += reversed(sequence.blocks)
            sequence.blocks = []
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def span(self, sequence: Sequence) -> range:
        """The rows of its next step. Borders depend on position alone, so load cannot change the arithmetic."""
        border = (sequence.computed // self.prefill_chunk + 1) * self.prefill_chunk
        return range(sequence.computed, min(sequence.known, sequence.limit, border))

    def schedule(self) -> list[Sequence]:
        """The next batch, with blocks for each span. It holds at most `prefill_chunk` rows of prefill."""
        while self.waiting and self._reserved + self._blocks_for(self.waiting[0].limit) <= self.blocks:
            self._reserved += self._blocks_for(self.waiting[0].limit)
            self.running.append(self.waiting.popleft())
        batch: list[Sequence] = []
        passed: list[Sequence] = []
        budget = self.prefill_chunk
        for sequence in self.running:
            rows = self.span(sequence)
            cost = len(rows) if len(rows) > 1 else 0
            if not rows or cost > budget or len(batch) == self.max_batch:
                passed.append(sequence)
                continue
            budget -= cost
            batch.append(sequence)
            while len(sequence.blocks) < self._blocks_for(rows.stop):
                sequence.blocks.append(self._free.pop())
        self.running = passed + batch
        return batch

    def _blocks_for(self, rows: int) -> int:
        return -(-rows // self.block_size)
