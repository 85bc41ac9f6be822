"""Step statistics for a user's callback, on a thread of its own, so that a slow one holds up no stage."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Iterator

from omni.runtime.front.router import Router
from omni.types.events import StepStats

BACKLOG = 10_000  # steps; past it the newest are dropped
DRAIN_SECONDS = 10

log = logging.getLogger(__name__)


@contextlib.contextmanager
def watching(router: Router, callback: Callable[[StepStats], object]) -> Iterator[None]:
    steps: queue.SimpleQueue[StepStats | None] = queue.SimpleQueue()

    def offer(stats: StepStats) -> None:
        if steps.qsize() < BACKLOG:
            steps.put(stats)

    def deliver() -> None:
        while stats := steps.get():
            try:
                callback(stats)
            except Exception:
                log.exception("the callback for step statistics failed")

    thread = threading.Thread(target=deliver, name="omni-watch", daemon=True)
    thread.start()
    router.watchers.append(offer)
    try:
        yield
    finally:
        router.watchers.remove(offer)
        steps.put(None)
        thread.join(DRAIN_SECONDS)
