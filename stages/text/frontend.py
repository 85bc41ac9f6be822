"""The text frontend: a phrase's spoken form, the voices that speak it, and the pause before them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from stages.text.normalization import normalize
from stages.text.phrases import Phrase, speakable
from stages.text.scripts import by_voice

_WORD = re.compile(r"\s*+\S++(?:\s++\Z)?")


@dataclass(frozen=True)
class NormalizedPhrase:
    parts: list[tuple[str, str]]  # (voice, words)
    pause: float  # seconds
    word_ends: list[tuple[int, int]]  # for each written word: (characters spoken by its end, offset in the whole text)
    skipped: list[tuple[str, str]]  # (script, words) for which there is no voice


class TextFrontend:
    """Takes the phrases of one text, in order. `languages` has that of each voice."""

    def __init__(self, voice: str, languages: Mapping[str, str], normalized: bool) -> None:
        self._voice = voice
        self._languages = languages
        self._english = languages[voice] == "en"
        self._normalized = normalized and self._english
        self._pause = 0.0  # owed to the next words
        self._begun = False

    def process(self, phrase: Phrase) -> NormalizedPhrase:
        text = speakable(phrase, self._english, self._normalized)
        parts = []
        skipped = []
        rewritten = False
        for words, voice, script in by_voice(text, self._voice, self._languages):
            if voice is None:
                skipped.append((script, words))
                continue
            spoken = normalize(words) if self._normalized and voice == self._voice else words
            rewritten = rewritten or spoken != words
            parts.append((voice, spoken))
        self._pause = max(self._pause, phrase.pause)
        if not parts:
            return NormalizedPhrase([], 0, [], skipped)
        pause = self._pause if self._begun else 0
        self._pause = 0
        self._begun = True
        return NormalizedPhrase(parts, pause, _word_ends(phrase, rewritten), skipped)


def _word_ends(phrase: Phrase, rewritten: bool) -> list[tuple[int, int]]:
    """Words are placed in time by their share of the characters spoken, of which "$49.95" has many more than six."""
    ends = []
    spoken = 0
    for word in _WORD.finditer(phrase.text):
        spoken += len(normalize(word[0]) if rewritten and not word[0].strip().isalpha() else word[0])
        ends.append((spoken, phrase.ends[word.end() - 1]))
    return ends
