"""One running request at the front: turns what its stages send into events."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from omni.graph.route import FRONT
from omni.media.playback import Player
from omni.runtime.front.delivered import Delivered
from omni.runtime.front.mailbox import Mailbox
from omni.runtime.messages import (
    Accepted,
    Address,
    Chunk,
    EdgeComplete,
    Finished,
    Job,
    Journal,
    Message,
    Tapped,
    extend_journal,
)
from omni.types import payload
from omni.types.events import (
    AudioDelta,
    Done,
    Ending,
    Event,
    ReasoningDelta,
    Tap,
    TensorDelta,
    TextDelta,
    Timings,
    ToolCall,
    Transcript,
)
from omni.types.trace import MAX_SPANS, Span, Trace
from omni.types.values import Audio, Completion, Speech, Transcription, Usage

EVENT_BYTES = 200  # what an event takes beside its content


class ActiveRequest:
    """What the router keeps of any request. A controller's has no stages of its own."""

    def __init__(self, request_id: str, timeout: float, nested: bool = False) -> None:
        self.id = request_id
        self.timeout = timeout
        self.nested = nested  # a controller's call, which its request has made room for
        self.attempt = -1  # while it is in no stage
        self.mailbox = Mailbox()
        self.started = time.monotonic()
        self.unfinished: set[Address] = set()
        self.on_abort: Callable[[], object] = lambda: None


class RoutedRequest(ActiveRequest):
    """It may be started again. A replay makes all of the reply anew, and what the caller has had is left out."""

    def __init__(
        self, request_id: str, timeout: float, job: Job, inputs: list[payload.Payload], nested: bool, live: bool
    ) -> None:
        super().__init__(request_id, timeout, nested)
        self.live = live
        self.speaks = "audio" in job.route.outputs.values()
        self.job = job
        self.inputs = inputs
        self._epoch = time.time()
        self._spans: list[Span] = []
        self.prefixes: list[int] = []
        self.resumes = 0
        self.unexplained = 0  # resumes since a culprit was last found
        self.deaths: Counter[str] = Counter()  # of stages that it was in, since it was last cleared
        self.on_trial = False  # it must not be made to yield, or time would clear it
        self.cleared = 0  # times, since a culprit was last found
        self.died_in = ""
        self.lasted = 0.0  # of the last one: the stage, and the seconds into that attempt
        self.blocked_since: float | None = None  # by a stage with no replica ready
        self.first: dict[str, float] = {}  # output -> seconds to its first event
        self.audio_seconds = 0.0
        self.underruns = 0
        self.player = Player()
        self._journal: Journal = {}
        self._complete_edges: set[tuple[str, str]] = set()
        self._delivered = Delivered()

    @property
    def catching_up(self) -> bool:
        """Whether a replay is still making speech that the caller has had."""
        return self._delivered.lacking("audio") > 0

    def start(self, attempt: int, replicas: dict[str, int], watched: bool) -> list[tuple[Address, Chunk]]:
        replay = {key: list(values) for key, values in self._journal.items()}
        self.attempt, self.job = attempt, replace(self.job, replicas=replicas, watched=watched, replay=replay)
        self.unfinished = {Address(*pair) for pair in replicas.items()}
        self._unaccepted = set(self.job.route.gates)
        self._summaries: dict[str, dict[str, Any]] = {}
        self._delivered.restart()
        self._complete_edges = set()
        self.attempt_started = self.heard_at = time.monotonic()
        sends = []
        for name, ports in self.job.route.targets(FRONT).items():
            for offset, values in enumerate(self.inputs):
                own = {port: values[port] for port in ports & values.keys()}
                last = offset + 1 == len(self.inputs)
                chunk = Chunk(self.id, attempt, FRONT, offset, own, last, None if offset else self.job, (), time.time())
                sends.append((Address(name, replicas[name]), chunk))
        return sends

    def needs(self, address: Address) -> bool:
        """Also once that stage has finished, while its last chunks may still be on their way."""
        waiting = {each.stage for each in self.unfinished}
        incomplete = {
            target
            for target in self.job.route.targets(address.stage)
            if (address.stage, target) not in self._complete_edges
        }
        uses = self.attempt >= 0 and self.job.replicas.get(address.stage) == address.replica
        return uses and bool(waiting & {address.stage, *incomplete})

    def take(self, message: Message) -> None:
        """Raises ReplayMismatch rather than join two different replies."""
        self.heard_at = time.monotonic()
        if isinstance(message, Chunk):
            extend_journal(self._journal, message.journal)
            if self.job.traced and len(self._spans) < MAX_SPANS:
                self._spans.append(
                    Span("front", "handoff", message.sent_at, time.time(), payload.size(message.payload))
                )
            for port, value in message.payload.items():
                for event in self._events(message.source, port, payload.unpack(value)):
                    if event:
                        self.mailbox.put(event, payload.size(value) + EVENT_BYTES)
        elif isinstance(message, EdgeComplete):
            self._complete_edges.add((message.source, message.target))
        elif isinstance(message, Tapped):
            if not self._delivered.skip(message.edge, 1):
                tap = Tap(*self._head(message.edge), message.edge, payload.unpack(message.payload))
                self.mailbox.put(tap, payload.size(message.payload) + EVENT_BYTES)
        elif isinstance(message, Accepted):
            self._unaccepted.discard(message.source)
            if not self._unaccepted:
                self.mailbox.accept()
        elif isinstance(message, Finished):
            self._summaries[message.source] = message.summary
            self._spans += message.summary["spans"]
            self.unfinished.discard(Address(message.source, self.job.replicas[message.source]))
            if not self.unfinished:
                self._delivered.check_caught_up()

    def _head(self, name: str) -> tuple[str, int]:
        """An event's id and index. The stream numbers the events as they are read."""
        self.first.setdefault(name, time.monotonic() - self.started)
        return self.id, 0

    def _events(self, stage: str, port: str, value: Any) -> Iterator[Event | None]:
        route = self.job.route
        name = route.outputs.get((stage, port))
        if isinstance(value, Completion):
            if name == "text":
                yield self._completion(value)
                return
            if stage == route.thinker and "text" in route.outputs.values():  # a filter makes the caller's text
                yield self._completion(replace(value, text=""))
            if not value.text:
                return
            value = value.text
        if name:
            yield self._event(name, value)

    def _completion(self, piece: Completion) -> Event | None:
        self.mailbox.usage = piece.usage
        content = piece.text, piece.tokens, piece.reasoning, piece.call
        if self._delivered.repeated(("completion", piece.choice), [content]):
            return None
        if piece.call:
            return ToolCall(*self._head("call"), *piece.call, piece.choice)
        if piece.reasoning is not None:
            return ReasoningDelta(*self._head("reasoning"), piece.reasoning, piece.choice)
        return TextDelta(*self._head("text"), piece.text, piece.tokens, piece.logprobs, piece.choice)

    def _event(self, name: str, value: Any) -> Event | None:
        if name == "text" and isinstance(value, str):
            repeated = self._delivered.repeated(name, value)
            return TextDelta(*self._head(name), value[repeated:]) if repeated < len(value) else None
        if name == "audio" and isinstance(value, Audio):
            offset = self._delivered.counts[name]
            samples = value.samples[self._delivered.repeated_sound(value.samples) :]
            if not len(samples):
                return None
            self._play(len(samples) / value.sample_rate)
            text_end = value.text_end if isinstance(value, Speech) else 0
            return AudioDelta(*self._head(name), samples, value.sample_rate, offset, text_end)
        times: list[Any] = []
        if isinstance(value, Transcription):
            value, *times = value.text, value.segments, value.duration
        if name == "transcript" and isinstance(value, str):
            return None if self._delivered.repeated((name,), [value]) else Transcript(*self._head(name), value, *times)
        # What `join` would concatenate is counted by its rows, since a replay may cut it elsewhere.
        rows = len(value) if isinstance(value, str | bytes | list) or getattr(value, "ndim", None) else 0
        repeated = self._delivered.repeated((name, bool(rows)), value if rows else [value])
        if repeated == (rows or 1):
            return None
        return TensorDelta(*self._head(name), name, value[repeated:] if repeated else value)

    def _play(self, seconds: float) -> None:
        self.underruns += bool(self.player.add(time.monotonic(), seconds)) and self.live
        self.audio_seconds += seconds

    def done(self) -> Done:
        thinker = self._summaries.get(self.job.route.thinker, {})
        reasons = (self._summaries[name]["reason"] for name in self.job.route.stages)
        timings = Timings(self.first.get("text"), self.first.get("audio"), time.monotonic() - self.started)
        reason = next((reason for reason in reasons if reason != "stop"), "stop")
        endings = tuple(Ending(*ending) for ending in thinker.get("choices", ()))
        usage = thinker.get("usage", Usage())
        trace = self._trace() if self.job.traced else None
        warnings = tuple(each for name in self.job.route.stages for each in self._summaries[name].get("warnings", ()))
        return Done(self.id, 0, reason, usage, timings, self.job.seed, endings, trace, warnings)

    def _trace(self) -> Trace:
        spans = (span._replace(start=span.start - self._epoch, end=span.end - self._epoch) for span in self._spans)
        return Trace(self.id, tuple(sorted(spans, key=lambda span: span.start)))
