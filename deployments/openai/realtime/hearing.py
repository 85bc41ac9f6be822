"""The input audio buffer, and where speech starts and stops in it, by Silero VAD."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import omni
from deployments.openai.realtime.settings import Format, TurnDetection
from omni.media.encode import Resampler, pcm16
from omni.media.incremental import decode_raw
from omni.media.vad import SpeechDetector

RATE = 16_000  # of the detector, and of every model's ears
PER_MS = RATE // 1000
MAX_SECONDS = 600  # in the buffer
MAX_TURN_SECONDS = 280  # a detected turn is ended here, within the 300 s that Qwen2.5 hears
KEPT_SECONDS = 30  # of what the detector took for silence, in case the client commits it
_FRAME, _CONTEXT = SpeechDetector.FRAME, SpeechDetector.CONTEXT
_ONSET = 3  # frames of speech in a row that start a turn; a click makes fewer
_HYSTERESIS = 0.15  # as in Silero's own code


@dataclass(frozen=True)
class Started:
    ms: int  # of all the session's audio


@dataclass(frozen=True)
class Stopped:
    ms: int
    samples: NDArray[np.int16]


class Hearing:
    """What it finds depends on the audio alone, not on how that was cut into messages. Positions are in samples."""

    def __init__(self) -> None:
        self.speaking = False
        self._buffer = bytearray()  # PCM16 from `_first` on
        self._first = 0
        self._format: Format | None = None
        self._odd = b""  # half a sample
        self._resampler = Resampler(RATE)
        self._judged = 0
        self._run = 0  # frames in a row that contradict `speaking`
        self._detector = SpeechDetector()

    @property
    def _end(self) -> int:
        return self._first + len(self._buffer) // 2

    def append(self, data: bytes, format: Format, detection: TurnDetection | None) -> list[Started | Stopped]:
        width = 2 if format.name == "pcm" else 1
        if not detection and len(self._buffer) / 2 / RATE + len(data) / width / format.sample_rate > MAX_SECONDS:
            raise omni.InvalidRequest(f"the buffer holds {MAX_SECONDS} s; commit or clear it", "audio")
        if format != self._format:
            self._flush()
            self._format = format
        data = self._odd + data
        whole = len(data) - len(data) % width
        self._odd = data[whole:]
        self._buffer += pcm16(self._resampler.push(decode_raw(data[:whole], format.name), format.sample_rate))
        if not detection:
            self._judged, self.speaking, self._run = self._end, False, 0
            return []
        found = [event for chance in self._chances() if (event := self._judge(chance, detection))]
        if not self.speaking:
            self._drop(self._end - KEPT_SECONDS * RATE)
        return found

    def take(self) -> NDArray[np.int16]:
        """All of the buffer."""
        self._flush()
        samples = self._slice(self._first, self._end)
        self._drop(self._end)
        self._judged, self.speaking, self._run = self._end, False, 0
        return samples

    def _flush(self) -> None:
        self._buffer += pcm16(self._resampler.flush())
        self._resampler, self._odd = Resampler(RATE), b""

    def _chances(self) -> list[float]:
        """Of speech, in each whole frame that is not yet judged."""
        count = (self._end - self._judged) // _FRAME
        if not count:
            return []
        samples = self._slice(max(self._first, self._judged - _CONTEXT), self._judged + count * _FRAME)
        samples = np.pad(samples, (_CONTEXT + count * _FRAME - len(samples), 0))
        return self._detector.chances(samples / np.float32(32768))

    def _judge(self, chance: float, detection: TurnDetection) -> Started | Stopped | None:
        self._judged += _FRAME
        if not self.speaking:
            self._run = self._run + 1 if chance >= detection.threshold else 0
            if self._run < _ONSET:
                return None
            self._drop(self._judged - _ONSET * _FRAME - detection.prefix_padding_ms * PER_MS)
            self.speaking, self._run = True, 0
            return Started(self._first // PER_MS)
        if chance >= detection.threshold:
            self._run = 0
        elif self._run or chance < max(detection.threshold - _HYSTERESIS, 0.01):
            self._run += 1
        silent = self._run and self._run * _FRAME >= detection.silence_duration_ms * PER_MS
        if not silent and self._judged - self._first < MAX_TURN_SECONDS * RATE:
            return None
        samples = self._slice(self._first, self._judged)
        self._drop(self._judged - _CONTEXT)
        self.speaking, self._run = False, 0
        return Stopped(self._judged // PER_MS, samples)

    def _slice(self, start: int, stop: int) -> NDArray[np.int16]:
        return np.frombuffer(self._buffer[2 * (start - self._first) : 2 * (stop - self._first)], np.int16)

    def _drop(self, before: int) -> None:
        if before > self._first:
            del self._buffer[: 2 * (before - self._first)]
            self._first = before
