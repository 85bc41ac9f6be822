"""Money and measures: the amount, then the unit."""

import regex

from stages.text.normalization import numbers
from stages.text.normalization.numbers import NUMBER
from stages.text.normalization.rules import Match, after, any_of, before, rule, substitute
from stages.text.tables import table

_CURRENCIES = table("currencies")
_SCALES = table("money_scales")
_UNITS = table("units")
_PERIODS = "second|minute|hour|day|night|week|month|year|person|share|user|unit"
_POWERS = table("unit_modifiers")
_UNIT = any_of(_UNITS)
_CURRENCY = any_of(_CURRENCIES)
_SCALE = rf"(?: (?P<scale>(?i:thousand|[mb]illion|trillion)|[bm]n?|B)\b|(?P<scale>{any_of(_SCALES)})\b)"
_PER = rf"(?:(?: ?/ ?| per )(?P<per>{_UNIT}|{_PERIODS})(?P<per_power>[²³23]|\^[23])?(?!\w))?"
_ARTICLE = regex.compile(r"(?i)\ban? \Z")
_PLURAL = regex.compile(r" (?:people|(?!(?:across|towards|plus|minus|less|was|has|is|as)\b)\p{Ll}{3,20}s)\b")
_RATING = regex.compile(r"(?i)\b(?:scored?|rated|rating|got|(?:give|gave)s? it(?: an?)?):? \Z")
_NOUN = regex.compile(r" (?!(?:and|or|to|of|in|on|at|for|per|is|was|each|by|with)\b)\p{Ll}")


def _named(name: str, one: bool) -> str:
    single, _, many = name.partition("/")
    return single if one else many or single + "s"


def _describes(match: Match) -> bool:
    """As in "a five dollar bill"."""
    return bool(_ARTICLE.search(before(match)) and _NOUN.match(after(match)))


def _per(match: Match) -> str:
    if not match["per"]:
        return ""
    unit = _named(_UNITS.get(match["per"], match["per"]), one=True)
    power = _POWERS.get(match["per_power"])
    if power and unit == "second":
        return " per second " + ("squared" if power == "square" else "cubed")
    return f" per {power} {unit}" if power else f" per {unit}"


def _money(match: Match) -> str:
    main, _, small = _CURRENCIES[match["currency"]].partition(";")
    amounts = match.captures("amount")
    scales = [_SCALES.get(scale, scale) for scale in match.captures("scale")]
    amounts = [amount.rstrip("0").rstrip(".") or "0" if "." in amount else amount for amount in amounts]
    whole, _, part = amounts[0].partition(".")
    if len(amounts) > 1 or scales or len(part) > 2 or (part and not small):
        words = [numbers.decimal(amount) for amount in amounts]
        for scale, start in zip(scales, match.starts("scale"), strict=True):
            words[-1 if start > match.start("amount") else 0] += f" {scale}"
        return f"{' to '.join(words)} {_named(main, _describes(match))}{_per(match)}"
    hundredths = int(part.ljust(2, "0"))
    words = []
    if whole.strip("0") or not hundredths:
        words.append(f"{numbers.cardinal(whole or 0)} {_named(main, whole == '1' or _describes(match))}")
    if hundredths:
        words.append(f"{numbers.cardinal(hundredths)} {_named(small, hundredths == 1 or _describes(match))}")
    return " ".join(words) + _per(match)


_decimal_comma = substitute(r"(?<=\p{Sc} ?\d{1,6}),(?=\d\d(?![\d,]))|(?<=(?<![\d,.])\d{1,6}),(?=\d\d ?[€₽₺₴])", ".")
_between_amounts = substitute(r"(?<=\p{Sc}[\d,.]{1,20}[kKmMbB]?)(?: [-–] |[-–])(?=\p{Sc}\.?\d)", " to ")
_sign_first = rule(
    rf"(?:(?<!\p{{L}})|(?=\p{{Sc}}))(?P<currency>{_CURRENCY}) ?(?P<amount>(?:{NUMBER}|\.\d++)){_SCALE}?"
    rf"(?:[-–](?P<amount>{NUMBER}){_SCALE}?(?![\w%]))?(?: (?:dollars|euros|pounds|USD)\b)?{_PER}"
)(_money)
_sign_last = rule(rf"(?<![\w.])(?P<amount>{NUMBER}){_SCALE}? ?(?P<currency>{_CURRENCY})(?!\w){_PER}")(_money)


@rule(r"""(?<![\w.'"])(?P<feet>\d)['′’] ?(?P<inches>1[01]|\d)(?:["″”]|'')""")
def _height(match: Match) -> str:
    return f"{numbers.cardinal(match['feet'])} foot {numbers.cardinal(match['inches'])}"


@rule(
    rf"(?<![\p{{L}}.])(?:(?P<whole>(?<!\d)\d{{1,4}}) (?=\d\d?/))?"
    rf"(?:(?<![\d/])(?P<top>\d\d?)/(?P<bottom>\d\d?)|(?P<amount>{NUMBER}))"
    rf"(?P<scale> (?:thousand|million|billion)\b)?(?P<gap>[ -]?)(?:(?P<power>sq|cu|fl)\.? ?)?(?P<unit>° [CF]|{_UNIT})"
    rf"(?P<power>[²³]|\^[23]|(?<=m|ft)[23])?(?![\w'’]|\.\p{{L}}|-\p{{Lu}})"
    rf"(?:(?<=\p{{L}}{{2}})\.(?= [\p{{Ll}}\d]))?{_PER}"
)
def _measure(match: Match) -> str | None:
    unit = match["unit"].replace(" ", "")
    gap = match["gap"]
    rest = after(match)
    if not (match["per"] or match["power"]) and _is_no_unit(unit, gap, match[0], rest):
        return None
    one = (match["amount"] == "1" and not match["scale"]) or gap == "-" or _describes(match)
    if match["amount"]:
        amount = numbers.decimal(match["amount"])
    else:
        amount = _fraction(match)
        if not match["whole"] and unit[0].isalpha():
            amount += " of an" if _UNITS[unit].startswith(("inch", "o", "a", "hour")) else " of a"
            one = True
    name = " ".join(filter(None, [_POWERS.get(match["power"]), _named(_UNITS[unit], one)]))
    return f"{amount}{match['scale'] or ''} {name}{_per(match)}"


def _is_no_unit(unit: str, gap: str, written: str, rest: str) -> bool:
    """Many a unit is also a word, or the letter in a label such as 12A or 4K."""
    if unit == "in":
        ends_measure = written.endswith(".") or rest == "." or rest.startswith((")", ",", " x ", " by "))
        return bool(gap) and not ends_measure
    if unit == "m" and not gap and _PLURAL.match(rest):  # "5m users"
        return True
    if unit in ("A", "J", "N", "K"):
        return gap != " " or rest.startswith(". ") or (unit == "A" and bool(_NOUN.match(rest)))
    return len(unit) == 1 and unit.isalpha() and gap == "-" and unit != "m"


def _fraction(match: Match) -> str:
    words = numbers.fraction(match["top"], match["bottom"])
    if not match["whole"]:
        return words
    return f"{numbers.cardinal(match['whole'])} and " + regex.sub(r"^one (?=half|quarter|third)", "a ", words)


@rule(
    r"(?<![\w/.,])(?:(?P<whole>\d{1,4}) )?(?P<top>\d{1,9}(?:\.\d)?)/(?P<bottom>\d{1,9})"
    r"(?:st|nd|rd|th)?s?(?![\w/]|[.,]\d)"
)
def _slashed(match: Match) -> str:
    top, bottom = match.group("top", "bottom")
    whole = f"{match['whole']} " if match["whole"] else ""
    if f"{top}/{bottom}" in ("24/7", "9/11", "50/50", "20/20") or len(top) == 4:
        return f"{whole}{top} {bottom}"
    if "." in top or top == bottom or _RATING.search(before(match)) or after(match).startswith(" star"):
        return f"{whole}{top} out of {bottom}"
    return f"{whole}{top} over {bottom}" if int(top) > int(bottom) > 10 else _fraction(match)


@rule(r"(?<![\w/])(?:km|mi|m|ft|kg|mg|g|MB|GB)/(?:h|hr|s|min|kg|L|l|dL|mL)\b")
def _rate(match: Match) -> str:
    unit, per = match[0].split("/")
    return f"{_named(_UNITS[unit], one=False)} per {_named(_UNITS[per], one=True)}"


@rule(rf"(?<=\d)/(?P<per>(?=\p{{L}}{{2}}){_UNIT}|{_PERIODS})(?![\w/])")
def _bare_rate(match: Match) -> str:
    return f"per {_named(_UNITS.get(match['per'], match['per']), one=True)}"


@rule(r"(?<![\w.])(?=\d+[hm] ?\d)(?:(?P<h>\d{1,3})h ?)?(?P<min>\d\d?)m(?:in)?(?: ?(?P<s>\d\d?)s)?\b")
def _duration(match: Match) -> str | None:
    parts = [f"{count} {_named(_UNITS[unit], count == '1')}" for unit, count in match.groupdict().items() if count]
    return " ".join(parts) if len(parts) > 1 else None


@rule(r"""(?<![\w.'"“‘])(?P<amount>\d{1,3}(?:\.\d\d?)?)(?P<mark>["″'′])(?= (?:by |\p{Ll}{3})|(?<= by \d{1,3}.))""")
def _marked_length(match: Match) -> str | None:
    if match["mark"] in "\"'" and regex.search(rf"(?<!\w){match['mark']}\w", before(match)):
        return None  # it closes a quotation
    unit = _UNITS["in" if match["mark"] in '"″' else "ft"]
    rest = after(match)
    describes = _NOUN.match(rest) and not regex.match(r" (?:long|wide|tall|high|deep)\b", rest)
    one = match["amount"] == "1" or bool(describes)
    return f"{match['amount']} {_named(unit, one)}"


@rule(r"°[CF]\b|[℃℉]")
def _degrees(match: Match) -> str:
    return _named(_UNITS[match[0]], one=False)


MONEY = [_decimal_comma, _between_amounts, _sign_first, _sign_last, substitute(r"(?<=(?<![\w.,])[1-9]\d)p\b", "pence")]
MEASURES = [_height, _marked_length, _duration, _measure, _slashed, _rate, _bare_rate, _degrees]
