"""Dates, decades and times of day."""

import regex

from stages.text.normalization import numbers
from stages.text.normalization.rules import Match, after, before, rule, spell_out, substitute
from stages.text.tables import table

MONTHS = [
    "January", "February", "March", "April", "May", "June", "July", "August", "September", "October", "November",
    "December",
]  # fmt: skip
_SHORT = "Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec"
MONTH = rf"\b(?i:(?:{'|'.join(MONTHS)})\b|(?:{_SHORT})\b\.?)"
_DAY = r"(?:3[01]|[12]\d|0?[1-9])"
_TH = r"(?i:st|nd|rd|th)?"
_END = r"(?![\w%]|[.,:]\d)"
_YEAR = rf"(?:(?:,? |-)(?P<year>[12]\d{{3}}){_END})?"
_HALF = r"(?P<half>[aApP])(?:\. ?[mM]\b\.?|[mM]\b)"
_WEEKDAYS = table("weekdays")
WEEKDAY = rf"\b(?:{'|'.join(_WEEKDAYS)})\b"
_CLOCK_CUE = regex.compile(r"(?i)\b(?:at|by|until|from|around|before|after) \Z")
_VERBS = ("may", "march", "mar")  # in lower case these are seldom months


def _month(written: str) -> str:
    return next(month for month in MONTHS if month.casefold().startswith(written.casefold()[:3]))


def _the(match: Match) -> str:
    return "" if regex.search(r"(?i)\bthe \Z", before(match)) else "the "


def _with_year(words: str, year: str | None) -> str:
    return f"{words} {numbers.year(year)}" if year else words


@rule(
    r"(?<![\w./-])(?:(?P<year>[12]\d{3})(?P<gap>[-/.])(?P<month>\d\d?)(?P=gap)(?P<day>\d\d?)(?P<time>T(?=\d\d:))?"
    r"|(?P<month>\d\d?)(?P<gap>[-/.])(?P<day>\d\d?)(?P=gap)(?P<year>[12]\d{3}|(?<=/)\d\d))(?(time)|(?!\w|[-/.]\d))"
)
def _in_digits(match: Match) -> str | None:
    month = int(match["month"])
    day = int(match["day"])
    day_first = match.start("year") > match.start() and (month > 12 or match["gap"] == ".")  # as in Europe
    if day_first:
        month, day = day, month
    if not (1 <= month <= 12 and 1 <= day <= 31):
        return None
    name = MONTHS[month - 1]
    nth = numbers.ordinal(day)
    words = _the(match) + f"{nth} of {name}" if day_first else f"{name} {nth}"
    return _with_year(words, match["year"]) + (" at" if match["time"] else "")


@rule(
    rf"(?<![\w.,:$£€])(?P<day>{_DAY}){_TH}(?: ?[-–] ?(?P<last>{_DAY}){_TH})?(?: of | |-)(?P<month>{MONTH})"
    rf"(?! {_DAY}{_TH}{_END}){_YEAR}"
)
def _day_first(match: Match) -> str | None:
    if match["month"] in _VERBS and not match["year"]:
        return None
    days = " to the ".join(numbers.ordinal(day) for day in match.group("day", "last") if day)
    return _with_year(_the(match) + f"{days} of {_month(match['month'])}", match["year"])


@rule(rf"(?P<month>{MONTH})[ -](?P<day>{_DAY}){_TH}(?: ?[-–] ?(?P<last>{_DAY}){_TH})?{_END}{_YEAR}")
def _month_first(match: Match) -> str | None:
    after_in = before(match).lower().endswith("in ")
    counts = after_in and match[0][-1].isdecimal() and regex.match(r" \p{Ll}", after(match))
    if (match["month"] in _VERBS or counts) and not match["year"]:  # "In March 20 people left"
        return None
    days = " to ".join(numbers.ordinal(day) for day in match.group("day", "last") if day)
    return _with_year(f"{_month(match['month'])} {days}", match["year"])


@rule(
    rf"(?<=\b(?i:on|due|by|until|since|dated?:?) )(?P<month>1[0-2]|0?[1-9])/(?P<day>{_DAY})"
    r"(?![\w/%]|[.,]\d| (?:of|an?|cup|inch|mile)\b)"
)
def _without_year(match: Match) -> str | None:
    if before(match).lower().endswith("by ") and int(match["month"]) < int(match["day"]) <= 10:  # "cut by 1/3"
        return None
    return f"{MONTHS[int(match['month']) - 1]} {numbers.ordinal(match['day'])}"


@rule(rf"(?P<month>{MONTH}),? (?P<year>[12]\d{{3}}){_END}")
def _month_and_year(match: Match) -> str:
    return _with_year(_month(match["month"]), match["year"])


@rule(rf"(?P<day>{WEEKDAY})(?:\.?(?=,? (?:\d|{MONTH}))|[-–](?P<last>{WEEKDAY}))")
def _weekday(match: Match) -> str | None:
    if match[0] in ("Sun", "Sat") and not regex.match(rf",? (?:\d\d? )?{MONTH}", after(match)):
        return None
    return " to ".join(_WEEKDAYS[day] for day in match.group("day", "last") if day)


@rule(
    r"(?<![\w.,])(?:(?P<year>[12]\d\d0)|['’](?P<year>\d0)"
    r"|(?<=\b(?i:the|her|his|my|your|their|our|early|late|mid|high|low|upper)[ -]"
    r"|\d0['’]?s,? (?:and|or|to) |ties,? (?:and|or|to) )(?P<year>[1-9]0)"
    r"|(?P<year>[2-9]0)(?=['’]?s (?:and \d0s )?"
    r"(?:music|kids?|movies?|films?|songs?|fashion|style|rock|pop|hits?|bands?|TV)\b))['’]?s\b"
)
def _decade(match: Match) -> str:
    words = numbers.year(match["year"])
    return words[:-1] + "ies" if words.endswith("y") else words + "s"


@rule(rf"(?<![\w.,:$£€])(?P<hour>[01]?\d|2[0-3])(?:[:.](?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d))?)? ?{_HALF}")
def _twelve_hours(match: Match) -> str:
    words = [numbers.cardinal(match["hour"])]
    if match["minute"] not in (None, "00"):
        words.append(numbers.pair(match["minute"]))
    if match["second"] not in (None, "00"):
        words.append(f"and {_count(match['second'], 'second')}")
    return " ".join([*words, spell_out(match["half"] + "m")])


def _count(run: str, unit: str) -> str:
    return f"{numbers.cardinal(run)} {unit}{'' if int(run) == 1 else 's'}"


@rule(r"(?<![\w.:])(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d)(?:\.\d{1,9})?(?P<zone>Z)?)?(?!\w|[:.]\d)")
def _clock(match: Match) -> str:
    hour, minute, second = match.group("hour", "minute", "second")
    if second and not (second == "00" and (match["zone"] or _CLOCK_CUE.search(before(match)))):
        words = f"{_count(hour, 'hour')} {_count(minute, 'minute')} and {_count(second, 'second')}"
    elif minute != "00":
        words = f"{numbers.cardinal(hour)} {numbers.pair(minute)}"
    elif after(match).startswith((" o'clock", " o’clock")):
        words = numbers.cardinal(hour)
    else:
        words = numbers.cardinal(hour) + (" o'clock" if 1 <= int(hour) <= 12 else " hundred")
    return words + (" U-T-C" if match["zone"] else "")


@rule(r"(?<![\w.,])(?P<year>\d{1,4}) ?(?P<era>BCE?|AD|CE|B\.C\.(?:E\.)?|A\.D\.)(?!\w)")
def _era(match: Match) -> str:
    year = numbers.year(match["year"]) if len(match["year"]) == 4 else numbers.cardinal(match["year"])
    return f"{year} {spell_out(match['era'].replace('.', ''))}"


_between_times = substitute(
    r"(?<=\d:\d\d|\d ?(?i:[ap]m|[ap]\.m\.)) ?[-–] ?(?=\d)|(?<=\b\d\d?)[-–](?=\d\d?(?::\d\d| ?(?i:[ap]\.?m\b)))", " to "
)

RULES = [
    substitute(r"(?<=\d0['’]?s)[-–](?=['’]?\d{1,3}0['’]?s\b)", " to "),
    _weekday,
    _in_digits,
    _without_year,
    _day_first,
    _month_first,
    _month_and_year,
    _decade,
    _era,
    _between_times,
    _twelve_hours,
    substitute(
        r"(?<=\b(?i:at|until) (?:[01]?\d|2[0-3]))\.(?=(?:00|15|30|45)(?:[.,!?]?\Z|[.,!?] | (?:on|today|tomorrow)\b))",
        ":",
    ),
    _clock,
]
