"""Mono float32 samples to PCM16 and to files."""

import io
import os
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni.errors import InvalidRequest, quote

CODECS = {  # FFmpeg's container and codec
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
}
FILE_FORMATS = ("wav", *CODECS)
_OPUS_RATES = (8_000, 12_000, 16_000, 24_000, 48_000)
_UNKNOWN_SIZE = 0xFFFFFFFF


def pcm16(samples: NDArray[np.float32]) -> bytes:
    """Scaled by 32768, as decoders do it, so n / 32768 comes back as n."""
    return bytes(np.clip(np.rint(samples * 32768.0), -32768, 32767).astype("<i2").tobytes())


def wav_header(rate: int, size: int = _UNKNOWN_SIZE) -> bytes:
    """For `size` bytes of mono PCM16."""
    fields = b"RIFF", min(36 + size, _UNKNOWN_SIZE), b"WAVEfmt ", 16, 1, 1, rate, 2 * rate, 2, 16, b"data", size
    return struct.pack("<4sI8sIHHIIHH4sI", *fields)


def format_of(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in FILE_FORMATS:
        raise InvalidRequest(f"cannot write {quote(os.fspath(path))}; end its name in .{', .'.join(FILE_FORMATS)}")
    return suffix


def encode(samples: NDArray[np.float32], rate: int, format: str) -> bytes:
    """`format` is pcm16 or one of FILE_FORMATS."""
    pcm = pcm16(samples)
    if format == "pcm16":
        return pcm
    if format == "wav":
        return wav_header(rate, len(pcm)) + pcm
    import av

    container_name, codec = CODECS[format]
    frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm or b"\0\0", "<i2")[None], format="s16", layout="mono")
    frame.sample_rate = rate
    if format == "opus" and rate not in _OPUS_RATES:
        rate = 24_000  # the encoder resamples
    file = io.BytesIO()
    with av.open(file, "w", container_name) as container:
        stream = container.add_stream(codec, rate, layout="mono")
        assert isinstance(stream, av.AudioStream)
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


class Resampler:
    """For a stream. The joined output does not depend on how the input was cut."""

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._stream: Any = None

    def push(self, samples: NDArray[np.float32], rate: int) -> NDArray[np.float32]:
        if rate == self._rate:
            return samples
        import soxr

        self._stream = self._stream or soxr.ResampleStream(rate, self._rate, 1)
        return self._stream.resample_chunk(np.ascontiguousarray(samples))

    def flush(self) -> NDArray[np.float32]:
        nothing = np.zeros(0, np.float32)
        return self._stream.resample_chunk(nothing, last=True) if self._stream else nothing
