"""A recording of a voice that is to be cloned."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni.errors import InvalidRequest
from omni.media.decode import TOO_LONG, decode_audio, file_bytes, refusal

MAX_MB, MIN_SECONDS, MAX_SECONDS = 10, 1, 30
_PADDING = 0.25  # seconds that a codec may add to a clip
_SILENT = 1e-3  # -60 dB, in the loudest 20 ms


def decode_voice(source: Any, rate: int, what: str = "ref_audio") -> NDArray[np.float32]:
    """As `decode_audio`, within the limits on such a clip."""
    wanted = f"send {MIN_SECONDS} to {MAX_SECONDS} s of someone speaking"
    if not (isinstance(source, dict) and "samples" in source):
        source = file_bytes(source, what)
        if len(source) > MAX_MB << 20:
            raise refusal(f"{what} is over {MAX_MB} MB; send a shorter clip, or a compressed one", what)
    try:
        samples = decode_audio(source, rate, MAX_SECONDS + _PADDING, what)
    except InvalidRequest as error:
        raise refusal(f"{what} is too long; {wanted}" if TOO_LONG in str(error) else str(error), what) from None
    if len(samples) < MIN_SECONDS * rate:
        raise refusal(f"{what} lasts {len(samples) / rate:.2f} s; {wanted}", what)
    window = rate // 50
    if samples[: len(samples) // window * window].reshape(-1, window).std(1).max() < _SILENT:
        raise refusal(f"{what} is silent; {wanted}", what)
    return samples


def voice_digest(source: Any) -> bytes:
    """What a stage knows a clip by, without decoding it."""
    if isinstance(source, dict) and "samples" in source:
        samples = np.ascontiguousarray(source["samples"])
        kind = repr((samples.dtype, samples.shape, source.get("sample_rate"))).encode()
        return hashlib.sha256(samples.data).digest() + kind
    return hashlib.sha256(file_bytes(source, "ref_audio")).digest()
