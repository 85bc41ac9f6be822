"""What a caller gets back: events while a reply is made, and the reply that they add up to."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni.payload import join


@dataclass(frozen=True, eq=False)
class Audio:
    samples: NDArray[np.float32]  # mono, -1 to 1
    sample_rate: int

    @property
    def duration(self) -> float:
        return len(self.samples) / self.sample_rate

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .wav, .flac, .mp3, .opus or .aac file."""
        from omni.media.encode import encode, format_of

        Path(path).write_bytes(encode(self.samples, self.sample_rate, format_of(path)))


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

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Timings:
    """Seconds since the request was submitted."""

    first_text: float | None
    first_audio: float | None
    total: float


@dataclass(frozen=True, eq=False)
class Event:
    request_id: str
    index: int  # counts all of a request's events, from 0


@dataclass(frozen=True, eq=False)
class TextDelta(Event):
    text: str


@dataclass(frozen=True, eq=False)
class Transcript(Event):
    """What was heard in one audio part of the request."""

    text: str


@dataclass(frozen=True, eq=False)
class AudioDelta(Event):
    samples: NDArray[np.float32]
    sample_rate: int
    offset: int  # samples before this delta
    text_end: int  # characters of the text that have been spoken when this delta ends


@dataclass(frozen=True, eq=False)
class TensorDelta(Event):
    """A piece of any other output."""

    name: str
    value: Any


@dataclass(frozen=True, eq=False)
class Done(Event):
    finish_reason: str  # "stop", or "length" if a token limit cut the reply short
    usage: Usage
    timings: Timings
    seed: int  # send it again for the same reply


@dataclass(frozen=True, eq=False)
class Reply:
    request_id: str
    text: str
    audio: Audio | None
    transcript: str | None
    outputs: dict[str, Any]
    finish_reason: str
    usage: Usage
    timings: Timings
    seed: int


def collect(events: Sequence[Event]) -> Reply:
    done = events[-1]
    assert isinstance(done, Done)
    sound = [event for event in events if isinstance(event, AudioDelta)]
    heard = [event.text for event in events if isinstance(event, Transcript)]
    return Reply(
        request_id=done.request_id,
        text="".join(event.text for event in events if isinstance(event, TextDelta)),
        audio=Audio(np.concatenate([event.samples for event in sound]), sound[0].sample_rate) if sound else None,
        transcript="\n".join(heard) if heard else None,
        outputs=join({event.name: event.value} for event in events if isinstance(event, TensorDelta)),
        finish_reason=done.finish_reason,
        usage=done.usage,
        timings=done.timings,
        seed=done.seed,
    )
