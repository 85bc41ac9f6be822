"""Queues that are kept in order as they change, so that a step need not look at those who wait."""

import time
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar, overload

T = TypeVar("T")
Key = tuple[int, ...]

# A stage's `ready` may depend on the clock or on outside state. Up to FEW parked tasks are asked at every step,
# and more than that every POLL_SECONDS.
FEW = 32
POLL_SECONDS = 0.1


class SortedQueue(Sequence[T]):
    """Items in the order of their keys, which must differ. Unlike a heap, it can be read without being emptied."""

    def __init__(self) -> None:
        self.keys: dict[T, Key] = {}
        self._items: list[T] = []
        self._sorted: list[Key] = []

    def put(self, item: T, key: Key) -> None:
        """Add it, or move it."""
        if self.keys.get(item) != key:
            self.discard(item)
            at = bisect_left(self._sorted, key)
            self.keys[item] = key
            self._items.insert(at, item)
            self._sorted.insert(at, key)

    def discard(self, item: T) -> None:
        if (key := self.keys.pop(item, None)) is not None:
            at = bisect_left(self._sorted, key)
            del self._items[at], self._sorted[at]

    @overload
    def __getitem__(self, at: int) -> T: ...
    @overload
    def __getitem__(self, at: slice) -> list[T]: ...
    def __getitem__(self, at: Any) -> Any:
        return self._items[at]

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[T]:
        return iter(self._items)

    def __contains__(self, item: object) -> bool:
        return item in self.keys


class TaskQueue(SortedQueue[T]):
    """A stage's open tasks, as `schedule` gets them. One that was not ready is parked until it is `put` again."""

    def __init__(self) -> None:
        super().__init__()
        self.changed: dict[T, None] = {}  # the host clears it after each `schedule`
        self.parked: dict[T, None] = {}
        self._awake: SortedQueue[T] = SortedQueue()
        self._polled = 0.0

    def put(self, item: T, key: Key) -> None:
        super().put(item, key)
        self.changed[item] = None
        self._wake(item)

    def discard(self, item: T) -> None:
        super().discard(item)
        self._awake.discard(item)
        self.changed.pop(item, None)
        self.parked.pop(item, None)

    def ready(self, test: Callable[[T], bool], thorough: bool) -> Iterator[T]:
        woken: set[T] = set()
        if thorough or len(self.parked) <= FEW or time.monotonic() - self._polled >= POLL_SECONDS:
            woken = set(filter(test, self.parked))
            self._polled = time.monotonic()
            for task in woken:
                self._wake(task)
        at = 0
        while at < len(self._awake):
            if (task := self._awake[at]) in woken or test(task):
                yield task
                at += 1
            else:
                self._awake.discard(task)
                self.parked[task] = None

    def _wake(self, task: T) -> None:
        self.parked.pop(task, None)
        self._awake.put(task, self.keys[task])


# An override of `schedule` may pass a list of its own to `super()`, so these two take any sequence.


def ready_tasks(tasks: Sequence[T], test: Callable[[T], bool], thorough: bool = False) -> Iterator[T]:
    """Those that pass `test`, in order. With `thorough`, every parked one is asked again."""
    return tasks.ready(test, thorough) if isinstance(tasks, TaskQueue) else filter(test, tasks)


def changed_tasks(tasks: Sequence[T]) -> Collection[T]:
    """Those that have opened, had input, had a step or changed priority since the last `schedule`."""
    return tasks.changed if isinstance(tasks, TaskQueue) else tasks
