"""A reply in the making: filled by any thread, read by a plain or an async loop."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Self

from omni.client.shaping import Shaper
from omni.errors import Cancelled, OmniError
from omni.types.events import Done, Event, Usage


class Mailbox:
    """A request's unread events. It ends once: with Done or with one error."""

    def __init__(self) -> None:
        self.unread_bytes = 0
        self.accepted = False
        self.usage = Usage()  # so far, for a reply that is cancelled before its Done
        self._events: deque[tuple[Event, int]] = deque()
        self._error: OmniError | None = None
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
                self.ended = isinstance(event, Done)
                self._wake()

    def fail(self, error: OmniError) -> None:
        with self._lock:
            if not self.ended:
                self._error, self.ended = error, True
                self._wake()

    def take(self) -> Event | None:
        """The next event, or None past the end. An error is raised once, after the events before it."""
        with self._lock:
            if self._events and self.accepted:
                event, size = self._events.popleft()
                self.unread_bytes -= size
                return event
            error, self._error = self._error, None
        if error is not None:
            raise error
        return None

    def wait(self, for_event: bool) -> None:
        woken = threading.Event()
        while self._subscribe(for_event, woken.set):
            woken.wait()  # bounded by the request's deadline
            woken.clear()

    async def wait_async(self, for_event: bool) -> None:
        woken, loop = asyncio.Event(), asyncio.get_running_loop()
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


class Stream:
    """The events of one request, for `with` and `for`, or `async with` and `async for`.

    Entering waits until the prompt is accepted, so a refusal is raised there. Leaving cancels what is left.
    """

    def __init__(self, request_id: str, mailbox: Mailbox, cancel: Callable[[], object]) -> None:
        self.request_id = request_id
        self._mailbox = mailbox
        self._cancel = cancel
        self._shaper = Shaper()
        self._ready: deque[Event | OmniError] = deque()

    @property
    def usage(self) -> Usage:
        """The prompt's tokens, once text has come. Done has the whole count."""
        return self._mailbox.usage

    def close(self) -> None:
        """Stop the work in every stage. Does nothing once the reply has ended."""
        self._mailbox.fail(Cancelled("the stream was closed"))
        self._cancel()

    def __del__(self) -> None:
        # The collector may run this under any lock, so only mark it; the producer notices and cancels.
        self._mailbox.fail(Cancelled("the stream was dropped"))

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self._mailbox.wait(for_event=False)
            self._raise_refusal()
            undo.pop_all()
        return self

    async def __aenter__(self) -> Self:
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            await self._mailbox.wait_async(for_event=False)
            self._raise_refusal()
            undo.pop_all()
        return self

    def _raise_refusal(self) -> None:
        if not self._mailbox.accepted:
            self._mailbox.take()

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        while not self._fill():
            try:
                self._mailbox.wait(for_event=True)
            except KeyboardInterrupt:  # a notebook keeps the traceback, and with it this stream
                self.close()
                raise
        if not self._ready:
            raise StopIteration
        return self._pop()

    async def __anext__(self) -> Event:
        while not self._fill():
            await self._mailbox.wait_async(for_event=True)
        if not self._ready:
            raise StopAsyncIteration
        return self._pop()

    def _ipython_display_(self) -> None:
        from omni.client.notebook import show_live

        self._shaper = Shaper()  # deltas, whatever the request asked for
        show_live(self)

    def poll(self) -> Event | None:
        """The next event if it has come, without waiting."""
        return self._pop() if self._fill() and self._ready else None

    def _fill(self) -> bool:
        """Whether there is no need to wait: something is ready, or nothing more will be."""
        while not self._ready:
            ended = self._mailbox.ended  # read first, or the last events could slip in after an empty take
            try:
                event = self._mailbox.take()
            except OmniError as error:
                self._ready += [*self._shaper.flush(), error]
                break
            if event is None:
                return ended
            self._ready += self._shaper.push(event)
        return True

    def _pop(self) -> Event:
        if isinstance(ready := self._ready.popleft(), OmniError):
            raise ready
        return ready
