"""Share a text among voices by its scripts. A voice would spell one that is not its own, or name each letter."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import regex

# The likelier language comes first. Latin is missing, since it tells no language and every voice can read it.
_LANGUAGES = {
    script: languages.split()
    for script, languages in {
        "Han": "zh cmn yue hak ja", "Hiragana": "ja", "Katakana": "ja", "Hangul": "ko", "Bopomofo": "zh cmn",
        "Cyrillic": "ru uk bg sr kk mk be ky mn tt ba cv nog", "Greek": "el grc", "Arabic": "ar fa ur ps sd ug ku",
        "Hebrew": "he yi", "Devanagari": "hi ne mr kok", "Bengali": "bn as bpy", "Gujarati": "gu", "Gurmukhi": "pa",
        "Tamil": "ta", "Telugu": "te", "Kannada": "kn", "Malayalam": "ml", "Oriya": "or", "Sinhala": "si", "Thai": "th",
        "Lao": "lo", "Khmer": "km", "Myanmar": "my shn", "Tibetan": "bo", "Georgian": "ka", "Armenian": "hy hyw",
        "Ethiopic": "am ti", "Cherokee": "chr",
    }.items()
}  # fmt: skip
# Letters that give away a language among those of one script, each with the languages that use it.
_DISTINCTIVE_LETTERS = [
    (regex.compile(f"(?i)[{letters}]"), languages.split())
    for letters, languages in [
        (r"\p{Hiragana}\p{Katakana}", "ja"),
        (r"\p{Hangul}", "ko"),
        ("әғқңұһ", "kk ky tt ba"),
        ("ў", "be"),
        ("їєґі", "uk be kk"),
        ("ђћџљњј", "sr mk"),
        ("ыэё", "ru be kk ky mn tt ba cv nog"),
        ("ٹڈڑںے", "ur"),
        ("پچژگکی", "fa ur ps sd ug ku"),
    ]
]
_SCRIPT = regex.compile("|".join(rf"(?P<{script}>\p{{{script}}})" for script in _LANGUAGES))
_EAST_ASIAN = {"Han", "Hiragana", "Katakana", "Hangul", "Bopomofo"}  # mixed within one sentence
_LETTERS = regex.compile(r"(?V1)[\p{L}--\p{Common}][\p{M}ー]*+")
_LATIN = regex.compile(r"\p{Latin}")
_CLOSING = regex.compile(r"[\p{Po}\p{Pe}\p{Pf}]*+")
_WORD = regex.compile(r"[\p{L}\p{N}]")


class ScriptRun(NamedTuple):
    text: str
    voice: str | None  # None if no voice can read it
    script: str


def by_voice(text: str, voice: str, languages: Mapping[str, str]) -> list[ScriptRun]:
    """`text` in order. `languages` has that of each voice, and `voice` reads all that it can."""
    if text.isascii() or not languages[voice]:
        return [ScriptRun(text, voice, "")]
    runs = [run for run in _runs(text) if not _is_symbol(text, *run)]
    if len(runs) == 1 and runs[0][2] != "Latin":  # its numbers are in that language too
        runs = [(0, len(text), runs[0][2])]
    parts = []
    done = 0
    for start, stop, script in runs:
        if script != "Latin" and (reader := _voice_for(text[start:stop], script, voice, languages)) != voice:
            stop = _CLOSING.match(text, stop).end()
            parts += [ScriptRun(text[done:start], voice, ""), ScriptRun(text[start:stop], reader, script)]
            done = stop
    parts.append(ScriptRun(text[done:], voice, ""))
    return [part._replace(text=part.text.strip()) for part in parts if _WORD.search(part.text)]


def language_for(text: str, script: str) -> str | None:
    """The likeliest language of a run of one script."""
    return next(iter(_likely_languages(text, script)), None)


def _runs(text: str) -> Iterator[tuple[int, int, str]]:
    """From the first letter of a script to its last, with whatever lies between its letters."""
    start = 0
    stop = 0
    current = ""
    for letter in _LETTERS.finditer(text):
        match = _SCRIPT.match(letter[0])
        script = match.lastgroup if match else "Latin" if _LATIN.match(letter[0]) else "unknown"
        if script != current and not {script, current} <= _EAST_ASIAN:
            if current:
                yield start, stop, current
            start = letter.start()
            current = script
        stop = letter.end()
    if current:
        yield start, stop, current


def _is_symbol(text: str, start: int, stop: int, script: str) -> bool:
    """Greek letters that stand alone, as in "2π" or "λ, μ", which every voice names."""
    return script == "Greek" and not regex.search(r"\p{L}{3}|[άέήίόύώ]", text[start:stop])


def _likely_languages(run: str, script: str) -> list[str]:
    return next((each for letters, each in _DISTINCTIVE_LETTERS if letters.search(run)), _LANGUAGES.get(script, []))


def _voice_for(run: str, script: str, voice: str, languages: Mapping[str, str]) -> str | None:
    possible = _LANGUAGES.get(script, [])
    likely = _likely_languages(run, script)
    if languages[voice] in (*possible, *likely) and (script not in _EAST_ASIAN or languages[voice] in likely):
        return voice
    return next((name for wanted in likely for name, language in languages.items() if language == wanted), None)
