"""What a caller gets back: events while a reply is made, and the reply that they add up to."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni.types import html
from omni.types.payload import join
from omni.types.trace import Trace
from omni.types.values import Audio, Logprob, Segment, Usage, Word


@dataclass(frozen=True)
class Timings:
    """Seconds since the request was submitted."""

    first_text: float | None
    first_audio: float | None
    total: float


@dataclass(frozen=True)
class Ending:
    finish_reason: str
    cumulative_logprob: float | None = None  # of all tokens made, the end token too


@dataclass(frozen=True)
class StepStats:
    """One step of one stage. The counts are of requests."""

    stage: str
    replica: int
    step: int
    batch: int
    active: int
    queued: int
    paused: int
    tokens: int  # rows computed
    kv_blocks_used: int
    kv_blocks_total: int
    seconds: float


@dataclass(frozen=True, eq=False)
class Event:
    request_id: str
    index: int  # counts all of a request's events, from 0


@dataclass(frozen=True, eq=False)
class TextDelta(Event):
    text: str
    tokens: tuple[int, ...] = ()
    logprobs: tuple[Logprob, ...] = ()  # one for each token, if asked for
    choice: int = 0  # which of the `n` replies


@dataclass(frozen=True, eq=False)
class ReasoningDelta(Event):
    """A piece of a <think> block. It is never spoken."""

    text: str
    choice: int = 0


@dataclass(frozen=True, eq=False)
class ToolCall(Event):
    id: str
    name: str
    arguments: str  # JSON, unless the model wrote something else or was cut off
    choice: int = 0

    def as_dict(self) -> dict[str, Any]:
        """As an entry of a message's `tool_calls`."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True, eq=False)
class Transcript(Event):
    """What was heard in one audio part of the request. All but the text needs `timestamps`."""

    text: str
    segments: tuple[Segment, ...] = ()
    duration: float | None = None  # of the audio part, in seconds

    @property
    def words(self) -> tuple[Word, ...]:
        return tuple(word for segment in self.segments for word in segment.words)

    @property
    def language(self) -> str | None:
        """The one that was spoken longest."""
        seconds = defaultdict[str, float](float)
        for segment in self.segments:
            seconds[segment.language] += segment.end - segment.start
        return max(seconds, key=seconds.__getitem__, default=None)


@dataclass(frozen=True, eq=False)
class TranscriptDelta(Event):
    """Words of open audio that are settled, and never taken back. All of them join to the `Transcript`."""

    text: str
    start: float  # seconds from the start of the audio
    end: float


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
class Tap(Event):
    """A copy of one chunk that passed between two stages."""

    edge: str
    values: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Done(Event):
    finish_reason: str  # "stop", "tool_calls", or "length" if a token limit cut the reply short
    usage: Usage
    timings: Timings
    seed: int  # send it again for the same reply
    endings: tuple[Ending, ...] = ()  # one for each choice of a thinker
    trace: Trace | None = None
    warnings: tuple[str, ...] = ()  # what was not done as asked


@dataclass(frozen=True, eq=False)
class Choice:
    text: str
    tokens: tuple[int, ...]
    logprobs: tuple[Logprob, ...]
    tool_calls: tuple[ToolCall, ...]
    finish_reason: str
    cumulative_logprob: float | None
    reasoning: str = field(default="", kw_only=True)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to send back in the next request."""
        calls = {"tool_calls": [call.as_dict() for call in self.tool_calls]} if self.tool_calls else {}
        return {"role": "assistant", "content": self.text, **calls}


@dataclass(frozen=True, eq=False)
class Reply(Choice):
    """Its own text is that of the first of `choices`."""

    request_id: str
    choices: tuple[Choice, ...]
    audio: Audio | None
    transcript: str | None
    outputs: dict[str, Any]
    usage: Usage
    timings: Timings
    seed: int
    taps: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # by edge, its chunks
    trace: Trace | None = None
    warnings: tuple[str, ...] = ()
    transcripts: tuple[Transcript, ...] = ()  # one for each audio part

    def _repr_html_(self) -> str:
        parts = [html.aside(f"Heard: {self.transcript}")] if self.transcript is not None else []
        for choice in self.choices:
            parts += [
                html.text(choice.text),
                *(html.aside(f"{call.name}({call.arguments})") for call in choice.tool_calls),
            ]
        parts += [self.audio._repr_html_()] if self.audio else []
        parts += map(html.aside, self.warnings)
        facts = [f"{self.usage.completion_tokens} tokens"] if self.usage.completion_tokens else []
        facts += [f"first audio after {self.timings.first_audio:.2f} s"] if self.timings.first_audio else []
        facts += [f"{self.timings.total:.2f} s in all", *(f"outputs[{name!r}]" for name in self.outputs)]
        return "".join([*parts, html.aside(", ".join(facts))])


def collect(events: Sequence[Event]) -> Reply:
    done = events[-1]
    assert isinstance(done, Done)
    sound = [event for event in events if isinstance(event, AudioDelta)]
    heard = tuple(event for event in events if isinstance(event, Transcript))
    first, *others = done.endings or [Ending(done.finish_reason)]
    endings = [replace(first, finish_reason=done.finish_reason), *others]  # speech may have been cut short
    choices = tuple(_choice(events, number, ending) for number, ending in enumerate(endings))
    taps: dict[str, list[dict[str, Any]]] = defaultdict(list)  # a tapped edge may carry nothing
    for event in events:
        if isinstance(event, Tap):
            taps[event.edge].append(event.values)
    return Reply(
        taps=taps,
        trace=done.trace,
        warnings=done.warnings,
        **vars(choices[0]),
        request_id=done.request_id,
        choices=choices,
        audio=Audio(np.concatenate([event.samples for event in sound]), sound[0].sample_rate) if sound else None,
        transcript="\n".join(each.text for each in heard) if heard else None,
        transcripts=heard,
        outputs=join({event.name: event.value} for event in events if isinstance(event, TensorDelta)),
        usage=done.usage,
        timings=done.timings,
        seed=done.seed,
    )


def merge_text(deltas: Sequence[TextDelta]) -> TextDelta:
    return replace(
        deltas[-1],
        text="".join(delta.text for delta in deltas),
        tokens=tuple(chain.from_iterable(delta.tokens for delta in deltas)),
        logprobs=tuple(chain.from_iterable(delta.logprobs for delta in deltas)),
    )


def _choice(events: Sequence[Event], number: int, ending: Ending) -> Choice:
    own = [event for event in events if isinstance(event, TextDelta | ToolCall) and event.choice == number]
    joined = merge_text([TextDelta("", 0, ""), *(event for event in own if isinstance(event, TextDelta))])
    calls = tuple(event for event in own if isinstance(event, ToolCall))
    thought = "".join(event.text for event in events if isinstance(event, ReasoningDelta) and event.choice == number)
    end = ending.finish_reason, ending.cumulative_logprob
    return Choice(joined.text, joined.tokens, joined.logprobs, calls, *end, reasoning=thought)
