"""Audio as users send it, to mono float32 at the rate a model wants."""

import base64
import binascii
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from itertools import groupby
from typing import Any, NamedTuple

import av
import numpy as np
import soxr
from numpy.typing import NDArray

from omni.errors import InvalidRequest
from omni.media.encode import Resampler
from omni.media.interrupt import while_wanted
from omni.media.joined import files_in

MIN_RATE = 1_000
MAX_RATE = 384_000
_TOO_LONG = "takes the request past its limit on audio; send less or raise limits.max_audio_seconds"
SLACK_SECONDS = 0.25  # codecs pad and trim their ends
MAX_TRACKS = 8  # that are searched for one that is not silent
MAX_JOINED = 50_000  # files in one; an hour in pieces of 0.1 s has fewer
_SILENT = 1e-4  # -80 dB
_LOUDEST = 1e12  # beyond any integer's scale; a spectrogram of much more would overflow
_GAP_SECONDS = 0.1  # timestamps jitter by less
_UNTIMED = ("aac", "ac3", "eac3", "flac", "mp3")  # FFmpeg makes their times up, from the first sample rate
_JUMP_SECONDS = 10  # as in ffmpeg: where a format's clock may be reset, a longer step is a reset and no pause
_XING = re.compile(rb"(?:Xing|Info).{8}(?P<size>.{4})", re.DOTALL)  # after its flags and its count of frames
# Containers only. Playlists and the like would have the decoder open other files and URLs.
_CONTAINERS = "wav,w64,aiff,au,caf,flac,mp3,aac,ogg,mov,matroska,amr,asf,avi,mpeg,mpegts,flv,gif"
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
    if isinstance(source, str):  # a path, which only the caller's process may open
        raise refusal(f"{what} is a string; give the file's bytes, or its path in a part of a message")
    try:
        text = "".join(source["base64"].split())
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except (binascii.Error, ValueError, TypeError, KeyError, AttributeError):
        raise refusal(f"{what} is not valid base64; encode the file's bytes") from None


def decode_audio(
    source: Any,
    rate: int,
    max_seconds: float,
    what: str = "the audio",
    too_long: str = _TOO_LONG,
    warn: Callable[[str], object] = lambda message: None,
) -> NDArray[np.float32]:
    """`source` is a file's bytes, {"base64": ...}, an omni.Audio, or a dict of its fields.

    A refusal starts with `what`, and for a clip of over `max_seconds` goes on with `too_long`.
    `warn` is told of sound tracks that were left out.
    """
    limit = _Limit(max_seconds, f"{what} {too_long}")
    source = vars(source) if is_dataclass(source) else source
    if isinstance(source, dict) and "samples" in source:
        samples = _from_array(source, rate, limit, what)
    else:
        try:
            samples = _from_file(file_bytes(source, what), rate, limit, what, warn)
        except (av.FFmpegError, OSError, ValueError):
            raise refusal(f"{what} cannot be decoded; send a whole WAV, MP3, FLAC, Ogg, M4A or WebM file") from None
    if not len(samples):
        raise refusal(f"{what} holds no samples; send a recording that has some")
    peak = np.abs([samples.min(), samples.max()]).max()
    if not np.isfinite(peak):
        raise refusal(f"{what} holds NaN or infinite samples")
    if peak > _LOUDEST:
        raise refusal(f"{what} holds samples as large as {peak:.0e}; scale them to lie from -1 to 1")
    return samples


def _from_array(source: dict[str, Any], rate: int, limit: _Limit, what: str) -> NDArray[np.float32]:
    samples = np.asarray(source["samples"])
    source_rate = source.get("sample_rate")
    if samples.ndim != 1 or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
        raise refusal(f"{what} must be a 1-D array of floats or int16, not {samples.dtype} {list(samples.shape)}")
    source_rate = _checked_rate(source_rate, what)
    limit.check(len(samples) / source_rate)
    samples = (samples / 32768 if samples.dtype == np.int16 else samples).astype(np.float32, copy=False)
    return samples if source_rate == rate else soxr.resample(samples, source_rate, rate)


def _from_file(data: bytes, rate: int, limit: _Limit, what: str, warn: Callable[[str], object]) -> NDArray[np.float32]:
    """The track that a player would choose or, if that is silent, the next that is not."""
    with open_container(data) as container:
        tracks = container.streams.audio
        if not tracks:
            raise refusal(f"{what} has no sound track")
        usable = [number for number, track in enumerate(tracks) if track.codec_context is not None]  # have a decoder
        usable.sort(key=lambda number: not tracks[number].disposition & av.stream.Disposition.default)
    if not usable:
        raise ValueError
    for number in usable[:MAX_TRACKS]:
        samples = _resampled(_blocks(data, number, limit, what), rate)
        if samples.max(initial=0) > _SILENT:
            break
    if len(tracks) > 1:
        warn(f"{what} has {len(tracks)} sound tracks, and only track {number + 1} was heard; send the others apart")
    return samples


def _resampled(blocks: Iterator[tuple[int, NDArray[np.float32]]], rate: int) -> NDArray[np.float32]:
    """Block by block into one growing buffer, so that a long recording is in memory only once."""
    output = bytearray()
    for source_rate, run in groupby(blocks, lambda block: block[0]):
        resampler = Resampler(rate)
        for _, samples in run:
            output += resampler.push(samples, source_rate).tobytes()
        output += resampler.flush().tobytes()
    return np.frombuffer(output, np.float32)


def _blocks(data: bytes, track: int, limit: _Limit, what: str) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """Mono samples with their rate, and silence where a player has it. A false header cannot pass the limit."""
    seconds = 0.0
    mix = _Downmix()
    for count, file in enumerate(files_in(data)):
        if count == MAX_JOINED:
            raise refusal(f"{what} is over {MAX_JOINED} files joined together; send it as one")
        start = seconds
        with open_container(file) as container:
            if track >= len(container.streams.audio):
                raise ValueError
            stream = container.streams.audio[track]
            if container.duration is None or container.duration / av.time_base > limit.seconds:
                _check_length(file, track, limit)
            stated = _stated_seconds(container, stream, file)
            for time, frame in _as_floats(_frames(container, stream)):
                rate = _checked_rate(frame.sample_rate, what)
                gap = start + time - seconds
                if gap > _GAP_SECONDS:
                    seconds += gap
                    limit.check(seconds)
                    yield from _silence(round(gap * rate), rate)
                seconds += frame.samples / rate
                limit.check(seconds)
                yield rate, mix(np.asarray(frame.to_ndarray(), np.float32).reshape(frame.samples, -1))
        if seconds - start < stated - SLACK_SECONDS or is_cut_off(file):
            raise refusal(f"{what} is cut off; send the whole file")


def _silence(samples: int, rate: int) -> Iterator[tuple[int, NDArray[np.float32]]]:
    for done in while_wanted(range(0, samples, rate)):
        yield rate, np.zeros(min(rate, samples - done), np.float32)


class _Downmix:
    """The mean of the channels. Where they cancel, as after a miswired cable, those in opposition are inverted."""

    _MEMORY = 1 << 14  # samples; a few periods of one low note, out of phase between two microphones, do not count
    _CANCELLED = 0.25  # of the power that the sum of unrelated channels has

    def __init__(self) -> None:
        self._covariance = np.zeros((0, 0))  # [channels, channels], of the recent past, and not divided by its length
        self._signs = np.ones(0, np.float32)

    def __call__(self, block: NDArray[np.float32]) -> NDArray[np.float32]:
        """[samples, channels] -> [samples]"""
        count, channels = block.shape
        if channels == 1 or not count or not np.isfinite(block).all():
            return block.mean(1)
        if channels != len(self._signs):
            self._covariance = np.zeros((channels, channels))
            self._signs = np.ones(channels, np.float32)
        silent = not self._covariance.any()
        rows = block.T.astype(np.float64, order="C")
        rows -= rows.mean(1, keepdims=True)
        covariance = self._covariance * np.exp(-count / self._MEMORY) + rows @ rows.T
        self._covariance = covariance
        before = self._signs
        unrelated_power = covariance.trace()
        if covariance.sum() > unrelated_power:
            self._signs = np.ones_like(before)
        elif before @ covariance @ before < self._CANCELLED * unrelated_power:
            signs = np.where(covariance[covariance.diagonal().argmax()] < 0, -1, 1).astype(np.float32)
            self._signs = signs * signs[0]
        if not silent and (before != self._signs).any():  # faded, or it would click
            return (block * np.linspace(before, self._signs, count, dtype=np.float32)).mean(1)
        return block.mean(1) if self._signs.min() > 0 else block @ (self._signs / channels)


def _frames(container: av.container.InputContainer, stream: av.AudioStream) -> Iterator[tuple[float, av.AudioFrame]]:
    """Each with its time on a player's clock, or 0 if it has none.

    A few packets may be no sound: tags, padding, or the header of a second file joined on.
    """
    origin = latest = (container.start_time or 0) / av.time_base
    may_jump = av.format.Flags.ts_discont in av.format.Flags(container.format.flags)
    is_timed = container.format.name not in _UNTIMED
    count = bad = 0
    # While the picture goes on, a step in the sound's times is a pause, however long.
    for packet in while_wanted(container.demux(stream, *container.streams.video[:1])):
        if may_jump and packet.dts is not None:
            step = packet.dts * float(packet.time_base or 0) - latest
            latest += step
            if abs(step) > _JUMP_SECONDS:
                origin += step
        if packet.stream.index != stream.index:
            continue
        try:
            for frame in stream.decode(packet):
                yield frame.time - origin if is_timed and frame.time is not None else 0, frame
        except av.InvalidDataError:
            bad += 1
            if bad > 4 + count // 20:
                raise
        count += 1


def _as_floats(frames: Iterator[tuple[float, av.AudioFrame]]) -> Iterator[tuple[float, av.AudioFrame]]:
    """Interleaved. A converter takes only frames like its first."""
    for _, run in groupby(frames, lambda pair: (pair[1].sample_rate, pair[1].layout.name, pair[1].format.name)):
        converter = av.AudioResampler(format="flt")
        yield from ((time, converted) for time, frame in run for converted in converter.resample(frame))


def _check_length(data: bytes, track: int, limit: _Limit) -> None:
    """Refuse what is too long by its packets, undecoded. A header may lack the length, or only guess it."""
    seconds = 0.0
    with open_container(data) as container:
        for packet in while_wanted(container.demux(container.streams.audio[track])):
            seconds += (packet.duration or 0) * float(packet.time_base or 0)
            limit.check(seconds - SLACK_SECONDS)


def _stated_seconds(container: av.container.InputContainer, stream: av.AudioStream, data: bytes) -> float:
    """Where the header has the sound end, for the formats where that is a record and not a guess."""
    kind = container.format.name.split(",")[0]
    if kind == "matroska" and len(container.streams) == 1:
        return max(0, (container.duration or 0) - (container.start_time or 0)) / av.time_base
    if not (stream.duration and (kind in ("flac", "mov") or (kind == "mp3" and _has_frame_count(data)))):
        return 0
    end = ((stream.start_time or 0) + stream.duration) * float(stream.time_base or 0)
    return end - (container.start_time or 0) / av.time_base


def _has_frame_count(mp3: bytes) -> bool:
    """Whether a header counts its frames. If the file is larger than that says, FFmpeg guesses from the bit rate."""
    start = sum(byte << 7 * at for at, byte in enumerate(mp3[9:5:-1])) + 10 if mp3[:3] == b"ID3" else 0
    header = _XING.search(mp3, start, start + 64)
    return header is not None and int.from_bytes(header["size"]) >= len(mp3) - start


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
