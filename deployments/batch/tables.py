"""The rows of a CSV or TSV file, as spreadsheets save them."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import omni
from omni.errors import quote
from omni.types.request import MEDIA_INPUTS

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_MAX_CELL = 256 << 20  # characters
_DELIMITERS = ",;\t"
_FRACTIONS = ("temperature", "top_p", "repetition_penalty", "frequency_penalty", "presence_penalty", "timeout")
_LARGE = ("max_tokens", "seed", "top_k", "timeout")
_STRUCTURES = ("messages", "inputs", "tools", "sampling", "logit_bias", "response_format")  # these cells are JSON
_MAYBE_LISTS = ("modalities", "stop", *MEDIA_INPUTS)
_ONE_COLUMN = "\0"


def column_name(header: str) -> str:
    return header.strip().casefold()


@dataclass(frozen=True)
class BadRow:
    """What a reader gives in place of a row's values."""

    problem: str
    id: str = ""


Records = Iterator[tuple[int, dict[str, Any] | BadRow]]  # with their line numbers


def unknown_column(name: str) -> str:
    advice = "check its spelling, put it in metadata, or copy it to the output with --keep"
    return f"the column {quote(name)} is unknown; {advice}"


def no_value(path: Path, column: str) -> omni.ConfigError:
    return omni.ConfigError(f"no row of {path} has a value for --keep {quote(column)}; check its spelling")


def read_table(path: Path, encoding: str, known: Collection[str], keep: Collection[str]) -> Records:
    """Each with the number that a spreadsheet shows beside it."""
    csv.field_size_limit(_MAX_CELL)
    number = 0
    names = None
    try:
        with path.open(encoding=encoding) as file:
            opening = list(itertools.islice(file, 100))
            stated = re.fullmatch(r'"?sep=(.)"?\s*', opening[0]) if opening else None  # Excel's own hint
            delimiter = stated[1] if stated else _delimiter(opening, known)
            lines = itertools.chain(opening[1:] if stated else opening, file)
            for number, cells in enumerate(csv.reader(lines, delimiter=delimiter, strict=True), 1):
                if not any(map(str.strip, cells)):
                    continue
                if names is None:
                    names = _names(path, cells, known, set(map(column_name, keep)))
                else:
                    yield number, _row(names, cells, delimiter)
    except UnicodeError:
        raise omni.ConfigError(f'{path} is not UTF-8 or UTF-16; save it as "CSV UTF-8"') from None
    except csv.Error as error:
        problem = f"row {number + 1} of {path} has a stray or unclosed quote ({error})"
        raise omni.ConfigError(f"{problem}; put the cell in quotes, and double those within it") from None


def _delimiter(lines: list[str], known: Collection[str]) -> str:
    """The one that finds the most columns in the header. A lone column has none, so its commas need no quotes."""
    header = next((line for line in lines if line.strip(_DELIMITERS + '" \n')), "")

    def found(delimiter: str) -> tuple[int, int]:
        cells = next(csv.reader([header], delimiter=delimiter), [])
        return sum(column_name(cell) in known for cell in cells), len(cells)

    best = max(_DELIMITERS, key=found)
    return best if found(best)[1] > 1 else _ONE_COLUMN


def _names(path: Path, cells: list[str], known: Collection[str], keep: set[str]) -> list[str]:
    names = list(map(column_name, cells))
    if not any(name in known for name in names):
        problem = f"{path} starts with {quote(cells)}, which is no header"
        raise omni.ConfigError(f"{problem}; make the first row name the columns, such as prompt")
    for at, name in enumerate(names):
        if name and name in names[:at]:
            raise omni.ConfigError(f"{path} has the column {quote(name)} twice; rename or remove one")
        if name and name not in known and name not in keep:
            raise omni.ConfigError(f"in {path}, {unknown_column(name)}")
    if missing := keep - set(names):
        raise no_value(path, min(missing))
    return names


def _row(names: list[str], cells: list[str], delimiter: str) -> dict[str, Any] | BadRow:
    row: dict[str, Any] = {}
    row_id = dict(zip(names, cells, strict=False)).get("id", "").strip()
    for at, (name, cell) in enumerate(itertools.zip_longest(names, cells, fillvalue=""), 1):
        if not cell.strip() or (at == 1 and not name and cell.isdecimal()):  # the second is pandas' index
            continue
        if not name:
            advice = f"name its column, or put text that has {delimiter!r} in quotes"
            return BadRow(f"cell {at} has no header; {advice}", row_id)
        if name in _LARGE and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell.strip()):
            return BadRow(f"{name} is {quote(cell)}, which may be thousands or a fraction; write it plainly", row_id)
        try:
            row[name] = _value(name, cell)
        except (ValueError, RecursionError):
            return BadRow(f"{name} is not valid JSON; check its quotes and brackets", row_id)
    return row


def _value(name: str, cell: str) -> Any:
    """Most stay text, so an id such as 007 does. The request reads the numbers."""
    if name in _STRUCTURES or (name in _MAYBE_LISTS and re.match(r'\s*\[\s*["\]]', cell)):
        return json.loads(cell)
    if name == "modalities":
        return re.findall(r"\w+", cell.lower())
    if name in _FRACTIONS:
        return cell.strip().replace(",", ".")
    return cell.strip() if name in ("id", "voice", "adapter", "controller", "ref_audio", *MEDIA_INPUTS) else cell
