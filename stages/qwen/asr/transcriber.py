"""Which passes of the model a request's sound takes, and what is sent of their replies."""

from collections.abc import Generator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from omni import Audio, InvalidRequest, PartialTranscription, Task
from omni.media import decode_audio
from stages.listening.activity import FPS, RATE, WINDOW, Activity, Samples, may_be_speech, windows
from stages.listening.ports import ListenerHints
from stages.qwen.asr.model import Prompter

# Open audio is heard as in Qwen's own package: all of it again after each step, with all but the last tokens forced.
STEP = 2 * FPS  # frames
_HELD_BACK = 5  # tokens
_PAUSE = 30  # frames that end a passage
_LONGEST = 20 * FPS  # after which one is ended at its quietest place
_NAME_TOKENS = 8  # in a reply's opening, at most
_TOKENS_PER_SECOND = 16  # more than anybody says


class Pass(NamedTuple):
    samples: Samples
    prompt: list[int]
    forced: list[int]  # the start of the reply
    max_tokens: int  # after those


T = TypeVar("T")
# Yields a pass, and gets its whole reply. Or yields None, to wait for input.
Passes = Generator[Pass | None, list[int], T]


class Transcriber:
    """Of one request."""

    def __init__(self, prompter: Prompter, task: Task) -> None:
        hints = ListenerHints(**task.sampling)
        self._task = task
        self._prompter = prompter
        self._prompt = prompter.prompt(hints)
        self._opening = prompter.opening(task, hints)
        self._prefix = prompter.tokenizer.encode_text(hints.prefix.strip())

    def check(self, clips: Sequence[Audio], live: bool) -> None:
        if live and (clips or self._prefix):
            raise InvalidRequest("audio that is heard as it comes takes no clips or prefix; leave those out", "open")
        if self._prefix and (len(clips) > 1 or any(len(clip.samples) > WINDOW for clip in clips)):
            raise InvalidRequest("a prefix is for one clip of up to 30 s; leave it out", "prefix")

    def _hear(self, samples: Samples, opening: list[int], words: list[int]) -> Passes[tuple[list[int], list[int]]]:
        """The reply's opening and all its words, which go on from those given."""
        if words and not opening:
            opening, _ = self._prompter.split((yield Pass(samples, self._prompt, [], _NAME_TOKENS)))
        most = _NAME_TOKENS + _TOKENS_PER_SECOND * -(-len(samples) // RATE)
        reply = yield Pass(samples, self._prompt, opening + words, most)
        if len(reply) == len(opening + words) + most:
            self._task.warn("the listener did not come to the end of some speech, and may have repeated itself")
        return (opening, reply[len(opening) :]) if opening or words else self._prompter.split(reply)

    def hear_voice(self, samples: Samples) -> Passes[None]:
        """With no hints, since those are about what the user says."""
        reply = yield Pass(samples, self._prompter.prompt(ListenerHints()), [], 30 * _TOKENS_PER_SECOND)
        self._task.emit(reference_text=self._prompter.text(self._prompter.split(reply)[1]))

    def hear_clips(self, clips: Sequence[Audio]) -> Passes[None]:
        for number, clip in enumerate(clips):
            texts = []
            for start, samples in list(windows(clip.samples)) or [(len(clip.samples), clip.samples[:0])]:
                words = self._prefix
                if len(samples):
                    _, words = yield from self._hear(samples, self._opening, self._prefix)
                texts.append(self._prompter.text(words))
                heard = (start + len(samples)) / RATE
                passage = {"part": number, "text": texts[-1], "heard": heard, "duration": clip.duration}
                self._task.emit(passages=[passage])
            text = " ".join(filter(None, texts))
            self._task.emit(transcript=text, transcripts=[text])

    def hear_live(self) -> Passes[None]:
        """The model has no word times. So a delta's are those of its passage: its start, and its end so far."""
        task = self._task
        state = task.restored or {"audio": None, "start": 0, "length": 0, "begun": False}
        audio: Audio | None = state["audio"]  # from the passage's start on, at the caller's rate
        start, length, begun = state["start"], state["length"], state["begun"]  # in frames, and whether it has words
        opening = self._opening
        settled: list[int] = []
        last = False
        while not last:
            length += STEP
            audio = yield from self._gather(audio, start, length)
            if audio is None:
                break
            wanted = _samples_in(audio, start, length)
            last = len(audio.samples) < wanted
            heard = audio.samples[:wanted]
            samples = decode_audio(Audio(heard, audio.sample_rate), RATE, 30, "the open audio") if len(heard) else heard
            activity = Activity.of(samples) if may_be_speech(samples) else None
            end = length if last else _passage_end(activity, length)
            if settled or (activity and activity[:end].voiced()):
                samples = samples[: (end or length) * RATE // FPS]
                found, words = yield from self._hear(samples, opening, settled)
                words = words if end else self._whole_words(words, len(settled))
                decode = self._prompter.tokenizer.decode
                text = decode(words)[len(decode(settled)) :]
                if text.strip():
                    text = text if settled else " " * begun + text.lstrip()
                    task.emit(transcript=PartialTranscription(text, start / FPS, start / FPS + len(samples) / RATE))
                    opening, settled, begun = found, words, True
            if end and not last:
                audio = Audio(audio.samples[_samples_in(audio, start, end) :], audio.sample_rate)
                start += end
                length -= end
                opening, settled = self._opening, []
                task.restart_point({"audio": audio, "start": start, "length": length, "begun": begun})
        task.emit(transcript=PartialTranscription("", 0, 0))  # so that silence has a transcript too

    def _gather(self, audio: Audio | None, start: int, length: int) -> Passes[Audio | None]:
        """With input added, until it has that many frames or the input ends."""
        task = self._task
        while not (audio and len(audio.samples) >= _samples_in(audio, start, length)):
            if task.inbox:
                piece = task.inbox.popleft()["audio"]
                audio = Audio(np.concatenate([audio.samples, piece.samples]), piece.sample_rate) if audio else piece
            elif task.input_ended:
                break
            else:
                yield None
        return audio

    def _whole_words(self, words: list[int], settled: int) -> list[int]:
        """Without those that are held back, and without the first part of a word or of a character."""
        tokenizer = self._prompter.tokenizer
        for count in range(len(words) - _HELD_BACK, settled, -1):
            following = tokenizer.token_bytes(words[count])[:1]
            if following == b" " or b"\xe3" <= following <= b"\xe9" or following == b"\xe0":  # CJK, and Thai
                return words[:count]
        return words[:settled]


def _samples_in(audio: Audio, start: int, frames: int) -> int:
    return (start + frames) * audio.sample_rate // FPS - start * audio.sample_rate // FPS


def _passage_end(activity: Activity | None, length: int) -> int | None:
    """The frame at which it ends, if it does. That lies in the last step, and so after its settled words."""
    if activity is None:
        return length - _PAUSE // 2
    voiced = activity.voiced()
    stops = [0, *(stop for _, stop in voiced)]
    starts = [*(start for start, _ in voiced), length]
    for stop, start in reversed(list(zip(stops, starts, strict=True))):
        if start - stop >= _PAUSE and start - _PAUSE // 2 > length - STEP:
            return start - _PAUSE // 2
    return activity.quietest(length - STEP + 1, length) if length >= _LONGEST else None
