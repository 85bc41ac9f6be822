"""The front of a pipeline: sends requests in, turns what comes back into events, and ends each request once."""

import itertools
import threading
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from omni import payload
from omni.admission import THINKER
from omni.config import Limits
from omni.errors import Cancelled, InvalidRequest, OmniError, Overloaded, RequestTimeout, StageDied, StageError, quote
from omni.events import AudioDelta, Done, Event, TensorDelta, TextDelta, Timings, Transcript, Usage
from omni.messages import FRONT, Abort, Accepted, Address, Chunk, Failed, Finished, Job, Message
from omni.stream import Mailbox, Stream

SWEEP_SECONDS = 0.2


class Runtime(Protocol):
    addresses: list[Address]
    on_this_machine: bool

    def start(self, router: "Router") -> None:
        """Load every stage. From then on report to `router.receive` and `router.set_state`."""

    def send(self, address: Address, messages: list[Message]) -> None: ...

    def stats(self, address: Address) -> dict[str, Any]: ...

    def close(self) -> None: ...


class _Flight:
    """One running request."""

    def __init__(self, request_id: str, attempt: int, job: Job) -> None:
        self.id = request_id
        self.attempt = attempt
        self.job = job
        self.mailbox = Mailbox()
        self.started = time.monotonic()
        self.unaccepted = set(job.route.gates)
        self.unfinished = {Address(name, job.replicas[name]) for name in job.route.stages}
        self._summaries: dict[str, dict[str, Any]] = {}
        self._index = itertools.count()
        self._samples = 0
        self._first: dict[str, float] = {}

    def take(self, message: Message) -> None:
        if isinstance(message, Chunk):
            for port, value in message.payload.items():
                name = self.job.route.outputs[message.source, port]
                self.mailbox.put(self._event(name, payload.unpack(value)), payload.size(value) + 200)
        elif isinstance(message, Accepted):
            self.unaccepted.discard(message.source)
            if not self.unaccepted:
                self.mailbox.accept()
        elif isinstance(message, Finished):
            self._summaries[message.source] = message.summary
            self.unfinished.discard(Address(message.source, self.job.replicas[message.source]))

    def _event(self, name: str, value: Any) -> Event:
        self._first.setdefault(name, time.monotonic() - self.started)
        head = (self.id, next(self._index))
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
        usage = Usage(thinker.get("prompt_tokens", 0), thinker.get("completion_tokens", 0))
        reasons = (self._summaries[name]["reason"] for name in self.job.route.stages)
        timings = Timings(self._first.get("text"), self._first.get("audio"), time.monotonic() - self.started)
        reason = next((reason for reason in reasons if reason != "stop"), "stop")
        return Done(self.id, next(self._index), reason, usage, timings, self.job.seed)


class Router:
    """Safe to call from any thread."""

    def __init__(self, runtime: Runtime, limits: Limits) -> None:
        self.started = False
        self._runtime = runtime
        self._limits = limits
        self._lock = threading.RLock()
        self._flights: dict[str, _Flight] = {}
        self._attempts = itertools.count()
        self._dead: dict[Address, str] = {}  # -> why
        self._closed = threading.Event()
        threading.Thread(target=self._sweep, name="omni-deadlines", daemon=True).start()

    @property
    def running(self) -> int:
        return len(self._flights)

    def state(self, address: Address) -> str:
        if address in self._dead or self._closed.is_set():
            return "dead"
        return "ready" if self.started else "starting"

    def submit(self, request_id: str, job: Job, inputs: payload.Payload) -> Stream:
        with self._lock:
            if self._closed.is_set():
                raise Cancelled("the pipeline is closed; make a new one")
            if not self.started:
                raise StageDied("the stages are still starting; try again when /health answers 200")
            if request_id in self._flights:
                raise InvalidRequest(f"the id {quote(request_id)} is in use by a running request", "id")
            if len(self._flights) >= self._limits.max_requests:
                raise Overloaded(
                    f"{len(self._flights)} requests are running; try again shortly or raise limits.max_requests"
                )
            job = replace(job, replicas=self._choose_replicas(job))
            flight = self._flights[request_id] = _Flight(request_id, next(self._attempts), job)
        stream = Stream(request_id, flight.mailbox, partial(self._fail, flight, Cancelled("the stream was closed")))
        for name, ports in job.route.targets(FRONT).items():
            chunk = Chunk(request_id, flight.attempt, FRONT, 0, {port: inputs[port] for port in ports}, True, job)
            self._runtime.send(Address(name, job.replicas[name]), [chunk])
        return stream

    def _choose_replicas(self, job: Job) -> dict[str, int]:
        load = Counter(address for flight in self._flights.values() for address in flight.unfinished)
        chosen = {}
        for name in job.route.stages:
            replicas = [address for address in self._runtime.addresses if address.stage == name]
            best = min(replicas, key=lambda address: (address in self._dead, load[address]))
            if best in self._dead:
                raise StageDied(f"stage {name} is dead ({self._dead[best]}); restart the pipeline")
            chosen[name] = best.replica
        return chosen

    def receive(self, messages: list[Message]) -> None:
        with self._lock:
            for message in messages:
                flight = self._flights.get(message.request_id)
                if flight is None or flight.attempt != message.attempt:
                    continue
                if isinstance(message, Failed):
                    self._fail(flight, message.error)
                    continue
                try:
                    flight.take(message)
                except Exception as error:
                    self._fail(flight, StageError(f"the output of request {flight.id} cannot be read: {error!r}"))
                    continue
                if not flight.unfinished:
                    del self._flights[flight.id]
                    flight.mailbox.put(flight.done())
                elif flight.mailbox.unread_bytes > self._limits.max_unread_mb * 2**20:
                    unread = f"over {self._limits.max_unread_mb:g} MB of the reply lies unread"
                    self._fail(flight, Overloaded(f"{unread}; read faster or raise limits.max_unread_mb"))

    def set_state(self, address: Address, failure: str | None) -> None:
        """Mark a stage dead for the reason given, or alive again."""
        with self._lock:
            if failure is None:
                self._dead.pop(address, None)
                return
            self._dead[address] = failure
            for flight in [flight for flight in self._flights.values() if address in flight.unfinished]:
                self._fail(flight, StageDied(f"stage {address.stage} died during request {flight.id}: {failure}"))

    def _fail(self, flight: _Flight, error: OmniError) -> None:
        with self._lock:
            if self._flights.get(flight.id) is flight:
                del self._flights[flight.id]
                flight.mailbox.fail(error)
                for address in flight.unfinished:
                    self._runtime.send(address, [Abort(flight.id, flight.attempt)])

    def _sweep(self) -> None:
        timeout = self._limits.request_timeout
        while not self._closed.wait(SWEEP_SECONDS):
            with self._lock:
                for flight in list(self._flights.values()):
                    # A mailbox that has ended belongs to a dropped stream, and keeps its own error.
                    if flight.mailbox.ended or time.monotonic() - flight.started > timeout:
                        late = (
                            f"request {flight.id} took over {timeout:g} s; ask for less or raise limits.request_timeout"
                        )
                        self._fail(flight, RequestTimeout(late))

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            for flight in list(self._flights.values()):
                self._fail(flight, Cancelled("the pipeline was closed"))
