"""Share a text among voices by its scripts. A voice would spell one that is not its own, or name each letter."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import regex

from stages.text.tables import table

_LANGUAGES = table("script_languages")
_DISTINCTIVE = {regex.compile(f"(?i)[{letters}]"): codes for letters, codes in table("distinctive_letters").items()}
_SCRIPT = regex.compile("|".join(rf"(?P<{script}>\p{{{script}}})" for script in [*_LANGUAGES, "Latin"]))
_EAST_ASIAN = {"Han", "Hiragana", "Katakana", "Hangul", "Bopomofo"}  # mixed within one sentence
_LETTERS = regex.compile(r"(?V1)[\p{L}--\p{Common}][\p{M}ー]*+")
_CLOSING = regex.compile(r"[\p{Po}\p{Pe}\p{Pf}]*+")
_WORD = regex.compile(r"[\p{L}\p{N}]")


class ScriptRun(NamedTuple):
    text: str
    voice: str | None  # None if no voice can read it
    script: str


def by_voice(text: str, voice: str, languages: Mapping[str, str]) -> list[ScriptRun]:
    """`text` in order. `languages` has that of each voice, and `voice` reads all that it can."""
    if text.isascii() or not languages[voice]:
        return [ScriptRun(text, voice, "")] if text else []
    runs = [run for run in _runs(text) if not _is_symbol(text, *run)]
    if len(runs) == 1 and runs[0][2] != "Latin":  # its numbers are in that language too
        runs = [(0, len(text), runs[0][2])]
    parts = []
    done = 0
    for start, stop, script in runs:
        if script != "Latin" and (other := _voice_for(text[start:stop], script, voice, languages)) != voice:
            stop = _CLOSING.match(text, stop).end()
            parts += [ScriptRun(text[done:start], voice, ""), ScriptRun(text[start:stop], other, script)]
            done = stop
    parts.append(ScriptRun(text[done:], voice, ""))
    return [part._replace(text=part.text.strip()) for part in parts if _WORD.search(part.text)]


def likely_languages(run: str, script: str) -> list[str]:
    """For a run of one script, the likeliest first."""
    for letters, codes in _DISTINCTIVE.items():
        if letters.search(run):
            return codes.split()
    return _LANGUAGES.get(script, "").split()


def _runs(text: str) -> Iterator[tuple[int, int, str]]:
    """From the first letter of a script to its last, with whatever lies between its letters."""
    start = 0
    stop = 0
    current = ""
    for letter in _LETTERS.finditer(text):
        match = _SCRIPT.match(letter[0])
        script = match.lastgroup if match else "unknown"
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


def _voice_for(run: str, script: str, voice: str, languages: Mapping[str, str]) -> str | None:
    possible = _LANGUAGES.get(script, "").split()
    likely = likely_languages(run, script)
    if languages[voice] in (*possible, *likely) and (script not in _EAST_ASIAN or languages[voice] in likely):
        return voice
    return next((name for wanted in likely for name, language in languages.items() if language == wanted), None)
