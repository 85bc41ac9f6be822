"""Turns what a request's stages send into the events that its caller reads."""

import io
import time
from dataclasses import replace
from typing import Any

from omni.graph.protocol import Outcome
from omni.media.playback import Player
from omni.runtime.front.delivered import Delivered
from omni.runtime.front.mailbox import Mailbox
from omni.runtime.messages import Chunk, Finished, Job, Tapped
from omni.types import payload
from omni.types.events import (
    AudioDelta,
    Done,
    Event,
    ReasoningDelta,
    Tap,
    TensorDelta,
    TextDelta,
    Timings,
    ToolCall,
    Transcript,
    TranscriptDelta,
)
from omni.types.trace import MAX_SPANS, Span, Trace
from omni.types.values import Audio, Completion, PartialTranscription, Speech, Transcription

EVENT_BYTES = 200  # what an event takes beside its content


class EventBuilder:
    """It outlives the request's attempts. A replay makes the whole reply anew, and what was delivered is left out."""

    def __init__(self, request_id: str, job: Job, mailbox: Mailbox) -> None:
        self.first_seconds: dict[str, float] = {}  # by output, the time to its first event
        self.audio_seconds = 0.0
        self.underruns = 0
        self.player = Player()
        self.delivered = Delivered()
        self._id = request_id
        self._job = job
        self._mailbox = mailbox
        self._started = time.monotonic()
        self._epoch = time.time()  # spans go by the wall clock, which all processes share
        self._spans: list[Span] = []
        self._heard: io.StringIO | None = None  # the transcript of open audio so far
        self._finished: dict[str, Finished] = {}  # by stage

    def add_chunk(self, chunk: Chunk) -> None:
        """Raises ReplayMismatch rather than join two different replies."""
        if self._job.traced and len(self._spans) < MAX_SPANS:
            self._spans.append(Span("front", "handoff", chunk.sent_at, time.time(), payload.size(chunk.payload)))
        route = self._job.route
        for port, packed in chunk.payload.items():
            name = route.outputs.get((chunk.source, port))
            value = payload.unpack(packed)
            if isinstance(value, Completion) and name != "text":
                if chunk.source == route.thinker and "text" in route.outputs.values():
                    # A later stage makes the caller's text, but tokens and tool calls still come from the thinker.
                    self._put(self._completion(replace(value, text="")), packed)
                if not value.text:
                    continue
                value = value.text
            if name:
                self._put(self._event(name, value), packed)

    def add_tap(self, tapped: Tapped) -> None:
        if not self.delivered.skip(tapped.edge, 1):
            self._put(Tap(*self._header(tapped.edge), tapped.edge, payload.unpack(tapped.payload)), tapped.payload)

    def _put(self, event: Event | None, packed: Any) -> None:
        if event:
            self._mailbox.put(event, payload.size(packed) + EVENT_BYTES)

    def _event(self, name: str, value: Any) -> Event | None:
        """None if all of the value was delivered by an earlier attempt."""
        match name, value:
            case "text", Completion():
                return self._completion(value)
            case "text", str():
                return self._text(value)
            case "audio", Audio():
                return self._audio(value)
            case "transcript", str():
                return self._transcript(value)
            case "transcript", Transcription():
                return self._transcript(value.text, value.segments, value.duration)
            case "transcript", PartialTranscription():
                return self._transcript_delta(value)
            case _, Transcription() | PartialTranscription():
                return self._tensor(name, value.text)
        return self._tensor(name, value)

    def _header(self, output: str) -> tuple[str, int]:
        """An event's request id and index. The stream numbers the events as they are read."""
        self.first_seconds.setdefault(output, time.monotonic() - self._started)
        return self._id, 0

    def _completion(self, delta: Completion) -> Event | None:
        self._mailbox.usage = delta.usage
        content = delta.text, delta.tokens, delta.reasoning, delta.call
        if self.delivered.repeated(("completion", delta.choice), [content]):
            return None
        if delta.call:
            return ToolCall(*self._header("call"), *delta.call, delta.choice)
        if delta.reasoning is not None:
            return ReasoningDelta(*self._header("reasoning"), delta.reasoning, delta.choice)
        return TextDelta(*self._header("text"), delta.text, delta.tokens, delta.logprobs, delta.choice)

    def _text(self, text: str) -> TextDelta | None:
        new = text[self.delivered.repeated("text", text) :]
        return TextDelta(*self._header("text"), new) if new else None

    def _audio(self, audio: Audio) -> AudioDelta | None:
        offset = self.delivered.counts["audio"]
        if self._job.resumable:
            samples = audio.samples[self.delivered.repeated_audio(audio.samples) :]
        else:  # nothing is kept to compare a replay with
            samples = audio.samples[self.delivered.skip("audio", len(audio.samples)) :]
        if not len(samples):
            return None
        seconds = len(samples) / audio.sample_rate
        self.audio_seconds += seconds
        if self.player.add(time.monotonic(), seconds):
            self.underruns += 1
        text_end = audio.text_end if isinstance(audio, Speech) else 0
        return AudioDelta(*self._header("audio"), samples, audio.sample_rate, offset, text_end)

    def _transcript(self, text: str, *timing: Any) -> Transcript | None:
        if self.delivered.repeated(("transcript",), [text]):
            return None
        return Transcript(*self._header("transcript"), text, *timing)

    def _transcript_delta(self, words: PartialTranscription) -> TranscriptDelta | None:
        self._heard = self._heard or io.StringIO()
        if not (new := words.text[self.delivered.repeated("heard", words.text) :]):
            return None
        self._heard.write(new)
        return TranscriptDelta(*self._header("transcript"), new, words.start, words.end)

    def _tensor(self, name: str, value: Any) -> TensorDelta | None:
        # What `join` would concatenate is counted along its first axis, since a replay may cut it elsewhere.
        joins = isinstance(value, str | bytes | list) or getattr(value, "ndim", None)
        length = len(value) if joins else 0
        items = value if length else [value]
        repeated = self.delivered.repeated((name, length > 0), items)
        if repeated == len(items):
            return None
        return TensorDelta(*self._header(name), name, value[repeated:] if repeated else value)

    def add_finished(self, finished: Finished) -> None:
        self._finished[finished.source] = finished
        self._spans += finished.spans
        if self._heard and (finished.source, "transcript") in self._job.route.outputs:
            self._put(self._transcript(text := self._heard.getvalue()), text)

    def done(self) -> Done:
        route = self._job.route
        stages = [self._finished[name] for name in route.stages]
        reason = next((stage.outcome.reason for stage in stages if stage.outcome.reason != "stop"), "stop")
        warnings = tuple(warning for stage in stages for warning in stage.warnings)
        thinker = self._finished[route.thinker].outcome if route.thinker in route.stages else Outcome()
        total = time.monotonic() - self._started
        timings = Timings(self.first_seconds.get("text"), self.first_seconds.get("audio"), total)
        trace = self._trace() if self._job.traced else None
        return Done(self._id, 0, reason, thinker.usage, timings, self._job.seed, thinker.endings, trace, warnings)

    def _trace(self) -> Trace:
        spans = (span._replace(start=span.start - self._epoch, end=span.end - self._epoch) for span in self._spans)
        return Trace(self._id, tuple(sorted(spans, key=lambda span: span.start)))
