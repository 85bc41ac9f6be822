"""Uploaded voices, a safetensors file each. Nothing else is kept, so all who share the folder see the same."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from omni.errors import InvalidRequest, OmniError, quote
from omni.types.payload import Payload

FORMAT_VERSION = 1
MAX_VOICES = 1000
RATE = 24_000  # of the stored samples, so a part of the format
_LOCK_SECONDS = 10

log = logging.getLogger(__name__)


class VoiceFolder:
    """As one caller sees it: its own voices, in a folder of its name, and those at the top, which all may use."""

    def __init__(self, folder: str, caller: str | None = None) -> None:
        self._shared = Path(folder)
        self._folder = Path(folder, "callers", caller) if caller else self._shared

    def __contains__(self, name: str) -> bool:
        return os.path.isfile(self._find(name))

    def _path(self, name: str) -> Path:
        return self._folder / f"{hashlib.sha256(name.lower().encode(errors='replace')).hexdigest()[:32]}.voice"

    def _find(self, name: str) -> Path:
        own = self._path(name)
        return own if os.path.isfile(own) else self._shared / own.name

    def read(self, name: str) -> Payload:
        """As a stage's `voice_reference`."""
        with _opened(self._find(name), f"the voice {quote(name)}") as (file, details):
            if details["embedding_source"] == "direct":
                return {"embedding": file.get_tensor("embedding")}
            clip = {"samples": file.get_tensor("samples"), "sample_rate": RATE}
            return {"audio": clip, "text": details.get("ref_text")}

    def details(self) -> list[dict[str, Any]]:
        found = []
        paths = {path.name: path for folder in (self._shared, self._folder) for path in folder.glob("*.voice")}
        for path in paths.values():
            try:
                with _opened(path, str(path)) as (_, details):
                    found.append(details)
            except InvalidRequest as error:  # one bad file must not hide the others
                log.warning("%s", error)
        return sorted(found, key=lambda details: details["name"])

    def write(self, details: dict[str, Any], tensors: dict[str, np.ndarray]) -> None:
        """A kill at any point leaves the old voice of that name or the new one, and at most one unfinished file."""
        path = self._path(details["name"])
        unfinished = self._folder / "unfinished"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / "lock", timeout=_LOCK_SECONDS):
                if not path.exists() and len(list(self._folder.glob("*.voice"))) >= MAX_VOICES:
                    raise InvalidRequest(f"there are {MAX_VOICES} uploaded voices already; delete one", "name")
                with unfinished.open("wb") as file:
                    file.write(save(tensors, {"version": str(FORMAT_VERSION), "details": json.dumps(details)}))
                    file.flush()
                    os.fsync(file.fileno())
                unfinished.replace(path)
        except OSError as error:
            raise OmniError(f"cannot write to server.voices_folder: {error.strerror or 'it is locked'}") from None

    def delete(self, name: str) -> bool:
        try:
            self._path(name).unlink()
        except FileNotFoundError:
            if name in self:
                raise InvalidRequest(f"the voice {quote(name)} is shared, so only the operator can delete it") from None
            return False
        except OSError as error:
            raise OmniError(f"cannot delete from server.voices_folder: {error.strerror}") from None
        return True


@contextlib.contextmanager
def _opened(path: Path, what: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        with safe_open(path, "np") as file:
            if (stored := file.metadata())["version"] != str(FORMAT_VERSION):
                raise InvalidRequest(f"{what} is not in format version {FORMAT_VERSION}; upgrade ray-omni", "voice")
            yield file, json.loads(stored["details"])
    except (OSError, SafetensorError, KeyError, TypeError, json.JSONDecodeError):
        raise InvalidRequest(f"{what} is damaged or was just deleted; upload it again", "voice") from None
