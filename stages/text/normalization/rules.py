"""A rule rewrites one written form as words.

Each pattern is bounded, or can begin only once in a run of the characters that it repeats, so its time is linear.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import regex

from stages.text.tables import alternatives

Match = Any  # `regex` has no annotations
Verbalizer = Callable[[Match], str | None]  # the spoken form of a match; None leaves it as it is written
Rewrite = Callable[[str], str]

LETTER_A = "eigh"  # espeak takes a lone "A" for the article
# After an abbreviation, only such a word shows that its dot also ends the sentence.
NEW_SENTENCE = rf"{alternatives('sentence_openers')}\b(?!\.)"
_SENTENCE_OVER = regex.compile(rf"""["'”’)]{{0,3}}\Z| {NEW_SENTENCE}""")


def rule(pattern: str) -> Callable[[Verbalizer], Rewrite]:
    """Makes a verbalizer into a function that rewrites every match of `pattern` in a text."""
    return lambda verbalize: partial(regex.compile(pattern).sub, partial(_replacement, verbalize))


def substitute(pattern: str, words: str) -> Rewrite:
    return rule(pattern)(lambda _: words)


def _replacement(verbalize: Verbalizer, match: Match) -> str:
    if (words := verbalize(match)) is None:
        return match[0]
    if match[0].endswith(".") and words[-1:].isalpha() and _SENTENCE_OVER.match(match.string, match.end()):
        words += "."
    # The words must not run into their neighbours, as they would in "5km".
    if words[:1].isalnum() and before(match)[-1:].isalnum():
        words = " " + words
    if words[-1:].isalnum() and after(match)[:1].isalnum():
        words += " "
    return words


def any_of(forms: Iterable[str]) -> str:
    """A pattern for the longest of `forms` that fits."""
    return "(?:" + "|".join(map(regex.escape, sorted(forms, key=len, reverse=True))) + ")"


def before(match: Match) -> str:
    return str(match.string[max(match.start() - 40, 0) : match.start()])


def after(match: Match) -> str:
    return str(match.string[match.end() : match.end() + 40])


def spell_out(letters: str) -> str:
    """Between hyphens espeak says "A" as a letter, and not as the article."""
    return LETTER_A if letters in ("a", "A") else "-".join(letters.upper())
