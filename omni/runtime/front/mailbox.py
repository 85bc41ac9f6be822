"""A request's unread events: filled by any thread, and awaited by a plain or an async loop."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from omni.errors import OmniError
from omni.runtime.front.meter import Meter
from omni.types.events import Done, Event
from omni.types.values import Usage


class Mailbox:
    """It ends once: with Done or with one error."""

    def __init__(self) -> None:
        self.unread_bytes = 0
        self.accepted = False
        self.usage = Usage()  # so far, for a reply that is cancelled before its Done
        self.meter = Meter()
        self._events: deque[tuple[Event, int]] = deque()
        self.error: OmniError | None = None
        self._error_taken = False
        self.ended = False
        self._lock = threading.RLock()  # re-entrant, since a stream may be collected at any allocation
        self._wakers: list[Callable[[], object]] = []

    def accept(self) -> None:
        with self._lock:
            self.accepted = True
            self._wake()

    def put(self, event: Event, size: int = 0) -> None:
        with self._lock:
            if not self.ended:
                self._events.append((event, size))
                self.unread_bytes += size
                self.meter.add(event, self.usage)
                if isinstance(event, Done):
                    self.usage = event.usage
                    self.ended = True
                self._wake()

    def fail(self, error: OmniError) -> None:
        with self._lock:
            if not self.ended:
                self.error = error
                self.ended = True
                self._wake()

    def take(self) -> Event | None:
        """The next event, or None past the end. An error is raised once, after the events before it."""
        with self._lock:
            if self._events and self.accepted:
                event, size = self._events.popleft()
                self.unread_bytes -= size
                return event
            error = None if self._error_taken else self.error
            self._error_taken = self.error is not None
        if error is not None:
            raise error
        return None

    def wait(self, for_event: bool) -> None:
        woken = threading.Event()
        while self._subscribe(for_event, woken.set):
            woken.wait()  # bounded by the request's deadline
            woken.clear()

    async def wait_async(self, for_event: bool) -> None:
        woken = asyncio.Event()
        loop = asyncio.get_running_loop()
        while self._subscribe(for_event, partial(loop.call_soon_threadsafe, woken.set)):
            await woken.wait()
            woken.clear()

    def _subscribe(self, for_event: bool, waker: Callable[[], object]) -> bool:
        """Whether there is need to wait; if so, `waker` is called at the next change."""
        with self._lock:
            if self.ended or (self.accepted and (self._events or not for_event)):
                return False
            self._wakers.append(waker)
            return True

    def _wake(self) -> None:
        while self._wakers:
            with contextlib.suppress(RuntimeError):  # the reader's event loop has closed
                self._wakers.pop()()
