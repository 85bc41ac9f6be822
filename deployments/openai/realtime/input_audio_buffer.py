"""The input audio buffer, and where speech starts and stops in it, by Silero VAD."""

import numpy as np
from numpy.typing import NDArray

import omni
from deployments.openai.realtime.settings import AudioFormat
from omni.media.encode import Resampler, pcm16
from omni.media.incremental import decode_raw
from omni.media.vad import SpeechDetector

RATE = 16_000  # of the detector, and of every model's ears
PER_MS = RATE // 1000
MAX_SECONDS = 600  # in the buffer
KEPT_SECONDS = 30  # of what the detector took for silence, in case the client commits it
_FRAME = SpeechDetector.FRAME
_CONTEXT = SpeechDetector.CONTEXT
FRAME_MS = _FRAME // PER_MS
_ONSET = 3  # frames of speech in a row that start a turn; a click makes fewer
_HYSTERESIS = 0.15  # as in Silero's own code


class InputAudioBuffer:
    """What it finds depends on the audio alone, not on how that was cut into messages. Positions are in samples."""

    def __init__(self) -> None:
        self.speaking = False  # a sound that may be speech has begun, and has not been closed
        self._buffer = bytearray()  # PCM16 from `_first` on
        self._first = 0
        self._format: AudioFormat | None = None
        self._odd = b""  # half a sample
        self._resampler = Resampler(RATE)
        self._judged = 0
        self._run = 0  # frames in a row that contradict `speaking`
        self._quiet = 0  # frames in a row that are clearly not speech
        self._voiced = 0  # frames of speech in this sound
        self._detector = SpeechDetector()

    @property
    def _end(self) -> int:
        return self._first + len(self._buffer) // 2

    @property
    def start_ms(self) -> int:
        """Of the present sound with its padding, in all the session's audio."""
        return self._first // PER_MS

    @property
    def now_ms(self) -> int:
        return self._judged // PER_MS

    @property
    def voiced_ms(self) -> int:
        return self._voiced * FRAME_MS

    @property
    def silent_ms(self) -> int:
        return self._run * FRAME_MS

    @property
    def quiet_ms(self) -> int:
        """Unlike `silent_ms`, it starts again at a frame that is in doubt."""
        return self._quiet * FRAME_MS

    def append(self, data: bytes, format: AudioFormat, detects: bool) -> list[float]:
        """The chance of speech in each new frame. Every one must go to `step` before the next call."""
        width = 2 if format.name == "pcm" else 1
        if not detects and len(self._buffer) / 2 / RATE + len(data) / width / format.sample_rate > MAX_SECONDS:
            raise omni.InvalidRequest(f"the buffer holds {MAX_SECONDS} s; commit or clear it", "audio")
        if format != self._format:
            self._flush()
            self._format = format
        data = self._odd + data
        whole = len(data) - len(data) % width
        self._odd = data[whole:]
        self._buffer += pcm16(self._resampler.push(decode_raw(data[:whole], format.name), format.sample_rate))
        if not detects:
            self._judged = self._end
            self.speaking = False
            self._run = 0
            return []
        return self._chances()

    def step(self, chance: float, threshold: float, padding_ms: int) -> None:
        self._judged += _FRAME
        if not self.speaking:
            self._run = self._run + 1 if chance >= threshold else 0
            if self._run >= _ONSET:
                self._drop(self._judged - _ONSET * _FRAME - padding_ms * PER_MS)
                self.speaking = True
                self._run = 0
                self._quiet = 0
                self._voiced = _ONSET
            else:
                self._drop(self._judged - KEPT_SECONDS * RATE)
            return
        self._quiet = self._quiet + 1 if chance < max(threshold - _HYSTERESIS, 0.01) else 0
        if chance >= threshold:
            self._run = 0
        elif self._run or self._quiet:
            self._run += 1
        self._voiced += not self._run

    def so_far(self, seconds: int = MAX_SECONDS) -> NDArray[np.int16]:
        """The end of the present sound."""
        return self._slice(max(self._first, self._judged - seconds * RATE), self._judged)

    def close(self) -> NDArray[np.int16]:
        """End the present sound here."""
        samples = self.so_far()
        self._drop(self._judged - _CONTEXT)
        self.speaking = False
        self._run = 0
        return samples

    def take(self) -> NDArray[np.int16]:
        """All of the buffer."""
        self._flush()
        samples = self._slice(self._first, self._end)
        self._drop(self._end)
        self._judged = self._end
        self.speaking = False
        self._run = 0
        return samples

    def _flush(self) -> None:
        self._buffer += pcm16(self._resampler.flush())
        self._resampler = Resampler(RATE)
        self._odd = b""

    def _chances(self) -> list[float]:
        """Of speech, in each whole frame that is not yet judged."""
        count = (self._end - self._judged) // _FRAME
        if not count:
            return []
        samples = self._slice(max(self._first, self._judged - _CONTEXT), self._judged + count * _FRAME)
        samples = np.pad(samples, (_CONTEXT + count * _FRAME - len(samples), 0))
        return self._detector.probabilities(samples.astype(np.float32) / np.float32(32768))

    def _slice(self, start: int, stop: int) -> NDArray[np.int16]:
        return np.frombuffer(self._buffer[2 * (start - self._first) : 2 * (stop - self._first)], np.int16)

    def _drop(self, before: int) -> None:
        if before > self._first:
            del self._buffer[: 2 * (before - self._first)]
            self._first = before
