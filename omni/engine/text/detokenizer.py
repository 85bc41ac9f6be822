"""Tokens to text as they come: never half a character, and never a piece of a stop string."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

_BROKEN = "\ufffd"  # what a tokenizer makes of an incomplete UTF-8 sequence


@dataclass(frozen=True)
class Release:
    tokens: list[int]
    text: str
    start: int = 0  # the first token's place in the reply


def may_start(mark: str, text: str) -> bool:
    """Whether a text that goes on from `text` can start with the mark."""
    return mark.startswith(text[: len(mark)])


class Detokenizer:
    """Holds a token back until its text is whole and no stop string can still include it."""

    def __init__(self, decode: Callable[[list[int]], str], stop: Sequence[str] = ()) -> None:
        self.stopped = False
        self._decode = decode
        self.stop = stop
        self._context: list[int] = []  # a token's text can depend on the one before, for its leading space
        self._partial: list[int] = []  # tokens that end inside a character
        self._held: list[Release] = []

    def push(self, token: int) -> list[Release]:
        self._partial.append(token)
        text = self._partial_text()
        # A token may both complete a stop string and begin a character.
        if text.endswith(_BROKEN) and self._find_stop(self._held_text() + text.rstrip(_BROKEN)) is None:
            return []
        self._held.append(Release(self._partial, text))
        self._context = self._partial if text else [*self._context, *self._partial][-8:]
        self._partial = []
        return self._release()

    def flush(self) -> list[Release]:
        """What is left when the reply ends. A character that the end cut short is dropped."""
        if self._partial:
            self._held.append(Release(self._partial, self._partial_text().rstrip(_BROKEN)))
        held = self._held
        self._held = []
        self._partial = []
        return held

    def _partial_text(self) -> str:
        return self._decode(self._context + self._partial)[len(self._decode(self._context)) :]

    def _held_text(self) -> str:
        return "".join(piece.text for piece in self._held)

    def _find_stop(self, text: str) -> int | None:
        return min((at for stop in self.stop if (at := text.find(stop)) >= 0), default=None)

    def _release(self) -> list[Release]:
        text = self._held_text()
        safe = self._find_stop(text)
        self.stopped = safe is not None
        if safe is None:
            open_ends = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self.stop))
            safe = next(open_ends, len(text))
        released = []
        while self._held and len(self._held[0].text) <= safe:
            safe -= len(self._held[0].text)
            released.append(self._held.pop(0))
        if self.stopped:
            if safe:  # the stop string begins inside this token: its text so far is sent, the token is not
                released.append(Release([], self._held[0].text[:safe]))
            self._held = []
        return released
