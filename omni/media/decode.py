"""Audio as users send it, to mono float32 at the rate a model wants."""

import base64
import binascii
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import av
import numpy as np
import soxr
from numpy.typing import NDArray

from omni.errors import InvalidRequest
from omni.media.interrupt import while_wanted

MIN_RATE, MAX_RATE = 1_000, 384_000
_TOO_LONG = "takes the request past its limit on audio; send less or raise limits.max_audio_seconds"
SLACK_SECONDS = 0.25  # codecs pad and trim their ends
# Containers only. Playlists and the like would have the decoder open other files and URLs.
_CONTAINERS = "wav,w64,aiff,au,caf,flac,mp3,aac,ogg,mov,matroska,amr,asf,avi,mpegts,flv,gif"
_SAFE = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
# PyAV 18 raises for a tag that is not UTF-8 unless told otherwise. PyAV 19 does not, and has no such argument.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}


class _Limit(NamedTuple):
    seconds: float
    message: str

    def check(self, seconds: float) -> None:
        if seconds > self.seconds + 1e-6:
            raise refusal(self.message)


def open_container(data: bytes) -> av.container.InputContainer:
    return av.open(io.BytesIO(data), "r", container_options=_SAFE, **_ANY_TAGS)


def file_bytes(source: Any, what: str) -> bytes:
    if isinstance(source, bytes):
        return source
    try:
        text = "".join(source["base64"].split())
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except (binascii.Error, ValueError, TypeError, KeyError, AttributeError):
        raise refusal(f"{what} is not valid base64; encode the file's bytes") from None


def decode_audio(
    source: Any, rate: int, max_seconds: float, what: str = "the audio", too_long: str = _TOO_LONG
) -> NDArray[np.float32]:
    """`source` is a file's bytes, {"base64": ...} or {"samples": ..., "sample_rate": ...}.

    A refusal starts with `what`, and for a clip of over `max_seconds` goes on with `too_long`.
    """
    limit = _Limit(max_seconds, f"{what} {too_long}")
    if isinstance(source, dict) and "samples" in source:
        samples = _from_array(source, rate, limit, what)
    else:
        try:
            samples = _from_file(file_bytes(source, what), rate, limit, what)
        except (av.FFmpegError, OSError, ValueError):
            raise refusal(f"{what} cannot be decoded; send a whole WAV, MP3, FLAC, Ogg, M4A or WebM file") from None
    if not len(samples):
        raise refusal(f"{what} holds no samples; send a recording that has some")
    if not np.isfinite(samples).all():
        raise refusal(f"{what} holds NaN or infinite samples")
    return samples


def _from_array(source: dict[str, Any], rate: int, limit: _Limit, what: str) -> NDArray[np.float32]:
    samples, own_rate = np.asarray(source["samples"]), source.get("sample_rate")
    if samples.ndim != 1 or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
        raise refusal(f"{what} must be a 1-D array of floats or int16, not {samples.dtype} {list(samples.shape)}")
    own_rate = _checked_rate(own_rate, what)
    limit.check(len(samples) / own_rate)
    samples = (samples / 32768 if samples.dtype == np.int16 else samples).astype(np.float32)
    return samples if own_rate == rate else soxr.resample(samples, own_rate, rate)


def _from_file(data: bytes, rate: int, limit: _Limit, what: str) -> NDArray[np.float32]:
    """Resamples frame by frame, so memory follows the output and a false header cannot pass the limit."""
    pieces, seconds, resampler = [np.zeros(0, np.float32)], 0.0, None
    to_float = av.AudioResampler(format="flt")  # interleaved
    mix = _Downmix()
    with open_container(data) as container:
        if not container.streams.audio:
            raise refusal(f"{what} has no sound track")
        if container.streams.audio[0].codec_context is None:  # there is no decoder for it
            raise ValueError
        if container.duration is None or container.duration / av.time_base > limit.seconds:
            _measure(data, limit)
        promised = _promised_seconds(container, data)
        for packet_frame in _frames(container):
            for frame in to_float.resample(packet_frame):
                resampler = resampler or soxr.ResampleStream(_checked_rate(frame.sample_rate, what), rate, 1)
                seconds += frame.samples / frame.sample_rate
                limit.check(seconds)
                channels = np.asarray(frame.to_ndarray(), np.float32).reshape(frame.samples, -1)
                pieces.append(resampler.resample_chunk(mix(channels)))
    if seconds < promised - SLACK_SECONDS or is_cut_off(data):
        raise refusal(f"{what} is cut off; send the whole file")
    if resampler:
        pieces.append(resampler.resample_chunk(pieces[0], last=True))
    return np.concatenate(pieces)


class _Downmix:
    """The mean of the channels. Where they cancel, as after a miswired cable, those in opposition are inverted."""

    _MEMORY = 1 << 14  # samples; a few periods of one low note, out of phase between two microphones, do not count
    _CANCELLED = 0.25  # of the power that the sum of unrelated channels has

    def __init__(self) -> None:
        self._products = np.zeros((0, 0))  # [channels, channels], of the recent past
        self._signs = np.ones(0, np.float32)

    def __call__(self, block: NDArray[np.float32]) -> NDArray[np.float32]:
        """[samples, channels] -> [samples]"""
        count, channels = block.shape
        if channels == 1 or not count or not np.isfinite(block).all():
            return block.mean(1)
        if channels != len(self._signs):
            self._products, self._signs = np.zeros((channels, channels)), np.ones(channels, np.float32)
        silent = not self._products.any()
        rows = block.T.astype(np.float64, order="C")
        rows -= rows.mean(1, keepdims=True)
        products = self._products = self._products * np.exp(-count / self._MEMORY) + rows @ rows.T
        before, apart = self._signs, products.trace()
        if products.sum() > apart:
            self._signs = np.ones_like(before)
        elif before @ products @ before < self._CANCELLED * apart:
            signs = np.where(products[products.diagonal().argmax()] < 0, -1, 1).astype(np.float32)
            self._signs = signs * signs[0]
        if not silent and (before != self._signs).any():  # faded, or it would click
            return (block * np.linspace(before, self._signs, count, dtype=np.float32)).mean(1)
        return block.mean(1) if self._signs.min() > 0 else block @ (self._signs / channels)


def _frames(container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
    """A few packets may be no sound: tags, padding, or the header of a second file joined on."""
    bad = 0
    for count, packet in enumerate(while_wanted(container.demux(container.streams.audio[0]))):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if (bad := bad + 1) > 4 + count // 20:
                raise


def _measure(data: bytes, limit: _Limit) -> None:
    """Refuse what is too long by its packets, undecoded. A header may lack the length, or only guess it."""
    seconds = 0.0
    with open_container(data) as container:
        for packet in while_wanted(container.demux(container.streams.audio[0])):
            seconds += (packet.duration or 0) * float(packet.time_base or 0)
            limit.check(seconds - SLACK_SECONDS)


def _promised_seconds(container: av.container.InputContainer, data: bytes) -> float:
    """The length in the header, for the formats where that is a record and not a guess."""
    stream, kind = container.streams.audio[0], container.format.name.split(",")[0]
    if kind == "matroska" and len(container.streams) == 1:
        return max(0, (container.duration or 0) - (container.start_time or 0)) / av.time_base
    start = sum(byte << 7 * at for at, byte in enumerate(data[9:5:-1])) if data[:3] == b"ID3" else 0
    counted = kind == "mp3" and any(tag in data[start : start + 64] for tag in (b"Xing", b"Info"))
    return float((stream.duration or 0) * (stream.time_base or 0)) if counted or kind in ("flac", "mov") else 0


def is_cut_off(data: bytes) -> bool:
    """For the formats whose length the decoder takes from the size of the file."""
    if data[:4] in (b"RIFF", b"FORM"):
        size = int.from_bytes(data[4:8], "little" if data[:4] == b"RIFF" else "big")
        return len(data) + 64 < size < 0x7F000000  # recorders that cannot know the length write a huge one
    if data[:4] == b"OggS":
        page = data[data.rfind(b"OggS\0") :]
        return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    return False


def _checked_rate(rate: Any, what: str) -> int:
    if not (isinstance(rate, int | np.integer) and MIN_RATE <= rate <= MAX_RATE):
        raise refusal(f"the sample rate of {what} must be a whole number from {MIN_RATE} to {MAX_RATE}")
    return int(rate)


def refusal(message: str, param: str = "messages") -> InvalidRequest:
    return InvalidRequest(message, param, "invalid_media")
