"""One request that a controller has submitted."""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any, Self

from omni.client.stream import Stream
from omni.errors import Cancelled, OmniError
from omni.types.events import Done, Event, Reply, TextDelta, Timings, collect
from omni.types.values import Logprob, Usage


class Call:
    """It runs from the moment it is submitted. `async for` gives its events, and `await` its Reply.

    `text`, `tokens` and `logprobs` hold what the events read so far have brought, of the first choice.
    """

    def __init__(
        self, stream: Stream, seed: int, on_accept: Callable[[], object], again: Callable[..., "Call"]
    ) -> None:
        self.text = ""
        self.tokens: list[int] = []
        self.logprobs: list[Logprob] = []
        self._stream = stream
        self._seed = seed
        self._on_accept = on_accept
        self._again = again
        self._events: list[Event] = []
        self._cancelled = False
        self._error: OmniError | None = None

    @property
    def running(self) -> bool:
        return not self._stream._mailbox.ended

    @property
    def usage(self) -> Usage:
        if self._events and isinstance(done := self._events[-1], Done):
            return done.usage
        made = sum(len(event.tokens) for event in self._events if isinstance(event, TextDelta))
        return replace(self._stream.usage, completion_tokens=made)

    def cancel(self) -> None:
        """Stop the work. No further event comes, and awaiting gives what was read, with the reason `cancelled`."""
        self._cancelled = True
        self._stream.close()

    def retry(self, **fields: Any) -> "Call":
        """Cancel it, and submit it again with another seed and `fields` on top."""
        self.cancel()
        return self._again(**fields)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._cancelled:
            raise StopAsyncIteration
        try:
            if not self._events and not self._error:
                await self._stream.__aenter__()
                self._on_accept()
            event = await anext(self._stream)
        except OmniError as error:
            if self._cancelled and isinstance(error, Cancelled):
                raise StopAsyncIteration from None
            self._error = error
            raise
        self._events.append(event)
        if isinstance(event, TextDelta) and not event.choice:
            self.text += event.text
            self.tokens += event.tokens
            self.logprobs += event.logprobs
        return event

    def __await__(self) -> Generator[Any, None, Reply]:
        return self._reply().__await__()

    async def _reply(self) -> Reply:
        async for _ in self:
            pass
        if self._error:
            raise self._error
        if self._events and isinstance(self._events[-1], Done):
            return collect(self._events)
        head = (self._stream.request_id, len(self._events))
        return collect([*self._events, Done(*head, "cancelled", self.usage, Timings(None, None, 0), self._seed)])
