"""Greedy decoding of one hearing, and whether to believe it. `generate` would not tell how likely silence was."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stages.whisper.activity import FPS, Activity
from stages.whisper.model import Hearing

# Whisper rates noise above 0.7 for "no speech" and speech below 0.3. Only a sure sentence overrules
# that rating: its usual test, a mean log-probability over -1, lets the lone "you" of room noise through.
_NO_SPEECH = 0.6
_FEW = 4
SURE = -0.5
_POOR = -1.0  # mean log-probabilities
_REPETITIVE = 2.4  # the compression ratio that Whisper's authors take for a failure
_LOOP = 16
_PERIOD = 48  # tokens: the least that a loop fills, and the most in one turn of it


class Doubt(Exception):
    """A choice was too close to make from a thinned hearing."""


@dataclass(frozen=True)
class Hints:
    languages: Sequence[int]  # their tokens; none for a model that knows only English
    context: Sequence[int] = ()
    exact: bool = False
    translate: bool = False


@dataclass
class Reading:
    activity: Activity
    no_speech: float
    start: int = 0  # its first frame in the window
    language: int | None = None
    tokens: list[int] = field(default_factory=list)
    # These have an entry for each token, and one for what followed the last.
    scores: list[float] = field(default_factory=list)
    attention: list[NDArray[np.float32]] = field(default_factory=list)  # each [heads, frames]
    peaks: list[int] = field(default_factory=list)  # the frame that it attends to most
    broken: bool = False  # it looped, or ran out of tokens

    @property
    def trusted(self) -> bool:
        """Whether the detector and Whisper both hear speech. Then any words count, however unsure."""
        return self.no_speech < _NO_SPEECH / 2 and bool(self.activity.speech())

    def believable(self, text: str) -> bool:
        """The less the sound is like speech, the surer the words must be. So song passes, which the detector misses."""
        if self.trusted or not self.tokens:
            return bool(self.tokens)
        score = np.mean(self.scores)
        sentence = len(set(self.tokens)) >= _FEW
        spoken = sum(stop - start for start, stop in self.activity.speech())
        if spoken < 2 * FPS and (self.broken or compression_ratio(text) > _REPETITIVE):
            return False
        if self.no_speech > _NO_SPEECH:
            return bool(score >= SURE and sentence and self.activity.voiced())
        if spoken:
            return bool(score > _POOR or (sentence and spoken > len(self.activity) / 4))
        if self.activity.voiced() and self.no_speech < _NO_SPEECH / 2:
            return bool(score > (1.2 * _POOR if sentence else SURE))
        return bool(sentence and score > (0.8 * _POOR if self.activity.voiced() else 1.2 * SURE))


def compression_ratio(text: str) -> float:
    return len(text.encode()) / len(zlib.compress(text.encode()))


def read(hearing: Hearing, rules: Any, places: int, activity: Activity, hints: Hints, lead: float) -> Reading:
    """`rules` is the generation config. With a `lead`, raises Doubt at any choice that is closer than that."""

    def best(logits: torch.Tensor) -> int:
        values, indices = logits.topk(2)
        if values[0] - values[1] < lead:
            raise Doubt
        return int(indices[0])

    first = hearing([*hints.context, rules.decoder_start_token_id])
    no_speech = float(first.softmax(0)[rules.no_timestamps_token_id - 1])  # the token just before it
    reading = Reading(activity, no_speech)
    frames = len(activity)
    if no_speech > _NO_SPEECH and not activity.voiced():
        return reading
    if not activity.voiced():
        lead = 0  # only a sure sentence will pass, and noise must not cost two hearings
    if lead and no_speech > _NO_SPEECH / 2:
        raise Doubt
    feed = [rules.no_timestamps_token_id]
    if languages := list(hints.languages):
        reading.language = languages[best(first[languages]) if len(languages) > 1 else 0]
        feed = [reading.language, rules.task_to_id["translate" if hints.translate else "transcribe"], *feed]
    tokens = reading.tokens
    speech = activity.speech()
    most = min(16 + 20 * frames // FPS, places - 5 - len(hints.context))  # no language needs so many tokens a second
    for _ in range(most):
        logits = hearing(feed)
        logits[rules.eos_token_id + 1 :] = -torch.inf  # control tokens and timestamps
        logits[[*(rules.suppress_tokens or ()), *(() if tokens else rules.begin_suppress_tokens or ())]] = -torch.inf
        feed = [best(logits)]
        reading.scores.append(float(logits.log_softmax(0)[feed[0]]))
        reading.attention.append(hearing.attention[:, :frames].float().cpu().numpy())
        reading.peaks.append(int(reading.attention[-1].sum(0).argmax()))
        if feed[0] == rules.eos_token_id:
            return reading
        tokens += feed
        if not speech and len(tokens) >= 8 and np.mean(reading.scores) < 1.5 * _POOR:
            break  # nothing that follows would make it believable
        if surplus := _looped(tokens, reading.peaks if speech else None):
            most = len(tokens) - surplus + 1
            break
    kept = min(most, len(tokens))
    del tokens[kept - 1 :], reading.scores[kept:], reading.attention[kept:], reading.peaks[kept:]
    reading.broken = True
    return reading


def _looped(tokens: list[int], peaks: list[int] | None) -> int:
    """How many of the last tokens only repeat. People repeat themselves too, but then the attention moves on."""
    for period in range(1, min(_PERIOD, len(tokens) // 3) + 1):
        turns = max(3, -(-_LOOP // period))
        if tokens[-1] == tokens[-1 - period] and tokens[-period * turns :] == tokens[-period:] * turns:
            if peaks is not None:
                half = turns // 2 * period
                moved = np.median(np.subtract(peaks[-half:], peaks[-2 * half : -half]))
                if moved >= 2 * half:  # frames; nobody says over 25 tokens a second
                    return 0
            return period * (turns - 1)
    return 0
