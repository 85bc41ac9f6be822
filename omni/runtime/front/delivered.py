"""What a caller has had of a reply. A replay leaves that out, and must have made the same."""

import array
import math
import zlib
from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni.types import payload
from omni.types.values import Audio

# Audio differs slightly in another batch, so every `_STRIDE`th sample is kept, and compared within a tolerance.
_STRIDE = 97
_RELATIVE = 0.2  # of a chunk's level
_ABSOLUTE = 0.01  # of full scale


class ReplayMismatch(Exception):
    """A replay does not repeat this output."""


class Delivered:
    """Each output is counted in its own units: characters, rows, samples or whole values."""

    def __init__(self) -> None:
        self.counts: Counter[Hashable] = Counter()
        self._checksums: dict[Hashable, int] = {}
        self._probes = array.array("f")  # the samples kept
        self._produced: Counter[Hashable] = Counter()  # by this attempt
        self._produced_checksums: dict[Hashable, int] = {}
        self.mark_restart_point()

    def mark_restart_point(self) -> None:
        """Later attempts begin with what this one has made so far."""
        self._before_restart = (self._produced.copy(), self._produced_checksums.copy())

    def restart(self) -> None:
        self._produced = self._before_restart[0].copy()
        self._produced_checksums = self._before_restart[1].copy()

    def left_to_replay(self, output: Hashable) -> int:
        """How much this attempt has yet to make before anything is new."""
        return self.counts[output] - self._produced[output]

    def check_caught_up(self) -> None:
        for output in [*self._checksums, "audio"]:
            if self.left_to_replay(output):
                raise ReplayMismatch(output)

    def skip(self, output: Hashable, length: int) -> int:
        """Count a chunk without comparing it. Returns how much of it, from its start, the caller has had."""
        repeated = min(length, self.left_to_replay(output))
        self._produced[output] += length
        self.counts[output] += length - repeated
        return repeated

    def repeated(self, output: Hashable, chunk: Any) -> int:
        """As `skip`, for a string, list or array. Where the chunks were cut does not matter."""
        repeated = self.skip(output, len(chunk))
        checksum = _checksum(chunk[:repeated], self._produced_checksums.get(output, 0))
        if not self.left_to_replay(output):
            if checksum != self._checksums.get(output, 0):
                raise ReplayMismatch(output)
            checksum = self._checksums[output] = _checksum(chunk[repeated:], checksum)
        self._produced_checksums[output] = checksum
        return repeated

    def repeated_audio(self, samples: NDArray[Any]) -> int:
        start = self._produced["audio"]
        repeated = self.skip("audio", len(samples))
        probes = samples[-start % _STRIDE :: _STRIDE].astype(np.float32)
        first = math.ceil(start / _STRIDE)
        earlier = np.array(self._probes[first : first + len(probes)], np.float32)
        allowed = _RELATIVE * np.linalg.norm(earlier) + _ABSOLUTE * len(earlier) ** 0.5
        if np.linalg.norm(probes[: len(earlier)] - earlier) > allowed:
            raise ReplayMismatch("audio")
        self._probes.frombytes(probes[len(earlier) :].tobytes())
        return repeated


def _checksum(chunk: Any, checksum: int) -> int:
    """Goes on from `checksum`, so that two parts give the same as their whole."""
    if isinstance(chunk, str):
        return zlib.crc32(chunk.encode(errors="surrogatepass"), checksum)
    if isinstance(chunk, bytes):
        return zlib.crc32(chunk, checksum)
    if payload.is_tensor(chunk):
        return _checksum(payload.pack(chunk).data, checksum)
    if isinstance(chunk, np.ndarray) and chunk.dtype != object:
        return zlib.crc32(np.ascontiguousarray(chunk).data, checksum)
    if isinstance(chunk, Audio):
        return _checksum(chunk.samples, checksum)
    if isinstance(chunk, dict):
        return _checksum(sorted(chunk.items()), checksum)
    if isinstance(chunk, list | tuple | np.ndarray):
        for item in chunk:
            checksum = zlib.crc32(b",", _checksum(item, checksum))
        return checksum
    return _checksum(repr(chunk), checksum)
