"""Runs a stage's `prepare` beside its step loop, and lets go of it when its request ends."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from omni.media.interrupt import interruptible
from omni.runtime.worker.entry import Entry
from omni.types.payload import Payload, join

AT_ONCE = 8  # enough that a few long files do not hold up a short one
MAX_ABANDONED = 24  # a thread cannot be killed, so a `prepare` that never asks whether to stop runs on


class Preparer:
    """For the step thread alone. `on_done` is called on another, and must bring its arguments back to `take`."""

    def __init__(
        self, name: str, prepare: Callable[..., Payload], on_done: Callable[[Entry, Future[Payload]], object]
    ) -> None:
        self.running: dict[Entry, float] = {}  # -> since when
        self._waiting: dict[Entry, None] = {}
        self._abandoned: set[Entry] = set()
        self._prepare, self._on_done = prepare, on_done
        self._pool = ThreadPoolExecutor(AT_ONCE + MAX_ABANDONED, f"{name}-prepare")

    @property
    def clogged(self) -> bool:
        return len(self._abandoned) > MAX_ABANDONED

    def add(self, entry: Entry) -> None:
        self._waiting[entry] = None

    def start_some(self) -> None:
        for entry in list(itertools.islice(self._waiting, AT_ONCE - len(self.running))):
            del self._waiting[entry]
            self.running[entry] = time.monotonic()
            self._pool.submit(self._run, entry)

    def take(self, entry: Entry) -> bool:
        """False if nobody wants the result any more."""
        self._abandoned.discard(entry)
        return self.running.pop(entry, None) is not None

    def discard(self, entry: Entry) -> None:
        self._waiting.pop(entry, None)
        if self.running.pop(entry, None) is not None:
            self._abandoned.add(entry)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _run(self, entry: Entry) -> None:
        started, result = time.time(), Future[Payload]()
        try:
            with interruptible(lambda: entry.task.ended):
                gathered, entry.gathered = entry.gathered, []
                result.set_result(self._prepare(entry.task, join(gathered)))
        except BaseException as error:
            result.set_exception(error)
        entry.note("queue", entry.arrived, started)
        entry.arrived = time.time()
        entry.note("prepare", started, entry.arrived)
        self._on_done(entry, result)
