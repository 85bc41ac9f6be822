"""When each word was said, from where Whisper's attention lay as it wrote the word."""

import textwrap
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from omni import Segment, Word
from stages.listening.activity import FPS
from stages.whisper.decoding import Hypothesis, compression_ratio

_UNSPACED = frozenset({"zh", "ja", "th", "lo", "my", "yue", "km", "bo"})  # a word is then a token or a character
_SMOOTH = 7  # frames in the median filter, as in transformers
_LAG = 20  # frames by which attention may come after a sound's start
_SUNG = 3  # words that show a sound to have words, though the detector hears none
# A segment is a subtitle: two lines of 42 characters, for up to 7 s.
_LINE = 42
_LONGEST = 7 * FPS
_PAUSE = FPS * 7 // 10
SENTENCE_ENDS = tuple(".?!…。？！؟।")
_CLAUSE = tuple(",;:，、；：")
_CLOSING = "\"'”’»)]」"
_TITLES = frozenset({"Mr.", "Mrs.", "Ms.", "Dr.", "St.", "Prof."})

Decode = Callable[[Sequence[int]], str]


@dataclass
class _Word:
    text: str  # with its space
    tokens: range
    spoken: list[int]  # those of its tokens that are not punctuation
    start: int = 0
    end: int = 0


def segments(
    hypothesis: Hypothesis, decode: Decode, language: str, translated: bool, offset: float
) -> Iterator[Segment]:
    """The hypothesis starts `offset` seconds into its recording."""

    def seconds(frame: int) -> float:
        return round(offset + frame / FPS, 3)

    def score(rows: range) -> float:
        return float(np.mean(hypothesis.logprobs[rows.start : rows.stop]))

    def timed(word: _Word) -> Word:
        return Word(word.text.strip(), seconds(word.start), seconds(word.end), float(np.exp(score(word.tokens))))

    for line in _lines(timed_words(hypothesis, decode, language, translated)):
        rows = range(line[0].tokens.start, line[-1].tokens.stop)
        text = "".join(word.text for word in line).strip()
        yield Segment(
            text=text,
            start=seconds(line[0].start),
            end=seconds(line[-1].end),
            words=tuple(map(timed, line)),
            language=language,
            tokens=tuple(hypothesis.tokens[rows.start : rows.stop]),
            avg_logprob=score(rows),
            no_speech_prob=hypothesis.no_speech,
            compression_ratio=compression_ratio(text),
        )


def timed_words(hypothesis: Hypothesis, decode: Decode, language: str, translated: bool) -> list[_Word]:
    words = _words(hypothesis.tokens, decode, language in _UNSPACED and not translated)
    _place(words, hypothesis)
    return words


def _words(tokens: list[int], decode: Decode, unspaced: bool) -> list[_Word]:
    words = list[_Word]()
    start = 0
    for stop in range(1, len(tokens) + 1):
        text = decode(tokens[start:stop])
        if text.endswith("\ufffd") and stop < min(len(tokens), start + 8):  # a token may end inside a character
            continue
        spoken = list(range(start, stop)) if any(c.isalnum() for c in text) else []
        opens = text[:1].isspace() and (spoken or any(_opens(c) for c in text))
        latin = bool(words) and (words[-1].text[-1:] + text[:1]).isascii()
        if not words or (words[-1].spoken and (opens or (unspaced and spoken and not latin))):
            words.append(_Word(text, range(start, stop), spoken))
        else:
            last = words[-1]
            last.text, last.tokens, last.spoken = last.text + text, range(last.tokens.start, stop), last.spoken + spoken
        start = stop
    return words


def _opens(character: str) -> bool:
    return character in "\"'¿¡-#" or unicodedata.category(character) in ("Ps", "Pi", "Sc")


def _place(words: list[_Word], hypothesis: Hypothesis) -> None:
    """Warping gives every frame to some word, the pauses too. So each word is then held to the sound that it is in."""
    attention = np.stack(hypothesis.attention, 1)  # [heads, tokens + 1, frames]
    worded = _worded(words, hypothesis)
    sounds = hypothesis.activity.sounds()
    starts = np.flatnonzero(worded)[_warp(_likeness(attention)[:, worded])].tolist()
    weights = attention.sum(0) * worded
    frames = attention.shape[2]
    before = None
    earliest = 0
    for number, word in enumerate(words):
        start = starts[word.tokens.start]
        end = starts[word.tokens.stop]
        weight = weights[word.spoken or list(word.tokens)].sum(0)
        near = (max(0, start - 5), end + 5)
        shares = [weight[max(a, near[0]) : min(b, near[1])].sum() * (1 if voice else 0.1) for a, b, voice in sounds]
        if any(shares):
            sound = sounds[int(np.argmax(shares))]
            if sound is not before and start - sound[0] < _LAG:
                start = sound[0]
            start = max(start, sound[0])
            end = min(end, sound[1])
            before = sound
        word.start = min(max(start, earliest), frames - 1)
        word.end = max(end, word.start + 1)
        earliest = word.start + 1
        if number:
            words[number - 1].end = min(words[number - 1].end, word.start)
    for word, following in zip(words, [*words[1:], None], strict=True):  # the last of a sound lasts as long as that
        limit = following.start if following else frames
        word.end = next((b for a, b, _ in sounds if a < word.end <= b <= min(limit, word.end + _LAG)), word.end)


def _worded(words: list[_Word], hypothesis: Hypothesis) -> NDArray[np.bool_]:
    """The frames that may hold a word. A sentence's first word may attend to the music before it."""
    worded = np.ones(len(hypothesis.activity), bool)
    for start, stop in hypothesis.activity.others():
        inside = [word for word in words if start <= hypothesis.peaks[word.tokens.start] < stop]
        if len(inside) < _SUNG and all(word.text[-1:].isalnum() for word in inside):
            worded[start and start + 5 : stop - 3] = False
    for start, stop in hypothesis.activity.voiced():  # the detector is less sure of a shout
        if stop - start >= _LAG and any(start <= hypothesis.peaks[word.tokens.start] < stop + _LAG for word in words):
            worded[start:stop] = True
    return worded


def _likeness(attention: NDArray[np.float32]) -> NDArray[np.float64]:
    """[rows, frames]: how much more a token attends to a frame than the other tokens do."""
    total = np.zeros(attention.shape[1:])
    for head in attention:
        padded = np.pad((head - head.mean(0)) / (head.std(0) + 1e-12), [(0, 0), (_SMOOTH // 2,) * 2], "reflect")
        total += np.sort(np.lib.stride_tricks.sliding_window_view(padded, _SMOOTH, 1))[..., _SMOOTH // 2]
    return total


def _warp(likeness: NDArray[np.float64]) -> list[int]:
    """Dynamic time warping: each row's first frame, on the path from corner to corner with the greatest sum."""
    rows, frames = likeness.shape
    best = np.full((rows + 1, frames + 1), -np.inf)
    best[0, 0] = 0
    for row, own in enumerate(likeness):
        # The path enters the row at some frame and runs along it, so a running maximum finds the best entry.
        run = own.cumsum()
        entry = np.maximum(best[row, :-1], best[row, 1:])
        best[row + 1, 1:] = run + np.maximum.accumulate(entry - run + own)
    starts = [0] * rows
    row = rows
    frame = frames
    while row:
        starts[row - 1] = frame - 1
        row, frame = max([(row, frame - 1), (row - 1, frame - 1), (row - 1, frame)], key=best.__getitem__)
    return starts


def _lines(words: list[_Word]) -> Iterator[list[_Word]]:
    """Ends at a sentence's end or a pause. What is still too long is halved, at a comma or a breath if it has one."""
    start = 0
    for stop, word in enumerate(words, 1):
        ended = word.text.rstrip(_CLOSING).endswith(SENTENCE_ENDS) and word.text.strip() not in _TITLES
        if stop == len(words) or ended or words[stop].start - word.end >= _PAUSE:
            yield from _halved(words[start:stop])
            start = stop


def _halved(words: list[_Word]) -> Iterator[list[_Word]]:
    def merit(at: int) -> float:
        breath = min(words[at].start - words[at - 1].end, 15) / 100
        return 0.25 * words[at - 1].text.endswith(_CLAUSE) + breath - abs(at / len(words) - 0.5)

    lines = textwrap.wrap("".join(word.text for word in words).strip(), _LINE, break_on_hyphens=False)
    fits = len(lines) <= 2 and words[-1].end - words[0].start <= _LONGEST
    if fits or len(words) == 1:
        yield words
    else:
        at = max(range(1, len(words)), key=merit)
        yield from _halved(words[:at])
        yield from _halved(words[at:])
