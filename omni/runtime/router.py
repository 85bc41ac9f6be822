"""The front of a pipeline: sends requests in, hands on what comes back, and ends each request once."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from omni import payload
from omni.config import Limits
from omni.errors import Cancelled, InvalidRequest, OmniError, Overloaded, RequestTimeout, StageDied, StageError, quote
from omni.events import Done, StepStats
from omni.messages import FRONT, Abort, Address, Chunk, Failed, Job, Message, Stepped
from omni.runtime.flight import Flight, StageFlight
from omni.stream import Stream

SWEEP_SECONDS = 0.2


class Runtime(Protocol):
    addresses: list[Address]
    on_this_machine: bool

    def start(self, router: "Router") -> None:
        """Load every stage. From then on report to `router.receive` and `router.set_state`."""

    def send(self, address: Address, messages: list[Message]) -> None: ...

    def stats(self, address: Address) -> dict[str, Any]: ...

    def close(self) -> None: ...


class Router:
    """Safe to call from any thread."""

    def __init__(self, runtime: Runtime, limits: Limits) -> None:
        self.started = False
        self.watchers: list[Callable[[StepStats], object]] = []  # they must not block
        self._draining = False
        self._runtime = runtime
        self._limits = limits
        self._lock = threading.RLock()
        self._flights: dict[str, Flight] = {}
        self._attempts = itertools.count()
        self._dead: dict[Address, str] = {}  # -> why
        self._closed = threading.Event()
        threading.Thread(target=self._sweep, name="omni-deadlines", daemon=True).start()

    @property
    def running(self) -> int:
        return sum(not flight.nested for flight in list(self._flights.values()))

    def state(self, address: Address) -> str:
        if address in self._dead or self._closed.is_set():
            return "dead"
        return "ready" if self.started else "starting"

    def _check_room(self, request_id: str, nested: bool) -> None:
        if self._closed.is_set() or (self._draining and not nested):
            raise Cancelled("the pipeline is closed; make a new one")
        if not self.started:
            raise StageDied("the stages are still starting; try again when /health answers 200")
        if request_id in self._flights:
            raise InvalidRequest(f"the id {quote(request_id)} is in use by a running request", "id")
        if self.running >= self._limits.max_requests and not nested:
            raise Overloaded(f"{self.running} requests are running; try again shortly or raise limits.max_requests")

    def _stream(self, flight: Flight) -> Stream:
        self._flights[flight.id] = flight
        return Stream(flight.id, flight.mailbox, partial(self.fail, flight, Cancelled("the stream was closed")))

    def open(self, request_id: str) -> tuple[Flight, Stream]:
        """A request whose events the caller makes, and ends with `finish` or `fail`. All limits hold for it."""
        with self._lock:
            self._check_room(request_id, nested=False)
            flight = Flight(request_id, next(self._attempts))
            return flight, self._stream(flight)

    def submit(self, request_id: str, job: Job, inputs: payload.Payload, nested: bool = False) -> Stream:
        with self._lock:
            self._check_room(request_id, nested)
            job = replace(job, replicas=self._choose_replicas(job), watched=bool(self.watchers))
            flight = StageFlight(request_id, next(self._attempts), job, nested)
            stream = self._stream(flight)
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
                if isinstance(message, Stepped):
                    for watcher in list(self.watchers):
                        watcher(message.stats)
                    continue
                flight = self._flights.get(message.request_id)
                if not isinstance(flight, StageFlight) or flight.attempt != message.attempt:
                    continue
                if isinstance(message, Failed):
                    self.fail(flight, message.error)
                    continue
                try:
                    flight.take(message)
                except Exception as error:
                    self.fail(flight, StageError(f"the output of request {flight.id} cannot be read: {error!r}"))
                    continue
                if flight.unfinished:
                    self.check_unread(flight)
                else:
                    self.finish(flight, flight.done())

    def check_unread(self, flight: Flight) -> None:
        if flight.mailbox.unread_bytes > self._limits.max_unread_mb * 2**20:
            unread = f"over {self._limits.max_unread_mb:g} MB of the reply lies unread"
            self.fail(flight, Overloaded(f"{unread}; read faster or raise limits.max_unread_mb"))

    def finish(self, flight: Flight, done: Done) -> None:
        with self._lock:
            if self._flights.get(flight.id) is flight:
                del self._flights[flight.id]
                flight.mailbox.put(done)

    def cancel(self, request_id: str) -> bool:
        with self._lock:
            if flight := self._flights.get(request_id):
                self.fail(flight, Cancelled(f"request {request_id} was cancelled"))
            return flight is not None

    def drain(self, timeout: float) -> None:
        """Refuse new requests, and wait for the running ones."""
        self._draining, deadline = True, time.monotonic() + timeout
        while self._flights and time.monotonic() < deadline:
            time.sleep(0.01)

    def set_state(self, address: Address, failure: str | None) -> None:
        """Mark a stage dead for the reason given, or alive again."""
        with self._lock:
            if failure is None:
                self._dead.pop(address, None)
                return
            self._dead[address] = failure
            for flight in [flight for flight in self._flights.values() if address in flight.unfinished]:
                self.fail(flight, StageDied(f"stage {address.stage} died during request {flight.id}: {failure}"))

    def fail(self, flight: Flight, error: OmniError) -> None:
        with self._lock:
            if self._flights.get(flight.id) is flight:
                del self._flights[flight.id]
                flight.mailbox.fail(error)
                flight.on_abort()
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
                        self.fail(flight, RequestTimeout(late))

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            for flight in list(self._flights.values()):
                self.fail(flight, Cancelled("the pipeline was closed"))
