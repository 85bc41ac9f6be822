"""LaTeX as the plain signs that a voice can read in its own language."""

import unicodedata
from html.entities import html5

import regex

from stages.text.tables import table

_SIGNS = table("latex")
_TYPOGRAPHY = r"boxed|text(?:bf|it|rm)?|math(?:bf|it|rm|bb|cal)|operatorname|displaystyle|left|right|[bB]igg?|q?quad"
COMMAND = regex.compile(rf"\\(?:[dt]?frac|{_TYPOGRAPHY}|{'|'.join(_SIGNS)}|pi)(?![a-zA-Z])")

_ARGUMENT = r"\s*+(\{(?:[^{}]++|(?1))*+\}|\w)"
_REWRITES = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\\\", ", "),
        (rf"\\(?:(?:begin|end|label|tag)\{{[^{{}}]*+\}}|(?:{_TYPOGRAPHY})(?![a-zA-Z])|[,;:! ])|(?<!\\)&|~", " "),
        (r"\^\{?\\circ\}?", "°"),
        (r"\{,\}", ","),
        (r"\\sqrt\[(\w+)\]\{([^{}]*+)\}", r"(\2)^(1/\1)"),
        (r"\\[dt]?frac(?:\{(\d+)\}\{(\d+)\}|(\d)(\d))", r" \1\3/\2\4 "),
        (r"(?<!\p{L}{2})-|-(?!\p{L}{2})", " − "),
        (r"(?<=\d)(?!(?:st|nd|rd|th)\b)(?=\p{L})|_", " "),  # or "2x" would be twice, and "5m" five million
        (r"(?<=\^)\{\s*", ""),
    ]
]
_NUMERATOR = regex.compile(rf"\\[dt]?frac(?!\{{\d+\}}\{{\d+\}}|\d\d){_ARGUMENT}")
_NAMED = regex.compile(r"\\([a-zA-Z]+)")
_DEPTH = 8  # of fractions within fractions


def plain(latex: str) -> str:
    for _ in range(_DEPTH):
        latex, fractions = _NUMERATOR.subn(r" \1 ÷ ", latex)
        if not fractions:
            break
    for pattern, replacement in _REWRITES:
        latex = pattern.sub(replacement, latex)
    latex = _NAMED.sub(lambda match: f" {_named(match[1])} ", latex)
    return " ".join(regex.sub(r"[{}]", " ", latex).replace("\\", "").split())


def _named(command: str) -> str:
    """HTML has the same names for Greek letters. Any other command, such as \\log, is read by its name."""
    letter = html5.get(f"{command};", " ")[0]
    return letter if unicodedata.name(letter, "").startswith("GREEK") else _SIGNS.get(command, command)
