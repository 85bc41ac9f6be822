"""A text that is still coming, as the words to be heard. Nothing here depends on how the text arrived."""

from array import array
from typing import Any

import regex
from markdown_it.rules_inline import StateInline

from stages.text import markup
from stages.text.markup import CELL, ITEM, Mark

MAX_MARK_LENGTH = 4000  # characters that a mark may take to close; one that takes more is text
_LOOKBEHIND = 160  # characters that are kept of what has been read; no pattern that ends a hidden part is longer

_MARK = regex.compile("|".join([r"[\n|*_]", *(first.pattern for first, _, _ in markup.INLINE)]), regex.V1)
_BLANKS = str.maketrans("\r\0", "  ")  # the parser would rewrite these, and so shift the offsets
_DELIMITERS = regex.compile(r"\*++|_++|\|")
_OPERAND = regex.compile(r"[\p{Latin}\p{Greek}\d)]")


class Prose:
    """Offsets count the characters that `read` has returned, unless they are called written."""

    def __init__(self) -> None:
        self.warnings: dict[str, None] = {}
        self.pauses: dict[int, float] = {}  # the seconds of silence that the layout asks for before an offset
        self.finished = False
        self._written = array("q", [0])  # the written offset of each offset
        self._text = ""  # as written, from a little before `_at`
        self._at = 0  # the next character of `_text` to read
        self._dropped = 0  # written characters before `_text`
        self._arrived: list[str] = []  # pushed, and not yet joined to `_text`
        self._ended = False
        self._output: list[str] = []
        self._last = "\n"  # the last character of the output
        self._begun = False
        self._starts_line = True
        self._line_pause = 0.0
        self._in_row = self._in_table = False
        self._emphases = 0  # that are open
        self._hiding: Mark | None = None  # the mark just read, until it is known where what it hides ends
        self._searched = 0  # characters after that mark in which no such end begins

    def push(self, text: str) -> None:
        self._arrived.append(text.translate(_BLANKS))

    def written(self, offset: int) -> int:
        """How much of the text as it was written has been read at `offset`."""
        return self._written[offset]

    def read(self, ended: bool, wanted: int) -> str:
        """More of the words: about `wanted` characters, or all that the text so far decides."""
        if self._arrived:
            dropped = max(self._at - _LOOKBEHIND, 0)
            self._text = "".join([self._text[dropped:], *self._arrived])
            self._arrived = []
            self._at -= dropped
            self._dropped += dropped
        self._ended = ended
        enough = len(self._written) + wanted
        while len(self._written) < enough and self._unread() and self._advance():
            pass
        if ended and not self._unread() and not self.finished:
            self.finished = True
            if self._written[-1] < self._dropped + self._at:  # so that closing marks count as read
                self._break(0)
        spoken = "".join(self._output)
        self._output = []
        return spoken

    def _unread(self) -> bool:
        return self._at < len(self._text) or self._hiding is not None

    def _advance(self) -> bool:
        """False if more text must come first."""
        if self._hiding:
            return self._skip_hidden(self._hiding)
        if not self._begun:
            return self._read_front_matter()
        if self._starts_line:
            return self._read_line_marks()
        mark = _MARK.search(self._text, self._at, self._at + MAX_MARK_LENGTH)
        if not mark or mark.start() > self._at:
            self._copy(mark.start() if mark else min(len(self._text), self._at + MAX_MARK_LENGTH))
        elif mark[0] == "\n":
            self._copy(self._at + 1)
            self._break(self._line_pause)
            self._starts_line = True
        elif mark[0] in "|*_":
            return self._read_delimiters()
        else:
            return self._read_inline()
        return True

    def _extent(self, pattern: Any, skip: int = 0) -> tuple[str, str] | None:
        """The text that `pattern` spans, and the character after it. None if that has not come."""
        end = pattern.match(self._text, self._at + skip, self._at + MAX_MARK_LENGTH).end()
        if end == len(self._text) and not self._ended:
            return None
        return self._text[self._at : end], self._text[end : end + 1] or "\n"

    def _before(self) -> str:
        return self._text[max(self._at - _LOOKBEHIND, 0) : self._at]

    def _skip_hidden(self, mark: Mark) -> bool:
        closer = regex.search(mark.hides_until, self._text, pos=self._at + self._searched)
        end = closer.end() if closer else len(self._text)
        if end == len(self._text) and not self._ended:
            self._searched = max(end - self._at - _LOOKBEHIND, 0)
            return False
        self._hiding = None
        self._searched = 0
        closed = closer and closer.lastgroup != "again"
        if not closed and mark.unclosed is not None:
            self._take(Mark(0, mark.unclosed))
            return True
        self._at = end
        if mark.warning:
            self.warnings[mark.warning] = None
        return True

    def _read_front_matter(self) -> bool:
        if extent := self._extent(markup.FRONT_MATTER):
            self._take(markup.front_matter(extent[0]))
            self._begun = True
        return self._begun

    def _read_line_marks(self) -> bool:
        if not (extent := self._extent(markup.LINE_MARKS)):
            return False
        mark = markup.line_marks(*extent)
        self._take(mark)
        self._starts_line = False
        self._line_pause = mark.pause
        is_blank = not "".join(extent).strip()
        self._in_table = mark.opens_table or (self._in_table and not is_blank)
        self._in_row = self._in_table or self._text.startswith("|", self._at)
        if mark.pause:
            self._emphases = 0
        return True

    def _read_inline(self) -> bool:
        rest, read = next((rest, read) for first, rest, read in markup.INLINE if first.match(self._text, self._at))
        if not (extent := self._extent(rest, skip=1)):
            return False
        self._take(read(self._before(), *extent) or Mark(1, extent[0][0]))
        return True

    def _read_delimiters(self) -> bool:
        """Emphasis is told by its opening marks alone, since its words cannot wait for the closing ones."""
        if not (extent := self._extent(_DELIMITERS)):
            return False
        run, following = extent
        last = self._before()[-1:] or "\n"
        if run == "|":
            is_edge = self._in_row or (last.isspace() and following.isspace())
            if is_edge:
                self._line_pause = max(self._line_pause, ITEM)
            self._take(Mark(1, pause=CELL) if is_edge else Mark(1, run))
            return True
        flanks = StateInline(last + run + following, markup.PARSER, {}, []).scanDelims(1, run[0] == "*")
        closes = flanks.can_close and self._emphases > 0
        opens = flanks.can_open and not closes and not _OPERAND.match(last)  # 2*3, (a+b)*c
        if opens:
            self._emphases += len(run)
        elif closes:
            self._emphases = max(self._emphases - len(run), 0)
        self._take(Mark(len(run), "" if opens or closes else run))
        return True

    def _take(self, mark: Mark) -> None:
        start = self._dropped + self._at
        self._at += mark.length
        if mark.pause:
            self._break(mark.pause)
        if mark.spoken:
            self._emit(mark.spoken, start, [self._dropped + self._at] * len(mark.spoken))
        if mark.hides_until:
            self._hiding = mark

    def _copy(self, end: int) -> None:
        start = self._dropped + self._at
        self._emit(self._text[self._at : end], start, list(range(start + 1, self._dropped + end + 1)))
        self._at = end

    def _emit(self, words: str, start: int, ends: list[int]) -> None:
        if self._last.isdigit() and words[0].isdigit() and self._written[-1] < start:  # a mark lay between two numbers
            words = f" {words}"
            ends = [start, *ends]
        self._output.append(words)
        self._written.extend(ends)
        self._last = words[-1]

    def _break(self, pause: float) -> None:
        if self._last != "\n":
            self._emit("\n", 0, [self._dropped + self._at])
        if pause:
            offset = len(self._written) - 1
            self.pauses[offset] = max(pause, self.pauses.get(offset, 0))
