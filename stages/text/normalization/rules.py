"""A rule rewrites one written form as words.

Each pattern is bounded, or can begin only once in a run of the characters that it repeats, so its time is linear.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import regex

Match = Any  # `regex` has no annotations
Verbalizer = Callable[[Match], str | None]  # None leaves the text as it is

LETTER_A = "eigh"  # espeak takes a lone "A" for the article
# After an abbreviation, only such a word shows that its dot also ends the sentence.
NEW_SENTENCE = (
    r"(?:The|Then|There|They|This|That|These|Those|He|She|It|We|You|I|A|An|And|But|So|In|On|At|If|When|What|How|Why"
    r"|Please|Our|My|Your|His|Her|Their|After|Turn|Call|Go|Take)\b(?!\.)"
)
_SENTENCE_OVER = regex.compile(rf"""["'”’)]{{0,3}}\Z| {NEW_SENTENCE}""")


@dataclass(frozen=True)
class Rule:
    pattern: Any
    verbalize: Verbalizer

    def apply(self, text: str) -> str:
        return str(self.pattern.sub(self._replace, text))

    def _replace(self, match: Match) -> str:
        if (words := self.verbalize(match)) is None:
            return str(match[0])
        text = match.string
        (start, end) = match.span()
        if match[0].endswith(".") and words[-1:].isalpha() and _SENTENCE_OVER.match(text, end):
            words += "."
        touch = (text[max(start - 1, 0) : start] + words[:1], words[-1:] + text[end : end + 1])
        left, right = (" " * (len(pair) == 2 and pair.isalnum()) for pair in touch)
        return left + words + right


def rule(pattern: str) -> Callable[[Verbalizer], Rule]:
    return lambda verbalize: Rule(regex.compile(pattern), verbalize)


def substitute(pattern: str, words: str) -> Rule:
    return rule(pattern)(lambda _: words)


def table(entries: str) -> dict[str, str]:
    """From "written=said, written=said", in which forms that are said alike may share an entry, between spaces."""
    pairs = (entry.strip().rsplit("=", 1) for entry in entries.split(","))
    return {form: spoken for forms, spoken in pairs for form in forms.split()}


def any_of(forms: Any) -> str:
    """A pattern for the longest of `forms` that fits."""
    return "(?:" + "|".join(map(regex.escape, sorted(forms, key=len, reverse=True))) + ")"


def before(match: Match) -> str:
    return str(match.string[max(match.start() - 40, 0) : match.start()])


def after(match: Match) -> str:
    return str(match.string[match.end() : match.end() + 40])


def spell_out(letters: str) -> str:
    """Between hyphens espeak says "A" as a letter, and not as the article."""
    return LETTER_A if letters in ("a", "A") else "-".join(letters.upper())
