"""The blocks of layers that need only a sequence's recent past: those with a sliding window, or with a state.

They have a pool of their own, beside that of full attention, and a sequence gives them back as it advances.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from omni.engine.scheduling.blocks import BlockPool
from omni.engine.scheduling.sequence import SequenceState

TRUNK = -1  # in place of a branch: all that lies before the fork

KeyAt = Callable[[int], bytes | None]  # the prefix cache's key for that many tokens, which fill whole blocks


class LocalBlocks(ABC):
    """A block is known by its end: the count of tokens that have been computed once it is complete."""

    def __init__(self, count: int, block_size: int) -> None:
        self.count = count
        self.block_size = block_size
        self.pool = BlockPool(count)

    @abstractmethod
    def ends(self, span: range) -> Sequence[int]:
        """Of the blocks that a step reads or writes. With an empty span, those that the next one will read."""

    @abstractmethod
    def peak(self, tokens: int, chunk: int) -> int:
        """The most that one branch holds on its way to this many tokens, in steps of up to `chunk`."""

    @abstractmethod
    def table(self, blocks: dict[int, int], span: range) -> list[int]:
        """For `Paging.local`."""

    def is_worth_sharing(self, sequence: SequenceState, end: int) -> bool:
        return True

    def table_of(self, sequence: SequenceState, span: range, branch: int) -> list[int]:
        return self.table(sequence.local[branch if branch in _owners(sequence, span) else TRUNK], span)

    def need(self, sequence: SequenceState, tokens: int, chunk: int) -> int:
        """Branches share the trunk's blocks, which stay until the last of them has ended."""
        if not sequence.branches:
            return self.peak(tokens, chunk)
        own = self.peak(max(0, tokens - sequence.fork), chunk)
        return self.peak(sequence.fork, chunk) + len(sequence.branches) * own

    def held(self, sequence: SequenceState) -> int:
        return len({block for blocks in sequence.local.values() for block in blocks.values()})

    def lack(self, sequence: SequenceState, span: range) -> int:
        trunk = sequence.local.get(TRUNK, {})
        tables = (sequence.local.get(owner, trunk) for owner in _owners(sequence, span))
        return sum(end not in blocks for blocks in tables for end in self.ends(span))

    def grow(self, sequence: SequenceState, span: range) -> None:
        trunk = sequence.local.setdefault(TRUNK, {})
        for owner in _owners(sequence, span):
            if owner not in sequence.local:
                sequence.local[owner] = {end: self.pool.hold(block) for end, block in trunk.items()}
            blocks = sequence.local[owner]
            blocks |= {end: self.pool.take() for end in self.ends(span) if end not in blocks}

    def advance(self, sequence: SequenceState, span: range, key_at: KeyAt) -> None:
        """Offer the blocks that a step has completed to others, and let go of those that it has left behind."""
        kept = self.ends(range(span.stop, span.stop))
        for owner in _owners(sequence, span):
            blocks = sequence.local[owner]
            for end, block in list(blocks.items()):
                is_complete = owner == TRUNK and span.start < end <= span.stop
                if is_complete and self.is_worth_sharing(sequence, end) and (key := key_at(end)):
                    self.pool.publish(block, key)
                if end not in kept:
                    self.pool.release([blocks.pop(end)])

    def reuse(self, sequence: SequenceState, most: int, key_at: KeyAt) -> int:
        """Take the blocks for the longest start, of up to `most` tokens, that has them all. Returns its length."""
        for tokens in range(most, sequence.computed, -self.block_size):
            ends = self.ends(range(tokens, tokens))
            if all(key_at(end) in self.pool for end in reversed(ends)):
                shared = {end: self.pool.share(key_at(end)) for end in ends}
                self.release(sequence, TRUNK)
                sequence.local[TRUNK] = shared
                return tokens
        return sequence.computed

    def release(self, sequence: SequenceState, owner: int) -> None:
        self.pool.release(list(sequence.local.pop(owner, {}).values()))


class WindowBlocks(LocalBlocks):
    def __init__(self, count: int, block_size: int, window: int) -> None:
        super().__init__(count, block_size)
        self.window = window

    def ends(self, span: range) -> range:
        size = self.block_size
        first = max(0, span.start - self.window + 1) // size
        return range((first + 1) * size, span.stop + size, size)

    def peak(self, tokens: int, chunk: int) -> int:
        return min(-(-tokens // self.block_size), (self.window + chunk) // self.block_size + 2)

    def table(self, blocks: dict[int, int], span: range) -> list[int]:
        """As long as that of full attention. The entries before the window are never read."""
        ends = self.ends(span)
        return [0] * (ends[0] // self.block_size - 1) + [blocks[end] for end in ends]


class StateBlocks(LocalBlocks):
    """A block is one recurrent state. A step reads one and writes another, so it may be run twice."""

    def ends(self, span: range) -> list[int]:
        return sorted({span.start, span.stop} - {0})

    def peak(self, tokens: int, chunk: int) -> int:
        return 2

    def table(self, blocks: dict[int, int], span: range) -> list[int]:
        """The block to read, which at the start is the spare one with its zeros, and the block to write."""
        return [blocks.get(span.start, self.count), blocks[span.stop]]

    def is_worth_sharing(self, sequence: SequenceState, end: int) -> bool:
        """A state takes as much memory as thousands of tokens' keys, so few are kept."""
        return end in sequence.checkpoints

    def reuse(self, sequence: SequenceState, most: int, key_at: KeyAt) -> int:
        """If others have sent this start and left no state at its end, this one will."""
        sequence.checkpoints.add(most)
        return super().reuse(sequence, most, key_at)


def _owners(sequence: SequenceState, span: range) -> list[int]:
    return list(sequence.branches) if sequence.branches and span.start >= sequence.fork else [TRUNK]
