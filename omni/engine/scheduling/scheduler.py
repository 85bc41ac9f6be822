"""Continuous batching over paged KV blocks. It counts tokens and blocks, and never sees a tensor.

Sequences are admitted by priority and then in order of arrival. One that does not fit yet is overtaken, but only so
often, and the earliest admitted is never paused, so each finishes.
"""

import hashlib
import itertools
from dataclasses import dataclass
from functools import partial

from omni.engine.scheduling.blocks import BlockPool
from omni.engine.scheduling.local import LocalBlocks
from omni.engine.scheduling.sequence import UNLIMITED, SequenceState
from omni.graph.queues import SortedQueue

MAX_OVERTAKEN = 8
LOOKAHEAD = 16  # how far past a batch's worth a step looks for sequences that fit what the first ones leave


@dataclass
class _BatchSlot:
    """Of a running sequence."""

    admitted: int
    turn: int
    reserved_tokens: int
    reservation: int = 0  # the blocks that those still lack
    local_reservation: int = 0


@dataclass(eq=False)
class Scheduler:
    """Admits a sequence when its known tokens and `reserve` more fit, which by default is its worst case.

    With less the cache can run out. Then the least urgent and youngest is paused, and later computed again.
    A step looks only at the heads of its queues, so it must be told of a change outside a step, by `update`.
    """

    blocks: int
    block_size: int
    max_batch: int
    prefill_chunk: int
    reserve: int = UNLIMITED
    prefix_cache: bool = True
    # Costs, in tokens of a short prompt. By default a chunk costs no more than a decode step, wherever it lies.
    step_cost: int = UNLIMITED  # of a step that only decodes, beside its rows
    whole_chunks: int = UNLIMITED  # the position up to which attention adds little to a chunk's cost
    local: LocalBlocks | None = None

    def __post_init__(self) -> None:
        self.pool = BlockPool(self.blocks)
        self.waiting: SortedQueue[SequenceState] = SortedQueue()  # paused first, then oldest first
        self.paused: set[SequenceState] = set()  # the waiting ones that have had a step
        self.running: dict[SequenceState, _BatchSlot] = {}  # in order of admission
        self.pauses = 0
        self.failed: dict[SequenceState, Exception] = {}  # their `content` raised; for the stage to take out
        self._ranked: SortedQueue[SequenceState] = SortedQueue()  # the waiting ones again, by priority
        # The running ones with tokens to compute, by priority and then least recently scheduled first.
        # In two queues, since a crowd of prompts that waits for the prefill budget must not hide the decodes.
        self._decoding: SortedQueue[SequenceState] = SortedQueue()
        self._prefilling: SortedQueue[SequenceState] = SortedQueue()
        self._reserved = self._local_reserved = 0  # the sums of the slots' reservations
        self._stale: set[SequenceState] = set()  # their places and reservations may be out of date
        self._owed = 0  # cost that short work may have before a long prompt's next chunk
        self._clock = itertools.count(1)

    @property
    def capacity(self) -> int:
        """Of one sequence, in tokens."""
        if self.local and self.local.peak(UNLIMITED, self._longest_span) > self.local.count:
            return min(self.blocks, self.local.count) * self.block_size
        return self.blocks * self.block_size

    @property
    def _longest_span(self) -> int:
        return max(self.prefill_chunk, self.block_size)  # a draft is shorter than a block

    @property
    def blocks_used(self) -> int:
        return self.blocks - self.pool.available

    @property
    def most_urgent_waiting(self) -> SequenceState | None:
        return self._ranked[0] if self._ranked else None

    def can_hold(self, sequence: SequenceState) -> bool:
        if self.local and self.local.need(sequence, sequence.limit, self._longest_span) > self.local.count:
            return False
        return self._need(sequence, sequence.limit) <= self.blocks

    def add(self, sequence: SequenceState) -> None:
        if not self.can_hold(sequence):
            raise ValueError(f"a sequence of {sequence.limit} tokens can never fit a cache of {self.capacity}")
        self._wait(sequence, next(self._clock))

    def update(self, sequence: SequenceState) -> None:
        """Its `known` or `priority` has changed. Those of the last batch need no call."""
        self._stale.add(sequence)

    def remove(self, sequence: SequenceState) -> None:
        self._leave_queues(sequence)
        self._stale.discard(sequence)
        self.failed.pop(sequence, None)
        if slot := self.running.pop(sequence, None):
            self._reserved -= slot.reservation
            self._local_reserved -= slot.local_reservation
            self._release(sequence)

    def restart(self, sequence: SequenceState) -> None:
        """Compute it again from its first token, since its `content` has changed."""
        self._release(sequence)
        sequence.keys.clear()
        self.update(sequence)

    def close_branch(self, sequence: SequenceState, branch: int) -> None:
        """Without its last branch a sequence is a plain one again, computed up to the fork."""
        self.pool.release(sequence.branches.pop(branch))
        if self.local:
            self.local.release(sequence, branch)
        self.update(sequence)
        if not sequence.branches:
            sequence.computed = sequence.fork

    def span(self, sequence: SequenceState) -> range:
        """The tokens of its next step, which end at a border that depends on position alone.

        Past `whole_chunks` they halve each time that the context doubles, down to a block.
        """
        start = sequence.computed or sequence.prefilled
        halvings = (start // self.whole_chunks + 1).bit_length() - 1
        chunk = max(self.prefill_chunk >> halvings, min(self.prefill_chunk, self.block_size))
        border = (start // chunk + 1) * chunk
        if sequence.branches and start < sequence.fork:
            border = min(border, sequence.fork)
        if sequence.checkpoints:
            border = min([border, *(end for end in sequence.checkpoints if end > start)])
        return range(start, min(sequence.known, sequence.limit, border))

    def make_room(self, sequence: SequenceState, draft_tokens: int) -> bool:
        """For a draft after its known tokens, if that pauses nobody. Admission has reserved up to a block for it."""
        lack = self._lack(sequence, sequence.known + draft_tokens)
        span = range(sequence.computed, min(sequence.limit, sequence.known + draft_tokens))
        if lack > self.pool.available or self._lacks_local(sequence, span):
            return False
        sequence.blocks.extend(self.pool.take() for _ in range(lack))
        if self.local:
            self.local.grow(sequence, span)
        return True

    def advance(self, sequence: SequenceState, span: range) -> None:
        """Record a step, and offer the blocks that it filled to others."""
        sequence.reused += max(0, sequence.computed - sequence.reached)
        sequence.computed = span.stop
        sequence.reached = max(sequence.reached, span.stop)
        for index in range(span.start // self.block_size, min(span.stop // self.block_size, len(sequence.blocks))):
            if key := self._key(sequence, index):
                self.pool.publish(sequence.blocks[index], key)
        if self.local:
            self.local.advance(sequence, span, partial(self._key_at, sequence))

    def schedule(self) -> list[SequenceState]:
        """The next batch, with blocks for each span. It is empty only if nothing can run."""
        while True:
            while self._stale:
                self._refresh(self._stale.pop())
            while self.waiting and (sequence := self._next_admitted()):
                self._leave_queues(sequence)
                now = next(self._clock)
                self.running[sequence] = _BatchSlot(now, now, sequence.known + self.reserve)
                self._refresh(sequence)
            slots = {sequence: self.running[sequence] for sequence in self._choose()}
            self._stale.update(slots)
            chosen = sorted(slots, key=lambda each: slots[each].admitted)
            for each in chosen:
                self._grow(each)
            batch = [each for each in chosen if each in self.running]
            if batch or not slots:
                for slot in sorted(slots.values(), key=lambda slot: slot.turn):
                    slot.turn = next(self._clock)
                return batch

    def _wait(self, sequence: SequenceState, place: int) -> None:
        self.waiting.put(sequence, (place,))
        if sequence.reached:
            self.paused.add(sequence)
        self._refresh(sequence)

    def _leave_queues(self, sequence: SequenceState) -> None:
        for queue in (self.waiting, self.paused, self._ranked, self._decoding, self._prefilling):
            queue.discard(sequence)

    def _refresh(self, sequence: SequenceState) -> None:
        """Bring its place in the queues, and its reservation, up to date."""
        if sequence in self.waiting:
            self._ranked.put(sequence, (-sequence.priority, *self.waiting.keys[sequence]))
        elif slot := self.running.get(sequence):
            reservation = self._reservation(sequence)
            tokens = len(self.span(sequence))
            self._reserved += reservation - slot.reservation
            slot.reservation = reservation
            if self.local:
                self._local_reserved -= slot.local_reservation
                slot.local_reservation = self._local_reservation(sequence, self.local)
                self._local_reserved += slot.local_reservation
            for queue, belongs in ((self._decoding, tokens == 1), (self._prefilling, tokens > 1)):
                if belongs:
                    queue.put(sequence, (-sequence.priority, slot.turn))
                else:
                    queue.discard(sequence)

    def _next_admitted(self) -> SequenceState | None:
        """The first that fits, unless that would pass one that was overtaken too often."""
        first = self.waiting[0]
        passed = list[SequenceState]()
        candidates = [first] if first.overtaken >= MAX_OVERTAKEN else self._ranked[:LOOKAHEAD]
        for sequence in candidates:
            # Only the first is worth a look into the prefix cache at every step.
            fits = self._fits(sequence) if passed else self._admits(sequence)
            if fits:
                for each in {first, *passed} - {sequence}:
                    each.overtaken += 1
                return sequence
            if sequence.overtaken >= MAX_OVERTAKEN:
                break
            passed.append(sequence)
        return None

    def _reserved_tokens(self, sequence: SequenceState) -> int:
        # A block of headroom, or a paused sequence would come back only to be paused again.
        slot = self.running.get(sequence)
        return max(slot.reserved_tokens if slot else sequence.known + self.reserve, sequence.known + self.block_size)

    def _reservation(self, sequence: SequenceState) -> int:
        """The free blocks that admission sets aside for it."""
        return self._lack(sequence, self._reserved_tokens(sequence))

    def _local_reservation(self, sequence: SequenceState, local: LocalBlocks) -> int:
        chunk = min(self._longest_span, max(self.block_size, sequence.known - sequence.computed))
        tokens = min(self._reserved_tokens(sequence), sequence.limit)
        return max(0, local.need(sequence, tokens, chunk) - local.held(sequence))

    def _fits(self, sequence: SequenceState) -> bool:
        local = self.local
        if local and self._local_reserved + self._local_reservation(sequence, local) > local.pool.available:
            return False
        return self._reserved + self._reservation(sequence) <= self.pool.available

    def _lacks_local(self, sequence: SequenceState, span: range) -> bool:
        return self.local is not None and self.local.lack(sequence, span) > self.local.pool.available

    def _admits(self, sequence: SequenceState) -> bool:
        """As `_fits`, with the blocks that it can share."""
        self._reuse(sequence)
        if not (fits := self._fits(sequence)):
            self._release(sequence)
        return fits

    def _choose(self) -> list[SequenceState]:
        """At most `max_batch` branches and `prefill_chunk` tokens of prefill, unless one sequence alone has more."""
        chosen = []
        branches = prefill = 0
        has_foreground = False  # beside one, a background decode is nearly free, and a background prefill is not
        for sequence in self._candidates():
            self._reuse(sequence)  # at every turn, since requests that came together fill the cache for each other
            span = self.span(sequence)
            width = len(sequence.branches) if sequence.branches and span.start >= sequence.fork else 1
            cost = width * len(span) if len(span) > 1 else 0
            over_batch = branches and branches + width > self.max_batch
            over_prefill = cost and prefill and prefill + cost > self.prefill_chunk
            yields = cost and has_foreground and sequence.priority < 0
            if span and not (over_batch or over_prefill or yields):
                has_foreground |= sequence.priority >= 0
                chosen.append(sequence)
                branches += width
                prefill += cost
        if any(map(self._is_in_long_prompt, chosen)):
            self._owed = self.prefill_chunk - self.step_cost
        else:
            self._owed -= self.step_cost + branches + prefill
        return chosen

    def _candidates(self) -> list[SequenceState]:
        """By urgency. After each chunk of a long prompt, other work gets steps of its own that cost as much."""
        queues = (self._decoding, self._prefilling)
        depth = self.max_batch + LOOKAHEAD
        ranked = [each for _, each in sorted((queue.keys[each], each) for queue in queues for each in queue[:depth])]
        short = [each for each in ranked if not self._is_in_long_prompt(each)] if self._owed > 0 else []
        return short if any(each.priority >= 0 for each in short) else ranked

    def _is_in_long_prompt(self, sequence: SequenceState) -> bool:
        """Whether its next chunk is neither its first nor its last."""
        return sequence.reached > 0 and self.span(sequence).stop < sequence.known

    def _grow(self, sequence: SequenceState) -> None:
        """Give it the blocks of its span, unless it is paused instead."""
        span = self.span(sequence)
        stop = span.stop
        while sequence in self.running and (
            self._lack(sequence, stop) > self.pool.available or self._lacks_local(sequence, span)
        ):
            _, *later = self.running
            victim = min(reversed(later), key=lambda each: each.priority)
            self.remove(victim)
            self._wait(victim, -next(self._clock))
            self.pauses += 1
        if sequence not in self.running:
            return
        trunk, per_branch = self._shape(sequence, stop)
        sequence.blocks.extend(self.pool.take() for _ in range(trunk - len(sequence.blocks)))
        for blocks in sequence.branches.values():
            blocks.extend(self.pool.take() for _ in range(per_branch - len(blocks)))
        if self.local:
            self.local.grow(sequence, span)

    def _reuse(self, sequence: SequenceState) -> None:
        """Skip the blocks that the cache has. The last known token is always computed, for what it predicts."""
        stop = min(sequence.known - 1, sequence.reusable, sequence.fork if sequence.branches else sequence.limit)
        size = self.block_size
        if sequence.computed != len(sequence.blocks) * size:
            return
        cached = sequence.computed
        while cached + size <= stop and self._key_at(sequence, cached + size) in self.pool:
            cached += size
        if self.local and cached > sequence.computed:
            cached = self.local.reuse(sequence, cached, partial(self._key_at, sequence))
        if cached > sequence.computed:
            sequence.blocks += map(self.pool.share, sequence.keys[len(sequence.blocks) : cached // size])
            sequence.computed = cached
            self.update(sequence)

    def _key_at(self, sequence: SequenceState, tokens: int) -> bytes | None:
        return self._key(sequence, tokens // self.block_size - 1)

    def _key(self, sequence: SequenceState, index: int) -> bytes | None:
        """A hash of all tokens up to the block's end. A strong one, since a collision would mix two users' prompts."""
        keys = sequence.keys
        while self.prefix_cache and len(keys) <= index:
            try:
                content = sequence.content(range(len(keys) * self.block_size, (len(keys) + 1) * self.block_size))
                if content is None:
                    break
                keys.append(hashlib.sha256((keys[-1] if keys else sequence.salt.ljust(32)) + content).digest())
            except Exception as error:  # here it is known whose fault it is, and the step's choice can go on
                self.failed[sequence] = error
                break
        return keys[index] if index < len(keys) else None

    def _release(self, sequence: SequenceState) -> None:
        for blocks in [*sequence.branches.values(), sequence.blocks]:
            self.pool.release(blocks)
            blocks.clear()
        for owner in list(sequence.local):
            assert self.local
            self.local.release(sequence, owner)
        sequence.computed = 0

    def _shape(self, sequence: SequenceState, tokens: int) -> tuple[int, int]:
        """The blocks that this many tokens take before the fork, and in each branch."""
        count = -(-min(tokens, sequence.limit) // self.block_size)
        trunk = min(count, sequence.fork // self.block_size) if sequence.branches else count
        return trunk, count - trunk

    def _need(self, sequence: SequenceState, tokens: int) -> int:
        trunk, per_branch = self._shape(sequence, tokens)
        return trunk + per_branch * len(sequence.branches)

    def _lack(self, sequence: SequenceState, tokens: int) -> int:
        return self._need(sequence, tokens) - len(sequence.blocks) - sum(map(len, sequence.branches.values()))
