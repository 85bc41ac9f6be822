"""The frames of a live video: which are kept, and which a query sees."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import omni
from omni.config import Limits
from omni.media.decode import file_bytes
from omni.media.pictures import decode_image

MAX_BASE64 = 10 << 20
_THUMBNAIL = (64, 64)


def now_ms() -> int:
    return int(1000 * time.time())


@dataclass(frozen=True, eq=False)
class Frame:
    file: bytes
    thumbnail: NDArray[np.float32]
    metadata: dict[str, Any]


def read_frame(message: dict[str, Any], limits: Limits) -> Frame:
    metadata = {key: message.get(key) for key in ("frame_id", "pts_ms", "source_pts_ms", "quality_profile")}
    if len(str(metadata)) > 4096:
        raise omni.InvalidRequest("a frame's id, times and profile may have 4,096 characters in all")
    metadata["receiver_received_ts_ms"] = now_ms()
    if isinstance(message["data"], str) and len(message["data"]) > MAX_BASE64:
        raise omni.InvalidRequest(f"Frame too large: send at most {MAX_BASE64} characters of base64")
    try:
        file = file_bytes({"base64": message["data"]}, "the frame")
        thumbnail = Image.fromarray(decode_image(file, limits, "the frame")).resize(_THUMBNAIL, Image.Resampling.BOX)
    except omni.InvalidRequest as error:
        raise omni.InvalidRequest(f"Invalid image data: {error}") from None
    return Frame(file, np.asarray(thumbnail, np.float32), metadata | {"decoded_ready_ts_ms": now_ms()})


class FrameBuffer:
    def __init__(self, max_frames: int, max_bytes: float, threshold: float | None) -> None:
        self.frames: list[Frame] = []
        self.newest: Frame | None = None  # the last one kept, or a repeat of it
        self._max_frames = max_frames
        self._max_bytes = max_bytes
        self._threshold = threshold

    @property
    def _size(self) -> int:
        return sum(len(frame.file) for frame in self.frames)

    def is_repeat(self, frame: Frame) -> bool:
        """Whether it is too like the last one kept."""
        if self._threshold is None or not self.frames:
            return False
        return bool(1 - np.mean((frame.thumbnail - self.frames[-1].thumbnail) ** 2) / 255**2 >= self._threshold)

    def add(self, frame: Frame) -> Frame | None:
        """Returns the last of those that had to go."""
        self.frames.append(frame)
        self.newest = frame
        dropped = None
        while len(self.frames) > 1 and (len(self.frames) > self._max_frames or self._size > self._max_bytes):
            dropped = self.frames.pop(0)
        return dropped

    def sample(self, count: int) -> list[Frame]:
        """Evenly from the oldest, and always the newest, since what the filter takes for a repeat may still differ."""
        assert self.newest
        step = max(1, len(self.frames) // count)
        return [*self.frames[:-1:step][: count - 1], self.newest]
