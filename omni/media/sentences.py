"""Where a text that is still coming may be cut, so that each part can be spoken by itself."""

from collections.abc import Iterator
from typing import NamedTuple

import regex

MAX_PART = 400  # characters; a text with no mark is cut at a space

_ABBREVIATION = regex.compile(
    r"(?:^|[^\w.'’])(?:"
    r"(?i:mr|mrs|ms|dr|prof|sr|jr|st|mt|vs|fig|approx|dept|capt|lt|sgt|rev|gov|sen|hon|vol|inc|ltd|corp|ave|blvd|cf)"
    r"|Gen|Col|Rep|Co|Ft|Rd|Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec|Ph\.D"
    r"|\p{Lu}|(?:\p{L}\.)+\p{L}"  # an initial; e.g, U.S, a.m
    r")$"
)
_NUMBERED = regex.compile(r"(?i)(?:^|[\s(])(?:no|pp?|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec)\Z")
_LIST_NUMBER = regex.compile(r"(?:^|\n)[\s>#*_]*\d{1,3}$")
# A mark with its closing quotes or emphasis, then the start of the next word: only that shows it is no decimal point.
_BREAK = regex.compile(
    r"""(?P<mark>[.!?…]+|[,;:])["'”’)\]*_`]*[^\S\n]+(?=(?P<next>\S))|(?P<mark>—) ?(?=\w)|(?P<hard>[\n。！？；])"""
)
_WIDE_CLAUSE = regex.compile("[，：]")


class Break(NamedTuple):
    start: int  # of its mark
    end: int  # where the next part begins
    ends_sentence: bool  # or only a clause


def sentence_breaks(text: str) -> Iterator[Break]:
    """In order. None depends on the text past the first character of the word after it."""
    for found in _BREAK.finditer(text):
        clause = not found["hard"] and found["mark"] in ",;:—"
        if found["hard"] or clause or _ends_sentence(text[: found.start()], found["mark"], found["next"]):
            yield Break(found.start(), found.end(), not clause)


def first_part(text: str, clauses: bool = False) -> int:
    """The length of the first sentence or clause, or 0 if it has not ended. It never depends on later text."""
    head = text[: MAX_PART + 1]
    end = next((found.end for found in sentence_breaks(head) if clauses or found.ends_sentence), 0)
    if clauses and (wide := _WIDE_CLAUSE.search(head, 0, end or len(head))):
        return int(wide.end())
    if end or len(text) <= MAX_PART:
        return end
    space = text.rfind(" ", 0, MAX_PART)
    return space + 1 if space >= 0 else MAX_PART


def _ends_sentence(before: str, mark: str, following: str) -> bool:
    if following.islower():
        return False
    if mark != ".":
        return True
    numbered = following.isdigit() and bool(_NUMBERED.search(before[-5:]))
    return not (numbered or _ABBREVIATION.search(before) or _LIST_NUMBER.search(before))
