"""Symbols that are spoken, and marks that are a pause."""

import unicodedata

from stages.text.normalization.rules import LETTER_A, Match, any_of, rule, substitute
from stages.text.tables import table

_SIGNS = table("signs")
_POWERS = {"2": "squared", "3": "cubed"}
_OPERAND = rf"(?:\d|\b\p{{L}}|\b{LETTER_A}|\))"


@rule(r"(?<=[\w)])(?: ?\^ ?(?:(?P<power>[23])(?!\.?\d)|(?=[\w(−-]))|(?<![⁰¹²³⁴-⁹])(?P<raised>⁻?[⁰¹²³⁴-⁹]{1,4}))")
def _power(match: Match) -> str | None:
    if match["raised"] and match.string[max(match.start() - 3, 0) : match.start()].isalpha() and match.start() > 2:
        return None  # a footnote
    power = match["power"] or unicodedata.normalize("NFKC", match["raised"] or "")
    return _POWERS.get(power) or f"to the power of {power}"


@rule(
    r"(?<=[\w)])(?P<space> ?)(?P<sign>[<>])(?P=space)(?=[\w(\p{Sc}-])(?<!</?\w{1,20}>)(?!(?<=<)\w{1,20}>)"
    r"|(?<!\S)(?P<sign>[<>]) ?(?=\p{Sc}?\d)"
)
def _comparison(match: Match) -> str:
    needs_verb = match["space"] is not None and not match.string.endswith((" is", " are", " be"), 0, match.start())
    relation = " less than " if match["sign"] == "<" else " greater than "
    return f" is {relation}" if needs_verb else relation


@rule(any_of(_SIGNS))
def _sign(match: Match) -> str:
    return f" {_SIGNS[match[0]]} "


OPERATORS = [
    substitute(r"\bA[#♯](?!\w)", f"{LETTER_A} sharp"),
    substitute(r"(?<=\b[B-GJ])[#♯](?!\w)", "sharp"),
    substitute(r"\b[aA](?=[+^²³]| ?[×÷=≤≥≠]| [-+/<>] | [<>!]=|[<>]\w)|(?<=[×÷+=] ?)[aA]\b(?! \p{L}{2})", LETTER_A),
    substitute(r"(?<![\w.])\.NET\b", "dot net"),
    substitute(r"(?<!\w)#(?=\d)", "number"),
    substitute(r"(?<![\w~])~ ?(?=\p{Sc}?\d)", "about "),
    substitute(r"(?<=\d) ?x ?(?=\d[\d. x]{0,20}=)", " times "),
    substitute(r"(?<=\d['′\"″]?) x (?=\d)|(?<=\b[1-9]\d{0,4})x(?=\d)", " by "),
    substitute(r"(?<=(?<![\w.])\d{1,4}(?:\.\d{1,2})?)x\b(?! ?[-+=^²³])", "times"),
    substitute(rf"(?<={_OPERAND}) / (?=\d|\p{{L}}\b|\()", " divided by "),
    substitute(r"(?<=(?<![\w'’])\d{0,4}[b-z]|\beigh) - (?=\d|[a-z]\b(?! \p{L}{2}))", " minus "),
    _comparison,
]
SIGNS = [_power, _sign]
MARKS = [
    # espeak makes no pause for an ellipsis within a sentence.
    substitute(r"(?<=[\p{L}\p{N}]) ?(?:\.{3,}+|…|\. \. \.) ?(?=[\p{L}\p{N}])", ", "),
    substitute(r"_", " "),
]
