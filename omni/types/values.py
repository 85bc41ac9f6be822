"""The typed values that stages send to each other and to the caller."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from omni.media.encode import encode, format_of
from omni.types import html

CLIP_RATE = 16_000  # of the `clips` that a stage gets


@dataclass(frozen=True, eq=False)
class Audio:
    samples: NDArray[np.float32]  # mono, -1 to 1
    sample_rate: int

    @property
    def duration(self) -> float:
        return len(self.samples) / self.sample_rate

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .wav, .flac, .mp3, .opus or .aac file."""
        Path(path).write_bytes(encode(self.samples, self.sample_rate, format_of(path)))

    def _repr_html_(self) -> str:
        return html.player(self.samples, self.sample_rate)


@dataclass(frozen=True, eq=False)
class Speech(Audio):
    """A piece of a spoken reply."""

    text_end: int  # characters of the text that have been spoken when it ends


@dataclass(frozen=True, eq=False)
class Video:
    frames: NDArray[np.uint8]  # [frames, height, width, 3], RGB
    fps: float
    audio: Audio | None = None


@dataclass(frozen=True)
class Usage:
    """The thinker's tokens."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0  # of the prompt's, those that came from the prefix cache
    reasoning_tokens: int = 0  # of the completion's, those of thinking; only an endpoint counts them

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Logprob:
    token: int
    bytes: bytes  # may be a part of a character
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at this place

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


@dataclass(frozen=True)
class Word:
    """Times are in seconds from the start of its audio part."""

    text: str  # with its punctuation
    start: float
    end: float
    probability: float


@dataclass(frozen=True)
class Segment:
    """A sentence, or as much of one as fits a subtitle."""

    text: str
    start: float
    end: float
    words: tuple[Word, ...]
    language: str  # that was spoken, as a code such as "en"
    tokens: tuple[int, ...]
    avg_logprob: float
    no_speech_prob: float
    compression_ratio: float


class FunctionCall(NamedTuple):
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Completion:
    """A piece of a thinker's reply, for a `text` port: some text, some reasoning, or one tool call.

    The caller gets all of it, and a later stage only the text.
    """

    text: str = ""
    tokens: tuple[int, ...] = ()
    logprobs: tuple[Logprob, ...] = ()  # one for each token, if asked for
    reasoning: str | None = None
    call: FunctionCall | None = None
    choice: int = 0  # which of the `n` replies
    usage: Usage = Usage()  # of the prompt, so that a reply that is cut off still has it


@dataclass(frozen=True)
class Transcription:
    """A clip's words with their times, for a `transcript` port. A later stage gets only the text."""

    text: str
    segments: tuple[Segment, ...]
    duration: float


@dataclass(frozen=True)
class PartialTranscription:
    """Settled words of open audio, for a `transcript` port. The caller's `Transcript` is all of them joined."""

    text: str  # with the space before it, if it has one
    start: float
    end: float
