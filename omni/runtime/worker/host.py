"""Drives one stage: takes messages, steps, and sends on what the steps made. Both runtimes use it."""

import itertools
import logging
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from cachetools import FIFOCache

from omni.errors import InvalidRequest, StageError
from omni.graph.protocol import ORDINARY, Outcome, StageContext, StageSpec, Task
from omni.graph.queues import POLL_SECONDS, TaskQueue
from omni.graph.route import FRONT
from omni.models.gpu import check_alive
from omni.models.threads import is_crowded
from omni.runtime.messages import (
    FRONT_ADDRESS,
    Abort,
    AbortEarlier,
    Accepted,
    Address,
    AudioExpected,
    CatchUp,
    CaughtUp,
    Chunk,
    EdgeComplete,
    Failed,
    Finished,
    FirstAudio,
    Job,
    Message,
    Priorities,
    Reconfigured,
    Stepped,
    Tapped,
    extend_journal,
)
from omni.runtime.worker.faults import FAULTS, describe, explain
from omni.runtime.worker.inputs import checked, decode_clips, takes_whole_input
from omni.runtime.worker.preparer import Preparer
from omni.runtime.worker.request import HostedRequest
from omni.types.events import StepStats
from omni.types.payload import Payload, size, unpack

Send = Callable[[Address, list[Message]], None]  # never blocks, and is done with the messages when it returns
OnCrash = Callable[["Host", str], object]

REMEMBERED_ENDS = 16_384  # a late chunk trails its request's end by one upstream step, far fewer than this
_COUNTS = ("steps", "batch", "chunks_received", "chunks_sent", "handoff_bytes", "kv_blocks_used", "paused")
_LOAD = ("active", "queued", "paused")
_TIMES = ("busy_seconds", "step_seconds", "handoff_seconds")

log = logging.getLogger(__name__)


class Host:
    """The constructor returns once the stage has loaded. All state belongs to the step thread."""

    def __init__(self, spec: StageSpec, context: StageContext, send: Send, on_crash: OnCrash) -> None:
        self._spec = spec
        self._context = context
        self._send = send
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._requests: dict[str, HostedRequest] = {}
        self._tasks: TaskQueue[Task] = TaskQueue()  # the open ones
        self._turns = itertools.count()
        self._touched: deque[Task] = deque()  # may have something to send; `prepare`'s threads add to it too
        self._ended: FIFOCache[str, int] = FIFOCache(REMEMBERED_ENDS)  # by request id, the last attempt that ended
        self._outgoing: dict[Address, list[Message]] = {}
        self._counts: dict[str, Any] = {"pid": os.getpid(), "pids": [os.getpid()], "gpu_share": context.gpu_share}
        self._counts |= dict.fromkeys(_COUNTS, 0) | dict.fromkeys(_TIMES, 0.0)
        self._step_timeout = context.config.step_timeout
        self._catching_up: list[CatchUp] = []
        self._aborted_up_to = -1
        self._priorities: dict[int, int] = {}  # by attempt, also of requests on their way here
        self._busy_since: float | None = None
        self._running = True
        self._preparer = Preparer(spec.name, self._prepare, partial(self._call_soon, self._prepared))
        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(loaded, on_crash), name=spec.name, daemon=True)
        self._thread.start()
        try:
            loaded.result()
        except BaseException:  # Ctrl-C too
            self.stop(0)
            raise

    def deliver(self, messages: Sequence[Message]) -> None:
        """From any thread."""
        for message in messages:
            request = self._requests.get(message.request_id)
            if request and request.task.first_audio:  # here, since these concern a step that is under way
                if isinstance(message, FirstAudio):
                    request.task.first_audio.set()
                elif isinstance(message, AudioExpected):
                    request.task.expect_audio(message.seconds)
        if handoffs := [message for message in messages if isinstance(message, Chunk) and message.source != FRONT]:
            self._counts["handoff_bytes"] += sum(size(chunk.payload) for chunk in handoffs)
            self._counts["handoff_seconds"] += max(0, time.time() - handoffs[0].sent_at)
        self._call_soon(self._receive_all, messages, time.time())

    def _call_soon(self, function: Callable[..., object], *arguments: object) -> None:
        """Have the step thread call it."""
        self._inbox.put(partial(function, *arguments))

    def hang_reason(self) -> str | None:
        """Why the stage counts as hung, if it does."""
        if (since := self._busy_since) and time.monotonic() - since > self._step_timeout:
            return self._too_slow("a step")
        if (since := self._preparer.exhausted_since) and time.monotonic() - since > self._step_timeout:
            return self._too_slow("`prepare`, on every one of its threads,")
        return None

    def _too_slow(self, what: str) -> str:
        return f"{what} took over {self._step_timeout:g} s; if it may, raise {self._spec.name}.step_timeout"

    def stop(self, timeout: float) -> None:
        self._running = False
        self._inbox.put(lambda: None)
        if timeout:
            self._thread.join(timeout)

    # The loop

    def _run(self, loaded: Future[None], on_crash: OnCrash) -> None:
        try:
            # Loaded here because OpenMP keeps a pool for each thread that uses it, and slows down with two.
            self._stage = self._spec.load(replace(self._context, size=self._spec.size))
            self._crowded = is_crowded(self._context)
            self._takes_whole_input = takes_whole_input(self._spec, self._stage)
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
                self._answer_senders()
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
        # With no message, a parked task may become ready, and a `prepare` may time out.
        timeout = POLL_SECONDS if self._tasks.parked or self._preparer.running else None
        calls = []
        with suppress(queue.Empty):
            calls.append(self._inbox.get(wait, timeout))
        calls += [self._inbox.get() for _ in range(self._inbox.qsize())]
        self._busy_since = time.monotonic()
        for call in calls:
            call()
        for request, since in list(self._preparer.running.items()):
            if self._busy_since - since > self._step_timeout:
                request.task.fail(TimeoutError(self._too_slow("preparing its input")))
                self._forward(request)

    # Input

    def _receive_all(self, messages: Sequence[Message], arrived: float) -> None:
        for message in messages:
            match message:
                case Chunk() if not self._is_stale(message.request_id, message.attempt):
                    self._receive_chunk(message, arrived)
                case Abort() if not self._is_stale(message.request_id, message.attempt):
                    if request := self._requests.get(message.request_id):
                        self._end(request, message.resumes)
                    self._remember_end(message.request_id, message.attempt)
                case CatchUp():
                    self._catching_up.append(message)
                case AbortEarlier():
                    self._aborted_up_to = message.attempt
                    for request in list(self._requests.values()):
                        if request.attempt <= message.attempt:
                            self._end(request)
                case Priorities():
                    for (request_id, attempt), priority in message.changes.items():
                        if not self._is_stale(request_id, attempt):
                            self._priorities[attempt] = priority
                            self._wake(request_id)
                case Reconfigured():
                    self._stage.reconfigure(message.config)

    def _is_stale(self, request_id: str, attempt: int) -> bool:
        """Whether that attempt has ended here, or a later one has begun."""
        if request := self._requests.get(request_id):
            return attempt < request.attempt
        return attempt <= max(self._aborted_up_to, self._ended.get(request_id, -1))

    def _receive_chunk(self, chunk: Chunk, arrived: float) -> None:
        request = self._requests.get(chunk.request_id)
        if request and chunk.attempt > request.attempt:  # it has overtaken the abort of the attempt before
            self._end(request, resumes=True)
            request = None
        if request is None:
            if chunk.job is None:
                return
            request = self._add_request(chunk, chunk.job, arrived)
        expected = request.next_offsets.get(chunk.source)
        if expected is None or chunk.offset < expected:
            return  # a repeat
        self._counts["chunks_received"] += 1
        if request.job.traced:
            request.trace("handoff", chunk.sent_at, arrived, size(chunk.payload))
        try:
            if chunk.offset > expected:
                raise RuntimeError(f"chunk {expected} of its input was lost")
            self._read(request, chunk)
        except FAULTS as error:
            request.task.fail(error)
        self._forward(request)

    def _add_request(self, chunk: Chunk, job: Job, arrived: float) -> HostedRequest:
        request = HostedRequest(self._spec, chunk, job, self._context.neighbours, self._crowded)
        request.queued_at = arrived
        request.turn = next(self._turns)
        request.task._notify = self._touched.append
        request.task._wake = partial(self._call_soon, self._wake, chunk.request_id)
        self._requests[chunk.request_id] = request
        return request

    def _read(self, request: HostedRequest, chunk: Chunk) -> None:
        """Give an edge's next chunk to the stage, or keep it until all of the input can be prepared."""
        request.next_offsets[chunk.source] += 1
        if chunk.end:
            del request.next_offsets[chunk.source]
            if chunk.source != FRONT:
                self._post(EdgeComplete(chunk.request_id, chunk.attempt, chunk.source, self._spec.name))
        extend_journal(request.upstream_journal, chunk.journal)
        payload = checked(self._spec, unpack(chunk.payload))
        if chunk.source == FRONT and chunk.offset and request.task.open:
            request.held.append(payload)
            self._feed_open_input(request)
        elif self._takes_whole_input:
            request.gathered.append(payload)
            if request.has_closed_input:
                self._preparer.add(request)
        else:
            self._feed(request, payload)

    def _prepare(self, request: HostedRequest, inputs: Payload) -> Payload:
        if isinstance(inputs.get("clips"), list):
            clips = decode_clips(request.task, inputs["clips"], self._context.limits.max_audio_seconds)
            request.heard_seconds = sum(clip.duration for clip in clips)
            inputs = inputs | {"clips": clips}
        return self._stage.prepare(request.task, inputs)

    def _prepared(self, request: HostedRequest, result: Future[Payload]) -> None:
        if not self._preparer.take(request):
            return
        try:
            # Not raised here, since its traceback would then hold `result`, and the cycle the request's media.
            if failure := result.exception():
                request.task.fail(failure)
            else:
                self._feed(request, result.result())
                self._feed_open_input(request)
        except FAULTS as error:
            request.task.fail(error)
        self._forward(request)

    def _feed(self, request: HostedRequest, payload: Payload) -> None:
        if not request.opened:
            self._stage.open(request.task)
            request.opened = True
        self._enqueue(request)
        request.task.input_ended = not (request.next_offsets or request.held)
        if payload:
            self._stage.receive(request.task, payload)
        if request.task.open or not self._stage.accepts_on_emit:
            self._accept(request)

    def _feed_open_input(self, request: HostedRequest) -> None:
        while request.opened and request.held:
            payload = request.held.popleft()
            request.open_chunks += bool(payload)
            self._feed(request, payload)

    def _answer_senders(self) -> None:
        """Tell the front of the open input that has been worked off."""
        asked = self._catching_up
        self._catching_up = []
        for question in asked:
            request = self._requests.get(question.request_id)
            if request and request.attempt == question.attempt and self._is_behind(request):
                self._catching_up.append(question)
                continue
            self._post(CaughtUp(question.request_id, question.attempt, self._spec.name))
            for target in question.job.route.targets(self._spec.name).keys() - {FRONT}:
                self._post(question, question.job.address(target))

    def _is_behind(self, request: HostedRequest) -> bool:
        try:
            return self._stage.ready(request.task) if request.opened else bool(request.held)
        except FAULTS:  # `schedule` meets it too, and fails the task
            return False

    def _accept(self, request: HostedRequest) -> None:
        if not request.accepted and self._spec.name in request.job.route.must_accept:
            self._post(Accepted(request.task.id, request.attempt, self._spec.name, request.heard_seconds))
        request.accepted = True

    def _enqueue(self, request: HostedRequest) -> None:
        """Put an open task in its place, and have the stage look at it again."""
        if request.opened:
            request.task.priority = self._priorities.get(request.attempt, ORDINARY)
            self._tasks.put(request.task, (-request.task.priority, request.turn))

    def _wake(self, request_id: str) -> None:
        if request := self._requests.get(request_id):
            self._enqueue(request)

    # Steps

    def _advance(self) -> bool:
        """Run a step if there is one. False if nothing has happened that could make way for another."""
        steps = self._counts["steps"]
        requests = len(self._requests)
        try:
            batch = list(self._stage.schedule(self._tasks) or ())
        except FAULTS:
            batch = None
        self._tasks.changed.clear()
        if batch is None:
            self._schedule_one_by_one()
        else:
            self._run_batch(batch)
        return self._counts["steps"] > steps or len(self._requests) < requests

    def _schedule_one_by_one(self) -> None:
        """`schedule` or `ready` has raised, and this shows whose fault that is."""
        self._run_batch(self._stage.schedule([]) or ())  # if even that raises, no task is to blame
        for task in list(self._tasks):
            batch: list[Task] = []
            try:
                if task in self._tasks:
                    batch += self._stage.schedule([task]) or ()
            except FAULTS as error:
                task.fail(error)
            self._run_batch(batch)

    def _run_batch(self, scheduled: Sequence[Task]) -> None:
        """Step, and then forward the output of every task that has any, in the batch or not."""
        if batch := [task for task in dict.fromkeys(scheduled) if task in self._tasks]:
            started = time.perf_counter()
            self._step(batch)
            requests = [self._requests[task.id] for task in batch]
            for request in requests:
                request.turn = next(self._turns)
                self._enqueue(request)
            self._record(requests, time.perf_counter() - started)
            self._touched += batch
        while self._touched:
            task = self._touched.popleft()
            holder = self._requests.get(task.id)
            if holder and holder.task is task:
                self._forward(holder)

    def _step(self, batch: Sequence[Task]) -> None:
        """A batch that raises is retried one task at a time."""
        self._counts["steps"] += 1
        self._busy_since = time.monotonic()
        try:
            self._stage.step(batch)
            return
        except FAULTS as error:
            for task in batch:
                task.emitted = []
                task.outcome = error if len(batch) == 1 else None
        if len(batch) > 1:  # outside the handler, whose traceback holds the failed step's memory
            for task in batch:
                self._step([task])

    def _record(self, batch: Sequence[HostedRequest], seconds: float) -> None:
        self._counts |= {"step_seconds": seconds, "batch": len(batch)}
        self._counts["busy_seconds"] += seconds
        ended = time.time()
        for request in batch:
            if request.job.traced:
                if request.queued_at:
                    request.trace("queue", request.queued_at, ended - seconds)
                request.queued_at = 0
                request.trace("step", ended - seconds, ended, len(batch))
        if watched := next((request for request in batch if request.job.watched), None):
            now = self._measure()
            address = watched.job.address(self._spec.name)
            counts = {key: now.get(key, 0) for key in (*_LOAD, "kv_blocks_used", "kv_blocks_total")}
            tokens = now.get("step_tokens", 0)
            stats = StepStats(*address, now["steps"], len(batch), tokens=tokens, seconds=seconds, **counts)
            self._post(Stepped(watched.task.id, watched.attempt, stats))

    # Output

    def _forward(self, request: HostedRequest) -> None:
        """Post what the task has emitted, and end it if it has an outcome."""
        task = request.task
        outcome = task.outcome
        while task.audio_due and request.feeding:
            seconds = task.audio_due - time.monotonic()
            self._post(AudioExpected(task.id, request.attempt, seconds), request.feeding.pop())
        if not task.emitted and outcome is None:
            return
        if isinstance(outcome, BaseException) and not isinstance(outcome, InvalidRequest):
            check_alive(self._context.device)  # if that raises, the stage has died, and the request will resume
        if self._stage.accepts_on_emit and (task.emitted or task.finished):
            self._accept(request)
        try:
            chunks = list(request.take_chunks())
        except FAULTS as error:  # its journal holds something other than integers
            chunks = []
            outcome = error
        for address, message in chunks:
            self._post(message, address)
            if isinstance(message, Chunk):
                self._after_chunk(request, address, message)
        if isinstance(outcome, Outcome):
            self._end(request)
            self._post(Finished(task.id, request.attempt, task.stage, outcome, request.spans, task.warnings))
        elif outcome is not None:
            self._end(request)
            self._post(Failed(task.id, request.attempt, explain(task, outcome)))
            task.outcome = StageError()  # lets go of the traceback, whose frames hold the task and its inputs

    def _after_chunk(self, request: HostedRequest, address: Address, chunk: Chunk) -> None:
        if address.stage != FRONT:
            self._counts["chunks_sent"] += 1
            if chunk.payload and (chunk.source, address.stage) in request.job.taps:
                self._post(Tapped(chunk.request_id, chunk.attempt, f"{chunk.source}->{address.stage}", chunk.payload))
        elif "audio" in chunk.payload:
            while request.awaiting_audio:
                self._post(FirstAudio(chunk.request_id, chunk.attempt), request.awaiting_audio.pop())

    def _end(self, request: HostedRequest, resumes: bool = False) -> None:
        task = request.task
        task.ended = True
        task.resumes = resumes
        del self._requests[task.id]
        self._tasks.discard(task)
        self._preparer.discard(request)
        self._remember_end(task.id, request.attempt)
        if request.opened:
            try:
                self._stage.drop(task)
            except FAULTS:
                log.exception("stage %s failed to drop request %s", task.stage, task.id)

    def _remember_end(self, request_id: str, attempt: int) -> None:
        self._priorities.pop(attempt, None)
        self._ended[request_id] = attempt

    def _post(self, message: Message, address: Address = FRONT_ADDRESS) -> None:
        """It leaves with the next `_flush`."""
        self._outgoing.setdefault(address, []).append(message)

    def _flush(self) -> None:
        """One call per receiver. Statistics come first, so a request that has ended is no longer counted."""
        before = self.stats
        self.stats = self._measure()
        if any(before[key] != self.stats[key] for key in _LOAD):
            self._outgoing.setdefault(FRONT_ADDRESS, [])  # has the front fetch them
        for address, messages in self._outgoing.items():
            self._send(address, messages)
        self._outgoing = {}

    def _measure(self) -> dict[str, Any]:
        try:
            reported = dict(self._stage.stats())
        except FAULTS as error:  # it may have met a broken task's state
            reported = {"stats_error": describe(error)}
        queued = reported.get("queued", 0) + len(self._requests) - len(self._tasks)
        active = len(self._requests) - queued - reported.get("paused", 0)
        return self._counts | reported | {"active": active, "queued": queued}
