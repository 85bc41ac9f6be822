"""The rows of a JSON Lines, Parquet, CSV or TSV file, as requests."""

import contextlib
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import omni
from deployments.batch import tables
from deployments.batch.tables import BadRow, Records
from omni.errors import quote
from omni.types.request import MEDIA_INPUTS, PLAIN_FIELDS

OUTPUTS = ("text", "audio", "transcript")
MAX_LINE = 256 << 20  # characters
_NO_COLUMN = {"n", "logprobs", "top_logprobs"}  # the output has none for what these ask for
_CONTENT = {"messages", "inputs", "tools", "ref_audio", "ref_text"}
_OPTIONS = {"voice", "seed", "sampling", "modalities", "controller", "timeout"}
_REQUEST_FIELDS = _CONTENT | _OPTIONS | (PLAIN_FIELDS - _NO_COLUMN)
_COLUMNS = _REQUEST_FIELDS | {"id", "prompt", "text", "metadata", *MEDIA_INPUTS}
_QUESTION = {"prompt", "messages", *MEDIA_INPUTS}
_UNREAD = re.compile("metadata|__index_level_.*")  # in Parquet; the second is pandas' index


@dataclass(frozen=True)
class Row:
    line: int  # from 1; in Parquet, the row's number
    id: str
    data: dict[str, Any]
    problem: str | None  # why it could not be read
    kept: Mapping[str, Any]  # by the name given to --keep

    @property
    def fault(self) -> str | None:
        """What is wrong with it whatever the model."""
        known = {*_COLUMNS, *self.kept, *map(tables.column_name, self.kept)}
        unknown = (tables.unknown_column(key) for key in self.data if key not in known)
        if self.is_spoken and self.data.keys() & {"inputs", *_QUESTION}:
            return "text is spoken as it is, so it goes with no prompt or media; to copy it instead, give --keep text"
        return self.problem or next(unknown, None)

    @property
    def is_spoken(self) -> bool:
        """A `text` that is kept is only copied, as a reference answer is."""
        return "text" in self.data and "text" not in map(tables.column_name, self.kept)

    def file_digests(self, folder: Path) -> Iterator[bytes]:
        """Of the files that it names and that can be read."""
        with contextlib.suppress(omni.InvalidRequest):
            parts = [part for turn in self.messages(folder) for part in turn["content"] if isinstance(part, dict)]
            values = [value for part in parts for value in part.values()]
            for value in [*values, _resolved(self.data.get("ref_audio"), folder)]:
                if isinstance(value, Path) and os.path.isfile(value):
                    with contextlib.suppress(OSError), value.open("rb") as file:
                        yield hashlib.file_digest(file, "sha256").digest()

    def request(self, folder: Path) -> omni.Request:
        """It reads the row's files."""
        if self.fault:
            raise omni.InvalidRequest(self.fault)
        fields = {key: value for key, value in self.data.items() if key in _REQUEST_FIELDS}
        wanted = fields.get("modalities", [])
        if not isinstance(wanted, list) or any(name not in OUTPUTS for name in wanted):
            raise omni.InvalidRequest(f"modalities is a list of what the table holds: {', '.join(OUTPUTS)}")
        if self.is_spoken:
            fields = {"inputs": {"text": self.data["text"]}, "modalities": ["audio"]} | fields
        elif "text" in self.data and not self.data.keys() & {"inputs", *_QUESTION}:
            raise omni.InvalidRequest("the row has no prompt; to have its text spoken, leave out --keep text")
        elif "inputs" not in fields or self.data.keys() & _QUESTION:
            fields["messages"] = self.messages(folder)
        fields["ref_audio"] = _resolved(fields.get("ref_audio"), folder)
        return omni.Request(**fields)

    def messages(self, folder: Path) -> list[Any]:
        """With the row's media before the last message's own content, and all paths resolved."""
        if "prompt" in self.data and "messages" in self.data:
            raise omni.InvalidRequest("give prompt or messages, not both")
        if not isinstance(prompt := self.data.get("prompt", ""), str):
            raise omni.InvalidRequest("prompt must be text")
        turns = self.data.get("messages") or [{"role": "user", "content": [prompt] if prompt else []}]
        if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
            raise omni.InvalidRequest("messages must be a list of objects with role and content")
        media = [{"type": kind, kind: file} for kind in MEDIA_INPUTS for file in _as_list(self.data.get(kind) or [])]
        contents = [_as_list(turn.get("content", "")) for turn in turns]
        contents[-1] = media + contents[-1]
        return [
            turn | {"content": [_resolved_part(part, folder) for part in parts]}
            for turn, parts in zip(turns, contents, strict=True)
        ]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _resolved_part(part: Any, folder: Path) -> Any:
    for kind in MEDIA_INPUTS:
        if isinstance(part, dict) and part.get("type") == kind:
            return part | {kind: _resolved(part.get(kind), folder)}
    return part


def _resolved(source: Any, folder: Path) -> Any:
    """A cell that gives a file, as its bytes or its path."""
    if isinstance(source, dict) and source.keys() <= {"bytes", "path"}:  # as Hugging Face's data sets store files
        source = source.get("bytes") or source.get("path")
    if not isinstance(source, str):
        return source
    path = folder / os.path.expanduser(source)
    return path if os.path.exists(path) else folder / source.replace("\\", "/")  # a list made on Windows


def read_rows(path: Path, keep: Sequence[str] = ()) -> Iterator[Row]:
    first_lines: dict[str, int] = {}  # by id
    try:
        records, key_of = _open(path, keep)
        for number, (line, record) in enumerate(records, 1):
            problem = record.problem if isinstance(record, BadRow) else None
            values = {"id": record.id} if isinstance(record, BadRow) else record
            data = {key: value for key, value in values.items() if value not in ("", [])}  # blank cells
            given = data.get("id", number)
            if isinstance(given, float) and given.is_integer():  # from a column of integers with gaps
                given = int(given)
            row_id = str(given).encode(errors="replace").decode()
            if (first := first_lines.setdefault(row_id, line)) != line:
                problem = problem or f"the id {quote(row_id)} is already on line {first}"
            yield Row(line, row_id, data, problem, {column: data.get(key_of(column)) for column in keep})
    except (OSError, pa.ArrowException) as error:
        raise omni.ConfigError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _open(path: Path, keep: Sequence[str]) -> tuple[Records, Callable[[str], str]]:
    """The file's records, and a function from a column's name to its key in them."""
    with path.open("rb") as file:
        start = file.read(256)
    if start.startswith(b"PK\3\4"):
        raise omni.ConfigError(f'{path} is a workbook or an archive; save its sheet as "CSV UTF-8"')
    if start.startswith(b"PAR1"):
        return _parquet(path, keep), str
    encoding = json.detect_encoding(start)
    if path.suffix.lower() in tables.SUFFIXES and not start.decode(encoding, "replace").lstrip().startswith("{"):
        return tables.read_table(path, encoding, _COLUMNS, keep), tables.column_name
    return _json_lines(path, encoding), str


def _json_lines(path: Path, encoding: str) -> Records:
    with path.open(encoding=encoding, errors="surrogateescape" if "8" in encoding else "replace") as file:
        for line, text in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
            if len(text) == MAX_LINE:
                raise omni.ConfigError(f"line {line} of {path} is over {MAX_LINE} characters; give media as paths")
            if text := text.strip().removeprefix("\ufeff"):  # files joined by `cat` have a mark at each seam
                yield line, _json_record(text)


def _json_record(text: str) -> dict[str, Any] | BadRow:
    try:
        text.encode()  # fails on the escapes of bytes that were not UTF-8
        record = _without_nulls(json.loads(text))
    except UnicodeError:
        return BadRow("it is not UTF-8; save the file as UTF-8")
    except (ValueError, RecursionError) as error:
        return BadRow(f"it is not valid JSON ({getattr(error, 'msg', 'too deep')}); give one object on each line")
    return record if isinstance(record, dict) else BadRow("a row is a JSON object on one line")


def _parquet(path: Path, keep: Sequence[str]) -> Records:
    with pq.ParquetFile(path) as file:
        columns = [name for name in file.schema_arrow.names if name in keep or not _UNREAD.fullmatch(name)]
        batches = (batch.to_pylist(maps_as_pydicts="lossy") for batch in file.iter_batches(16, columns=columns))
        yield from enumerate(map(_without_nulls, itertools.chain.from_iterable(batches)), 1)


def _without_nulls(value: Any) -> Any:
    """A table gives every row all keys of any row, with None or NaN where it has no value."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None and item == item}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
