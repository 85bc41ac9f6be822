"""Runs a stage's `prepare` beside its step loop, and lets go of it when its request ends."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from omni.media.interrupt import interruptible
from omni.runtime.worker.request import HostedRequest
from omni.types.payload import Payload, join

AT_ONCE = 8  # enough that a few long files do not hold up a short one
THREADS = 32  # a thread cannot be killed, so a `prepare` that never asks whether to stop keeps its own


class Preparer:
    """For the step thread alone. `on_done` is called on another, and must bring its arguments back to `take`."""

    def __init__(
        self, name: str, prepare: Callable[..., Payload], on_done: Callable[[HostedRequest, Future[Payload]], object]
    ) -> None:
        self.running: dict[HostedRequest, float] = {}  # -> since when
        self._waiting: dict[HostedRequest, None] = {}
        self._abandoned: dict[HostedRequest, float] = {}
        self._prepare = prepare
        self._on_done = on_done
        self._pool = ThreadPoolExecutor(THREADS, f"{name}-prepare")

    @property
    def exhausted_since(self) -> float | None:
        """If abandoned work has every thread, when the last of it began. Any thread may ask."""
        starts = self._abandoned.copy().values()
        return max(starts) if len(starts) == THREADS else None

    def add(self, request: HostedRequest) -> None:
        self._waiting[request] = None

    def start_some(self) -> None:
        room = min(AT_ONCE, THREADS - len(self._abandoned)) - len(self.running)
        for request in list(itertools.islice(self._waiting, room)):
            del self._waiting[request]
            self.running[request] = time.monotonic()
            self._pool.submit(self._run, request).add_done_callback(partial(self._on_done, request))

    def take(self, request: HostedRequest) -> bool:
        """False if nobody wants the result any more."""
        self._abandoned.pop(request, None)
        return self.running.pop(request, None) is not None

    def discard(self, request: HostedRequest) -> None:
        self._waiting.pop(request, None)
        if request in self.running:
            self._abandoned[request] = self.running.pop(request)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _run(self, request: HostedRequest) -> Payload:
        started = time.time()
        gathered = request.gathered
        request.gathered = []
        with interruptible(lambda: request.task.ended):
            prepared = self._prepare(request, join(gathered))
        request.trace("queue", request.queued_at, started)
        request.queued_at = time.time()
        request.trace("prepare", started, request.queued_at)
        return prepared
