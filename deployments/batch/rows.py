"""The rows of a JSON Lines, Parquet, CSV or TSV file, as requests."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import omni
from deployments.batch import tables
from omni.errors import quote
from omni.types.request import MEDIA_INPUTS, PLAIN_FIELDS

OUTPUTS = ("text", "audio", "transcript")
MAX_LINE = 256 << 20  # characters
_PASSED_ON = (PLAIN_FIELDS - {"n", "logprobs", "top_logprobs"}) | {
    "messages",
    "inputs",
    "tools",
    "voice",
    "seed",
    "sampling",
    "modalities",
    "controller",
    "timeout",
    "ref_audio",
    "ref_text",
}
_COLUMNS = _PASSED_ON | {"id", "prompt", "metadata", *MEDIA_INPUTS}


@dataclass(frozen=True)
class Row:
    line: int  # from 1; in Parquet, the row's number
    id: str
    data: dict[str, Any]
    problem: str | None = None
    kept: Mapping[str, Any] = field(default_factory=dict, repr=False)  # by the name given to --keep; the repr is hashed

    @property
    def fault(self) -> str | None:
        """What is wrong with it whatever the model."""
        for key in () if self.problem else self.data:
            if key not in _COLUMNS and key not in self.kept and key not in map(tables.column_name, self.kept):
                return tables.unknown_column(key)
        return self.problem

    def files(self, folder: Path) -> Iterator[tuple[Path, bytes]]:
        """Those that it names and that can be read, with their hashes."""
        with contextlib.suppress(omni.InvalidRequest):
            parts = [part for turn in self.messages(folder) for part in turn["content"] if isinstance(part, dict)]
            parts.append(self._clip(folder))
            for named in (value for part in parts for value in part.values() if isinstance(value, Path)):
                with contextlib.suppress(OSError, ValueError):
                    if named.is_file():
                        with named.open("rb") as file:
                            yield named, hashlib.file_digest(file, "sha256").digest()

    def request(self, folder: Path) -> omni.Request:
        """It reads the row's files."""
        if self.fault:
            raise omni.InvalidRequest(self.fault)
        fields = {key: value for key, value in self.data.items() if key in _PASSED_ON}
        if not isinstance(wanted := fields.get("modalities", []), list) or any(name not in OUTPUTS for name in wanted):
            raise omni.InvalidRequest(f"modalities is a list of what the table holds: {', '.join(OUTPUTS)}")
        if "inputs" not in fields or self.data.keys() & {"prompt", "messages", *MEDIA_INPUTS}:
            fields["messages"] = self.messages(folder)
        return omni.Request(**fields | {"ref_audio": self._clip(folder)["audio"]})

    def _clip(self, folder: Path) -> dict[str, Any]:
        return dict(_anchored({"type": "audio", "audio": self.data.get("ref_audio")}, folder))

    def messages(self, folder: Path) -> list[Any]:
        """With the row's media before the last message's own content, and all paths anchored."""
        if "prompt" in self.data and "messages" in self.data:
            raise omni.InvalidRequest("give prompt or messages, not both")
        if not isinstance(prompt := self.data.get("prompt", ""), str):
            raise omni.InvalidRequest("prompt must be text")
        turns = self.data.get("messages") or [{"role": "user", "content": [prompt] if prompt else []}]
        if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
            raise omni.InvalidRequest("messages must be a list of objects with role and content")
        media = [{"type": kind, kind: each} for kind in MEDIA_INPUTS for each in _as_list(self.data.get(kind) or [])]
        contents = [_as_list(turn.get("content", "")) for turn in turns]
        contents[-1] = media + contents[-1]
        return [
            turn | {"content": [_anchored(part, folder) for part in parts]}
            for turn, parts in zip(turns, contents, strict=True)
        ]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _anchored(part: Any, folder: Path) -> Any:
    if not (isinstance(part, dict) and (kind := part.get("type")) in list(MEDIA_INPUTS)):
        return part
    source = part.get(kind)
    if isinstance(source, dict) and source.keys() <= {"bytes", "path"}:  # as Hugging Face's data sets store files
        source = source.get("bytes") or source.get("path")
    if not isinstance(source, str):
        return part | {kind: source}
    path = folder / os.path.expanduser(source)
    with contextlib.suppress(OSError, ValueError):
        path = path if path.exists() else folder / source.replace("\\", "/")  # a list made on Windows
    return part | {kind: path}


def read_rows(path: Path, keep: Sequence[str] = ()) -> Iterator[Row]:
    seen: dict[str, int] = {}
    try:
        with path.open("rb") as file:
            start = file.read(256)
        encoding = json.detect_encoding(start)
        if start.startswith(b"PK\3\4"):
            raise omni.ConfigError(f'{path} is a workbook or an archive; save its sheet as "CSV UTF-8"')
        is_json = start.decode(encoding, "replace").lstrip().startswith("{")
        if is_table := path.suffix.lower() in tables.SUFFIXES and not (is_json or start.startswith(b"PAR1")):
            rows = tables.read_table(path, encoding, _COLUMNS, keep)
        else:
            rows = _parquet(path, keep) if start.startswith(b"PAR1") else _json_lines(path, encoding)
        for number, (line, data) in enumerate(rows, 1):
            problem = None
            if isinstance(data, tables.BadRow):
                problem = str(data)
                data = {"id": data.id}
            elif not isinstance(data, dict):
                problem = str(data) if isinstance(data, Exception) else "a row is a JSON object on one line"
                data = {}
            data = {key: value for key, value in data.items() if value not in ("", [])}  # blank cells
            given = data.get("id", number)
            given = int(given) if isinstance(given, float) and given.is_integer() else given  # a column with gaps
            name = str(given).encode(errors="replace").decode()
            if (first := seen.setdefault(name, line)) != line:
                problem = problem or f"the id {quote(name)} is already on line {first}"
            kept = {column: data.get(tables.column_name(column) if is_table else column) for column in keep}
            yield Row(line, name, data, problem, kept)
    except (OSError, pa.ArrowException) as error:
        raise omni.ConfigError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _json_lines(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    with path.open(encoding=encoding, errors="surrogateescape" if "8" in encoding else "replace") as file:
        for line, text in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
            if len(text) == MAX_LINE:
                raise omni.ConfigError(f"line {line} of {path} is over {MAX_LINE} characters; give media as paths")
            if text := text.strip().removeprefix("\ufeff"):  # files joined by `cat` have a mark at each seam
                try:
                    text.encode()
                    yield line, _without_nulls(json.loads(text))
                except UnicodeError:
                    yield line, ValueError("it is not UTF-8; save the file as UTF-8")
                except (ValueError, RecursionError) as error:
                    yield (
                        line,
                        ValueError(
                            f"it is not valid JSON ({getattr(error, 'msg', 'too deep')}); give one object on each line"
                        ),
                    )


def _parquet(path: Path, keep: Sequence[str]) -> Iterator[tuple[int, Any]]:
    with pq.ParquetFile(path) as file:
        names = file.schema_arrow.names
        columns = [
            name for name in names if name in keep or not (name == "metadata" or name.startswith("__index_level_"))
        ]
        rows = (
            row for batch in file.iter_batches(16, columns=columns) for row in batch.to_pylist(maps_as_pydicts="lossy")
        )
        yield from enumerate(map(_without_nulls, rows), 1)


def _without_nulls(value: Any) -> Any:
    """A table gives every row all keys of any row, with None or NaN where it has no value."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None and item == item}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
