"""Words from audio that is still coming, by AlignAtt (Simul-Whisper, arXiv 2406.10052).

At fixed places in the audio, all since the last pause is encoded again. The settled tokens are forced, and decoding
goes on until its attention nears the end. So the words depend on the samples alone, and not on how they were sent.
"""

from collections import deque
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from omni import Audio, PartialTranscription, Payload
from omni.media import decode_audio
from stages.listening.activity import FPS, RATE, Activity, Samples, may_be_speech
from stages.whisper import timing
from stages.whisper.decoding import Options, Work
from stages.whisper.transcriber import Transcriber

_CONTEXT = 24  # tokens of earlier passages that prompt the next, so that a sentence goes on across a pause
# All in frames of 20 ms.
STEP = 40  # between two passes
_HELD_BACK = 25  # at the end, where a word may be cut
_LEAD = 15  # of silence that are kept before speech
_PAUSE = 30  # after which nothing is held back
_SILENCE = 2 * FPS  # that end a passage
_BREATH = 10  # that end a passage of _LONG
_LONG = 6 * FPS
_LONGEST = 20 * FPS  # after which one is ended at its quietest place


@dataclass
class _Passage:
    """The audio since the last pause, and what is settled of it."""

    start: int = 0  # in frames of the whole stream
    length: int = 0  # frames that the last pass heard
    tokens: list[int] = field(default_factory=list)
    settled: int = 0  # the frame in it at which those end
    language: int | None = None


class LiveTranscriber:
    def __init__(self, transcriber: Transcriber, options: Options, restored: dict[str, Any] | None) -> None:
        self._transcriber = transcriber
        self._options = options
        self._audio: Audio | None = None  # from the passage's start on, at the caller's rate
        self._passage = _Passage()
        self._earlier: list[int] = []  # the last tokens of the passages before
        self.finished = False
        if restored:
            self._audio = restored["audio"]
            self._passage = _Passage(restored["start"], restored["length"])
            self._earlier = restored["earlier"]

    @property
    def state(self) -> dict[str, Any] | None:
        """For a restart point, between two passages."""
        passage = self._passage
        state = {"audio": self._audio, "start": passage.start, "length": passage.length, "earlier": self._earlier}
        return None if passage.tokens else state

    @property
    def has_pass(self) -> bool:
        """Whether there is audio enough for the next."""
        return bool(self._audio and len(self._audio.samples) >= self._samples_in(self._passage.length + STEP))

    def take(self, inbox: deque[Payload]) -> None:
        while inbox and not self.has_pass:
            audio = inbox.popleft()["audio"]
            if self._audio:
                audio = Audio(np.concatenate([self._audio.samples, audio.samples]), audio.sample_rate)
            self._audio = audio

    def _samples_in(self, frames: int) -> int:
        assert self._audio
        start = self._passage.start
        return (start + frames) * self._audio.sample_rate // FPS - start * self._audio.sample_rate // FPS

    def hear(self, slot: int) -> Work[list[PartialTranscription]]:
        """One pass. Without audio enough for it, this is the last."""
        passage = self._passage
        last = not self.has_pass
        passage.length += STEP
        samples = self._resampled()
        activity = Activity.of(samples) if may_be_speech(samples) else None
        voiced = activity.voiced() if activity else []
        words = []
        if activity and (voiced or passage.tokens):
            pause = len(activity) if last else self._pause_in(activity)
            ends = pause is not None or not voiced or len(activity) - voiced[-1][1] >= _PAUSE
            words = yield from self._decode(samples, activity[:pause], slot, ends)
            if pause is not None:
                self._begin_passage(pause)
            elif not passage.tokens:
                self._begin_passage(max(0, voiced[0][0] - _LEAD))
        elif not last:
            self._begin_passage(passage.length - _LEAD)
        self.finished = last
        return words

    def _resampled(self) -> Samples:
        if not (self._audio and len(self._audio.samples)):
            return np.zeros(0, np.float32)
        heard = replace(self._audio, samples=self._audio.samples[: self._samples_in(self._passage.length)])
        return decode_audio(heard, RATE, 30, "the open audio")

    def _pause_in(self, activity: Activity) -> int | None:
        """The frame at which the passage ends, if it does. That lies after its settled words."""
        frames = len(activity)
        spans = [*activity.voiced(), (frames, frames)]
        for (_, stop), (start, _) in reversed(list(pairwise(spans))):
            needed = _BREATH if stop >= _LONG else _SILENCE
            middle = (stop + start) // 2
            if start - stop >= needed and middle >= self._passage.settled:
                return middle
        return activity.quietest(self._passage.settled + 1, frames) if frames >= _LONGEST else None

    def _begin_passage(self, frame: int) -> None:
        assert self._audio
        self._audio = replace(self._audio, samples=self._audio.samples[self._samples_in(frame) :])
        self._earlier = [*self._earlier, *self._passage.tokens][-_CONTEXT:]
        self._passage = _Passage(self._passage.start + frame, self._passage.length - frame)

    def _decode(self, samples: Samples, activity: Activity, slot: int, ends: bool) -> Work[list[PartialTranscription]]:
        passage = self._passage
        frames = len(activity)
        languages = self._options.languages if passage.language is None else [passage.language]
        horizon = None if ends else frames - _HELD_BACK
        prompt = self._transcriber.prompt([*self._options.prompt[1:], *self._earlier])
        options = replace(self._options, languages=languages, prompt=prompt, prefix=passage.tokens, horizon=horizon)
        _, hypothesis = yield from self._transcriber.decode(samples[: frames * RATE // FPS], activity, options, slot)
        if not hypothesis.tokens or not (ends or hypothesis.sure_of_language):
            return []
        settled = min(passage.settled, frames - 1)
        hypothesis = hypothesis.part(0, len(hypothesis.tokens), settled, frames)
        language = self._transcriber.codes.get(hypothesis.language, "en")
        words = timing.timed_words(hypothesis, self._transcriber.tokenizer.decode, language, options.translate)
        deltas = []
        for word in words if ends else words[:-1]:  # the last may be cut, or have a full stop that is not said
            text = word.text if self._earlier or passage.tokens else word.text.lstrip()
            passage.tokens += hypothesis.tokens[word.tokens.start : word.tokens.stop]
            passage.settled = settled + word.end
            passage.language = hypothesis.language
            start, end = ((passage.start + settled + frame) / FPS for frame in (word.start, word.end))
            deltas.append(PartialTranscription(text, start, end))
        return deltas
