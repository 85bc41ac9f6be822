"""One running request at the front: turns what its stages send into events."""

import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from omni import payload
from omni.admission import THINKER
from omni.events import (
    AudioDelta,
    Done,
    Ending,
    Event,
    Logprob,
    TensorDelta,
    TextDelta,
    Timings,
    ToolCall,
    Transcript,
    Usage,
)
from omni.messages import Accepted, Address, Chunk, Finished, Job, Message
from omni.ports import TEXT_INFO
from omni.stream import Mailbox

EVENT_BYTES = 200  # what an event takes beside its content


class Flight:
    """What the router keeps of any request. A controller's has no stages of its own."""

    def __init__(self, request_id: str, attempt: int, nested: bool = False) -> None:
        self.id = request_id
        self.attempt = attempt
        self.nested = nested  # a controller's task, which its request has made room for
        self.mailbox = Mailbox()
        self.started = time.monotonic()
        self.unfinished: set[Address] = set()
        self.on_abort: Callable[[], object] = lambda: None


class StageFlight(Flight):
    def __init__(self, request_id: str, attempt: int, job: Job, nested: bool) -> None:
        super().__init__(request_id, attempt, nested)
        self.job = job
        self.unfinished = {Address(name, job.replicas[name]) for name in job.route.stages}
        self._unaccepted = set(job.route.gates)
        self._summaries: dict[str, dict[str, Any]] = {}
        self._index = itertools.count()
        self._samples = 0
        self._first: dict[str, float] = {}

    def take(self, message: Message) -> None:
        if isinstance(message, Chunk):
            values = dict(message.payload)
            if (info := values.pop(TEXT_INFO, None)) is not None:
                text = values.pop("text", "")
                self.mailbox.put(self._said(text, info), len(text) + payload.size(info) + EVENT_BYTES)
            for port, value in values.items():
                name = self.job.route.outputs[message.source, port]
                self.mailbox.put(self._event(name, payload.unpack(value)), payload.size(value) + EVENT_BYTES)
        elif isinstance(message, Accepted):
            self._unaccepted.discard(message.source)
            if not self._unaccepted:
                self.mailbox.accept()
        elif isinstance(message, Finished):
            self._summaries[message.source] = message.summary
            self.unfinished.discard(Address(message.source, self.job.replicas[message.source]))

    def _head(self, name: str) -> tuple[str, int]:
        self._first.setdefault(name, time.monotonic() - self.started)
        return self.id, next(self._index)

    def _said(self, text: str, info: dict[str, Any]) -> Event:
        self.mailbox.usage = Usage(info["prompt_tokens"], 0, info["cached_tokens"])
        if "call" in info:
            return ToolCall(*self._head("call"), **info["call"], choice=info["choice"])
        scores = ([Logprob(*each) for each in score] for score in info["logprobs"])
        logprobs = tuple(replace(chosen, top=tuple(top)) for chosen, *top in scores)
        return TextDelta(*self._head("text"), text, tuple(info["tokens"]), logprobs, info["choice"])

    def _event(self, name: str, value: Any) -> Event:
        head = self._head(name)
        if name in ("text", "transcript") and isinstance(value, str):
            return TextDelta(*head, value) if name == "text" else Transcript(*head, value)
        if name == "audio" and isinstance(value, dict) and value.keys() >= {"samples", "sample_rate"}:
            samples = value["samples"]
            samples = samples.detach().numpy() if payload.is_tensor(samples) else samples
            offset, self._samples = self._samples, self._samples + len(samples)
            return AudioDelta(*head, samples, value["sample_rate"], offset, value.get("text_end", 0))
        return TensorDelta(*head, name, value)

    def done(self) -> Done:
        thinker = self._summaries.get(THINKER, {})
        reasons = (self._summaries[name]["reason"] for name in self.job.route.stages)
        timings = Timings(self._first.get("text"), self._first.get("audio"), time.monotonic() - self.started)
        reason = next((reason for reason in reasons if reason != "stop"), "stop")
        endings = tuple(Ending(*ending) for ending in thinker.get("choices", ()))
        return Done(self.id, next(self._index), reason, thinker.get("usage", Usage()), timings, self.job.seed, endings)
