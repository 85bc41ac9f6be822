"""Where a cut would split a written form, or part it from the word that decides its reading."""

import regex

from stages.text.normalization.dates import MONTH, WEEKDAY
from stages.text.normalization.words import ABBREVIATED, NUMBERED

LOOKAHEAD = 12  # characters past a space that can decide it

_SIGN = r"[\p{N}\p{Sc}\p{Sm}%°^§№#]"
_BINDS_LEFT = rf"(?:{ABBREVIATED}\b|[IVXLCDM]{{1,10}}\b(?<!\bI)|I[.,;:!?)]|War\b)"
_SPACE_INSIDE = regex.compile(
    rf"(?<=(?:{_SIGN}\S{{0,3}}|\b(?:sq|cu|fl|{ABBREVIATED}|{NUMBERED})\."
    r"|\b(?:sq|cu|fl|War|Part|Chapter)| [*/x])(?<![,;]) )"
    rf"|(?<=\d [\p{{L}}.]{{1,8}} )(?=[-–] )|(?<![,;] )(?=[(+−–-]?{_SIGN}|[*/] |{_BINDS_LEFT})"
)
_UNDECIDED = regex.compile(r"(?:\p{Lu}\p{L}{0,4}|[IVXLCDM]{1,10}|[(+−–*/-])\Z")
_MARK_INSIDE = regex.compile(
    rf"(?<=(?:{MONTH}(?: \d\d?(?:st|nd|rd|th)?(?:[-–]\d\d?)?)?,"
    rf"|(?:{NUMBERED}|{WEEKDAY}|\d ?(?:ft|lbs?|hrs?)|\bRs)\.) )\d"
    rf"|(?<={WEEKDAY}[.,] )[JFMASOND\d]|(?<=\d—|\b(?:code|PIN|ZIP): )\d"
)
_RUN_BEFORE = regex.compile(r"(?r)[!-~\p{Sc}]*\Z")
_RUN_AFTER = regex.compile(r"[!-~\p{Sc}]")


def splits_at_mark(text: str, at: int) -> bool:
    """For a cut after punctuation, as in "July 4, 1776". Only the first character past it counts."""
    return bool(_MARK_INSIDE.match(text, at))


def splits_at_space(text: str, at: int, ended: bool) -> bool | None:
    """For a cut after a space, as in "8:05 pm". None if more text must come to tell."""
    if not ended and _UNDECIDED.match(text, at):
        return None
    return splits_at_mark(text, at) or bool(_SPACE_INSIDE.match(text, at))


def unspaced_cut(text: str, at: int) -> int:
    """`at`, or the start of the number or address that lies across it."""
    return int(_RUN_BEFORE.search(text, 0, at).start()) if _RUN_AFTER.match(text, at) else at
