"""Which replica of a stage gets a request."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate

from cachetools import LRUCache

from omni.runtime.messages import Address

SLACK = 1  # requests; a warm prefix is worth this much more load
REMEMBERED = 8192  # prefixes for each replica


def prefix_hashes(messages: object) -> list[int]:
    """A hash of each prefix of a conversation. Media is left out: a wrong guess costs only the cache's gain."""
    turns = map(repr, messages) if isinstance(messages, list) else ()
    return list(accumulate(turns, lambda before, turn: hash((before, turn)), initial=0))[1:]


class Balancer:
    def __init__(self) -> None:
        self._cached: defaultdict[Address, LRUCache[int, None]] = defaultdict(lambda: LRUCache(REMEMBERED))

    def choose(self, replicas: Sequence[Address], load: Counter[Address], prefixes: Sequence[int]) -> Address:
        least = min(load[address] for address in replicas)
        near = [address for address in replicas if load[address] <= least + SLACK]
        hits = {address: sum(prefix in self._cached[address] for prefix in prefixes) for address in near}
        return min(near, key=lambda address: (-hits[address], load[address]))

    def remember(self, address: Address, prefixes: Sequence[int]) -> None:
        self._cached[address].update(dict.fromkeys(prefixes))

    def forget(self, address: Address) -> None:
        self._cached.pop(address, None)
