"""The front of a pipeline: sends requests in, starts them again when a stage dies, and ends each one once."""

import contextlib
import copy
import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, Protocol

from omni.client.stream import Stream
from omni.config import Limits
from omni.errors import (
    Cancelled,
    ConfigError,
    InvalidRequest,
    OmniError,
    Overloaded,
    RequestTimeout,
    StageDied,
    StageError,
    quote,
)
from omni.runtime.front.active import Flight, StageFlight
from omni.runtime.front.balance import Balancer, prefixes
from omni.runtime.front.outbox import OutboxLock
from omni.runtime.front.pacing import Pacer
from omni.runtime.front.supervisor import Supervisor
from omni.runtime.messages import Abort, Address, Chunk, Failed, Finished, Floor, Job, Message, Stepped
from omni.types import payload
from omni.types.events import Done, StepStats
from omni.types.request import Request

SWEEP_SECONDS = 0.2
MAX_RESUMES = 8

log = logging.getLogger(__name__)


class Runtime(Protocol):
    addresses: list[Address]
    on_this_machine: bool

    def start(self, router: "Router") -> None:
        """Load every stage. From then on report to `router.receive`, and each replica's death once to `router.died`."""

    def restart(self, address: Address) -> None:
        """Replace a dead replica, and return when the new one is warm."""

    def retire(self, address: Address) -> None:
        """Stop a replica, and report no death."""

    def send(self, address: Address, messages: list[Message]) -> None: ...

    def stats(self, address: Address) -> dict[str, Any]: ...

    def close(self) -> None: ...


class Router:
    """Safe to call from any thread."""

    def __init__(self, runtime: Runtime, limits: Limits, caching: Collection[str]) -> None:
        """`caching` are the stages with a prefix cache."""
        self.started = False
        self.running = 0  # requests, but for a controller's tasks
        self.resumes = 0
        self.watchers: list[Callable[[StepStats], object]] = []  # they must not block
        self.on_end: Callable[[Flight, OmniError | None], object] = lambda flight, error: None
        self.supervisor = Supervisor(runtime.addresses, limits.max_restarts, self._restart, self._dispatch)
        self._runtime = runtime
        self._limits = limits
        self._lock = OutboxLock(self._send)
        self._flights: dict[str, Flight] = {}  # oldest first
        self._load: Counter[Address] = Counter()  # the flights that each replica has not finished
        self._held: set[Address] = set()  # the replicas that a suspect has to itself, or is waiting to
        self._attempts = itertools.count()
        self._balancer = Balancer()
        self._pacer = Pacer()
        self._sticky = {address.stage for address in runtime.addresses if address.replica and address.stage in caching}
        self._draining = False
        self._closed = threading.Event()
        threading.Thread(target=self._sweep, name="omni-deadlines", daemon=True).start()

    @property
    def waiting(self) -> int:
        """Requests that are held at the front, for a stage to come back or to be free of a suspect."""
        return sum(isinstance(flight, StageFlight) and flight.attempt < 0 for flight in list(self._flights.values()))

    def state(self, address: Address) -> str:
        return "dead" if self._closed.is_set() else self.supervisor.health[address].state

    # Coming in

    def open(self, request_id: str, timeout: float | None) -> tuple[Flight, Stream]:
        """A request whose events the caller makes, and ends with `finish` or `fail`. All limits hold for it."""
        flight = Flight(request_id, self._timeout(timeout))
        return flight, self._admit(flight)

    def submit(
        self, request_id: str, job: Job, inputs: list[payload.Payload], request: Request, nested: bool = False
    ) -> Stream:
        # Copied, since a replay may read them after the caller has changed its arrays.
        timeout, live = self._timeout(request.timeout), request.live is not False
        flight = StageFlight(request_id, timeout, job, copy.deepcopy(inputs), nested, live)
        flight.prefixes = prefixes(inputs[0].get("messages")) if self._sticky else []
        with self._lock:
            stream = self._admit(flight)
            if chunks := self._start(flight):
                # Ahead of the chunks, or a stage would begin a request that is to yield.
                if self._pacer.affords(len(self._flights)):
                    self._pace()
                else:
                    self._post(self._pacer.welcome(flight, time.monotonic()))
                self._post(chunks)
        return stream

    def _timeout(self, asked: float | None) -> float:
        return min(asked or self._limits.request_timeout, self._limits.request_timeout)

    def _admit(self, flight: Flight) -> Stream:
        with self._lock:
            if self._closed.is_set() or (self._draining and not flight.nested):
                raise Cancelled("the pipeline is closed; make a new one")
            if not self.started:
                raise StageDied("the stages are still starting; try again when /health answers 200")
            if flight.id in self._flights:
                raise InvalidRequest(f"the id {quote(flight.id)} is in use by a running request", "id")
            if self.running >= self._limits.max_requests and not flight.nested:
                raise Overloaded(f"{self.running} requests are running; try again shortly or raise limits.max_requests")
            self._flights[flight.id] = flight
            self.running += not flight.nested
        return Stream(flight.id, flight.mailbox, partial(self.fail, flight, Cancelled("the stream was closed")))

    def _dispatch(self) -> None:
        """Start the requests that are in no stage, oldest first, as far as their stages can take them.

        It looks at every request, so it is for the sweep and for a stage's death or return.
        """
        with self._lock:
            flights = self._stage_flights()
            self._held = {
                at for flight in flights if flight.crashes for at in flight.unfinished if at.stage in flight.suspected
            }
            chunks = []
            for flight in flights:
                if flight.attempt < 0 and self._flights.get(flight.id) is flight:
                    chunks += self._start(flight)
            self._pace()
            self._pacer.refill(len(flights))
            self._post(chunks)

    def _start(self, flight: StageFlight) -> list[tuple[Address, Chunk]]:
        """Its input, to be posted; nothing if it must wait."""
        if not (chosen := self._place(flight)):
            return []
        self._load.update(chosen)
        for address in chosen:
            if address.stage in self._sticky:
                self._balancer.remember(address, flight.prefixes)
        return flight.start(next(self._attempts), dict(chosen), bool(self.watchers))

    def _stage_flights(self) -> list[StageFlight]:
        return [flight for flight in self._flights.values() if isinstance(flight, StageFlight)]

    def _pace(self) -> None:
        self._post(self._pacer.news(self._stage_flights(), time.monotonic()))

    def _post(self, messages: Iterable[tuple[Address, Message]]) -> None:
        for address, message in messages:
            self._lock.post(address, message)

    def _send(self, address: Address, message: Message) -> None:
        """On whichever thread empties the outbox, so a failure goes to the request and not to the caller."""
        try:
            self._runtime.send(address, [message])
        except Exception as error:
            log.warning("a message to stage %s could not be sent: %s", address.stage, type(error).__name__)
            with self._lock:
                if (flight := self._flights.get(message.request_id)) and flight.attempt == message.attempt:
                    problem = f"request {flight.id} could not be sent to stage {address.stage}: {error!r}"
                    self.fail(flight, StageError(problem))

    def _place(self, flight: StageFlight) -> list[Address] | None:
        """A replica of each stage."""
        ready = {stage: self.supervisor.ready(stage) for stage in flight.job.route.stages}
        if missing := [stage for stage, replicas in ready.items() if not replicas]:
            self._wait_for(flight, max(missing, key=self.supervisor.lost))
            return None
        flight.blocked_since, chosen, alone = None, [], flight.suspected
        for stage, replicas in ready.items():
            if not (free := [address for address in replicas if address not in self._held]):
                return None
            chosen.append(self._balancer.choose(free, self._load, () if stage in alone else flight.prefixes))
        own = {address for address in chosen if address.stage in alone}
        self._held |= own
        return None if any(self._load[address] for address in own) else chosen

    def _wait_for(self, flight: StageFlight, stage: str) -> None:
        flight.blocked_since = flight.blocked_since or time.monotonic()
        problem = f"request {flight.id} needs stage {stage}, which died ({self.supervisor.error(stage)})"
        if self.supervisor.lost(stage):
            self.fail(flight, StageDied(f"{problem} and has used up limits.max_restarts; restart the pipeline"))
        elif time.monotonic() - flight.blocked_since > (most := self._limits.recovery_timeout):
            self.fail(flight, StageDied(f"{problem} and is not back after {most:g} s; try again later"))

    # Under way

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
                if isinstance(message, Finished):
                    address = Address(message.source, flight.job.replicas[message.source])
                    self._load[address] -= 1
                    self.supervisor.finished(address)
                if self._pacer.relieved(flight, time.monotonic()) and self._pacer.affords(len(self._flights)):
                    self._pace()
                if flight.unfinished:
                    self.check_unread(flight)
                else:
                    self.finish(flight, flight.done())

    def check_unread(self, flight: Flight) -> None:
        if flight.mailbox.unread_bytes > self._limits.max_unread_mb * 2**20:
            unread = f"over {self._limits.max_unread_mb:g} MB of the reply lies unread"
            self.fail(flight, Overloaded(f"{unread}; read faster or raise limits.max_unread_mb"))

    def died(self, address: Address, reason: str) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            convicted = False
            for flight in list(self._flights.values()):
                if not (isinstance(flight, StageFlight) and flight.needs(address)):
                    continue
                inside, problem = address in flight.unfinished, f"stage {address.stage} died during request {flight.id}"
                if inside and address.stage in flight.suspected:
                    convicted = True
                    self.fail(flight, StageError(f"{problem} three times, the last with no other in it: {reason}"))
                elif flight.resumes == MAX_RESUMES:
                    self.fail(flight, StageDied(f"{problem}, which has been resumed {MAX_RESUMES} times: {reason}"))
                else:
                    log.warning("%s, which will be resumed", problem)
                    flight.crashes[address.stage] += inside
                    flight.resumes += 1
                    self.resumes += 1
                    self._withdraw(flight)
            self._balancer.forget(address)
            self.supervisor.replace(address, reason, convicted)
            self._dispatch()

    def _restart(self, address: Address) -> None:
        self._runtime.restart(address)
        with self._lock:
            self._lock.post(address, Floor("", next(self._attempts)))

    def _withdraw(self, flight: Flight) -> None:
        attempt, addresses, flight.attempt, flight.unfinished = flight.attempt, flight.unfinished, -1, set()
        self._load.subtract(addresses)
        self._post((address, Abort(flight.id, attempt)) for address in addresses)

    def _sweep(self) -> None:
        while not self._closed.wait(SWEEP_SECONDS):
            self._expire()
            self._dispatch()

    def _expire(self) -> None:
        with self._lock:
            for flight in list(self._flights.values()):
                if flight.mailbox.ended:
                    self.fail(flight, Cancelled("the stream was dropped"))
                elif time.monotonic() - flight.started > flight.timeout:
                    knob = "limits.request_timeout" if flight.timeout == self._limits.request_timeout else "its timeout"
                    late = f"request {flight.id} took over {flight.timeout:g} s; ask for less or raise {knob}"
                    self.fail(flight, RequestTimeout(late))

    def reload(self, stage: str, change: Callable[[], object]) -> None:
        """Stop a stage's replicas, make a change, and start them again. New requests wait meanwhile."""
        with contextlib.ExitStack() as reloading:
            with self._lock:
                if self._closed.is_set():
                    raise ConfigError("the pipeline is closed; make a new one")
                if self._flights:
                    raise ConfigError("requests are running; let them end before replacing a stage")
                addresses = reloading.enter_context(self.supervisor.reloading(stage))
            for address in addresses:
                self._runtime.retire(address)
            change()
            for address in addresses:
                self._runtime.restart(address)
        self._dispatch()

    # Ending

    def finish(self, flight: Flight, done: Done) -> None:
        with self._lock:
            if self._forget(flight):
                flight.mailbox.put(done)
                self.on_end(flight, None)

    def fail(self, flight: Flight, error: OmniError) -> None:
        with self._lock:
            if self._forget(flight):
                flight.mailbox.fail(error)
                flight.on_abort()
                self._withdraw(flight)
                self.on_end(flight, error)
                if isinstance(error, StageError | RequestTimeout):  # by its kind, since a message may quote a prompt
                    log.warning("request %s ended with %s", flight.id, type(error).__name__)

    def _forget(self, flight: Flight) -> bool:
        """False if it had ended already."""
        if self._flights.get(flight.id) is not flight:
            return False
        del self._flights[flight.id]
        self.running -= not flight.nested
        return True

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

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self.supervisor.close()
            for flight in list(self._flights.values()):
                self.fail(flight, Cancelled("the pipeline was closed"))
