"""One pass over the input before any row runs: what it holds, and hashes that tell when it has changed."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

import omni
from deployments.batch.rows import read_rows
from deployments.batch.tables import SUFFIXES
from omni.errors import quote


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
        if value is None or self.kept[column] != pa.string():
            return float(value) if value is not None and self.kept[column] == pa.float64() else value
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        return text.encode(errors="replace").decode()


def survey(
    path: Path, keep: Sequence[str] = (), skips: Callable[[int, Path], bool] = lambda line, file: False
) -> Survey:
    """A file that it `skips` counts as missing."""
    if path.exists() and not path.is_file():
        raise omni.ConfigError(f"{path} is a folder or a pipe; name one file, which can be read again")
    count = 0
    usable = 0
    first = "give one JSON object on each line, or rows under a header"
    whole = hashlib.sha256()
    rows = hashlib.sha256()
    files = {}
    types: defaultdict[str, set[type]] = defaultdict(set)
    for row in read_rows(path, keep):
        first = first if count else f"line {row.line}: {row.fault}"
        count = count + 1
        usable = usable + (not row.fault)
        own = b"".join(digest for file, digest in row.files(path.parent) if not skips(row.line, file))
        rows.update(text := repr(row).encode(errors="replace"))
        whole.update(text + own)
        if own:
            files[str(row.line)] = hashlib.sha256(own).hexdigest()[:16]
        for column, value in row.kept.items():
            if value is not None:
                types[column].add(str if type(value) is int and abs(value) >= 1 << 63 else type(value))
    for column in keep if count else ():
        if not types[column] and path.suffix.lower() not in SUFFIXES:  # a table has a header to go by
            raise omni.ConfigError(f"no row of {path} has a value for --keep {quote(column)}; check its spelling")
    if not usable:
        raise omni.ConfigError(f"{path} has no usable row; {first}")
    return Survey(path, count, whole.hexdigest(), rows.hexdigest(), files, {name: _type(types[name]) for name in keep})


def _type(found: set[type]) -> pa.DataType:
    plain: list[tuple[set[type], pa.DataType]]
    plain = [({bool}, pa.bool_()), ({int}, pa.int64()), ({int, float}, pa.float64()), ({bytes}, pa.large_binary())]
    return next((kind for allowed, kind in plain if found <= allowed), pa.string())
