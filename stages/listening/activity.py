"""Where a recording has sound, and where that sound is a voice. Spans count frames of 20 ms."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from omni.media import SpeechDetector

RATE = 16_000
WINDOW = 30 * RATE
FPS = 50
FRAME = RATE // FPS
_CUT = 15  # frames; a long recording is cut at the quietest stretch of this length
_QUIET = 1e-4  # RMS, -80 dB: a few steps of 16-bit audio
_PAUSE = 10  # frames; a shorter gap may lie inside a word
_NEARBY = 25  # frames on each side that set the level at which the detector hears one
_FADES = 0.25
_LIKELY = 0.5
_CLEAR = 0.75  # Silero's probabilities: all through a span, at its peak, and on average
_OTHER = 75  # frames; a shorter sound beside speech is a breath or a knock, which Whisper passes over

Samples = NDArray[np.float32]
Span = tuple[int, int]


def windows(samples: Samples) -> Iterator[tuple[int, Samples]]:
    """Cut a recording at pauses into windows that Whisper can take, leaving out those with no sound of speech.

    Each comes with the number of its first sample.
    """
    start = 0
    while start + FRAME <= len(samples):
        stop = min(start + WINDOW, len(samples))
        if stop + FRAME <= len(samples):
            earliest = stop - WINDOW // 3
            quiet = np.convolve(_levels(samples[earliest:stop]), np.ones(_CUT), "valid")
            stop = earliest + (int(quiet.argmin()) + _CUT // 2) * FRAME
        if may_be_speech(samples[start:stop]):
            yield start, samples[start:stop]
        start = stop


@dataclass(frozen=True)
class Activity:
    """Of a window or a part of one, frame by frame."""

    levels: NDArray[np.float32]
    probabilities: NDArray[np.float64]

    @classmethod
    def of(cls, samples: Samples) -> "Activity":
        levels = _levels(samples)
        step = SpeechDetector.FRAME
        # Silero misses quiet voices, so each stretch is brought to one level, short of lifting the noise between them.
        # It also takes any first sound for a voice, so it hears the opening twice.
        loud = float(np.quantile(levels, 0.95))
        nearby = sliding_window_view(np.pad(levels, _NEARBY), 2 * _NEARBY + 1).max(1) / 2
        level = np.clip(nearby, min(loud, max(10 * _noise(levels), loud / 300)), loud).clip(min=_QUIET)
        gain = np.interp(np.arange(len(samples)), (np.arange(len(levels)) + 0.5) * FRAME, 0.1 / level)
        even = (samples - samples.mean()) * gain
        opening = even[: min(len(even) // step, 16) * step]
        padded = np.concatenate([np.zeros(SpeechDetector.CONTEXT), opening, even.clip(-1, 1), np.zeros(step)])
        probabilities = np.array(SpeechDetector().probabilities(padded.astype(np.float32))[len(opening) // step :])
        return cls(levels, probabilities[(np.arange(len(levels)) * FRAME + FRAME // 2) // step])

    def __len__(self) -> int:
        return len(self.levels)

    def __getitem__(self, part: slice) -> "Activity":
        return Activity(self.levels[part], self.probabilities[part])

    @property
    def varies(self) -> bool:
        return _varies(self.levels)

    def quietest(self, start: int, stop: int) -> int:
        """The frame between these that is best to cut at."""
        start = max(0, start)
        smooth = np.convolve(self.levels, np.hanning(7), "same")
        return start + int(smooth[start:stop].argmin())

    def voiced(self) -> list[Span]:
        """What may be speech."""
        return [
            (a, b) for a, b in spans_of(self.probabilities > _FADES) if (self.probabilities[a:b] > _LIKELY).sum() >= 4
        ]

    def speech(self) -> list[Span]:
        """What the detector is sure of. Music sets it off too, but only in flickers."""
        return [(a, b) for a, b in self.voiced() if self.probabilities[a:b].mean() > _CLEAR]

    @property
    def speech_seconds(self) -> float:
        return sum(stop - start for start, stop in self.speech()) / FPS

    def others(self) -> list[Span]:
        """Long stretches beside the speech that are neither quiet nor steady: music, animals, or perhaps song."""
        if not (speech := self.speech()):
            return []
        voice = np.median(np.concatenate([self.levels[a:b] for a, b in speech]))
        edges = [0, *(edge for span in speech for edge in span), len(self)]
        gaps = [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if b - a >= _OTHER]
        return [(a, b) for a, b in gaps if self[a:b].varies and np.quantile(self.levels[a:b], 0.8) > voice / 10]

    def sounds(self) -> list[tuple[int, int, bool]]:
        """The stretches between pauses, and whether each is voiced. Under music only the detector finds the pauses."""
        loud = float(np.quantile(self.levels, 0.98))
        floor = min(max(2 * _noise(self.levels), loud / 100), loud / 10)
        voiced = np.zeros(len(self), bool)
        for start, stop in self.voiced():
            voiced[max(0, start - 2) : stop] = True  # it takes a moment to notice
        edges = [0, *(np.flatnonzero(np.diff(voiced)) + 1).tolist(), len(self)]
        return [
            (start + a, start + b, bool(voiced[start]))
            for start, stop in pairwise(edges)
            for a, b in spans_of(self.levels[start:stop] > floor)
        ]


def spans_of(mask: NDArray[np.bool_]) -> list[Span]:
    """Where it is true, across gaps that are shorter than a pause."""
    if not len(on := np.flatnonzero(mask)):
        return []
    breaks = np.flatnonzero(np.diff(on) > _PAUSE)
    return list(zip(on[[0, *(breaks + 1)]].tolist(), (on[[*breaks, -1]] + 1).tolist(), strict=True))


def _levels(samples: Samples) -> NDArray[np.float32]:
    """Each frame's RMS, without any DC offset."""
    return samples[: len(samples) // FRAME * FRAME].reshape(-1, FRAME).std(1)


def _noise(levels: NDArray[np.float32]) -> float:
    recorded = levels[levels > 0]  # a gap that was filled with zeros says nothing of the noise
    return float(np.quantile(recorded, 0.05)) if len(recorded) else 0


def may_be_speech(samples: Samples) -> bool:
    return _varies(_levels(samples))


def _varies(levels: NDArray[np.float32]) -> bool:
    """Whisper makes words of silence, hum and hiss. Those are steady, while speech rises and falls."""
    if len(levels) < 5:
        return False
    loud = np.sort(levels)[-5]  # a tenth of a second, so a click does not count
    return bool(loud > _QUIET and loud > 1.5 * np.quantile(levels, 0.1))
