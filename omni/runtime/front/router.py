"""The front of a pipeline: sends requests in, starts them again when a stage dies, and ends each one once."""

import copy
import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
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
from omni.graph.ports import Port
from omni.runtime.front.active import WAITING, ActiveRequest, Messages, RoutedRequest
from omni.runtime.front.balance import Balancer, prefix_hashes
from omni.runtime.front.delivered import ReplayMismatch
from omni.runtime.front.open_input import OpenInput
from omni.runtime.front.pacing import Pacer
from omni.runtime.front.supervisor import Supervisor
from omni.runtime.front.suspects import Suspects
from omni.runtime.messages import Abort, AbortEarlier, Address, Failed, Finished, Job, Message, Stepped
from omni.runtime.outbox import OutboxLock
from omni.types import payload
from omni.types.caller import current_caller, scoped_id
from omni.types.events import Done, StepStats
from omni.types.request import Request

SWEEP_SECONDS = 0.2
MAX_RESUMES = 16  # finding the one of 4,096 requests that kills a stage takes 15 deaths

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
        self.limits = limits
        self._lock = OutboxLock(self._send)
        self._active: dict[str, ActiveRequest] = {}  # oldest first
        self._load: Counter[Address] = Counter()  # the requests that each replica has not finished
        self._suspects = Suspects()
        self._attempts = itertools.count()
        self._balancer = Balancer()
        self._pacer = Pacer()
        self._cache_routed = {address.stage for address in runtime.addresses if address.replica} & set(caching)
        self._draining = False
        self._closed = threading.Event()
        threading.Thread(target=self._sweep, name="omni-deadlines", daemon=True).start()

    @property
    def waiting(self) -> int:
        """Requests that are held at the front, for a stage to come back or to be free of a suspect."""
        return sum(active.attempt == WAITING for active in self._routed())

    def state(self, address: Address) -> str:
        return "dead" if self._closed.is_set() else self.supervisor.replicas[address].state

    # Coming in

    def open(self, request_id: str, request: Request, nested: bool = False) -> ActiveRequest:
        """A request whose events the caller makes, and ends with `finish` or `fail`. All limits hold for it."""
        open_input = OpenInput(dict.fromkeys(request.open, Port("text")), self.limits.max_input_mb)
        active = ActiveRequest(request_id, self._timeout(request, nested), nested, open_input)
        self._admit(active)
        return active

    def submit(
        self, request_id: str, job: Job, inputs: list[payload.Payload], request: Request, nested: bool = False
    ) -> RoutedRequest:
        inputs = copy.deepcopy(inputs)  # a replay may read them after the caller has changed its arrays
        live = request.live is not False
        open_input = OpenInput(job.open, self.limits.max_input_mb)
        active = RoutedRequest(request_id, self._timeout(request, nested), nested, open_input, job, inputs, live)
        if self._cache_routed:
            active.prefixes = prefix_hashes(inputs[0].get("messages"))
        with self._lock:
            self._admit(active)
            if chunks := self._start(active):
                # Priorities go ahead of the chunks, or a stage would begin a request that is to yield.
                if self._pacer.may_rank(len(self._active)):
                    self._send_priorities()
                else:
                    self._lock.post(self._pacer.insert(active, time.monotonic()))
                self._lock.post(chunks)
        return active

    def offer(self, request_id: str, values: payload.Payload | None) -> bool | None:
        """More of a request's open input, or with None its end. False if it must wait; None if it is not running."""
        with self._lock:
            if (active := self._active.get(request_id)) is None:
                return None
            if values is None and active.open_input.ended:
                return True
            if values is not None and active.open_input.is_full and not active.open_input.ended:
                return False
            active.last_event_at = time.monotonic()
            self._lock.post(active.send(values))
            return True

    def _timeout(self, request: Request, nested: bool) -> float:
        """A controller may well be quiet for a while, and its own request has a deadline."""
        limit = self.limits.idle_timeout if request.open and not nested else self.limits.request_timeout
        return min(request.timeout or limit, limit)

    def _admit(self, active: ActiveRequest) -> None:
        with self._lock:
            if self._closed.is_set() or (self._draining and not active.nested):
                raise interrupted("the pipeline is closed; make a new one")
            if not self.started:
                raise StageDied("the stages are still starting; try again when /health answers 200")
            if active.id in self._active:
                raise InvalidRequest(f"the id {quote(active.id)} is in use by a running request", "id")
            if self.running >= self.limits.max_requests and not active.nested:
                raise Overloaded(f"{self.running} requests are running; try again shortly or raise limits.max_requests")
            self._active[active.id] = active
            if not active.nested:
                self.running += 1

    def _dispatch(self) -> None:
        """Start the requests that are in no stage, oldest first, as far as their stages can take them.

        It looks at every request, so it is for the sweep and for a stage's death or return.
        """
        with self._lock:
            requests = self._routed()
            self._suspects.review(set(requests))
            chunks = []
            # Suspects go first, since the last of them needs a replica that is still empty.
            for active in dict.fromkeys([*self._suspects.under_test, *requests]):
                if active.attempt == WAITING and self._is_running(active):
                    chunks += self._start(active)
            self._send_priorities()
            self._pacer.refill(len(requests))
            self._lock.post(chunks)

    def _start(self, active: RoutedRequest) -> Messages:
        """Choose a replica of each stage. Returns the input to send them, or nothing if the request must wait."""
        ready = {stage: self.supervisor.ready(stage) for stage in active.job.route.stages}
        if down := [stage for stage, replicas in ready.items() if not replicas]:
            self._wait_for(active, max(down, key=self.supervisor.lost))
            return []
        active.blocked_since = None
        candidates = [self._candidates(active, stage, replicas) for stage, replicas in ready.items()]
        if self._suspects.must_wait(active) or not all(candidates):
            return []
        chosen = [self._balancer.choose(replicas, self._load, active.prefixes) for replicas in candidates]
        self._load.update(chosen)
        for address in chosen:
            if address.stage in self._cache_routed:
                self._balancer.remember(address, active.prefixes)
        return active.start(next(self._attempts), dict(chosen), bool(self.watchers))

    def _candidates(self, active: RoutedRequest, stage: str, ready: list[Address]) -> list[Address]:
        """The replicas that may take it: those that are ready, unless a suspect must have one to itself."""
        suspect = self._suspects.isolated_in(stage)
        if suspect is None:
            return ready
        if suspect is not active:  # keep off a replica that the suspect has to itself
            return [address for address in ready if address not in suspect.unfinished or self._load[address] > 1]
        idle = [address for address in ready if not self._load[address]]
        # With none idle and none to come, it runs beside others: it passes, or its next death leaves a replica empty.
        return idle if idle or self.supervisor.restarting(stage) else ready

    def _wait_for(self, active: RoutedRequest, stage: str) -> None:
        active.last_event_at = time.monotonic()  # this wait has a limit of its own
        if active.blocked_since is None:
            active.blocked_since = time.monotonic()
        timeout = self.limits.recovery_timeout
        problem = f"request {active.id} needs stage {stage}, which is down ({self.supervisor.error(stage)})"
        if self.supervisor.lost(stage):
            self.fail(active, StageDied(f"{problem} and is given up (limits.max_restarts); restart the pipeline"))
        elif time.monotonic() - active.blocked_since > timeout:
            self.fail(active, StageDied(f"{problem} and is not back after {timeout:g} s; try again later"))

    def _send_priorities(self) -> None:
        self._lock.post(self._pacer.rank(self._routed(), time.monotonic(), self._suspects.under_test))

    def _send(self, address: Address, message: Message) -> None:
        """On whichever thread empties the outbox, so a failure goes to the request and not to the caller."""
        try:
            self._runtime.send(address, [message])
        except Exception as error:
            log.warning("a message to stage %s could not be sent: %s", address.stage, type(error).__name__)
            with self._lock:
                if active := self._request_of(message):
                    problem = f"request {active.id} could not be sent to stage {address.stage}: {error!r}"
                    self.fail(active, StageError(problem))

    def _routed(self) -> list[RoutedRequest]:
        return [active for active in list(self._active.values()) if isinstance(active, RoutedRequest)]

    def _is_running(self, active: ActiveRequest) -> bool:
        return self._active.get(active.id) is active

    def _request_of(self, message: Message) -> RoutedRequest | None:
        """None if the message belongs to an attempt that has ended."""
        active = self._active.get(message.request_id)
        return active if isinstance(active, RoutedRequest) and active.attempt == message.attempt else None

    # Under way

    def receive(self, messages: list[Message]) -> None:
        with self._lock:
            for message in messages:
                if isinstance(message, Stepped):
                    for watcher in list(self.watchers):
                        watcher(message.stats)
                elif active := self._request_of(message):
                    self._receive(active, message)

    def _receive(self, active: RoutedRequest, message: Message) -> None:
        if isinstance(message, Failed):
            self.fail(active, message.error)
            return
        try:
            self._lock.post(active.receive(message))
        except ReplayMismatch:
            problem = f"a stage died during request {active.id}, and a second attempt gave another reply"
            self.fail(active, StageDied(f"{problem}; send it again"))
            return
        except Exception as error:
            self.fail(active, StageError(f"the output of request {active.id} cannot be read: {error!r}"))
            return
        if isinstance(message, Finished):
            address = active.job.address(message.source)
            self._load[address] -= 1
            self.supervisor.finished(address)
        if self._pacer.is_less_urgent(active, time.monotonic()) and self._pacer.may_rank(len(self._active)):
            self._send_priorities()
        if active.unfinished:
            self.check_unread(active)
        else:
            self.finish(active, active.events.done())

    def check_unread(self, active: ActiveRequest) -> None:
        if active.mailbox.unread_bytes > self.limits.max_unread_mb * 2**20:
            unread = f"over {self.limits.max_unread_mb:g} MB of the reply lies unread"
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
                if not self._is_running(active):  # a controller's call, which another's failure has ended
                    continue
                problem = f"stage {address.stage} died during request {active.id}"
                if active is culprit:
                    self.fail(active, StageError(f"{problem} three times or more, at last alone: {reason}"))
                elif not active.job.resumable:
                    self.fail(active, StageDied(f"{problem}, and the call's state is lost; begin another"))
                elif self._suspects.resumes[active] == MAX_RESUMES:
                    self.fail(active, StageDied(f"{problem}, which has been resumed {MAX_RESUMES} times: {reason}"))
                else:
                    log.warning("%s, which will be resumed", problem)
                    active.resumes += 1
                    self.resumes += 1
                    self._suspects.resumes[active] += 1
                    self._withdraw(active, resumes=True)
            self._balancer.forget(address)
            failed = not all(map(self._is_running, inside))
            self.supervisor.replace(address, reason, busy=bool(inside), failed=failed)
            self._dispatch()

    def _restart(self, address: Address) -> None:
        self._runtime.restart(address)
        with self._lock:
            self._lock.post([(address, AbortEarlier("", next(self._attempts)))])

    def _withdraw(self, active: ActiveRequest, resumes: bool = False) -> None:
        """Take it out of the stages."""
        self._lock.post((address, Abort(active.id, active.attempt, resumes)) for address in active.unfinished)
        self._load.subtract(active.unfinished)
        active.attempt = WAITING
        active.unfinished = set()

    def _sweep(self) -> None:
        while not self._closed.wait(SWEEP_SECONDS):
            self._expire()
            self._dispatch()

    def _expire(self) -> None:
        with self._lock:
            for active in list(self._active.values()):
                if active.mailbox.ended:
                    self.fail(active, Cancelled("the stream was dropped"))
                elif problem := self._overdue(active):
                    self.fail(active, RequestTimeout(f"request {active.id} {problem}"))

    def _overdue(self, active: ActiveRequest) -> str | None:
        age = active.age(time.monotonic())
        most = self.limits.request_timeout
        if age <= active.timeout:
            return None
        if not active.open_input.ports:
            limit = "limits.request_timeout" if active.timeout == most else "its timeout"
            return f"took over {active.timeout:g} s; ask for less or raise {limit}"
        if active.waits_for_caller:
            limit = "limits.idle_timeout" if active.timeout == self.limits.idle_timeout else "its timeout"
            return (
                f"had no input and made no output for {active.timeout:g} s; call end when all is sent, or raise {limit}"
            )
        return f"made no output for {most:g} s; try again, or raise limits.request_timeout" if age > most else None

    def broadcast(self, stage: str, message: Message) -> None:
        """Send to each of a stage's replicas."""
        with self._lock:
            self._lock.post((address, message) for address in self._runtime.addresses if address.stage == stage)

    def reload(self, stage: str, change: Callable[[], object]) -> None:
        """Stop a stage's replicas, make a change, and start them again. New requests wait meanwhile."""
        addresses = [address for address in self._runtime.addresses if address.stage == stage]
        with self._lock:
            if self._closed.is_set():
                raise ConfigError("the pipeline is closed; make a new one")
            if self._active:
                raise ConfigError("requests are running; let them end before replacing a stage")
            if self.supervisor.restarting(stage):
                raise ConfigError(f"stage {stage} is restarting; try again when it is ready")
            self.supervisor.mark(addresses, state="starting", given_up=False)
        try:
            for address in addresses:
                self._runtime.retire(address)
            change()
            for address in addresses:
                self._runtime.restart(address)
        except BaseException as error:
            self.supervisor.mark(addresses, state="dead", given_up=True, error=str(error))
            raise
        self.supervisor.mark(addresses, state="ready")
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
        if not self._is_running(active):
            return False
        del self._active[active.id]
        if not active.nested:
            self.running -= 1
        return True

    def cancel(self, request_id: str) -> bool:
        with self._lock:
            active = self._active.get(scoped_id(request_id))
            if active is None or active.mailbox.meter.caller.name != current_caller.get().name:
                return False
            self.fail(active, Cancelled(f"request {request_id} was cancelled"))
            return True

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
