"""A phrase's phonemes, from piper-tts, which brings espeak-ng."""

import unicodedata
from functools import lru_cache

import regex
from piper import PiperVoice

_ACCENTED = regex.compile(r"\p{Latin}\p{M}*+(?<![a-zA-Z])")
_BASE_LETTER = regex.compile(r"LATIN .*?\b([A-Z])\b")
_SPELLED_OUT_PHONEMES = 16  # phonemes that one letter adds to a word, at least, if espeak says its code point


class Phonemizer:
    def __init__(self, voice: PiperVoice) -> None:
        self._voice = voice
        self._readable = lru_cache(4096)(self._readable_letter)

    def __call__(self, text: str) -> list[str]:
        text = _ACCENTED.sub(lambda letter: self._readable(letter[0]), text)
        phonemes: list[str] = []
        for sentence in self._voice.phonemize(text):  # espeak's own sentence breaks, as after "Dr.", are undone
            if sentence and phonemes and phonemes[-1] != " ":
                phonemes.append(" ")
            phonemes += sentence
        return phonemes

    def _readable_letter(self, letter: str) -> str:
        """Without its marks if espeak lacks it, since it would then spell the whole word. That differs by language."""
        if not (named := _BASE_LETTER.match(unicodedata.name(letter[0], ""))):
            return letter
        base = named[1] if letter.isupper() else named[1].lower()
        marked, plain = (sum(map(len, self._voice.phonemize(f"ba{form.lower()}ba"))) for form in (letter, base))
        return base if marked > plain + _SPELLED_OUT_PHONEMES else letter
