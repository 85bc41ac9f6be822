"""Whether one hearing did a window justice, and if not, where to cut it so that each part is heard alone.

Whisper writes one language a window, and drops or translates the rest. It also names music, or stops at it.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from stages.whisper.activity import FPS, Activity, Span
from stages.whisper.decoding import SURE, Reading

MAX_PARTS = 6
_PHRASE = 3 * FPS // 2  # frames that tell a language
_LOST = FPS * 4 // 5  # frames of speech that must have a word
_MARGIN = 10  # frames around speech that still belong to it


def phrases(activity: Activity) -> list[Span]:
    """The speech between pauses. What is too short to tell its language joins its nearest neighbour."""
    spans = activity.speech()
    while len(spans) > 1:
        short = [stop - start < _PHRASE for start, stop in spans]
        gaps = [(spans[i + 1][0] - spans[i][1], i) for i in range(len(spans) - 1) if short[i] or short[i + 1]]
        if not gaps or min(gaps)[0] > _LOST:
            break
        at = min(gaps)[1]
        spans[at : at + 2] = [(spans[at][0], spans[at + 1][1])]
    return spans


def skipped(reading: Reading) -> list[Span]:
    """The speech that no word came from."""
    spans = phrases(reading.activity)
    return [(a, b) for a, b in spans if b - a >= _LOST and len(_scores_in(reading, a - _MARGIN, b + _MARGIN)) < 2]


def unread(reading: Reading) -> list[Span]:
    """The speech after the place where a loop or the limit on tokens ended the reading."""
    last = max(reading.peaks, default=0) + _MARGIN
    speech = reading.activity.speech()
    rest = reading.broken and reading.tokens and speech and speech[-1][1] - last >= _LOST
    return [(last, speech[-1][1])] if rest else []


def misheard(reading: Reading) -> list[Span]:
    """The other sounds that gave a few or unsure words, or that left Whisper unsure how to begin."""
    found = []
    for start, stop in reading.activity.others():
        scores = _scores_in(reading, start + _MARGIN, stop - _MARGIN)
        sung = len(scores) >= 4 and np.mean(scores) > 1.5 * SURE
        unsure = not reading.tokens or (start == 0 and reading.scores[0] < 2 * SURE)
        voiced = [(a, b) for a, b in reading.activity.voiced() if start <= a and b <= stop and b - a >= _LOST]
        # The detector is less sure of a shout, and attention lags behind a word.
        shouted = any(len(_scores_in(reading, a - _MARGIN, b + 2 * _MARGIN)) >= 2 for a, b in voiced)
        if not (sung or shouted) and (unsure or (scores and min(scores) < SURE)):
            found.append((start, stop))
    return found


def cut(reading: Reading, languages: Sequence[int | None]) -> list[Span]:
    """Up to MAX_PARTS spans that fill the window. `languages` has one for each of its phrases."""
    activity = reading.activity
    lost = skipped(reading)
    others = misheard(reading)
    spans = phrases(activity)
    edges = {}  # frame -> the length of the gap that it lies in
    kinds = [(language, span in lost) for language, span in zip(languages, spans, strict=True)]
    for ((_, stop), one), ((start, _), other) in pairwise(zip(spans, kinds, strict=True)):
        alone = reading.broken and one[1]  # what broke the reading may do so again
        if (one != other or alone) and (stop, start) not in others:
            edges[(stop + start) // 2] = start - stop
    for start, stop in others:
        inner = [start + _MARGIN] * (start > 0) + [stop - _MARGIN] * (stop < len(activity))
        edges |= dict.fromkeys(inner, stop - start)
    edges |= {start: stop - start for start, stop in unread(reading)}
    widest = sorted(edges, key=edges.__getitem__, reverse=True)[: MAX_PARTS - 1]
    return list(pairwise([0, *sorted(widest), len(activity)]))


def _scores_in(reading: Reading, start: int, stop: int) -> list[float]:
    own = zip(reading.tokens, reading.scores, reading.peaks, strict=False)
    return [score for _, score, peak in own if start <= peak < stop]
