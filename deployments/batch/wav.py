"""The speech in an output folder, as one WAV file for each row."""

import re
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq

import omni

AUDIO_FOLDER = "_audio"  # readers of the Parquet folder skip this name
_MAX_STEM = 200  # bytes; file systems take 255
_UNSAFE = re.compile(r"[^\w .-]|^[ .-]")


def write_wav_files(folder: Path) -> int:
    """Returns how many. A name is the row's id, made safe, and with its line if that alone could be another's."""
    parts = sorted(folder.glob("part-*.parquet"))
    ids = [id for part in parts for id in pq.read_table(part, columns=["id"])["id"].to_pylist()]
    uses = Counter(_stem(id).casefold() for id in ids)  # some file systems ignore case
    count = 0
    try:
        (folder / AUDIO_FOLDER).mkdir(exist_ok=True)
        for part in parts:
            for row in pq.read_table(part, columns=["id", "line", "audio"]).to_pylist():
                stem = _stem(row["id"])
                name = stem if uses[stem.casefold()] == 1 else f"{stem}~{row['line']}"
                if row["audio"]:
                    (folder / AUDIO_FOLDER / f"{name}.wav").write_bytes(row["audio"])
                    count += 1
    except OSError as error:
        raise omni.OmniError(f"cannot write {error.filename}: {error.strerror}; mend that and run again") from None
    return count


def _stem(id: str) -> str:
    return _UNSAFE.sub("_", id).encode()[:_MAX_STEM].decode(errors="ignore")
