"""Greedy decoding of one encoder output, and whether to believe it."""

import zlib
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from omni.engine import STEP_TOKENS, Feed
from stages.listening.activity import FPS, Activity
from stages.whisper.model import Prediction, Step

T = TypeVar("T")
# Work that returns a T. It yields a Step and is sent its Prediction, or yields None where it may be paused.
Work = Generator[Step | None, Any, T]

# Whisper rates noise above 0.7 for "no speech" and speech below 0.3. Only a sure sentence overrules
# that rating: its usual test, a mean log-probability over -1, lets the lone "you" of room noise through.
_NO_SPEECH = 0.6
_WORD_NO_SPEECH = 0.7  # a lone word is rated up to this
_FEW = 4
SURE = -0.5
_POOR = -1.0  # mean log-probabilities
_ENGLISH = 4.0  # its lead in log-probability before anything is said
_LANGUAGES = 3  # that a window may be decoded in
_RIVAL = 4.0  # how far a language's log-probability may lie below the likeliest's, for it to be tried
_KEPT_TURNS = 2
_REPETITIVE = 2.4  # the compression ratio that Whisper's authors take for a failure
_LOOP = 16
_PERIOD = 48  # tokens: the least that a loop fills, and the most in one turn of it


@dataclass(frozen=True)
class Options:
    languages: Sequence[int]  # their tokens; none for a model that knows only English
    prompt: Sequence[int] = ()
    exact: bool = False
    translate: bool = False
    prefix: Sequence[int] = ()  # tokens that the text begins with; a hypothesis has only those after them
    horizon: int | None = None  # decoding ends with the first token that attends to this frame or a later one


@dataclass
class Hypothesis:
    activity: Activity
    no_speech: float
    start: int = 0  # its first frame in the window
    language: int | None = None
    tokens: list[int] = field(default_factory=list)
    # These have an entry for each token, and one for what followed the last.
    logprobs: list[float] = field(default_factory=list)
    attention: list[NDArray[np.float32]] = field(default_factory=list)  # each [heads, frames]
    peaks: list[int] = field(default_factory=list)  # the frame that it attends to most
    broken: bool = False  # it looped for good, or ran out of tokens
    sure_of_language: bool = True

    @property
    def mean_logprob(self) -> float:
        return float(np.mean(self.logprobs))

    def cut(self, count: int) -> None:
        """Keep the first `count` tokens."""
        for values in (self.tokens, self.logprobs, self.attention, self.peaks):
            del values[count:]

    def part(self, first: int, last: int, start: int, stop: int) -> "Hypothesis":
        """Its tokens from `first` to `last`, as the hypothesis of these frames."""
        return replace(
            self,
            activity=self.activity[start:stop],
            start=self.start + start,
            tokens=self.tokens[first:last],
            logprobs=self.logprobs[first : last + 1],
            attention=[heads[:, start:stop] for heads in self.attention[first : last + 1]],
            peaks=[min(max(peak, start), stop - 1) - start for peak in self.peaks[first : last + 1]],
        )

    @property
    def trusted(self) -> bool:
        """Whether the detector and Whisper both hear speech. Then any words count, however unsure."""
        return self.no_speech < _NO_SPEECH / 2 and bool(self.activity.speech())

    def believable(self, text: str) -> bool:
        """The less the sound is like speech, the surer the words must be. So song passes, which the detector misses."""
        if self.trusted or not self.tokens:
            return bool(self.tokens)
        score = self.mean_logprob
        sentence = len(set(self.tokens)) >= _FEW
        spoken = self.activity.speech_seconds
        if spoken < 2 and (self.broken or compression_ratio(text) > _REPETITIVE):
            return False
        if self.no_speech < _WORD_NO_SPEECH and score > 1.5 * _POOR and self._is_one_voice():
            return True
        if self.no_speech > _NO_SPEECH:
            return bool(score >= SURE and sentence and self.activity.voiced())
        if spoken:
            return bool(score > _POOR or (sentence and spoken > len(self.activity) / FPS / 4))
        if self.activity.voiced() and self.no_speech < _NO_SPEECH / 2:
            return bool(score > (1.2 * _POOR if sentence else SURE))
        return bool(sentence and score > (0.8 * _POOR if self.activity.voiced() else 1.2 * SURE))

    def _is_one_voice(self) -> bool:
        """Whether nearly all of the sound's energy lies where the detector hears a voice, as with a word alone."""
        energy = self.activity.levels**2
        return bool(sum(energy[max(0, a - 5) : b].sum() for a, b in self.activity.voiced()) > 0.8 * energy.sum())


def compression_ratio(text: str) -> float:
    return len(text.encode()) / len(zlib.compress(text.encode()))


@dataclass(frozen=True)
class Decoding:
    """The ways to decode what one slot holds."""

    generation: Any  # the checkpoint's generation config
    max_positions: int
    options: Options
    slot: int
    frames: range
    activity: Activity
    lead_in: int = 0  # frames of silence that were put before the sound

    def run(self) -> Work[Hypothesis]:
        """In the likeliest language or, if that gives unsure words, in whichever of the likely ones reads best."""
        opening = [*self.options.prompt, self.generation.decoder_start_token_id]
        for at in range(0, len(opening), STEP_TOKENS):
            first: Prediction = yield Step(Feed(self.slot, at, opening[at : at + STEP_TOKENS], self.frames))
        # No speech is the token just before no timestamps.
        no_speech = float(np.exp(self._control_logprobs(first, [self.generation.no_timestamps_token_id - 1])[0]))
        if no_speech > _NO_SPEECH and not self.activity.voiced():
            return Hypothesis(self.activity, no_speech)
        likeliest, *others = self._likely_languages(first)
        best = yield from self._greedy(Hypothesis(self.activity, no_speech, language=likeliest), len(opening))
        for language in others:
            if best.mean_logprob > SURE or self.activity.speech_seconds < 2:
                break
            other = yield from self._greedy(Hypothesis(self.activity, no_speech, language=language), len(opening))
            if other.mean_logprob > best.mean_logprob:
                best = other
        best.sure_of_language = not others or self.activity.speech_seconds >= 2
        return best

    def language_logprobs(self, start: int, stop: int) -> Work[NDArray[np.float32]]:
        """Of `options.languages`, for a decoder that attends only to these frames."""
        frames = range(self.lead_in + start, self.lead_in + stop)
        first = yield Step(Feed(self.slot, 0, [self.generation.decoder_start_token_id], frames))
        return self._control_logprobs(first, self.options.languages)

    def _control_logprobs(self, prediction: Prediction, tokens: Sequence[int]) -> NDArray[np.float32]:
        return prediction.controls[np.array(tokens) - self.generation.eos_token_id]

    def _likely_languages(self, first: Prediction) -> list[int | None]:
        if not self.options.languages:
            return [None]
        logprobs = self._control_logprobs(first, self.options.languages)
        if (english := self.generation.lang_to_id.get("<|en|>")) in self.options.languages:
            # A word or two sound like some word in many languages, so the commonest one starts ahead.
            seconds = sum(stop - start for start, stop in self.activity.voiced()) / FPS
            logprobs[self.options.languages.index(english)] += _ENGLISH * max(0, 1 - seconds / 2)
        ranked = np.argsort(-logprobs)[:_LANGUAGES]
        return [self.options.languages[at] for at in ranked if logprobs[at] > logprobs.max() - _RIVAL]

    def _greedy(self, hypothesis: Hypothesis, position: int) -> Work[Hypothesis]:
        generation = self.generation
        feed = [generation.no_timestamps_token_id]
        if hypothesis.language is not None:
            task = generation.task_to_id["translate" if self.options.translate else "transcribe"]
            feed = [hypothesis.language, task, *feed]
        banned = [token for token in generation.begin_suppress_tokens or () if token <= generation.eos_token_id]
        if self.options.prefix:
            feed += self.options.prefix
            banned = []
        while len(feed) > STEP_TOKENS:
            yield Step(Feed(self.slot, position, feed[:STEP_TOKENS], self.frames))
            position += STEP_TOKENS
            feed = feed[STEP_TOKENS:]
        horizon = self.options.horizon
        tokens = hypothesis.tokens
        speech = self.activity.speech()
        frames = len(self.activity)
        looped = False  # and was led out of the loop
        # No language needs so many tokens a second.
        for _ in range(min(16 + 20 * frames // FPS, self.max_positions - position - len(feed) - 1)):
            prediction: Prediction = yield Step(Feed(self.slot, position, feed, self.frames), banned)
            position += len(feed)
            feed = [prediction.token]
            banned = []
            hypothesis.logprobs.append(prediction.logprob)
            hypothesis.attention.append(prediction.attention[:, self.lead_in : self.lead_in + frames].copy())
            hypothesis.peaks.append(int(hypothesis.attention[-1].sum(0).argmax()))
            at_horizon = horizon is not None and tokens and hypothesis.peaks[-2] >= horizon
            if prediction.token == generation.eos_token_id or at_horizon:
                return hypothesis
            tokens.append(prediction.token)
            if not speech and len(tokens) >= 8 and hypothesis.mean_logprob < 1.5 * _POOR:
                break  # nothing that follows would make it believable
            if period := _loop_period(tokens, hypothesis.peaks if speech else None):
                surplus = period * (_turns(period) - (_KEPT_TURNS if speech and not looped else 1))
                if not speech or looped:
                    hypothesis.cut(len(tokens) - surplus + 1)
                    break
                # People repeat themselves too, and then go on. So go back a few turns, and forbid one more.
                looped = True
                banned = [tokens[-period]]
                hypothesis.cut(len(tokens) - surplus)
                position -= surplus
                feed = [tokens[-1]]
        del tokens[-1:]  # the entry that follows the last token must be there
        hypothesis.broken = True
        return hypothesis


def _turns(period: int) -> int:
    """How often tokens must come round to count as a loop."""
    return max(3, -(-_LOOP // period))


def _loop_period(tokens: list[int], peaks: list[int] | None) -> int:
    """The length of what the last tokens repeat, or 0. When a speaker repeats words, the attention moves on."""
    for period in range(1, min(_PERIOD, len(tokens) // 3) + 1):
        turns = _turns(period)
        if tokens[-1] == tokens[-1 - period] and tokens[-period * turns :] == tokens[-period:] * turns:
            if peaks is not None:
                half = turns // 2 * period
                moved = np.median(np.subtract(peaks[-half:], peaks[-2 * half : -half]))
                if moved >= 2 * half:  # frames; nobody says over 25 tokens a second
                    return 0
            return period
    return 0
