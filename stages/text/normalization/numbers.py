"""Digits as English words. The words themselves come from Unicode's CLDR rules."""

from functools import lru_cache

from unicode_rbnf import RbnfEngine

# Longer runs have no name that a listener could follow.
MAX_DIGITS = 18
_GROUPED = r"(?<!\d,)(?:\d{1,3}(?:,\d{3})++|\d\d?(?:,\d\d){1,4},\d{3})(?!\d)"  # by thousands, or as in India
# It may begin only where no number is under way.
NUMBER = rf"(?<!\d)(?:(?:{_GROUPED}|\d++)(?:\.\d++)?+|(?<![\w.)])\.\d++)"

_ENGINE = RbnfEngine.for_language("en")


@lru_cache(1024)
def _words(number: int, rules: str = "cardinal-verbose") -> str:
    """The verbose rules have the "and" of "one hundred and five", and commas that would be heard as pauses."""
    return _ENGINE.format_number(number, ruleset_names=[f"spellout-{rules}"]).text.replace(",", "")


def digits(run: str) -> str:
    return " ".join(_words(int(digit)) for digit in run if digit.isdecimal())


def cardinal(written: str | int, rules: str = "cardinal-verbose") -> str:
    run = str(written).replace(",", "")
    return digits(run) if len(run) > MAX_DIGITS else _words(int(run), rules)


def ordinal(written: str | int) -> str:
    return cardinal(written, "ordinal")


def year(written: str) -> str:
    return pair(written) if len(written) == 2 else _words(int(written), "numbering-year")


def pair(run: str) -> str:
    """Two digits, as in a year or on a clock."""
    return digits(run).replace("zero", "oh") if run[0] == "0" else cardinal(run)


def decimal(written: str) -> str:
    whole, _, part = written.partition(".")
    return " ".join(filter(None, [whole and cardinal(whole), part and f"point {digits(part)}"]))


def label(run: str) -> str:
    """Digits that name and do not count, as in a model or a house number."""
    if len(run) > 4 or (run[0] == "0" and len(run) > 1):
        return digits(run)
    if len(run) == 3 and run[1:] != "00":
        return f"{digits(run[0])} {pair(run[1:])}"
    return year(run) if len(run) == 4 else cardinal(run)


def fraction(top: str, bottom: str) -> str:
    if bottom.lstrip("0") in ("", "1") or len(bottom) > 4:
        return f"{cardinal(top)} over {cardinal(bottom)}"
    name = {"2": "half", "4": "quarter"}.get(bottom) or ordinal(bottom).removeprefix("one ")
    if top != "1":
        name = "halves" if name == "half" else name + "s"
    return f"{cardinal(top)} {name}"
