"""The input audio buffer, and where speech starts and stops in it, by Silero VAD."""

import numpy as np

import omni
from deployments.openai.realtime.settings import AudioFormat
from omni.media.encode import Resampler, pcm16
from omni.media.incremental import decode_raw
from omni.media.vad import SpeechDetector

RATE = 16_000  # of the detector, and of every model that takes audio
PER_MS = RATE // 1000
MAX_SECONDS = 600  # in the buffer
KEPT_SECONDS = 30  # of what the detector took for silence, in case the client commits it
_FRAME = SpeechDetector.FRAME
_CONTEXT = SpeechDetector.CONTEXT
FRAME_MS = _FRAME // PER_MS
_ONSET_MS = 3 * FRAME_MS  # of unbroken speech that start a turn; a click has less
_HYSTERESIS = 0.15  # as in Silero's own code


class InputAudioBuffer:
    """What it finds depends on the audio alone, not on how that was cut into messages. Positions are in samples."""

    def __init__(self) -> None:
        self._pcm = bytearray()  # 16-bit samples from `_start` on
        self._start = 0
        self._position = 0  # that detection has reached
        self._format: AudioFormat | None = None
        self._half_sample = b""
        self._resampler = Resampler(RATE)
        self._vad = SpeechDetector()
        self._reset_detection()

    def _reset_detection(self) -> None:
        self.speaking = False  # a sound that may be speech has begun, and has not been ended
        self.voiced_ms = 0  # in the present sound, or towards the onset of one
        self.silent_ms = 0  # since its last voiced frame
        self.quiet_ms = 0  # likewise, but it starts again at a frame that is in doubt

    @property
    def _end(self) -> int:
        return self._start + len(self._pcm) // 2

    @property
    def start_ms(self) -> int:
        """Of the present sound with its padding, in all the session's audio."""
        return self._start // PER_MS

    @property
    def now_ms(self) -> int:
        return self._position // PER_MS

    @property
    def length_ms(self) -> int:
        return self.now_ms - self.start_ms

    def append(self, data: bytes, format: AudioFormat, detect: bool) -> list[float]:
        """The probability of speech in each new frame. Every one must go to `step` before the next call."""
        width = 2 if format.name == "pcm" else 1
        if not detect and len(self._pcm) / 2 / RATE + len(data) / width / format.sample_rate > MAX_SECONDS:
            raise omni.InvalidRequest(f"the buffer holds {MAX_SECONDS} s; commit or clear it", "audio")
        if format != self._format:
            self._flush()
            self._format = format
        data = self._half_sample + data
        whole = len(data) - len(data) % width
        self._half_sample = data[whole:]
        self._pcm += pcm16(self._resampler.push(decode_raw(data[:whole], format.name), format.sample_rate))
        if not detect:
            self._position = self._end
            self._reset_detection()
        frames = (self._end - self._position) // _FRAME
        if not frames:
            return []
        samples = self._slice(self._position - _CONTEXT, self._position + frames * _FRAME).samples
        samples = np.pad(samples, (_CONTEXT + frames * _FRAME - len(samples), 0))
        return self._vad.probabilities(samples.astype(np.float32) / np.float32(32768))

    def step(self, probability: float, threshold: float, padding_ms: int) -> None:
        self._position += _FRAME
        is_speech = probability >= threshold
        if self.speaking:
            is_quiet = probability < max(threshold - _HYSTERESIS, 0.01)
            self.quiet_ms = self.quiet_ms + FRAME_MS if is_quiet else 0
            if is_speech or not (is_quiet or self.silent_ms):  # a frame in doubt counts as the one before it
                self.silent_ms = 0
                self.voiced_ms += FRAME_MS
            else:
                self.silent_ms += FRAME_MS
            return
        self.voiced_ms = self.voiced_ms + FRAME_MS if is_speech else 0
        if self.voiced_ms >= _ONSET_MS:
            self._drop_before(self._position - (_ONSET_MS + padding_ms) * PER_MS)
            self.speaking = True
        else:
            self._drop_before(self._position - KEPT_SECONDS * RATE)

    def tail(self, ms: int | None = None) -> omni.Audio:
        """The present sound, or only its end."""
        return self._slice(self._position - ms * PER_MS if ms else self._start, self._position)

    def since(self, samples: int) -> omni.Audio:
        """The present sound, after that many of its samples."""
        return self._slice(self._start + samples, self._position)

    def end_sound(self) -> None:
        self._drop_before(self._position - _CONTEXT)
        self._reset_detection()

    def commit(self) -> omni.Audio:
        """Take all of the buffer."""
        self._flush()
        audio = self._slice(self._start, self._end)
        self.clear()
        if len(audio.samples) < 100 * PER_MS:
            problem = f"the audio has {len(audio.samples) // PER_MS} ms; send at least 100 ms"
            raise omni.InvalidRequest(problem, code="input_audio_buffer_commit_empty")
        return audio

    def clear(self) -> None:
        self._flush()
        self._position = self._end
        self._drop_before(self._end)
        self._reset_detection()

    def _flush(self) -> None:
        self._pcm += pcm16(self._resampler.flush())
        self._resampler = Resampler(RATE)
        self._half_sample = b""

    def _slice(self, start: int, stop: int) -> omni.Audio:
        """Its samples stay in 16 bits, which halves what a conversation holds."""
        pcm = self._pcm[2 * max(0, start - self._start) : 2 * (stop - self._start)]
        return omni.Audio(np.frombuffer(pcm, "<i2"), RATE)

    def _drop_before(self, position: int) -> None:
        if position > self._start:
            del self._pcm[: 2 * (position - self._start)]
            self._start = position
