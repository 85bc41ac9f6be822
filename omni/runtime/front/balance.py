"""Which replica of a stage gets a request."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from omni.runtime.messages import Address

SLACK = 1  # requests; a warm prefix is worth this much more load
REMEMBERED = 8192  # prefixes for each replica


def prefixes(messages: Any) -> list[int]:
    """A hash of each start of a conversation. Media is left out: a wrong guess costs only the cache's gain."""
    turns = map(repr, messages) if isinstance(messages, list) else ()
    return list(accumulate(turns, lambda before, turn: hash((before, turn)), initial=0))[1:]


class Balancer:
    def __init__(self) -> None:
        self._seen: defaultdict[Address, OrderedDict[int, None]] = defaultdict(OrderedDict)

    def choose(self, replicas: Sequence[Address], load: Counter[Address], starts: Sequence[int]) -> Address:
        least = min(load[address] for address in replicas)
        near = [address for address in replicas if load[address] <= least + SLACK]
        return min(near, key=lambda address: (-sum(start in self._seen[address] for start in starts), load[address]))

    def remember(self, address: Address, starts: Sequence[int]) -> None:
        seen = self._seen[address]
        for start in starts:
            seen[start] = None
            seen.move_to_end(start)
        while len(seen) > REMEMBERED:
            seen.popitem(last=False)

    def forget(self, address: Address) -> None:
        self._seen.pop(address, None)
