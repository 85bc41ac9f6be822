"""Runs a stage's `prepare` beside its step loop, and lets go of it when its request ends."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from omni.media.interrupt import interruptible
from omni.runtime.worker.entry import Entry
from omni.types.payload import Payload, join

AT_ONCE = 8  # enough that a few long files do not hold up a short one
THREADS = 32  # a thread cannot be killed, so a `prepare` that never asks whether to stop keeps its own


class Preparer:
    """For the step thread alone. `on_done` is called on another, and must bring its arguments back to `take`."""

    def __init__(
        self, name: str, prepare: Callable[..., Payload], on_done: Callable[[Entry, Future[Payload]], object]
    ) -> None:
        self.running: dict[Entry, float] = {}  # -> since when
        self._waiting: dict[Entry, None] = {}
        self._abandoned: dict[Entry, float] = {}
        self._prepare = prepare
        self._on_done = on_done
        self._pool = ThreadPoolExecutor(THREADS, f"{name}-prepare")

    @property
    def clogged_since(self) -> float | None:
        """If abandoned work has every thread, when the last of it began. Any thread may ask."""
        starts = self._abandoned.copy().values()
        return max(starts) if len(starts) == THREADS else None

    def add(self, entry: Entry) -> None:
        self._waiting[entry] = None

    def start_some(self) -> None:
        room = min(AT_ONCE, THREADS - len(self._abandoned)) - len(self.running)
        for entry in list(itertools.islice(self._waiting, room)):
            del self._waiting[entry]
            self.running[entry] = time.monotonic()
            self._pool.submit(self._run, entry).add_done_callback(partial(self._on_done, entry))

    def take(self, entry: Entry) -> bool:
        """False if nobody wants the result any more."""
        self._abandoned.pop(entry, None)
        return self.running.pop(entry, None) is not None

    def discard(self, entry: Entry) -> None:
        self._waiting.pop(entry, None)
        if entry in self.running:
            self._abandoned[entry] = self.running.pop(entry)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _run(self, entry: Entry) -> Payload:
        started = time.time()
        gathered = entry.gathered
        entry.gathered = []
        with interruptible(lambda: entry.task.ended):
            prepared = self._prepare(entry.task, join(gathered))
        entry.note("queue", entry.arrived, started)
        entry.arrived = time.time()
        entry.note("prepare", started, entry.arrived)
        return prepared
