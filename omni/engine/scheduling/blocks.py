"""Who holds which KV blocks. A full block may have a key, by which it is shared and outlives its holders."""

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    def __init__(self, count: int) -> None:
        self.count = count
        self._holders = [0] * count
        self._free = list(reversed(range(count)))  # a stack, so that little of the cache is touched early
        self._kept: OrderedDict[int, None] = OrderedDict()  # with a key and no holder; the first goes first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._kept)

    @property
    def kept(self) -> int:
        return len(self._kept)

    def take(self) -> int:
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._kept.popitem(last=False)
            del self._by_key[self._keys.pop(block)]
        self._holders[block] = 1
        return block

    def __contains__(self, key: bytes | None) -> bool:
        return key in self._by_key

    def share(self, key: bytes | None) -> int:
        assert key is not None
        return self.hold(self._by_key[key])

    def hold(self, block: int) -> int:
        self._holders[block] += 1
        self._kept.pop(block, None)
        return block

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._by_key:
            self._by_key[key] = block
            self._keys[block] = key

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a sequence's end is forgotten first, being of no use without its start
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._keys:
                self._kept[block] = None
            else:
                self._free.append(block)
