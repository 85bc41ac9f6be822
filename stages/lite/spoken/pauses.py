"""The silence that a text's layout asks for, on top of a sentence's own."""

import regex

ITEM, PARAGRAPH = 0.3, 0.6  # seconds

_HEADING = regex.compile(r"[\s>]*+(?:#{1,6}\s|(?:\*\*[^*]++\*\*|__[^_]++__):?\s*+\Z)")
_ITEM = regex.compile(r"[\s>]*+(?:[-+*•]\s|[*_]{0,2}(?:\d{1,3}|[a-z])[.)][*_]{0,2}\s|\|)")
_WORD = regex.compile(r"[\p{L}\p{N}]")
_HEAD = 120  # characters of a line that tell what it is


class Pauses:
    """A lone line break is no pause, since prose is often wrapped."""

    def __init__(self) -> None:
        self._line = ""
        self._has_words = False
        self._owed = 0.0
        self._begun = False

    def read(self, phrase: str, heard: bool) -> float:
        """The seconds of silence before this phrase, which has a line break at most at its end."""
        self._line = (self._line + phrase)[:_HEAD]
        seconds = 0.0
        if heard:
            opening = 0.0 if self._has_words else self._around_line()
            seconds = max(self._owed, opening) * self._begun
            self._owed, self._begun = 0.0, True
        self._has_words = self._has_words or heard or bool(_WORD.search(phrase))
        if phrase.endswith("\n"):
            self._owed = max(self._owed, self._around_line() if self._has_words else PARAGRAPH)
            self._line, self._has_words = "", False
        return seconds

    def _around_line(self) -> float:
        return PARAGRAPH if _HEADING.match(self._line) else ITEM if _ITEM.match(self._line) else 0.0
