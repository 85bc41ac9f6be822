"""Symbols that are said, and marks that are a pause."""

import unicodedata

from stages.text.normalization.rules import LETTER_A, Match, any_of, rule, swap, table

_SIGNS = table(
    "<= ≤ ≦=is less than or equal to, >= ≥ ≧=is greater than or equal to, != ≠=is not equal to, = ===equals,"
    "≈=is approximately, ± +/-=plus or minus, +=plus, −=minus, × ∗ ⋅ ∙=times, ÷ ∕=divided by, √=the square root of,"
    "∞=infinity, -> → => ⇒=to, & &&=and, @=at, %=percent, §=section, §§=sections, №=number, °=degrees"
)
_POWERS = table("2=squared, 3=cubed")
_OPERAND = rf"(?:\d|\b\p{{L}}|\b{LETTER_A}|\))"


@rule(r"(?<=[\w)])(?: ?\^ ?(?:(?P<power>[23])(?!\.?\d)|(?=[\w(−-]))|(?<![⁰¹²³⁴-⁹])(?P<raised>⁻?[⁰¹²³⁴-⁹]{1,4}))")
def _power(found: Match) -> str | None:
    if found["raised"] and found.string[max(found.start() - 3, 0) : found.start()].isalpha() and found.start() > 2:
        return None  # a footnote
    power = found["power"] or unicodedata.normalize("NFKC", found["raised"] or "")
    return _POWERS.get(power) or f"to the power of {power}"


@rule(
    r"(?<=[\w)])(?P<space> ?)(?P<sign>[<>])(?P=space)(?=[\w(\p{Sc}-])(?<!</?\w{1,20}>)(?!(?<=<)\w{1,20}>)"
    r"|(?<!\S)(?P<sign>[<>]) ?(?=\p{Sc}?\d)"
)
def _comparison(found: Match) -> str:
    verb = found["space"] is not None and not found.string.endswith((" is", " are", " be"), 0, found.start())
    return " is " * verb + (" less than " if found["sign"] == "<" else " greater than ")


@rule(any_of(_SIGNS))
def _sign(found: Match) -> str:
    return f" {_SIGNS[found[0]]} "


OPERATORS = [
    swap(r"\bA[#♯](?!\w)", f"{LETTER_A} sharp"),
    swap(r"(?<=\b[B-GJ])[#♯](?!\w)", "sharp"),
    swap(r"\b[aA](?=[+^²³]| ?[×÷=≤≥≠]| [-+/<>] | [<>!]=|[<>]\w)|(?<=[×÷+=] ?)[aA]\b(?! \p{L}{2})", LETTER_A),
    swap(r"(?<![\w.])\.NET\b", "dot net"),
    swap(r"(?<!\w)#(?=\d)", "number"),
    swap(r"(?<![\w~])~ ?(?=\p{Sc}?\d)", "about "),
    swap(r"(?<=\d) ?x ?(?=\d[\d. x]{0,20}=)", " times "),
    swap(r"(?<=\d['′\"″]?) x (?=\d)|(?<=\b[1-9]\d{0,4})x(?=\d)", " by "),
    swap(r"(?<=(?<![\w.])\d{1,4}(?:\.\d{1,2})?)x\b(?! ?[-+=^²³])", "times"),
    swap(rf"(?<={_OPERAND}) / (?=\d|\p{{L}}\b|\()", " divided by "),
    swap(r"(?<=(?<![\w'’])\d{0,4}[b-z]|\beigh) - (?=\d|[a-z]\b(?! \p{L}{2}))", " minus "),
    _comparison,
]
SIGNS = [_power, _sign]
MARKS = [
    # espeak makes no pause for an ellipsis within a sentence.
    swap(r"(?<=[\p{L}\p{N}]) ?(?:\.{3,}+|…|\. \. \.) ?(?=[\p{L}\p{N}])", ", "),
    swap(r"_", " "),
]
