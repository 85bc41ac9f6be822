"""A recording of a voice that is to be cloned."""

import hashlib
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from omni.errors import InvalidRequest
from omni.media.decode import SLACK_SECONDS, decode_audio, file_bytes, refusal

MAX_MB = 10
MIN_SECONDS = 1
MAX_SECONDS = 30
_CACHE_SIZE = 1024  # voices
_SILENT = 1e-3  # -60 dB, in the loudest 20 ms

T = TypeVar("T")


def decode_voice(source: Any, rate: int, what: str = "ref_audio") -> NDArray[np.float32]:
    """As `decode_audio`, within the limits on such a clip."""
    wanted = f"send {MIN_SECONDS} to {MAX_SECONDS} s of someone speaking"
    if not (isinstance(source, dict) and "samples" in source):
        source = file_bytes(source, what)
        if len(source) > MAX_MB << 20:
            raise refusal(f"{what} is over {MAX_MB} MB; send a shorter clip, or a compressed one", what)
    try:
        samples = decode_audio(source, rate, MAX_SECONDS + SLACK_SECONDS, what, f"is too long; {wanted}")
    except InvalidRequest as error:
        raise refusal(str(error), what) from None
    if len(samples) < MIN_SECONDS * rate:
        raise refusal(f"{what} lasts {len(samples) / rate:.2f} s; {wanted}", what)
    window = rate // 50
    if samples[: len(samples) // window * window].reshape(-1, window).std(1).max() < _SILENT:
        raise refusal(f"{what} is silent; {wanted}", what)
    return samples


class VoiceCache(Generic[T]):
    """What `make` gave for the samples of each recent clip, so that a known one is not even decoded."""

    def __init__(self, rate: int, make: Callable[[NDArray[np.float32]], T]) -> None:
        self._rate = rate
        self._make = make
        self._known: LRUCache[bytes, T] = LRUCache(_CACHE_SIZE)

    def prepare(self, source: Any, cache_salt: bytes = b"") -> dict[str, Any]:
        """For a stage's `prepare`, where decoding holds up no step. The result goes to `get`."""
        clip = {"key": cache_salt + _digest(source), "source": source}
        if clip["key"] not in self._known:
            clip["samples"] = decode_voice(source, self._rate)
        return clip

    def get(self, clip: dict[str, Any]) -> T:
        if clip["key"] not in self._known:  # also if it was known at `prepare`, and has been dropped since
            samples = clip["samples"] if "samples" in clip else decode_voice(clip["source"], self._rate)
            self._known[clip["key"]] = self._make(samples)
        return self._known[clip["key"]]


def _digest(source: Any) -> bytes:
    if isinstance(source, dict) and "samples" in source:
        samples = np.ascontiguousarray(source["samples"])
        kind = repr((samples.dtype, samples.shape, source.get("sample_rate"))).encode()
        return hashlib.sha256(samples.data).digest() + kind
    return hashlib.sha256(file_bytes(source, "ref_audio")).digest()
