"""Drives one stage: takes messages, steps, and sends on what the steps made. Both runtimes use it."""

import itertools
import logging
import os
import queue
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from omni.errors import InvalidRequest, StageError
from omni.graph.protocol import ORDINARY, StageContext, StageSpec, Task
from omni.graph.queues import POLL_SECONDS, TaskQueue
from omni.graph.route import FRONT
from omni.models.gpu import check_alive
from omni.models.threads import is_crowded
from omni.runtime.messages import (
    Abort,
    AbortEarlier,
    Accepted,
    Address,
    Chunk,
    EdgeComplete,
    Failed,
    Finished,
    FirstAudio,
    Message,
    Priorities,
    Priority,
    Reconfigured,
    Stepped,
    Tapped,
    extend_journal,
)
from omni.runtime.worker.faults import FAULTS, describe, explain
from omni.runtime.worker.inputs import checked, takes_whole_input, with_decoded_clips
from omni.runtime.worker.preparer import Preparer
from omni.runtime.worker.request import HostedRequest
from omni.types.events import StepStats
from omni.types.payload import Payload, size, unpack

Send = Callable[[Address, list[Message]], None]  # never blocks, and is done with the messages when it returns
OnCrash = Callable[["Host", str], object]

REMEMBERED_ENDS = 16_384  # a late chunk trails its request's end by one upstream step, far fewer than this

log = logging.getLogger(__name__)


class Host:
    """The constructor returns once the stage has loaded. All state belongs to the step thread."""

    def __init__(self, spec: StageSpec, context: StageContext, send: Send, on_crash: OnCrash) -> None:
        self._spec = spec
        self._send = send
        self._device = context.device
        self._neighbours = context.neighbours
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._requests: dict[str, HostedRequest] = {}
        self._tasks: TaskQueue[Task] = TaskQueue()  # the open ones
        self._turns = itertools.count()
        self._touched: deque[Task] = deque()  # may have something to send; `prepare`'s threads add to it too
        self._ended: OrderedDict[str, int] = OrderedDict()  # request id -> the last attempt that ended here
        self._outgoing: dict[Address, list[Message]] = {}
        self._counts = {"steps": 0, "busy_seconds": 0.0, "step_seconds": 0.0, "batch": 0}
        self._counts |= {"chunks_received": 0, "chunks_sent": 0}
        self._fixed = {"pid": os.getpid(), "pids": [os.getpid()], "gpu_share": context.gpu_share}
        self._fixed |= {"kv_blocks_used": 0, "paused": 0}
        self._handoffs = {"handoff_bytes": 0, "handoff_seconds": 0.0}  # of chunks from other stages, up to `deliver`
        self._step_timeout = context.config.step_timeout
        self._limits = context.limits
        self._aborted_up_to = -1
        self._priorities: dict[int, int] = {}  # by attempt, also of requests on their way here
        self._busy_since: float | None = None
        self._running = True
        self._preparer = Preparer(
            spec.name,
            self._prepare,
            lambda request, result: self._inbox.put(partial(self._prepared, request, result)),
        )
        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(context, loaded, on_crash), name=spec.name, daemon=True)
        self._thread.start()
        try:
            loaded.result()
        except BaseException:  # Ctrl-C too
            self.stop(0)
            raise

    def deliver(self, messages: Sequence[Message]) -> None:
        for message in messages:  # here, since the step thread may be waiting for it
            if isinstance(message, FirstAudio) and (request := self._requests.get(message.request_id)):
                request.note_first_audio()
        if chunks := [message for message in messages if isinstance(message, Chunk) and message.source != FRONT]:
            self._handoffs["handoff_bytes"] += sum(size(chunk.payload) for chunk in chunks)
            self._handoffs["handoff_seconds"] += max(0, time.time() - chunks[0].sent_at)
        self._inbox.put(partial(self._receive_all, messages, time.time()))

    def hang(self) -> str | None:
        """Why the stage counts as hung, if it does."""
        if (since := self._busy_since) and time.monotonic() - since > self._step_timeout:
            return self._too_slow("a step")
        if (since := self._preparer.clogged_since) and time.monotonic() - since > self._step_timeout:
            return self._too_slow("`prepare`, on every one of its threads,")
        return None

    def _too_slow(self, what: str) -> str:
        return f"{what} took over {self._step_timeout:g} s; if it may, raise {self._spec.name}.step_timeout"

    def stop(self, timeout: float) -> None:
        self._running = False
        self._inbox.put(lambda: None)
        if timeout:
            self._thread.join(timeout)

    def _run(self, context: StageContext, loaded: Future[None], on_crash: OnCrash) -> None:
        try:
            # Loaded here because OpenMP keeps a pool for each thread that uses it, and slows down with two.
            self._stage = self._spec.load(replace(context, size=self._spec.size))
            self._crowded = is_crowded(context)
            self._prepares = takes_whole_input(self._spec, self._stage)
            self.stats = self._measure()
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        try:
            idle = True
            while self._running:
                self._busy_since = None
                self._take_messages(wait=idle)
                self._preparer.start_some()
                self._flush()  # an acceptance must not wait for the step
                idle = not self._advance()
                self._flush()
            for request in list(self._requests.values()):
                self._end(request)
        except BaseException as error:  # no one request is to blame
            log.exception("stage %s crashed", self._spec.name)
            on_crash(self, describe(error))
        finally:
            for request in self._requests.values():
                request.task.ended = True
            self._preparer.close()

    def _take_messages(self, wait: bool) -> None:
        calls = []
        with suppress(queue.Empty):  # a parked task may become ready with no message
            calls.append(self._inbox.get(wait, POLL_SECONDS if self._tasks.parked or self._preparer.running else None))
        self._busy_since = time.monotonic()
        for call in calls + [self._inbox.get() for _ in range(self._inbox.qsize())]:
            call()
        for request, since in list(self._preparer.running.items()):
            if self._busy_since - since > self._step_timeout:
                request.task.fail(TimeoutError(self._too_slow("preparing its input")))
                self._forward(request)

    def _advance(self) -> bool:
        """Run a step if there is one. False if nothing has happened that could make way for another."""
        before = len(self._requests)
        stepped = False
        for batch in self._batches():
            if batch := [task for task in dict.fromkeys(batch) if task in self._tasks]:
                started = time.perf_counter()
                stepped = True
                self._step(batch)
                self._record(batch, time.perf_counter() - started)
                self._touched += batch
            self._forward_touched()
        return stepped or len(self._requests) < before

    def _batches(self) -> Iterator[Sequence[Task]]:
        """One, unless `schedule` or `ready` raises. Then each task is offered alone, to see whose fault that is."""
        try:
            batch = list(self._stage.schedule(self._tasks) or ())
        except FAULTS:
            batch = None
        self._tasks.changed.clear()
        yield batch if batch is not None else self._stage.schedule([]) or ()  # if even that raises, it is no task's
        for task in list(self._tasks) if batch is None else ():
            alone: list[Task] = []
            try:
                alone += self._stage.schedule([task]) or () if task in self._tasks else ()
            except FAULTS as error:
                task.fail(error)
            yield alone

    def _forward_touched(self) -> None:
        while self._touched:
            task = self._touched.popleft()
            if (request := self._requests.get(task.id)) and request.task is task:
                self._forward(request)

    def _enqueue(self, request: HostedRequest) -> None:
        """Put an open task in its place, and have the stage look at it again."""
        if request.opened:
            request.task.priority = self._priorities.get(request.attempt, ORDINARY)
            self._tasks.put(request.task, (-request.task.priority, request.turn))

    def _woken(self, request_id: str) -> None:
        if request := self._requests.get(request_id):
            self._enqueue(request)

    def _receive_all(self, messages: Sequence[Message], arrived: float) -> None:
        for message in messages:
            if isinstance(message, FirstAudio):
                continue
            if isinstance(message, Reconfigured):
                self._stage.reconfigure(message.config)
                continue
            if isinstance(message, Priorities):
                self._priorities = message.by_attempt
                for each in self._requests.values():
                    if each.task.priority != self._priorities.get(each.attempt, ORDINARY):
                        self._enqueue(each)
                continue
            if isinstance(message, AbortEarlier):
                self._aborted_up_to = message.attempt
                for old in [each for each in self._requests.values() if each.attempt <= self._aborted_up_to]:
                    self._end(old)
            request = self._requests.get(message.request_id)
            if message.attempt <= max(self._aborted_up_to, self._ended.get(message.request_id, -1)):
                continue  # late
            if request and message.attempt < request.attempt:
                continue  # stale
            if isinstance(message, Priority):
                self._priorities[message.attempt] = message.value
                if request:
                    self._enqueue(request)
                continue
            if request and (message.attempt > request.attempt or isinstance(message, Abort)):
                request.task.resumes = not isinstance(message, Abort) or message.resumes
                self._end(request)
            if isinstance(message, Chunk):
                self._receive(message, arrived)
            else:
                self._remember_end(message.request_id, message.attempt)

    def _receive(self, chunk: Chunk, arrived: float) -> None:
        request = self._requests.get(chunk.request_id)
        if request is None:
            if chunk.job is None:
                return
            request = self._requests[chunk.request_id] = HostedRequest.of(
                self._spec, chunk, chunk.job, self._neighbours
            )
            request.arrived = arrived
            request.turn = next(self._turns)
            request.task.crowded = self._crowded
            request.task._notify = self._touched.append
            request.task._wake = partial(self._inbox.put, partial(self._woken, chunk.request_id))
        expected = request.expected.get(chunk.source)
        if expected is None or chunk.offset < expected:
            return  # a repeat
        self._counts["chunks_received"] += 1
        if request.job.traced:
            request.note("handoff", chunk.sent_at, arrived, size(chunk.payload))
        with self._isolated(request):
            if chunk.offset > expected:
                raise RuntimeError(f"chunk {expected} of its input was lost")
            request.expected[chunk.source] += 1
            if chunk.end:
                del request.expected[chunk.source]
                if chunk.source != FRONT:
                    self._tell(EdgeComplete(chunk.request_id, chunk.attempt, chunk.source, self._spec.name))
            extend_journal(request.journal, chunk.journal)
            payload = checked(self._spec, unpack(chunk.payload))
            if not self._prepares:
                self._feed(request, payload)
                return
            request.gathered.append(payload)
            if not request.expected:
                self._preparer.add(request)

    def _prepare(self, task: Task, inputs: Payload) -> Payload:
        return self._stage.prepare(task, with_decoded_clips(task, inputs, self._limits.max_audio_seconds))

    def _prepared(self, request: HostedRequest, result: Future[Payload]) -> None:
        if self._preparer.take(request):
            with self._isolated(request):
                # Not raised here, since its traceback would then hold `result`, and the cycle the request's media.
                if error := result.exception():
                    request.task.fail(error)
                else:
                    self._feed(request, result.result())

    def _feed(self, request: HostedRequest, payload: Payload) -> None:
        if not request.opened:
            self._stage.open(request.task)
            request.opened = True
        self._enqueue(request)
        request.task.input_ended = not request.expected
        if payload:
            self._stage.receive(request.task, payload)
        if not self._stage.accepts_on_emit:
            self._accept(request)

    def _accept(self, request: HostedRequest) -> None:
        if not request.accepted and self._spec.name in request.job.route.gates:
            self._tell(Accepted(request.task.id, request.attempt, self._spec.name))
        request.accepted = True

    @contextmanager
    def _isolated(self, request: HostedRequest) -> Iterator[None]:
        try:
            yield
        except FAULTS as error:
            request.task.fail(error)
        self._forward(request)

    def _step(self, batch: Sequence[Task]) -> None:
        self._counts["steps"] += 1
        self._busy_since = time.monotonic()
        failed = False
        try:
            self._stage.step(batch)
        except FAULTS as error:
            for task in batch:
                task.emitted = []
                task.outcome = error if len(batch) == 1 else None
            failed = True
        # Outside the handler, whose traceback holds the failed step's memory.
        for task in batch if failed and len(batch) > 1 else ():
            self._step([task])
        for task in batch:
            request = self._requests[task.id]
            request.turn = next(self._turns)
            self._enqueue(request)

    def _record(self, batch: Sequence[Task], seconds: float) -> None:
        self._counts |= {"step_seconds": seconds, "batch": len(batch)}
        self._counts["busy_seconds"] += seconds
        requests = [self._requests[task.id] for task in batch]
        ended = time.time()
        for traced in (each for each in requests if each.job.traced):
            if traced.arrived:
                traced.note("queue", traced.arrived, ended - seconds)
            traced.arrived = 0
            traced.note("step", ended - seconds, ended, len(batch))
        if request := next((each for each in requests if each.job.watched), None):
            name = self._spec.name
            now = self._measure()
            counts = {
                key: now.get(key, 0) for key in ("active", "queued", "paused", "kv_blocks_used", "kv_blocks_total")
            }
            replica = request.job.replicas[name]
            tokens = now.get("step_tokens", 0)
            stats = StepStats(name, replica, now["steps"], len(batch), tokens=tokens, seconds=seconds, **counts)
            self._tell(Stepped(request.task.id, request.attempt, stats))

    def _forward(self, request: HostedRequest) -> None:
        """Queue what the task has emitted, and end it if it has an outcome."""
        task = request.task
        name = self._spec.name
        outcome = request.task.outcome
        if not task.emitted and outcome is None:
            return
        if isinstance(outcome, BaseException) and not isinstance(outcome, InvalidRequest):
            check_alive(self._device)  # if that raises, the stage has died, and the request resumes in the next
        if self._stage.accepts_on_emit and (task.emitted or isinstance(outcome, dict)):
            self._accept(request)
        try:
            chunks = list(request.take_chunks())
        except FAULTS as error:  # its journal holds something else than integers
            chunks = []
            outcome = error
        for address, chunk in chunks:
            self._tell(chunk, address)
            self._counts["chunks_sent"] += address.stage != FRONT
            if address.stage == FRONT and "audio" in chunk.payload:
                while request.awaiting_audio:
                    self._tell(FirstAudio(task.id, request.attempt), request.awaiting_audio.pop())
            if chunk.payload and (name, address.stage) in request.job.taps:
                self._tell(Tapped(task.id, request.attempt, f"{name}->{address.stage}", chunk.payload))
        if outcome is not None:
            self._end(request)
            if isinstance(outcome, dict):
                self._tell(
                    Finished(
                        task.id, request.attempt, name, outcome | {"spans": request.spans, "warnings": task.warnings}
                    )
                )
            else:
                self._tell(Failed(task.id, request.attempt, explain(task, outcome)))
                task.outcome = StageError()  # lets go of the traceback, whose frames hold the task and its inputs

    def _end(self, request: HostedRequest) -> None:
        del self._requests[request.task.id]
        self._tasks.discard(request.task)
        self._remember_end(request.task.id, request.attempt)
        request.task.ended = True
        self._preparer.discard(request)
        if request.opened:
            try:
                self._stage.drop(request.task)
            except FAULTS:
                log.exception("stage %s failed to drop request %s", self._spec.name, request.task.id)

    def _remember_end(self, request_id: str, attempt: int) -> None:
        self._priorities.pop(attempt, None)
        self._ended[request_id] = attempt
        self._ended.move_to_end(request_id)
        if len(self._ended) > REMEMBERED_ENDS:
            self._ended.popitem(last=False)

    def _tell(self, message: Message, address: Address | None = None) -> None:
        self._outgoing.setdefault(address or Address(FRONT), []).append(message)

    def _flush(self) -> None:
        """One call per receiver. Statistics come first, so a request that has ended is no longer counted."""
        before = self.stats
        self.stats = self._measure()
        if any(before[key] != self.stats[key] for key in ("active", "queued", "paused")):
            self._outgoing.setdefault(Address(FRONT), [])  # has the front fetch them
        outgoing = self._outgoing
        self._outgoing = {}
        for address, messages in outgoing.items():
            self._send(address, messages)

    def _measure(self) -> dict[str, Any]:
        try:
            own = dict(self._stage.stats())
        except FAULTS as error:  # it may have met a broken task's state
            own = {"stats_error": describe(error)}
        queued = own.get("queued", 0) + len(self._requests) - len(self._tasks)
        active = len(self._requests) - queued - own.get("paused", 0)
        return self._fixed | self._counts | self._handoffs | own | {"active": active, "queued": queued}
