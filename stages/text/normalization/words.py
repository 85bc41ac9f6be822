"""Abbreviations and Roman numerals, whose reading depends on the words around them."""

from itertools import pairwise

import regex

from stages.text.normalization import numbers
from stages.text.normalization.rules import NEW_SENTENCE, Match, after, any_of, before, rule, substitute
from stages.text.tables import alternatives, table

_TITLES = table("titles")
_STREETS = table("streets")
_NUMBERED = table("numbered")
_ALWAYS = table("abbreviations")
_COMPASS = table("compass")
ABBREVIATED = any_of([*_TITLES, *_STREETS, "Jr", "Sr", "Inc", "Ltd", "Corp", "Co"])
STREET = rf"(?:{any_of([*_STREETS, *_STREETS.values()])}|Way|st)\b"
NUMBERED = rf"\b(?i:{any_of(_NUMBERED)})"
_NAME_FOLLOWS = regex.compile(rf" (?!{NEW_SENTENCE})\p{{Lu}}")
_NAME_PRECEDES = regex.compile(r"(?:\b\p{Lu}\p{L}*|\d(?:st|nd|rd|th)) \Z")
_ADDRESS_PRECEDES = regex.compile(r"\d (?:\p{Lu}\p{L}+ +){1,4}\Z|\d(?:st|nd|rd|th) \Z")

_ROMAN = (
    r"(?=[IVXLCM])M{0,3}(?:CM|CD|D?C{0,3})(?:XC|XL|L?X{0,3})(?:IX|IV|V?I{0,3})(?<=[IVXLCDM])(?!\w|-\p{L}|\.\p{L}|&)"
)
_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100, "D": 500, "M": 1000}
_COUNTED = regex.compile(rf"(?i)\b{alternatives('numbered_by_roman')} \Z")
_RULER = regex.compile(
    rf"\b(?P<title>{alternatives('ruler_titles')} (?:\p{{Lu}}\p{{L}}+ ){{1,2}})\Z"
    rf"|\b{alternatives('ruler_names')} (?P<surname>\p{{Lu}}\p{{Ll}}+ )?\Z"
)
# What cannot follow the pronoun.
_NOT_A_VERB = regex.compile(r"""[.,;:!?)"”]|['’]s\b| (?:of|and|in|is|has|reigned|ruled|died|covers|begins|[-–—(])|\Z""")
_CAPITALISED = regex.compile(r"\b(?!(?:The|An?|His|Her|My|Your|This|That|Size|President) )\p{Lu}\p{Ll}+ \Z")


@rule(rf"\b(?P<word>{any_of({*_TITLES, *_STREETS})})\b(?!['’-])\.?")
def _title_or_street(match: Match) -> str | None:
    word = match["word"]
    left = before(match)
    titled = word in _TITLES and _NAME_FOLLOWS.match(after(match))
    if word in _STREETS and (_ADDRESS_PRECEDES.search(left) or (_NAME_PRECEDES.search(left) and not titled)):
        return _STREETS[word]
    if word in ("Mr", "Mrs", "Dr", "Prof") or (titled and (match[0].endswith(".") or word in ("St", "Mt", "Ms"))):
        return _TITLES[word]
    return None


@rule(rf"(?<![\w.])(?P<word>{NUMBERED})\.(?= ?\d)(?<!\d (?!ext)\w+\.)")
def _numbered(match: Match) -> str | None:
    if match["word"] == "no" and regex.search(r"\b(?:answer (?:is|was)|said|says?|or|voted) \Z", before(match)):
        return None
    return _NUMBERED.get(match["word"].lower())


@rule(rf"(?<![\w./]){any_of(_ALWAYS)}(?![\w/])")
def _always(match: Match) -> str:
    # What these lead up to is no new sentence, whatever its first word.
    leads_on = match[0].lower().startswith(("e.g", "i.e", "vs", "cf"))
    return _ALWAYS[match[0]] + (" " if leads_on else "")


@rule(
    rf"(?<=\d )(?P<point>{any_of(_COMPASS)})\.?"
    rf"(?= (?:\p{{Lu}}\p{{L}}{{1,20}} |\d{{1,3}}(?:st|nd|rd|th) ){{1,3}}{STREET})"
)
def _compass(match: Match) -> str:
    return _COMPASS[match["point"]] + " "


def _value(numeral: str) -> int:
    values = [_VALUES[letter] for letter in numeral]
    return sum(-value if value < following else value for value, following in pairwise([*values, 0]))


@rule(rf"(?<![\w.&-]){_ROMAN}")
def _roman(match: Match) -> str | None:
    numeral = match[0]
    left = before(match)
    right = after(match)
    value = _value(numeral)
    pronoun = numeral == "I" and not _NOT_A_VERB.match(right)
    if numeral == "I" and regex.match(r"['’](?!s\b)", right):
        return None
    if left.lower().endswith("world war "):
        return numbers.cardinal(value)
    if (counted := _COUNTED.search(left)) and numeral not in ("C", "L", "M", "MD", "CD", "CV"):
        doubtful = numeral == "I" and counted[0].islower() and not counted[0].startswith(("type", "phase", "stage"))
        opens = counted[0][0].isupper() and not counted[0].startswith(("War", "Mark"))
        return None if doubtful or (pronoun and not opens) else numbers.cardinal(value)
    if (ruler := _RULER.search(left)) and value < 30:
        initial = len(numeral) == 1 and regex.match(rf"\. (?!{NEW_SENTENCE})\p{{Lu}}", right) and not ruler["title"]
        if initial or (len(numeral) == 1 and ruler["surname"]) or (pronoun and not ruler["title"] and ruler.start()):
            return None
        return f"the {numbers.ordinal(value)}"
    is_word = numeral in ("IV", "VI", "XI", "XX", "XXX") and not _CAPITALISED.search(left)
    return None if len(numeral) == 1 or numeral.strip("IVX") or is_word else numbers.cardinal(value)


ABBREVIATIONS = [_always, _numbered, _compass, _title_or_street, substitute(r"\bet al\.", "and others")]
NUMERALS = [_roman]
