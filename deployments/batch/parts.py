"""The output folder. A part appears whole or not at all, so the parts say exactly which rows are done."""

import fcntl
import json
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import omni
from deployments.batch.survey import Survey, survey

FORMAT_VERSION = 2
MANIFEST = "_omni.json"  # readers of Parquet folders skip names that start with _ or .
PART_BYTES = 16 << 20
PART_SECONDS = 10
PART_FAILURES = 64  # since a retry writes their part again, and their results may be large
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


class Parts:
    def __init__(self, folder: Path, source: Survey, settings: dict[str, Any], retry: bool = False) -> None:
        """With `retry`, a row that failed counts as not done, and stays in its part until it is replaced there."""
        self.done: set[int] = set()  # lines
        self.failed = 0
        self.source = source
        self._folder = folder
        self._retry = retry
        self._schema = pa.schema(
            [*SCHEMA, *((kept_name(name), kind) for name, kind in source.kept.items())], SCHEMA.metadata
        )
        self._retried: dict[int, tuple[Path, str]] = {}  # by line: its part and its error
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
            self._claim({"version": FORMAT_VERSION, "settings": settings, "keep": list(source.kept)} | hashes)
        except BaseException:
            os.close(self._handle)
            raise

    def _claim(self, manifest: dict[str, Any]) -> None:
        folder = self._folder
        path = self._folder / MANIFEST
        try:
            fcntl.flock(self._handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise omni.ConfigError(f"another run is writing to {folder}; wait for it to end") from None
        parts = sorted(folder.glob("part-*.parquet"))
        try:
            found = json.loads(path.read_bytes()) if path.exists() else {}
            if not found and any(not each.name.startswith(".") for each in folder.iterdir()):
                raise omni.ConfigError(f"{folder} holds other files; name a new or empty folder")
            if found and found["version"] > FORMAT_VERSION:
                raise omni.ConfigError(f"{folder} is in a later batch format than {FORMAT_VERSION}; upgrade ray-omni")
            for part in parts:
                for row in pq.read_table(part, columns=["line", "error"]).to_pylist():
                    if self._retry and row["error"] is not None:
                        self._retried[row["line"]] = part, row["error"]
                    else:
                        self.done.add(row["line"])
                        self.failed += row["error"] is not None
            if found and parts:
                self._check(found, manifest)
            for part in parts if found.get("version") == 1 else ():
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
        columns = [table[each.name] if each.name not in added else pa.nulls(len(table)) for each in self._schema]
        self._write_table(part.name, pa.table(columns, schema=self._schema))

    def _differs_only_in_undone_files(self, found: dict[str, Any]) -> bool:
        source = self.source
        if "rows" in found:
            same = (found["files"].get(str(line)) == source.files.get(str(line)) for line in self.done)
            return bool(found["rows"] == source.rows and all(same))
        # The first release kept one hash of all, and a row's error names only the first file that was missing.
        missing = {line: error for line, (_, error) in self._retried.items() if "is not a file" in error}
        reached: set[int] = set()

        def from_the_named_on(line: int, file: Path) -> bool:
            reached.update([line] if file.name in missing.get(line, "") else [])
            return line in reached

        guesses: list[Callable[[int, Path], bool]] = [
            from_the_named_on,
            lambda line, file: file.name in missing.get(line, ""),
            lambda line, file: line in missing,
        ]
        return any(survey(source.path, skips=skips).whole == found["input"] for skips in guesses)

    def add(self, row: dict[str, Any]) -> None:
        self._rows.append(row)
        self._bytes += len(row.get("audio") or b"") + len(row.get("text") or "") + len(row.get("reasoning") or "") + 200
        self.done.add(row["line"])
        self.failed += row.get("error") is not None

    def flush(self, if_due: bool = False) -> None:
        due = self._bytes > PART_BYTES or time.monotonic() - self._flushed > PART_SECONDS
        if self._rows and (due or not if_due):
            # Taken first: an interrupt may then lose these rows, which the next run does again, but never double them.
            rows = sorted(self._rows, key=lambda row: row["line"])
            self._rows = []
            self._bytes = 0
            groups: defaultdict[Path | int, list[dict[str, Any]]] = defaultdict(list)
            failures = 0
            for row in rows:
                failures += row.get("error") is not None
                groups[self._retried.get(row["line"], [failures // PART_FAILURES])[0]].append(row)
            for part, own in groups.items():
                self._save(own, part if isinstance(part, Path) else None)
            self._flushed = time.monotonic()

    def _save(self, rows: list[dict[str, Any]], part: Path | None) -> None:
        """As a new part, or in the place of the same rows of an old one. So a row is never missing or there twice."""
        table = pa.Table.from_pylist(rows, self._schema)
        if part:
            old = pq.read_table(part, schema=self._schema)
            table = pa.concat_tables([old.filter(~pc.field("line").isin(table["line"])), table])
        name = part.name if part else f"part-{rows[0]['line']:09}-{uuid.uuid4().hex[:8]}.parquet"
        self._write_table(name, table)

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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.flush()
        finally:
            os.close(self._handle)
