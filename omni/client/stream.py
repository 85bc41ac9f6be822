"""A reply in the making, for a plain or an async loop."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

from omni.client.notebook import show_live
from omni.client.shaping import Shaper
from omni.errors import Cancelled, InvalidRequest, OmniError
from omni.runtime.front.active import ActiveRequest
from omni.runtime.front.mailbox import Mailbox
from omni.runtime.front.router import Router
from omni.types.events import Event
from omni.types.payload import Payload
from omni.types.values import Usage

_RETRY_SECONDS = 0.02  # while the stages are behind

Offer = Callable[[Payload | None], Future[bool | None]]  # see `Router.offer`


class Stream:
    """The events of one request, for `with` and `for`, or `async with` and `async for`.

    Entering waits until the prompt is accepted, so a refusal is raised there. Leaving cancels what is left.
    """

    def __init__(self, request_id: str, mailbox: Mailbox, cancel: Callable[[], object], offer: Offer) -> None:
        self.request_id = request_id
        self._mailbox = mailbox
        self._cancel = cancel
        self._offer = offer
        self._awaited = False  # whether `astream` made it
        self._shaper = Shaper()
        self._ready: deque[Event | OmniError] = deque()

    @classmethod
    def _of(cls, active: ActiveRequest, router: Router) -> Self:
        def offer(values: Payload | None) -> Future[bool | None]:
            taken: Future[bool | None] = Future()
            taken.set_result(router.offer(active.id, values))
            return taken

        return cls(active.id, active.mailbox, partial(router.fail, active, Cancelled("the stream was closed")), offer)

    def send(self, /, **values: Any) -> Any:
        """Add to the inputs that the request left `open`. It waits while the stages are behind.

        Any thread may call it, while another reads the events. On a stream from `astream`, await it.
        """
        if not values:
            raise InvalidRequest('there is nothing to send; name an open input, as in send(text="Hello")', "open")
        return self._send_async(values) if self._awaited else self._send(values)

    def end(self) -> Any:
        """Say that all has been sent. On a stream from `astream`, await it."""
        return self._send_async(None) if self._awaited else self._send(None)

    def _send(self, values: Payload | None) -> None:
        self._mailbox.wait(for_event=False)
        while not self._is_over(values) and not self._offer(values).result():
            time.sleep(_RETRY_SECONDS)

    async def _send_async(self, values: Payload | None) -> None:
        await self._mailbox.wait_async(for_event=False)
        while not self._is_over(values) and not await asyncio.wrap_future(self._offer(values)):
            await asyncio.sleep(_RETRY_SECONDS)

    def _is_over(self, values: Payload | None) -> bool:
        if self._mailbox.error:
            raise self._mailbox.error
        if self._mailbox.ended and values is not None:
            raise InvalidRequest("the request has ended, so nothing more can be sent", "open")
        return self._mailbox.ended

    @property
    def usage(self) -> Usage:
        """The prompt's tokens, once text has come, and the whole count once the reply has ended."""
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
