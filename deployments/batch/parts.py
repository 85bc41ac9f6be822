"""The output folder. A part appears whole or not at all, so the parts say exactly which rows are done."""

import fcntl
import json
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

import omni

FORMAT_VERSION = 1
MANIFEST = "_omni.json"  # readers of Parquet folders skip names that start with _ or .
PART_BYTES, PART_SECONDS = 16 << 20, 10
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
    },
    {"ray_omni.batch": str(FORMAT_VERSION)},
)


class Parts:
    def __init__(self, folder: Path, source: str, settings: dict[str, Any]) -> None:
        """`source` is a hash of the input."""
        self.done: set[int] = set()  # lines
        self.failed = 0
        self._folder = folder
        self._rows: list[dict[str, Any]] = []
        self._bytes = 0
        self._flushed = time.monotonic()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._handle = os.open(folder, os.O_RDONLY)
        except OSError as error:
            raise omni.ConfigError(f"cannot use {folder} as the output folder: {error.strerror}") from None
        try:
            self._claim({"version": FORMAT_VERSION, "input": source, "settings": settings})
        except BaseException:
            os.close(self._handle)
            raise

    def _claim(self, manifest: dict[str, Any]) -> None:
        folder, path = self._folder, self._folder / MANIFEST
        try:
            fcntl.flock(self._handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise omni.ConfigError(f"another run is writing to {folder}; wait for it to end") from None
        parts = sorted(folder.glob("part-*.parquet"))
        try:
            found = json.loads(path.read_bytes()) if path.exists() else {}
            if not found and any(not each.name.startswith(".") for each in folder.iterdir()):
                raise omni.ConfigError(f"{folder} holds other files; name a new or empty folder")
            if found and found["version"] != FORMAT_VERSION:
                raise omni.ConfigError(f"{folder} is not in batch format {FORMAT_VERSION}; upgrade ray-omni")
            for key in ("input", "settings") if found and parts else ():
                if found[key] != manifest[key]:
                    raise omni.ConfigError(f"{folder} was made from other {key}; name a new folder")
            for part in parts:
                table = pq.read_table(part, columns=["line", "error"])
                self.done.update(table["line"].to_pylist())
                self.failed += len(table) - table["error"].null_count
        except (ValueError, KeyError, TypeError, OSError) as error:
            raise omni.ConfigError(f"{folder} is damaged ({error}); remove that file, or name a new folder") from None
        if not parts:
            self._write(MANIFEST, lambda file: file.write(json.dumps(manifest, indent=1).encode()))

    def add(self, row: dict[str, Any]) -> None:
        self._rows.append(row)
        self._bytes += len(row.get("audio") or b"") + len(row.get("text") or "") + 200
        self.done.add(row["line"])
        self.failed += row.get("error") is not None

    def flush(self, if_due: bool = False) -> None:
        due = self._bytes > PART_BYTES or time.monotonic() - self._flushed > PART_SECONDS
        if self._rows and (due or not if_due):
            # Taken first: an interrupt may then lose these rows, which the next run does again, but never double them.
            rows, self._rows, self._bytes = sorted(self._rows, key=lambda row: row["line"]), [], 0
            table = pa.Table.from_pylist(rows, SCHEMA)
            name = f"part-{rows[0]['line']:09}-{uuid.uuid4().hex[:8]}.parquet"
            self._write(name, lambda file: pq.write_table(table, file, use_dictionary=False))
            self._flushed = time.monotonic()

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
