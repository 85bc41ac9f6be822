"""Take a <think> block out of a reply as it comes, so that no part of it is shown as text or spoken."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace

from omni.engine.text.detokenizer import HeldText, Release, may_start

OPEN = "<think>"
CLOSE = "</think>"
RESPONSE = ("<response>", "</response>")  # that Granite 3 puts around what follows the block


@dataclass(frozen=True)
class Reasoning:
    text: str


class ReasoningSplitter:
    """The block's tokens are withheld, and so is one that is partly a mark. Blanks that follow a mark go with it."""

    def __init__(
        self, inside: bool, silent_marks: Mapping[int, str], only_first: bool = False, marks_response: bool = False
    ) -> None:
        """`inside` if the prompt has opened the block. `silent_marks` are tokens that decode to nothing.

        With `only_first`, a mark that comes after other text is text too.
        """
        self._only_first = only_first
        self._marks = deque([OPEN, CLOSE, *(RESPONSE if marks_response else ())])  # the first is awaited
        self._marks.rotate(-inside)
        self._after_mark = inside
        self._silent_marks = silent_marks
        self._held = HeldText()  # perhaps the start of a mark
        self._has_text = False

    @property
    def _inside(self) -> bool:
        return self._marks[0] == CLOSE

    def push(self, release: Release) -> list[Release | Reasoning]:
        silent = "".join(self._silent_marks.get(token, "") for token in release.tokens)
        self._held.releases.append(replace(release, text=release.text + silent))
        out: list[Release | Reasoning] = []
        while True:
            text = self._held.text
            mark = self._marks[0]
            if self._only_first and not self._inside and (self._has_text or not may_start(mark, text.lstrip())):
                return out + self.flush()
            at, found = self._held.find(mark)
            released, before = self._held.take(at)
            if found and before:
                released.append(Release([], before))
            out += [delta for each in released for delta in self._let_go(each)]
            if not found:
                return out
            rest = text[at + len(mark) :]
            self._held.releases = [Release([], rest)] if rest else []
            self._marks.rotate(-1)
            self._after_mark = True

    def flush(self) -> list[Release | Reasoning]:
        return [delta for release in self._held.take_all() for delta in self._let_go(release)]

    def _let_go(self, release: Release) -> list[Release | Reasoning]:
        if self._after_mark and (self._inside or not self._has_text):  # within the text, a blank still parts two words
            release = replace(release, text=release.text.lstrip())
            if not release.text:
                return []
            self._after_mark = False
        if self._inside:
            return [Reasoning(release.text)] if release.text else []
        self._has_text |= bool(release.text.strip())
        return [release]
