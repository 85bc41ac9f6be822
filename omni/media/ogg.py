"""One running Ogg Opus stream to samples, as its bytes come. FFmpeg's demuxer would block a thread for each."""

from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from omni.errors import InvalidRequest

RATE = 48_000
MAX_PACKET_BYTES = 1 << 16
_HEADER = 27  # bytes of a page, the last of which counts its segments
_FULL_SEGMENT = 255  # a shorter one ends its packet


class OggOpusReader:
    def __init__(self) -> None:
        self._data = bytearray()
        self._packet = bytearray()
        self._codec: Any = None
        self._mono = av.AudioResampler("flt", "mono", RATE)

    def push(self, data: bytes) -> Iterator[NDArray[np.float32]]:
        """Mono, a packet at a time."""
        self._data += data
        for packet in self._packets():
            if packet.startswith(b"OpusHead"):
                if self._codec is not None:
                    raise _not_opus("it has a second Opus header")
                self._codec = av.CodecContext.create("libopus", "r")
                self._codec.extradata = packet
            elif self._codec is None:
                raise _not_opus("it does not begin with an Opus header")
            elif packet and not packet.startswith(b"OpusTags"):
                try:
                    frames = [
                        each for frame in self._codec.decode(av.Packet(packet)) for each in self._mono.resample(frame)
                    ]
                except (av.FFmpegError, ValueError):
                    raise _not_opus("a packet cannot be decoded") from None
                yield from (frame.to_ndarray()[0] for frame in frames)

    def _packets(self) -> Iterator[bytes]:
        while len(self._data) >= _HEADER:
            if not self._data.startswith(b"OggS"):
                raise _not_opus("a page does not begin with OggS")
            start = _HEADER + self._data[_HEADER - 1]
            segments = self._data[_HEADER:start]
            if len(self._data) < start + sum(segments):
                return
            body = self._data[start : start + sum(segments)]
            del self._data[: start + len(body)]
            for size in segments:
                self._packet += body[:size]
                del body[:size]
                if len(self._packet) > MAX_PACKET_BYTES:
                    raise _not_opus(f"a packet has over {MAX_PACKET_BYTES} bytes")
                if size < _FULL_SEGMENT:
                    yield bytes(self._packet)
                    self._packet.clear()


def _not_opus(reason: str) -> InvalidRequest:
    return InvalidRequest(f"the audio must be one running Ogg Opus stream, and {reason}", "audio")
