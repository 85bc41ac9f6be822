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


class HeldText:
    """Releases that are held back, since their text may turn out to be part of a mark."""

    def __init__(self) -> None:
        self.releases: list[Release] = []

    @property
    def text(self) -> str:
        return "".join(release.text for release in self.releases)

    def find(self, *marks: str) -> tuple[int, bool]:
        """Where the first mark starts, and True; or else where one may yet start, and False."""
        text = self.text
        if found := [at for mark in marks if (at := text.find(mark)) >= 0]:
            return min(found), True
        open_ends = (at for at in range(len(text)) if any(mark.startswith(text[at:]) for mark in marks))
        return next(open_ends, len(text)), False

    def take(self, length: int) -> tuple[list[Release], str]:
        """The releases that lie wholly within the first `length` characters, and what is left of those."""
        taken = []
        while self.releases and len(self.releases[0].text) <= length:
            length -= len(self.releases[0].text)
            taken.append(self.releases.pop(0))
        return taken, self.text[:length]

    def take_all(self) -> list[Release]:
        taken = self.releases
        self.releases = []
        return taken


class Detokenizer:
    """Holds a token back until its text is whole and no stop string can still include it."""

    def __init__(self, decode: Callable[[list[int]], str], stop: Sequence[str] = ()) -> None:
        self.stopped = False
        self._decode = decode
        self.stop = stop
        self._context: list[int] = []  # a token's text can depend on the one before, for its leading space
        self._partial: list[int] = []  # tokens that end inside a character
        self._held = HeldText()

    def push(self, token: int) -> list[Release]:
        self._partial.append(token)
        text = self._partial_text()
        # A token may both complete a stop string and begin a character.
        if text.endswith(_BROKEN) and not any(stop in self._held.text + text.rstrip(_BROKEN) for stop in self.stop):
            return []
        self._held.releases.append(Release(self._partial, text))
        self._context = self._partial if text else [*self._context, *self._partial][-8:]
        self._partial = []
        safe, self.stopped = self._held.find(*self.stop)
        released, rest = self._held.take(safe)
        if self.stopped:
            self._held.take_all()
            if rest:  # the stop string begins inside a token: its text so far is sent, the token is not
                released.append(Release([], rest))
        return released

    def flush(self) -> list[Release]:
        """What is left when the reply ends. A character that the end cut short is dropped."""
        if self._partial:
            self._held.releases.append(Release(self._partial, self._partial_text().rstrip(_BROKEN)))
        self._partial = []
        return self._held.take_all()

    def _partial_text(self) -> str:
        return self._decode(self._context + self._partial)[len(self._decode(self._context)) :]
