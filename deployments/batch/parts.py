"""The output folder. A part appears whole or not at all, so the parts say exactly which rows are done."""

import contextlib
import fcntl
import json
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import omni
from deployments.batch.survey import Survey

FORMAT_VERSION = 2
MANIFEST = "_omni.json"  # readers of Parquet folders skip names that start with _ or .
PART_BYTES = 16 << 20
PART_SECONDS = 10
PART_FAILURES = 64  # since a retry writes their part again, and their results may be large
SHOWN_ERRORS = 5
SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "line": pa.int64(),
        "text": pa.string(),
        "transcript": pa.string(),
        "audio": pa.large_binary(),
        "finish_reason": pa.string(),
        "prompt_tokens": pa.int64(),
        "completion_tokens": pa.int64(),
        "first_text_seconds": pa.float64(),
        "first_audio_seconds": pa.float64(),
        "total_seconds": pa.float64(),
        "seed": pa.string(),
        "error": pa.string(),
        "reasoning": pa.string(),
        "tool_calls": pa.list_(pa.struct(dict.fromkeys(["id", "name", "arguments"], pa.string()))),
        "warnings": pa.list_(pa.string()),
    },
    {"ray_omni.batch": str(FORMAT_VERSION)},
)


def kept_name(column: str) -> str:
    return f"input_{column}" if column in SCHEMA.names else column


class Parts(contextlib.AbstractContextManager["Parts"]):
    def __init__(self, folder: Path, source: Survey, settings: dict[str, Any], retry: bool = False) -> None:
        """With `retry`, a row that failed counts as not done, and stays in its part until it is replaced there."""
        self.done: set[int] = set()  # lines
        self.failed = 0
        self.first_errors: list[str] = []  # of this run
        self.source = source
        self._folder = folder
        self._retry = retry
        kept = [(kept_name(name), kind) for name, kind in source.kept.items()]
        self._schema = pa.schema([*SCHEMA, *kept], SCHEMA.metadata)
        self._retried: dict[int, str] = {}  # by line, the part that holds its failure
        self._rows: list[dict[str, Any]] = []
        self._bytes = 0
        self._flushed = time.monotonic()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._handle = os.open(folder, os.O_RDONLY)
        except OSError as error:
            raise omni.ConfigError(f"cannot use {folder} as the output folder: {error.strerror}") from None
        try:
            hashes = {"input": source.whole, "rows": source.rows, "files": source.files}
            self._resume({"version": FORMAT_VERSION, "settings": settings, "keep": list(source.kept)} | hashes)
        except BaseException:
            os.close(self._handle)
            raise

    def _resume(self, manifest: dict[str, Any]) -> None:
        """Lock the folder, read which rows are done, and check that they came from this input and these settings."""
        folder = self._folder
        path = self._folder / MANIFEST
        try:
            fcntl.flock(self._handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise omni.ConfigError(f"another run is writing to {folder}; wait for it to end") from None
        parts = sorted(folder.glob("part-*.parquet"))
        try:
            found = json.loads(path.read_bytes()) if path.exists() else {}
            if not found and any(not entry.name.startswith(".") for entry in folder.iterdir()):
                raise omni.ConfigError(f"{folder} holds other files; name a new or empty folder")
            if found and found["version"] > FORMAT_VERSION:
                raise omni.ConfigError(f"{folder} is in a later batch format than {FORMAT_VERSION}; upgrade ray-omni")
            for part in parts:
                for row in pq.read_table(part, columns=["line", "error"]).to_pylist():
                    if self._retry and row["error"] is not None:
                        self._retried[row["line"]] = part.name
                    else:
                        self.done.add(row["line"])
                        self.failed += row["error"] is not None
            if found and parts:
                self._check(found, manifest)
            if found.get("version") == 1:
                for part in parts:
                    self._upgrade(part)
        except (ValueError, KeyError, TypeError, OSError) as error:
            raise omni.ConfigError(f"{folder} is damaged ({error}); remove that file, or name a new folder") from None
        if not parts or (found["version"], found["input"]) != (FORMAT_VERSION, manifest["input"]):
            self._write(MANIFEST, lambda file: file.write(json.dumps(manifest, indent=1).encode()))

    def _check(self, found: dict[str, Any], manifest: dict[str, Any]) -> None:
        made = f"{self._folder} was made from other"
        if (kept := found.get("keep", [])) != manifest["keep"]:
            raise omni.ConfigError(f"{made} columns; give --keep for just these: {', '.join(kept) or 'none'}")
        if found["input"] != manifest["input"] and not (self._retry and self._differs_only_in_undone_files(found)):
            advice = "" if self._retry or not self.failed else ", or add --retry-failed if a failed row's file is new"
            raise omni.ConfigError(f"{made} input; name a new folder{advice}")
        for name in found["settings"].keys() | manifest["settings"].keys():
            if found["settings"].get(name) != manifest["settings"].get(name):
                raise omni.ConfigError(f"{made} settings ({name}); name a new folder")

    def _upgrade(self, part: Path) -> None:
        """Add the columns that format 1 lacked, since a reader takes a folder's columns from any one part."""
        table = pq.ParquetFile(part).read()
        if table.schema.metadata == SCHEMA.metadata:  # an earlier run got this far
            return
        added = SCHEMA.names[SCHEMA.names.index("error") + 1 :]
        table = table.rename_columns([kept_name(name) if name in added else name for name in table.column_names])
        columns = [pa.nulls(len(table)) if name in added else table[name] for name in self._schema.names]
        self._write_table(part.name, pa.table(columns, schema=self._schema))

    def _differs_only_in_undone_files(self, found: dict[str, Any]) -> bool:
        if found.get("rows") != self.source.rows:  # an early manifest has only the hash of all
            return False
        return all(found["files"].get(str(line)) == self.source.files.get(str(line)) for line in self.done)

    def add(self, row: dict[str, Any]) -> None:
        self._rows.append(row)
        self._bytes += len(row.get("audio") or b"") + len(row.get("text") or "") + len(row.get("reasoning") or "") + 200
        self.done.add(row["line"])
        self.failed += "error" in row
        if "error" in row and len(self.first_errors) < SHOWN_ERRORS:
            self.first_errors.append(row["error"])

    def flush_if_due(self) -> None:
        if self._rows and (self._bytes > PART_BYTES or time.monotonic() - self._flushed > PART_SECONDS):
            self.flush()

    def flush(self) -> None:
        """A retried row takes the place of its failure in the same part, so it is never missing or there twice."""
        # Taken first: an interrupt may then lose these rows, which the next run does again, but never double them.
        rows = sorted(self._rows, key=lambda row: row["line"])
        self._rows = []
        self._bytes = 0
        by_part = defaultdict(list)
        unique = uuid.uuid4().hex[:8]
        failures = 0
        for row in rows:
            failures += "error" in row
            new_part = f"part-{rows[0]['line']:09}-{unique}-{failures // PART_FAILURES}.parquet"
            by_part[self._retried.get(row["line"], new_part)].append(row)
        for name, part_rows in by_part.items():
            table = pa.Table.from_pylist(part_rows, self._schema)
            if (self._folder / name).exists():
                old = pq.read_table(self._folder / name, schema=self._schema)
                table = pa.concat_tables([old.filter(~pc.field("line").isin(table["line"])), table])
            self._write_table(name, table)
        self._flushed = time.monotonic()

    def _write_table(self, name: str, table: pa.Table) -> None:
        self._write(name, lambda file: pq.write_table(table, file, use_dictionary=False))

    def _write(self, name: str, write: Callable[[Any], object]) -> None:
        draft = self._folder / ".draft"
        try:
            with draft.open("wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._folder / name)
            os.fsync(self._handle)
        except OSError as error:
            raise omni.OmniError(f"cannot write to {self._folder}: {error.strerror}; mend that and run again") from None

    def __exit__(self, *_: object) -> None:
        try:
            self.flush()
        finally:
            os.close(self._handle)
