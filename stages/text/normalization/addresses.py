"""Links, mail addresses, file names, versions, telephone numbers and other codes: spoken in groups."""

import regex

from stages.text.normalization import numbers
from stages.text.normalization.rules import Match, before, rule, spell_out, substitute
from stages.text.normalization.words import STREET
from stages.text.tables import alternatives, table

_DOMAINS = alternatives("top_level_domains")
_FILES = alternatives("file_extensions")
_READ_AS_WORDS = {"com", "org", "net", "gov", "mil", "int", "biz", "co", "dev", "app", "me", "zip", "doc", "gif", "wav"}
_MARKS = table("address_marks")
_HOST = r"[\p{L}\d][\p{L}\d-]{0,62}+(?:\.[\p{L}\d][\p{L}\d-]{0,62}+){0,8}+"
_PATH = r"""(?::\d{1,5})?(?:[/?#](?:\S*[^\s.,;:!?)>"'”’])|/)?"""
_PIECE = regex.compile(r"\p{L}+|\d+|.")
_VOWEL = regex.compile(r"(?i)[aeiouy]|[^a-z]")


def _name(match: Match) -> str:
    """A host, a mail address or a file name. A link's scheme and path are not spoken."""
    pieces = _PIECE.findall(match["name"])
    words = []
    for at, piece in enumerate(pieces, 1):
        ending = at == len(pieces) and len(piece) <= 3 and piece.lower() not in _READ_AS_WORDS
        if piece.isdecimal():
            words.append(numbers.digits(piece))
        elif piece.isalpha() and (ending or len(piece) == 1 or not _VOWEL.search(piece)):
            words.append(spell_out(piece))
        else:
            words.append(_MARKS.get(piece, piece))
    return " ".join(words)


@rule(r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)")
def _network(match: Match) -> str:
    return " dot ".join(map(numbers.digits, match[0].split(".")))


@rule(
    r"(?<![\w.])(?:(?P<v>[vV])(?P<parts>\d{1,9}(?:\.\d{1,9}){0,5})|(?P<parts>\d{1,9}(?:\.\d{1,9}){2,5})"
    r"|(?<=\b(?i:version|python|release|section|ios|macos) )(?P<parts>\d{1,4}\.\d{1,3}))(?!\.?\d)"
)
def _version(match: Match) -> str | None:
    if match["v"] == "V" and "." not in match[0]:  # an engine, or a rocket
        return None
    parts = (numbers.digits(part) if part[0] == "0" else numbers.cardinal(part) for part in match["parts"].split("."))
    prefix = "version " if match["v"] and not before(match).lower().endswith("version ") else ""
    return prefix + " point ".join(parts)


@rule(
    r"(?<![\w.+$£€-])(?:\+\d{1,3}[ .-]?(?:\(\d{1,4}\)[ -]?)?\d{1,12}(?:[ .-]\d{2,8}){0,5}"
    r"|(?:1[ .-]?)?\(\d{2,5}\)[ -]?\d{3,4}[ .-]?\d{4}|(?:1[ .-])?\d{3}(?P<gap>[ .-])\d{3}(?P=gap)\d{4}"
    r"|0\d{2,4}[ -]\d{3,4}[ -]?\d{3,4}|\d{4}(?: \d{4}){3}|(?P<local>\d{3}-\d{4})|\d{1,6}(?:-\d{1,8}){2,7})"
    r"(?![\w%]|[.,-]\d)"
)
def _telephone(match: Match) -> str | None:
    groups = regex.findall(r"\d+", match[0])
    if match[0][0] == "+" and (len("".join(groups)) < 8 or regex.fullmatch(r"\+\d+\.\d+", match[0])):
        return None
    if match["local"] and groups[1][0] != "0" and groups[0][-1] == groups[1][-1] == "0":  # 500-1000 is a range
        return None
    spoken = ("eight hundred" if group == "800" and len(groups) > 2 else numbers.digits(group) for group in groups)
    return ("plus " if match[0][0] == "+" else "") + ", ".join(spoken)


@rule(
    r"(?<=\b(?:(?i:call|dial|extension|ending in|ending with|ext\.),?|code(?: is|:)"
    r"|(?:(?i:zip|(?:zip|postal|verification|security|access) code|passcode)|PIN)(?: is|[:,])?) )"
    r"\d{3,12}(?![\w-]|[.,]\d)"
    r"|(?<=(?:\p{Ll}, |^)[A-Z]{2},? )\d{5}(?:-\d{4})?(?!\w)"
)
def _code(match: Match) -> str | None:
    return None if len(match[0]) < 5 and match[0].endswith("00") else numbers.digits(match[0])


@rule(
    rf"(?<![\w.,$£€])\d{{3,5}}(?= (?:\p{{Lu}}\p{{L}}{{1,20}} +|\d{{1,3}}(?:st|nd|rd|th) ){{1,4}}{STREET})"
    r"|\b\d{3}(?=\(\p{Ll}\))"  # a section of a law
    r"|(?<=\b(?i:room|flight|suite|apt\.?|apartment|route|highway|interstate|boeing) )\d{3,4}(?!\w|[.,]\d)"
)
def _house(match: Match) -> str:
    return numbers.label(match[0])


@rule(r"(?<!\w)#(?P<digits>\d{5,18})(?!\w)")
def _reference(match: Match) -> str:
    return f"number {numbers.digits(match['digits'])}"


LINKS = [
    rule(rf"(?i)<?\b(?:(?:https?|ftp|wss?)://(?:[^\s/@]{{1,64}}+@)?(?:www\.)?|www\.)(?P<name>{_HOST}){_PATH}>?")(_name),
    rule(rf"(?<![\w.+%&-])(?P<name>[\w.+%&-]{{1,64}}+@{_HOST})(?<=\.\p{{L}}{{2,24}})")(_name),  # a mail address
    rule(rf"(?<![\w.-])(?P<name>{_HOST})(?<=\w\.(?:{_DOMAINS}|{_FILES}|COM|ORG|NET))(?!\w){_PATH}")(_name),
    substitute(r"(?<![\w@])@(?=\w)", "at"),
]
CODES = [_network, _telephone, _version, _code, _reference, _house]
