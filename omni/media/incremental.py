"""Speech to the bytes of a file, as it comes."""

from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from omni.media.encode import CODECS, Resampler, pcm16, wav_header

RATE = 24_000  # OpenAI's PCM has no header, and clients assume this
PHONE_RATE = 8_000
PHONE_CODECS = {"pcmu": ("mulaw", "pcm_mulaw"), "pcma": ("alaw", "pcm_alaw")}


class Encoder:
    """`format` is pcm, pcmu, pcma, wav, mp3, opus, flac or aac. `speed` changes the tempo and not the pitch."""

    def __init__(self, format: str = "pcm", speed: float = 1, rate: int = RATE) -> None:
        self.rate = PHONE_RATE if format in PHONE_CODECS else rate
        self._resampler = Resampler(self.rate)
        self._tempo = None if speed == 1 else _tempo_filter(speed, self.rate)
        self._output = bytearray()
        self._container: Any = None
        if format == "wav":
            self._output += wav_header(self.rate)
        elif format != "pcm":
            kind, codec = (CODECS | PHONE_CODECS)[format]
            eager = {"flush_packets": "1"} | ({"page_duration": "40000"} if kind == "ogg" else {})
            sink: Any = SimpleNamespace(write=self._output.extend)  # with no seek, FFmpeg writes a stream
            self._container = av.open(sink, "w", kind, container_options=eager)
            self._stream = self._container.add_stream(codec, self.rate, layout="mono")
            self._container.start_encoding()

    def push(self, samples: NDArray[np.float32], rate: int) -> bytes:
        return self._write(self._resampler.push(samples, rate), last=False)

    def flush(self) -> bytes:
        return self._write(self._resampler.flush(), last=True)

    def _write(self, samples: NDArray[np.float32], last: bool) -> bytes:
        pcm = pcm16(samples)
        if self._tempo:
            pcm = self._stretch(self._tempo, pcm, last)
        if self._container is None:
            self._output += pcm
        else:
            for frame in self._frames(pcm, last):
                self._container.mux(self._stream.encode(frame))
            if last:
                self._container.close()
        data = bytes(self._output)
        self._output.clear()
        return data

    def _stretch(self, tempo: av.filter.Graph, pcm: bytes, last: bool) -> bytes:
        for frame in self._frames(pcm, last):
            tempo.push(frame)
        pieces = []
        try:
            while True:
                pieces.append(tempo.pull().to_ndarray().tobytes())
        except (BlockingIOError, EOFError):
            return b"".join(pieces)

    def _frames(self, pcm: bytes, last: bool) -> list[av.AudioFrame | None]:
        """None tells a filter or a codec that nothing follows."""
        frames: list[av.AudioFrame | None] = []
        if pcm:
            frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2")[None], format="s16", layout="mono")
            frame.sample_rate = self.rate
            frames.append(frame)
        return [*frames, None] if last else frames


def _tempo_filter(speed: float, rate: int) -> av.filter.Graph:
    graph = av.filter.Graph()
    source = graph.add_abuffer(sample_rate=rate, format="s16", layout="mono", time_base=Fraction(1, rate))
    factors = [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2  # one filter is good for that range
    graph.link_nodes(source, *(graph.add("atempo", str(factor)) for factor in factors), graph.add("abuffersink"))
    graph.configure()
    return graph


def decode_raw(data: bytes, format: str) -> NDArray[np.float32]:
    """Whole samples of pcm, pcmu or pcma."""
    if format != "pcm" and data:
        codec: Any = av.CodecContext.create(PHONE_CODECS[format][1], "r")
        codec.sample_rate = PHONE_RATE
        codec.layout = "mono"
        data = b"".join(frame.to_ndarray().tobytes() for frame in codec.decode(av.Packet(data)))
    return (np.frombuffer(data, "<i2") / 32768).astype(np.float32)
