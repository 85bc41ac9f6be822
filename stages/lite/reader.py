"""All that is decided about a phrase before its phonemes: the words, who says them, and the pause before them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from stages.lite.phrases import Phrase, speakable
from stages.lite.spoken.english import normalize
from stages.lite.spoken.pauses import Pauses
from stages.lite.spoken.scripts import by_voice

_WORD = re.compile(r"\s*+\S++(?:\s++\Z)?")

# Within a sentence the mark is only mentioned.
_THOUGHT = re.compile(r"(?m)^\s*+<think>(?s:.*?)(?:</think>|(?P<open>\Z))")


@dataclass(frozen=True)
class Reading:
    parts: list[tuple[str, str]]  # (voice, words)
    pause: float  # seconds
    word_ends: list[tuple[int, int]]  # for each written word: (characters said by its end, offset in the whole text)
    warnings: list[str]


class Reader:
    """Reads the phrases of one text, in order. `languages` has that of each voice."""

    def __init__(self, voice: str, languages: Mapping[str, str], normalized: bool) -> None:
        self._voice, self._languages = voice, languages
        self._english = languages[voice] == "en"
        self._normalized = normalized and self._english
        self._pauses = Pauses()
        self._thinking = False

    def read(self, phrase: Phrase) -> Reading:
        given, phrase = phrase, self._without_thinking(phrase)
        text = speakable(phrase, self._english, self._normalized)
        parts, warnings, rewritten = [], ["a <think> block was not spoken"] * (phrase != given), False
        for words, voice, script in by_voice(text, self._voice, self._languages) if text else ():
            if voice is None:
                warnings.append(f"text in {script} script was not spoken: no voice of its language is configured")
                continue
            said = normalize(words) if self._normalized and voice == self._voice else words
            rewritten = rewritten or said != words
            parts.append((voice, said))
        pause = self._pauses.read(phrase.text, bool(parts))
        return Reading(parts, pause, _word_ends(phrase, rewritten) if parts else [], warnings)

    def _without_thinking(self, phrase: Phrase) -> Phrase:
        """The engine's thinkers take it out themselves, but a given text may have it. Blanks keep the offsets."""

        def blank(found: re.Match[str]) -> str:
            self._thinking = found["open"] is not None
            return " " * len(found[0])

        opened = "<think>" * self._thinking
        return replace(phrase, text=_THOUGHT.sub(blank, opened + phrase.text)[len(opened) :])


def _word_ends(phrase: Phrase, rewritten: bool) -> list[tuple[int, int]]:
    """Words are placed in time by their share of the characters said, of which "$49.95" has many more than six."""
    ends, said = [], 0
    for word in _WORD.finditer(phrase.text):
        said += len(normalize(word[0]) if rewritten and not word[0].strip().isalpha() else word[0])
        ends.append((said, phrase.start + word.end()))
    return ends
