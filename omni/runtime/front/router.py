"""The front of a pipeline: sends requests in, starts them again when a stage dies, and ends each one once."""

import contextlib
import copy
import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol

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
    interrupted,
    quote,
)
from omni.runtime.front.active import ActiveRequest, RoutedRequest
from omni.runtime.front.balance import Balancer, prefixes
from omni.runtime.front.delivered import ReplayMismatch
from omni.runtime.front.outbox import OutboxLock
from omni.runtime.front.pacing import Pacer
from omni.runtime.front.supervisor import Supervisor
from omni.runtime.front.suspects import Suspects
from omni.runtime.messages import Abort, AbortEarlier, Address, Chunk, Failed, Finished, Job, Message, Stepped
from omni.types import payload
from omni.types.events import Done, StepStats
from omni.types.request import Request

SWEEP_SECONDS = 0.2
MAX_RESUMES = 16  # a search among 4,096 requests takes 15 deaths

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
        self.running = 0  # requests, but for a controller's calls
        self.resumes = 0
        self.watchers: list[Callable[[StepStats], object]] = []  # they must not block
        self.on_end: Callable[[ActiveRequest, OmniError | None], object] = lambda active, error: None
        self.supervisor = Supervisor(runtime.addresses, limits.max_restarts, self._restart, self._dispatch)
        self._runtime = runtime
        self._limits = limits
        self._lock = OutboxLock(self._send)
        self._active: dict[str, ActiveRequest] = {}  # oldest first
        self._load: Counter[Address] = Counter()  # the requests that each replica has not finished
        self._held: set[Address] = set()  # the replicas that a suspect has to itself
        self._suspects = Suspects()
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
        return sum(isinstance(active, RoutedRequest) and active.attempt < 0 for active in list(self._active.values()))

    def state(self, address: Address) -> str:
        return "dead" if self._closed.is_set() else self.supervisor.replicas[address].state

    # Coming in

    def open(self, request_id: str, timeout: float | None, nested: bool = False) -> ActiveRequest:
        """A request whose events the caller makes, and ends with `finish` or `fail`. All limits hold for it."""
        active = ActiveRequest(request_id, self._timeout(timeout), nested)
        self._admit(active)
        return active

    def submit(
        self, request_id: str, job: Job, inputs: list[payload.Payload], request: Request, nested: bool = False
    ) -> RoutedRequest:
        # Copied, since a replay may read them after the caller has changed its arrays.
        timeout = self._timeout(request.timeout)
        live = request.live is not False
        active = RoutedRequest(request_id, timeout, job, copy.deepcopy(inputs), nested, live)
        active.prefixes = prefixes(inputs[0].get("messages")) if self._sticky else []
        with self._lock:
            self._admit(active)
            if chunks := self._start(active):
                # Ahead of the chunks, or a stage would begin a request that is to yield.
                if self._pacer.affords(len(self._active)):
                    self._pace()
                else:
                    self._post(self._pacer.welcome(active, time.monotonic()))
                self._post(chunks)
        return active

    def _timeout(self, asked: float | None) -> float:
        return min(asked or self._limits.request_timeout, self._limits.request_timeout)

    def _admit(self, active: ActiveRequest) -> None:
        with self._lock:
            if self._closed.is_set() or (self._draining and not active.nested):
                raise interrupted("the pipeline is closed; make a new one")
            if not self.started:
                raise StageDied("the stages are still starting; try again when /health answers 200")
            if active.id in self._active:
                raise InvalidRequest(f"the id {quote(active.id)} is in use by a running request", "id")
            if self.running >= self._limits.max_requests and not active.nested:
                raise Overloaded(f"{self.running} requests are running; try again shortly or raise limits.max_requests")
            self._active[active.id] = active
            self.running += not active.nested

    def _dispatch(self) -> None:
        """Start the requests that are in no stage, oldest first, as far as their stages can take them.

        It looks at every request, so it is for the sweep and for a stage's death or return.
        """
        with self._lock:
            requests = self._routed()
            self._suspects.review(set(requests))
            lone = [(active, stage) for active in requests if (stage := self._suspects.alone_in(active))]
            self._held = {at for active, stage in lone for at in active.unfinished if at.stage == stage}
            self._held = {address for address in self._held if self._load[address] == 1}
            chunks = []
            for active in dict.fromkeys([*(active for active, _ in lone), *requests]):
                if active.attempt < 0 and self._active.get(active.id) is active:
                    chunks += self._start(active)
            self._pace()
            self._pacer.refill(len(requests))
            self._post(chunks)

    def _start(self, active: RoutedRequest) -> list[tuple[Address, Chunk]]:
        """Its input, to be posted; nothing if it must wait."""
        if not (chosen := self._place(active)):
            return []
        self._load.update(chosen)
        for address in chosen:
            if address.stage in self._sticky:
                self._balancer.remember(address, active.prefixes)
        return active.start(next(self._attempts), dict(chosen), bool(self.watchers))

    def _routed(self) -> list[RoutedRequest]:
        return [active for active in self._active.values() if isinstance(active, RoutedRequest)]

    def _pace(self) -> None:
        self._post(self._pacer.news(self._routed(), time.monotonic()))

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
                if (active := self._active.get(message.request_id)) and active.attempt == message.attempt:
                    problem = f"request {active.id} could not be sent to stage {address.stage}: {error!r}"
                    self.fail(active, StageError(problem))

    def _place(self, active: RoutedRequest) -> list[Address] | None:
        """A replica of each stage."""
        ready = {stage: self.supervisor.ready(stage) for stage in active.job.route.stages}
        if missing := [stage for stage, replicas in ready.items() if not replicas]:
            self._wait_for(active, max(missing, key=self.supervisor.lost))
            return None
        active.blocked_since, chosen, alone = None, [], self._suspects.alone_in(active)
        if self._suspects.must_wait(active):
            return None
        for stage, replicas in ready.items():
            free = [address for address in replicas if address not in self._held]
            if stage == alone and (
                (idle := [at for at in free if not self._load[at]]) or self.supervisor.reviving(stage)
            ):
                free = idle  # else it runs beside the others: it passes, or its next death leaves a replica empty
            if not free:
                return None
            chosen.append(self._balancer.choose(free, self._load, active.prefixes))
        self._held |= {address for address in chosen if address.stage == alone and not self._load[address]}
        return chosen

    def _wait_for(self, active: RoutedRequest, stage: str) -> None:
        active.blocked_since = active.blocked_since or time.monotonic()
        problem = f"request {active.id} needs stage {stage}, which is down ({self.supervisor.error(stage)})"
        if self.supervisor.lost(stage):
            self.fail(active, StageDied(f"{problem} and is given up (limits.max_restarts); restart the pipeline"))
        elif time.monotonic() - active.blocked_since > (most := self._limits.recovery_timeout):
            self.fail(active, StageDied(f"{problem} and is not back after {most:g} s; try again later"))

    # Under way

    def receive(self, messages: list[Message]) -> None:
        with self._lock:
            for message in messages:
                if isinstance(message, Stepped):
                    for watcher in list(self.watchers):
                        watcher(message.stats)
                    continue
                active = self._active.get(message.request_id)
                if not isinstance(active, RoutedRequest) or active.attempt != message.attempt:
                    continue
                if isinstance(message, Failed):
                    self.fail(active, message.error)
                    continue
                try:
                    active.take(message)
                except ReplayMismatch:
                    problem = f"a stage died during request {active.id}, and a second attempt gave another reply"
                    self.fail(active, StageDied(f"{problem}; send it again"))
                    continue
                except Exception as error:
                    self.fail(active, StageError(f"the output of request {active.id} cannot be read: {error!r}"))
                    continue
                if isinstance(message, Finished):
                    address = Address(message.source, active.job.replicas[message.source])
                    self._load[address] -= 1
                    self.supervisor.finished(address)
                if self._pacer.relieved(active, time.monotonic()) and self._pacer.affords(len(self._active)):
                    self._pace()
                if active.unfinished:
                    self.check_unread(active)
                else:
                    self.finish(active, active.done())

    def check_unread(self, active: ActiveRequest) -> None:
        if active.mailbox.unread_bytes > self._limits.max_unread_mb * 2**20:
            unread = f"over {self._limits.max_unread_mb:g} MB of the reply lies unread"
            error = Overloaded(f"{unread}; read faster or raise limits.max_unread_mb")
            error.retryable = False
            self.fail(active, error)

    def died(self, address: Address, reason: str) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            affected = [active for active in self._routed() if active.needs(address)]
            inside = [active for active in affected if address in active.unfinished]
            culprit = self._suspects.died(address.stage, inside)
            for active in affected:
                if self._active.get(active.id) is not active:  # a controller's call, which another's failure has ended
                    continue
                problem = f"stage {address.stage} died during request {active.id}"
                if active is culprit:
                    self.fail(active, StageError(f"{problem} three times or more, at last alone: {reason}"))
                elif active.unexplained == MAX_RESUMES:
                    self.fail(active, StageDied(f"{problem}, which has been resumed {MAX_RESUMES} times: {reason}"))
                else:
                    log.warning("%s, which will be resumed", problem)
                    active.resumes += 1
                    active.unexplained += 1
                    self.resumes += 1
                    self._withdraw(active, resumes=True)
            for active in self._routed() if culprit else ():
                active.unexplained = active.cleared = 0
            self._balancer.forget(address)
            failed = any(self._active.get(active.id) is not active for active in inside)
            self.supervisor.replace(address, reason, busy=bool(inside), failed=failed)
            self._dispatch()

    def _restart(self, address: Address) -> None:
        self._runtime.restart(address)
        with self._lock:
            self._lock.post(address, AbortEarlier("", next(self._attempts)))

    def _withdraw(self, active: ActiveRequest, resumes: bool = False) -> None:
        attempt = active.attempt
        addresses = active.unfinished
        active.attempt = -1
        active.unfinished = set()
        self._load.subtract(addresses)
        self._post((address, Abort(active.id, attempt, resumes)) for address in addresses)

    def _sweep(self) -> None:
        while not self._closed.wait(SWEEP_SECONDS):
            self._expire()
            self._dispatch()

    def _expire(self) -> None:
        with self._lock:
            for active in list(self._active.values()):
                if active.mailbox.ended:
                    self.fail(active, Cancelled("the stream was dropped"))
                elif time.monotonic() - active.started > active.timeout:
                    knob = "limits.request_timeout" if active.timeout == self._limits.request_timeout else "its timeout"
                    late = f"request {active.id} took over {active.timeout:g} s; ask for less or raise {knob}"
                    self.fail(active, RequestTimeout(late))

    def broadcast(self, stage: str, message: Message) -> None:
        """Send to each of a stage's replicas."""
        with self._lock:
            self._post((address, message) for address in self._runtime.addresses if address.stage == stage)

    def reload(self, stage: str, change: Callable[[], object]) -> None:
        """Stop a stage's replicas, make a change, and start them again. New requests wait meanwhile."""
        with contextlib.ExitStack() as reloading:
            with self._lock:
                if self._closed.is_set():
                    raise ConfigError("the pipeline is closed; make a new one")
                if self._active:
                    raise ConfigError("requests are running; let them end before replacing a stage")
                addresses = reloading.enter_context(self.supervisor.reloading(stage))
            for address in addresses:
                self._runtime.retire(address)
            change()
            for address in addresses:
                self._runtime.restart(address)
        self._dispatch()

    # Ending

    def finish(self, active: ActiveRequest, done: Done) -> None:
        with self._lock:
            if self._forget(active):
                active.mailbox.put(done)
                self.on_end(active, None)

    def fail(self, active: ActiveRequest, error: OmniError) -> None:
        with self._lock:
            if self._forget(active):
                active.mailbox.fail(error)
                active.on_abort()
                self._withdraw(active)
                self.on_end(active, error)
                if isinstance(error, StageError | RequestTimeout):  # by its kind, since a message may quote a prompt
                    log.warning("request %s ended with %s", active.id, type(error).__name__)

    def _forget(self, active: ActiveRequest) -> bool:
        """False if it had ended already."""
        if self._active.get(active.id) is not active:
            return False
        del self._active[active.id]
        self.running -= not active.nested
        return True

    def cancel(self, request_id: str) -> bool:
        with self._lock:
            if active := self._active.get(request_id):
                self.fail(active, Cancelled(f"request {request_id} was cancelled"))
            return active is not None

    def drain(self, timeout: float) -> None:
        """Refuse new requests, and wait for the running ones."""
        self._draining = True
        deadline = time.monotonic() + timeout
        while self._active and time.monotonic() < deadline:
            time.sleep(0.01)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self.supervisor.close()
            for active in list(self._active.values()):
                self.fail(active, interrupted("the pipeline was closed"))
