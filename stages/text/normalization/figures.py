"""Signs, ranges, and the numbers that no other form has claimed."""

import unicodedata

import regex

from stages.text.normalization import numbers
from stages.text.normalization.numbers import NUMBER
from stages.text.normalization.rules import LETTER_A, Match, after, before, rule, substitute
from stages.text.tables import table

_SCALES = table("number_scales")
_YEAR_CUE = regex.compile(
    r"(?i)\b(?:in|since|until|till|year|circa|during|early|late|mid|spring|summer|fall|winter|the"
    r"|after|before|by|between(?: \d{4} and)?)[ -]\Z"
)
_COUNTED = regex.compile(
    r" (?:to \w+ (?:hundred|thousand)|people|men|women|children|feet|thousand|million|billion"
    r"|plus|minus|times|equals|divided"
    r"|(?!(?:was|has|is|as|his|its|this|does|thus|plus|unless|across|towards|marks|seems|looks)\b)\p{Ll}{2,20}s)\b"
)
_SPAN = regex.compile(r" (?:second|minute|hour|day|week|month|year|mile|step|point|vote)s\b")  # "after 1500 years"
_SUM_CUE = regex.compile(r"\b(?:plus|minus|times|equals|by the|number|than) \Z")


@rule(r"[¼-¾⅐-⅞]")
def _vulgar(match: Match) -> str:
    return unicodedata.normalize("NFKC", match[0]).replace("⁄", "/")


@rule(r"(?![0-9])\p{Nd}++")
def _other_digits(match: Match) -> str:
    return "".join(str(unicodedata.decimal(digit, "")) for digit in match[0])


@rule(
    rf"(?P<base>{NUMBER})[eE](?P<sign>[-+−]?)(?P<power>\d{{1,3}})(?<!\w{{8}})(?!\w)(?<=(?<!\w)[\d.]{{1,20}}[eE].{{1,4}})"
)
def _scientific(match: Match) -> str:
    sign = "minus " if match["sign"] in ("-", "−") else ""
    return f"{numbers.decimal(match['base'])} times ten to the power of {sign}{numbers.cardinal(match['power'])}"


@rule(r"(?<=\d(?:%|°[CF]?|st|nd|rd|th|s|k)?)(?P<space> ?)[-–—](?P=space)(?=\p{Sc}?\.?\d)")
def _dash(match: Match) -> str | None:
    if regex.match(r"[\d. +×/-]{1,30}=", after(match)) or regex.search(r"= ?[\d. +×/-]{1,30}\Z", before(match)):
        return " minus "
    first = regex.search(r"[\p{L}\d.,-]*\Z", before(match))[0]
    second = regex.match(r"\d*/?", after(match))[0]
    if second.endswith("/") and first.isdecimal() and len(second) == 2:  # 1-1/2
        return " "
    if first[:1].isalpha():  # part of a name
        return None
    falling = first.isdecimal() and second.isdecimal() and len(first) < 4 and int(first) > int(second)
    return " minus " if match[0] == " - " and falling else " to "


@rule(rf"(?<!\w)(?P<number>{NUMBER})(?i:st|nd|rd|th)(?P<many>s?)\b")
def _ordinal(match: Match) -> str | None:
    return None if "." in match["number"] else numbers.ordinal(match["number"]) + match["many"]


@rule(rf"(?<!\w)(?P<number>{NUMBER})(?P<scale>k|M|bn|m(?= \p{{Ll}}))\b")
def _scaled(match: Match) -> str:
    return f"{numbers.decimal(match['number'])} {_SCALES[match['scale']]}"


@rule(r"(?<=\d)[aA]\b|\bA(?P<number>\d{1,9})(?!\.?\d)")
def _letter_a(match: Match) -> str:
    return f"{LETTER_A} {numbers.label(match['number'])}" if match["number"] else LETTER_A


@rule(NUMBER)
def _number(match: Match) -> str:
    run = match[0]
    left = before(match)
    right = after(match)
    if not run.isdecimal():
        return numbers.decimal(run)
    if left[-1:].isalpha() or (right[:1].isalpha() and len(run) == 4):
        return numbers.label(run)
    if (run[0] == "0" and len(run) > 1) or (len(run) > 7 and not run.endswith("000")):
        return numbers.digits(run)
    if len(run) == 4 and 1000 < int(run) < 2100:
        counts = _COUNTED.match(right) or _SUM_CUE.search(left)
        spans = _SPAN.match(right) and not left.lower().endswith("the ")
        if (_YEAR_CUE.search(left) and not spans) or not counts:
            return numbers.year(run)
    return numbers.cardinal(run)


CHARACTERS = [_other_digits, _vulgar]
SIGNS = [substitute(r"(?<![\w)%°.,-])[-−–](?=\p{Sc}?\.?\d)", "minus "), _scientific]
RANGES = [_dash]
NUMBERS = [_ordinal, _scaled, substitute(r"(?<=\d):(?=\d)", "to"), _letter_a, _number]
