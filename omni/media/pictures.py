"""Pictures and video as users send them, to RGB pixels."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import av
import numpy as np
import pi_heif  # type: ignore[import-untyped]
from numpy.typing import NDArray
from PIL import Image

from omni.config import Limits
from omni.media.decode import file_bytes, is_cut_off, open_container, refusal
from omni.media.interrupt import while_wanted

pi_heif.register_heif_opener()

# Not all of Pillow's: some of those start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF")
MAX_VIDEO_FRAMES = 300_000
_ORIENTATION = 0x0112
_TRANSPOSES: dict[Any, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def to_pixels(picture: Any) -> NDArray[Any]:
    """A Pillow image as it would be shown, on white where it is clear; an array as it is."""
    if not isinstance(picture, Image.Image):
        return np.asarray(picture)
    picture.load()  # which rotates a TIFF by itself
    # Not `exif_transpose`, which also writes the EXIF back, and fails on any tag that a camera has mistyped.
    if (method := _TRANSPOSES.get(picture.getexif().get(_ORIENTATION))) is not None:
        picture = picture.transpose(method)
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        picture = Image.fromarray((np.asarray(picture) >> 8).clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return np.asarray(picture.convert("RGB"))


def decode_image(source: Any, limits: Limits, what: str) -> NDArray[np.uint8]:
    """[height, width, 3]. `source` is a file's bytes, {"base64": ...} or {"pixels": ...}."""
    if isinstance(source, dict) and "pixels" in source:
        return _checked_array(source["pixels"], 3, limits, what)
    try:
        with Image.open(io.BytesIO(file_bytes(source, what)), formats=_FORMATS) as picture:
            _check_size(picture.height, picture.width, limits, what)  # from the header, before any decoding
            return to_pixels(picture)
    except Image.DecompressionBombError:
        raise refusal(f"{what} has too many pixels; scale it down") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError):
        raise refusal(f"{what} cannot be decoded; send a whole {', '.join(_FORMATS)} file") from None


class VideoSource:
    """A video's frame times, known before any frame is decoded. `sound` is a source for `decode_audio`, or None."""

    def __init__(self, source: Any, limits: Limits, what: str) -> None:
        self._limits = limits
        self._what = what
        self._pixels = None
        if isinstance(source, dict) and "pixels" in source:
            self._pixels = _checked_array(source["pixels"], 4, limits, what)
            fps = source.get("fps")
            self.sound = source.get("sound")
            if not (isinstance(fps, int | float | np.number) and 0.001 <= fps <= 1000):
                raise refusal(f"the fps of {what} must be a number from 0.001 to 1000")
            self.times = np.arange(len(self._pixels)) / float(fps)
            self.duration = len(self._pixels) / float(fps)
        else:
            self._data = file_bytes(source, what)
            self._scan()
        if self.duration > limits.max_video_seconds:
            raise refusal(f"{what} is over {limits.max_video_seconds:g} s; cut it or raise limits.max_video_seconds")

    def _scan(self) -> None:
        with self._stream() as (container, stream):
            _check_size(stream.codec_context.height, stream.codec_context.width, self._limits, self._what)
            self.sound = self._data if container.streams.audio else None
            stamps = []
            end = 0.0
            for packet in while_wanted(container.demux()):
                stamp = packet.pts if packet.pts is not None else packet.dts
                end = max(end, ((stamp or 0) + (packet.duration or 0)) * float(packet.time_base or 0))
                if packet.stream.index == stream.index and packet.size and not packet.is_discard:
                    stamps.append(stamp)
                if len(stamps) > MAX_VIDEO_FRAMES:
                    raise refusal(f"{self._what} has over {MAX_VIDEO_FRAMES} frames; cut it")
            if not stamps or None in stamps:
                raise ValueError
            stated = container.duration if container.format.name.startswith(("matroska", "mov")) else None
            if is_cut_off(self._data) or end < 0.9 * (stated or 0) / av.time_base - 0.1:
                raise refusal(f"{self._what} is cut off; send the whole file")
            self.times = (np.sort(stamps) - min(stamps)) * float(stream.time_base)
            # The last frame lasts as long as the average one.
            duration = float(self.times[-1]) * len(stamps) / max(1, len(stamps) - 1)
            self.duration = duration or 1.0  # a single frame

    def frames(self, indexes: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        """Each [height, width, 3], upright. `indexes` must not decrease."""
        if self._pixels is not None:
            yield from (self._pixels[index] for index in while_wanted(indexes))
            return
        wanted = list(reversed(indexes))
        with self._stream() as (container, stream):
            frame = None
            for index, frame in enumerate(while_wanted(container.decode(stream))):
                _check_size(frame.height, frame.width, self._limits, self._what)  # a stream may change its size
                while wanted and wanted[-1] == index:
                    wanted.pop()
                    yield _upright(frame)
                if not wanted:
                    return
            if frame is None:
                raise ValueError
            yield from [_upright(frame)] * len(wanted)  # a file cut from a longer one has packets that give no frame

    @contextmanager
    def _stream(self) -> Iterator[tuple[Any, Any]]:
        try:
            with open_container(self._data) as container:
                if container.streams.video[0].codec_context is None:  # there is no decoder for it
                    raise ValueError
                yield container, container.streams.video[0]
        except (av.FFmpegError, OSError, ValueError, IndexError):
            raise refusal(f"{self._what} cannot be decoded; send a whole MP4, MOV, WebM, MKV or AVI file") from None


def _upright(frame: Any) -> NDArray[np.uint8]:
    return np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))


def _checked_array(pixels: Any, dimensions: int, limits: Limits, what: str) -> NDArray[np.uint8]:
    pixels = np.asarray(pixels)
    if pixels.dtype != np.uint8 or pixels.ndim != dimensions or pixels.shape[-1] != 3 or not pixels.size:
        shape = "[frames, height, width, 3]" if dimensions == 4 else "[height, width, 3]"
        raise refusal(f"{what} must be uint8 {shape}, not {pixels.dtype} {list(pixels.shape)}")
    _check_size(pixels.shape[-3], pixels.shape[-2], limits, what)
    return pixels


def _check_size(height: int, width: int, limits: Limits, what: str) -> None:
    if height * width > limits.max_pixels:
        raise refusal(f"{what} has {width} x {height} pixels; scale it down or raise limits.max_pixels")
