"""English text normalization: written forms, such as numbers, dates and units, become their spoken forms."""

import regex

from stages.text.normalization import addresses, amounts, dates, figures, symbols, words

# A form that holds others comes before them: a link may hold a date, and a date looks like a range.
_RULES = [
    *figures.CHARACTERS,
    *addresses.LINKS,
    *words.NUMERALS,
    *words.ABBREVIATIONS,
    *dates.RULES,
    *addresses.CODES,
    *symbols.OPERATORS,
    *figures.SIGNS,
    *amounts.MONEY,
    *figures.RANGES,
    *amounts.MEASURES,
    *symbols.SIGNS,
    *figures.NUMBERS,
    *symbols.MARKS,
]
_LOOSE_MARK = regex.compile(r" (?=[.,!?;:](?: |$))")


def normalize(text: str) -> str:
    """`text` with its numbers, dates, units, addresses and symbols in words. Plain prose comes back unchanged."""
    spoken = text
    for rule in _RULES:
        spoken = rule(spoken)
    return text if spoken == text else str(_LOOSE_MARK.sub("", " ".join(spoken.split())))
