"""What the scheduler knows of one request: counts of tokens, and blocks."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

UNLIMITED = 1 << 62

_serials = itertools.count()


@dataclass(eq=False)
class SequenceState:
    """0 <= computed <= known <= limit, in input tokens. With computed == known it waits for its next token.

    From the token `fork` on it may run in several branches, which advance together: beams, or the replies of n > 1.
    """

    limit: int
    known: int = 0
    computed: int = 0
    blocks: list[int] = field(default_factory=list)  # up to the fork, if there are branches
    fork: int = 0  # a multiple of the block size
    branches: dict[int, list[int]] = field(default_factory=dict)
    local: dict[int, dict[int, int]] = field(default_factory=dict)  # see `LocalBlocks`; by branch, and then by end
    checkpoints: set[int] = field(default_factory=set)  # where a recurrent state is kept for the prefix cache
    # All that decides a span's keys and values, beside the tokens before it; None if they are not to be shared.
    content: Callable[[range], bytes | None] = lambda span: None
    salt: bytes = b""  # it shares blocks only with sequences of the same
    reusable: int = UNLIMITED  # tokens from here on are computed even if the prefix cache has them
    prefilled: int = 0  # its first tokens, fewer than a block, that are copied into the cache and not computed
    keys: list[bytes] = field(default_factory=list)
    reached: int = 0  # the furthest that `computed` has been
    reused: int = 0  # tokens that it never had to compute
    priority: int = 0  # higher goes first; below 0 it only fills what the others leave
    overtaken: int = 0  # while it was first in line, or could not be admitted in its turn
    serial: int = field(default_factory=lambda: next(_serials))  # unlike `id`, never used again

    def tables(self, span: range) -> dict[int, list[int]]:
        """By branch, the blocks that `span` and all before it lie in."""
        if not self.branches or span.start < self.fork:
            return {0: self.blocks}
        return {branch: self.blocks + blocks for branch, blocks in self.branches.items()}
