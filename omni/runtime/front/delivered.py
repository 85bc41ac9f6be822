"""What a caller has had of a reply. A replay leaves that out, and must have made the same."""

import array
import zlib
from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni.types import payload
from omni.types.values import Audio

# Sound is rounded differently in another batch, so it is compared at every so many samples, and within a tolerance.
_STRIDE = 97
_RELATIVE = 0.2
_ABSOLUTE = 0.01  # of a piece's level, and of full scale


class ReplayMismatch(Exception):
    """A replay does not repeat this output."""


class Delivered:
    """Each output is counted in its own units: characters, rows, samples or whole values."""

    def __init__(self) -> None:
        self.counts: Counter[Hashable] = Counter()
        self._checksums: dict[Hashable, int] = {}
        self._probes = array.array("f")  # of the sound
        self.restart()

    def restart(self) -> None:
        self._made: Counter[Hashable] = Counter()  # by this attempt
        self._made_checksums: dict[Hashable, int] = {}

    def lacking(self, output: Hashable) -> int:
        """How much this attempt has yet to make before anything is new."""
        return self.counts[output] - self._made[output]

    def check_caught_up(self) -> None:
        for output in filter(self.lacking, [*self._checksums, "audio"]):
            raise ReplayMismatch(output)

    def skip(self, output: Hashable, length: int) -> int:
        """Count a piece without comparing it. Returns how much of it, from its start, the caller has had."""
        repeated = min(length, self.lacking(output))
        self._made[output] += length
        self.counts[output] += length - repeated
        return repeated

    def repeated(self, output: Hashable, piece: Any) -> int:
        """As `skip`, for a string, list or array. Where the pieces were cut does not matter."""
        repeated = self.skip(output, len(piece))
        checksum = _checksum(piece[:repeated], self._made_checksums.get(output, 0))
        if not self.lacking(output):
            if checksum != self._checksums.get(output, 0):
                raise ReplayMismatch(output)
            checksum = self._checksums[output] = _checksum(piece[repeated:], checksum)
        self._made_checksums[output] = checksum
        return repeated

    def repeated_sound(self, samples: NDArray[Any]) -> int:
        start = self._made["audio"]
        repeated = self.skip("audio", len(samples))
        probes = samples[-start % _STRIDE :: _STRIDE].astype(np.float32)
        first = -(-start // _STRIDE)
        earlier = np.array(self._probes[first : first + len(probes)], np.float32)
        allowed = _RELATIVE * np.linalg.norm(earlier) + _ABSOLUTE * len(earlier) ** 0.5
        if np.linalg.norm(probes[: len(earlier)] - earlier) > allowed:
            raise ReplayMismatch("audio")
        self._probes.frombytes(probes[len(earlier) :].tobytes())
        return repeated


def _checksum(piece: Any, checksum: int) -> int:
    """Goes on from `checksum`, so that two parts give the same as their whole."""
    if isinstance(piece, str):
        return zlib.crc32(piece.encode(errors="surrogatepass"), checksum)
    if isinstance(piece, bytes):
        return zlib.crc32(piece, checksum)
    if payload.is_tensor(piece):
        return _checksum(payload.pack(piece).data, checksum)
    if isinstance(piece, np.ndarray) and piece.dtype != object:
        return zlib.crc32(np.ascontiguousarray(piece).data, checksum)
    if isinstance(piece, Audio):
        return _checksum(piece.samples, checksum)
    if isinstance(piece, dict):
        return _checksum(sorted(piece.items()), checksum)
    if isinstance(piece, list | tuple | np.ndarray):
        for item in piece:
            checksum = zlib.crc32(b",", _checksum(item, checksum))
        return checksum
    return _checksum(repr(piece), checksum)
