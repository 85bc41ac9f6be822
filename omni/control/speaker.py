"""A controller's text as requests for speech, one after the other."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from omni.media.sentences import first_part

PART = 500  # characters that a thinker's talker says in one go, well inside its limit on steps


@dataclass
class Utterance:
    """The text of one request."""

    start: int  # characters before it
    pieces: asyncio.Queue[str | None] = field(default_factory=asyncio.Queue)  # None ends it

    async def text(self) -> AsyncIterator[str]:
        while (piece := await self.pieces.get()) is not None:
            yield piece


class Utterances:
    """An utterance lasts as long as more of it is promised. If the talker's input cannot stay open, it is cut up."""

    def __init__(self, stays_open: bool) -> None:
        self.stays_open = stays_open
        self.queue: asyncio.Queue[Utterance | None] = asyncio.Queue()  # None ends the reply
        self._current: Utterance | None = None
        self._characters = 0
        self._uncut = ""

    def add(self, text: str, more: bool) -> None:
        if self.stays_open:
            self._append(text, more)
            return
        self._uncut += text
        while cut := self._next_cut(more):
            self._append(self._uncut[:cut], more=False)
            self._uncut = self._uncut[cut:]

    def _next_cut(self, more: bool) -> int:
        if more:
            return first_part(self._uncut, clauses=not self._characters)
        cut = 0
        while cut < min(PART, len(self._uncut)):
            cut += first_part(self._uncut[cut:]) or len(self._uncut) - cut
        return cut

    def _append(self, text: str, more: bool) -> None:
        if not self._current and text and (more or any(map(str.isalnum, text))):
            self._current = Utterance(self._characters)
            self.queue.put_nowait(self._current)
        self._characters += len(text)
        if self._current and text:
            self._current.pieces.put_nowait(text)
        if self._current and not more:
            self._current.pieces.put_nowait(None)
            self._current = None
