"""One pass over the input before any row runs: what it holds, and hashes that tell when it has changed."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

import omni
from deployments.batch.rows import Row, read_rows
from deployments.batch.tables import SUFFIXES, no_value

_COLUMN_TYPES: list[tuple[set[type], pa.DataType]] = [
    ({bool}, pa.bool_()),
    ({int}, pa.int64()),
    ({int, float}, pa.float64()),
    ({bytes}, pa.large_binary()),
]


@dataclass(frozen=True)
class Survey:
    path: Path
    count: int
    whole: str  # a hash of the rows and of the files that they name
    rows: str  # of the rows alone
    files: dict[str, str]  # by line, of its files
    kept: dict[str, pa.DataType]  # the columns to copy

    def cell(self, column: str, value: Any) -> Any:
        """A kept value as its column holds it."""
        if value is not None and self.kept[column] == pa.float64():
            return float(value)
        if value is None or self.kept[column] != pa.string():
            return value
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        return text.encode(errors="replace").decode()


def survey(path: Path, keep: Sequence[str] = ()) -> Survey:
    if path.exists() and not path.is_file():
        raise omni.ConfigError(f"{path} is a folder or a pipe; name one file, which can be read again")
    count = 0
    usable = False
    advice = "give one JSON object on each line, or rows under a header"
    whole = hashlib.sha256()
    rows = hashlib.sha256()
    files = {}
    types: defaultdict[str, set[type]] = defaultdict(set)
    for count, row in enumerate(read_rows(path, keep), 1):
        if count == 1:
            advice = f"line {row.line}: {row.fault}"
        usable = usable or not row.fault
        digests = b"".join(row.file_digests(path.parent))
        hashed = _hashed_bytes(row)
        rows.update(hashed)
        whole.update(hashed + digests)
        if digests:
            files[str(row.line)] = hashlib.sha256(digests).hexdigest()[:16]
        for column, value in row.kept.items():
            if value is not None:
                types[column].add(str if type(value) is int and abs(value) >= 1 << 63 else type(value))
    for column in keep:
        if count and not types[column] and path.suffix.lower() not in SUFFIXES:  # a table has a header to go by
            raise no_value(path, column)
    if not usable:
        raise omni.ConfigError(f"{path} has no usable row; {advice}")
    return Survey(path, count, whole.hexdigest(), rows.hexdigest(), files, {name: _type(types[name]) for name in keep})


def _hashed_bytes(row: Row) -> bytes:
    """A part of the folder's format, down to the wording of `problem`. Any change orphans the stored folders."""
    text = f"Row(line={row.line!r}, id={row.id!r}, data={row.data!r}, problem={row.problem!r})"
    return text.encode(errors="replace")


def _type(found: set[type]) -> pa.DataType:
    return next((kind for allowed, kind in _COLUMN_TYPES if found <= allowed), pa.string())
