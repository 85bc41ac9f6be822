"""Whether one hypothesis does a window justice, and if not, which parts to decode alone.

Whisper writes one language a window, and drops or translates the rest. It also passes over a quiet voice, names
music, or stops at it.
"""

from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy as np

from stages.listening.activity import FPS, Activity, Span, spans_of
from stages.whisper.decoding import SURE, Hypothesis
from stages.whisper.timing import SENTENCE_ENDS

MAX_PARTS = 4
_PHRASE = 3 * FPS // 2  # frames that tell a language
LOST = FPS * 4 // 5  # frames of speech that must have a word
_REACH = FPS // 2  # frames on each side of a token's attention that it accounts for
_MARGIN = 10  # frames around speech that still belong to it


def phrases(activity: Activity) -> list[Span]:
    """The speech between pauses. What is too short to tell its language joins its nearest neighbour."""
    spans = activity.speech()
    while len(spans) > 1:
        short = [stop - start < _PHRASE for start, stop in spans]
        gaps = [(spans[i + 1][0] - spans[i][1], i) for i in range(len(spans) - 1) if short[i] or short[i + 1]]
        if not gaps or min(gaps)[0] > LOST:
            break
        at = min(gaps)[1]
        spans[at : at + 2] = [(spans[at][0], spans[at + 1][1])]
    return spans


def skipped(hypothesis: Hypothesis) -> list[Span]:
    """The stretches of speech that no word came from. One goes on across pauses, until a word does."""
    speech = hypothesis.activity.speech()
    lost = np.zeros(len(hypothesis.activity), bool)
    for start, stop in speech:
        lost[start:stop] = True
    peaks = hypothesis.peaks[: len(hypothesis.tokens)]
    for peak in peaks:
        lost[max(0, peak - _REACH) : peak + _REACH] = False
    spans = [(start, stop) for start, stop in spans_of(lost) if stop - start >= LOST // 4]
    found = []
    for _, group in groupby(spans, lambda span: sum(peak < span[0] for peak in peaks)):
        run = list(group)
        is_whole = any(span in speech for span in run)  # from pause to pause, so it may be as short as a word
        if is_whole or sum(stop - start for start, stop in run) >= LOST:
            found.append((run[0][0], run[-1][1]))
    return found


def misheard(hypothesis: Hypothesis) -> list[Span]:
    """The other sounds that gave a few or unsure words, or that left Whisper unsure how to begin."""
    found = []
    for start, stop in hypothesis.activity.others():
        logprobs = _logprobs_in(hypothesis, start + _MARGIN, stop - _MARGIN)
        sung = len(logprobs) >= 4 and np.mean(logprobs) > 1.5 * SURE
        unsure = not hypothesis.tokens or (start == 0 and hypothesis.logprobs[0] < 2 * SURE)
        voiced = [(a, b) for a, b in hypothesis.activity.voiced() if start <= a and b <= stop and b - a >= LOST]
        # The detector is less sure of a shout, and attention lags behind a word.
        shouted = any(len(_logprobs_in(hypothesis, a - _MARGIN, b + 2 * _MARGIN)) >= 2 for a, b in voiced)
        if not (sung or shouted) and (unsure or (logprobs and min(logprobs) < SURE)):
            found.append((start, stop))
    return found


def language_runs(activity: Activity, languages: Sequence[int | None]) -> list[Span]:
    """Up to MAX_PARTS spans that fill the window, cut in the pauses where the language of its phrases changes."""
    neighbours = pairwise(zip(phrases(activity), languages, strict=True))
    edges = [(stop + start) // 2 for ((_, stop), one), ((start, _), other) in neighbours if one != other]
    return list(pairwise([0, *edges[: MAX_PARTS - 1], len(activity)]))


def gaps(hypothesis: Hypothesis) -> list[Span]:
    """The longest MAX_PARTS stretches that were skipped or misheard, in order, with the edges of speech in pauses."""
    activity = hypothesis.activity
    wrong = np.zeros(len(activity), bool)
    for start, stop in skipped(hypothesis):
        wrong[activity.quietest(start - 2 * _REACH, start + 1) : activity.quietest(stop - 1, stop + 2 * _REACH)] = True
    others = [(start + _MARGIN, stop - _MARGIN) for start, stop in misheard(hypothesis)]
    for start, stop in others:
        wrong[start:stop] = False  # so that speech is decoded without it
    longest = sorted([*spans_of(wrong), *others], key=lambda span: span[0] - span[1])[:MAX_PARTS]
    last = len(activity)
    return [(0 if a < _REACH else a, last if b > last - _REACH else b) for a, b in sorted(longest)]


def around(hypothesis: Hypothesis, gaps: Sequence[Span], texts: Sequence[str]) -> list[Hypothesis]:
    """Its words in the stretches between the gaps. `texts` has each token's.

    Attention strays, so the tokens are cut where the fewest lie on the wrong side, and by preference after a sentence.
    """
    costs = np.zeros(len(texts) + 1)  # of a cut before each token, in tokens on the wrong side
    for at, (before, text) in enumerate(pairwise(texts), 1):
        costs[at] = 2.5 * (not text.startswith(" ")) + 2.5 * (not before.endswith(SENTENCE_ENDS))
        if text.startswith("\ufffd"):  # within a character
            costs[at] = np.inf
    peaks = np.array(hypothesis.peaks[: len(texts)])
    edges = [0, *(edge for gap in gaps for edge in gap), len(hypothesis.activity)]
    misplaced = (np.cumsum([0, *np.where(peaks >= edge, 1, -1)]) for edge in edges)
    cuts = np.maximum.accumulate([(costs + each).argmin() for each in misplaced]).tolist()
    stretches = zip(cuts[::2], cuts[1::2], edges[::2], edges[1::2], strict=True)
    return [hypothesis.part(first, last, start, stop) for first, last, start, stop in stretches if start < stop]


def _logprobs_in(hypothesis: Hypothesis, start: int, stop: int) -> list[float]:
    own = zip(hypothesis.tokens, hypothesis.logprobs, hypothesis.peaks, strict=False)
    return [score for _, score, peak in own if start <= peak < stop]
