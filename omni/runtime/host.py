"""Drives one stage: takes messages, steps, and sends on what the steps made. Both runtimes use it."""

import logging
import os
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from omni.errors import InvalidRequest, OmniError, StageError
from omni.events import StepStats
from omni.gpu import check_fit, gpu_memory
from omni.messages import (
    FRONT,
    Abort,
    Accepted,
    Address,
    Chunk,
    Failed,
    Fed,
    Finished,
    Floor,
    Job,
    Journal,
    JournalPart,
    Message,
    Priorities,
    Stepped,
    Tapped,
    extend_journal,
)
from omni.payload import Payload, join, size, unpack
from omni.protocol import ORDINARY, Stage, StageContext, StageSpec, Task
from omni.runtime.threads import is_crowded
from omni.trace import MAX_SPANS, Span

Send = Callable[[Address, list[Message]], None]  # never blocks, and is done with the messages when it returns
OnCrash = Callable[["Host", str], object]

PREPARE_THREADS = 8  # enough that a few long files do not hold up a short one
REMEMBERED_ENDS = 16_384  # a late chunk trails its request's end by one upstream step, far fewer than this

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Entry:
    task: Task
    attempt: int
    job: Job
    expected: dict[str, int]  # source -> its next offset; a source leaves when it ends
    sent: dict[str, int] = field(default_factory=dict)  # target -> its next offset
    gathered: list[Payload] = field(default_factory=list)  # input held for `prepare`
    preparing: Future[Payload] | None = None
    opened: bool = False
    journal: Journal = field(default_factory=dict)  # of the stages upstream
    journal_sent: dict[tuple[str, tuple[str, int]], int] = field(default_factory=dict)  # by target and journal

    arrived: float = 0  # until its first step; then 0
    spans: list[Span] = field(default_factory=list)  # by the wall clock

    def note(self, kind: str, start: float, end: float, size: int = 0) -> None:
        if self.job.traced and len(self.spans) < MAX_SPANS:
            self.spans.append(Span(self.task.stage, kind, start, max(start, end), size))

    def journal_news(self, target: str) -> tuple[JournalPart, ...]:
        own = {(self.task.stage, lane): values for lane, values in self.task.journal.items()}
        news = []
        for key, values in (self.journal | own).items():
            if (start := self.journal_sent.get((target, key), 0)) < len(values):
                news.append((key, start, values[start:]))
                self.journal_sent[target, key] = len(values)
        return tuple(news)


class Host:
    """The constructor returns once the stage has loaded. All state belongs to the step thread."""

    def __init__(self, spec: StageSpec, context: StageContext, send: Send, on_crash: OnCrash) -> None:
        self._spec = spec
        self._send = send
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._entries: dict[str, _Entry] = {}  # least recently stepped first
        self._ended: OrderedDict[str, int] = OrderedDict()  # request id -> the last attempt that ended here
        self._outgoing: dict[Address, list[Message]] = {}
        self._counts = {"steps": 0, "busy_seconds": 0.0, "step_seconds": 0.0, "batch": 0}
        self._counts |= {"chunks_received": 0, "chunks_sent": 0}
        self._fixed = {"pid": os.getpid(), "gpu_share": context.gpu_share, "kv_blocks_used": 0, "paused": 0}
        self._handoffs = {"handoff_bytes": 0, "handoff_seconds": 0.0}  # of chunks from other stages, up to `deliver`
        self._step_timeout = context.config.step_timeout
        self._floor = -1
        self._priorities: dict[int, int] = {}
        self._preparing_since: dict[int, float] = {}  # by thread
        self._busy_since: float | None = None
        self._running = True
        self._pool = ThreadPoolExecutor(PREPARE_THREADS, f"{spec.name}-prepare")
        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(context, loaded, on_crash), name=spec.name, daemon=True)
        self._thread.start()
        try:
            loaded.result()
        except BaseException:  # Ctrl-C too
            self.stop(0)
            raise

    def deliver(self, messages: Sequence[Message]) -> None:
        if chunks := [message for message in messages if isinstance(message, Chunk) and message.source != FRONT]:
            self._handoffs["handoff_bytes"] += sum(size(chunk.payload) for chunk in chunks)
            self._handoffs["handoff_seconds"] += max(0, time.time() - chunks[0].sent_at)
        self._inbox.put(partial(self._receive_all, messages, time.time()))

    def hang(self) -> str | None:
        """Why the stage counts as hung, if it does."""
        starts = filter(None, [self._busy_since, *self._preparing_since.copy().values()])
        if any(time.monotonic() - since > self._step_timeout for since in starts):
            return f"a step took over {self._step_timeout:g} s; if it may, raise {self._spec.name}.step_timeout"
        return None

    def stop(self, timeout: float) -> None:
        self._running = False
        self._inbox.put(lambda: None)
        self._pool.shutdown(wait=False, cancel_futures=True)
        if timeout:
            self._thread.join(timeout)

    def _run(self, context: StageContext, loaded: Future[None], on_crash: OnCrash) -> None:
        try:
            if context.device.startswith("cuda"):  # before `load`, which may download
                check_fit(self._spec, context.gpu_share, gpu_memory()[context.gpu_index])
            # Loaded here because OpenMP keeps a pool for each thread that uses it, and slows down with two.
            self._stage = self._spec.load(replace(context, size=self._spec.size))
            self._crowded = is_crowded(context)
            self._prepares = type(self._stage).prepare is not Stage.prepare
            self.stats = self._measure()
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        try:
            idle = True
            while self._running:
                self._busy_since = None
                first = self._inbox.get() if idle else lambda: None
                self._busy_since = time.monotonic()
                first()
                for _ in range(self._inbox.qsize()):
                    self._inbox.get()()
                self._flush()  # an acceptance must not wait for the step
                batch = self._stage.schedule(self._open_tasks())
                idle = not batch
                if batch:
                    started = time.perf_counter()
                    self._step(batch)
                    self._record(batch, time.perf_counter() - started)
                for entry in list(self._entries.values()):
                    self._forward(entry)
                self._flush()
            for entry in list(self._entries.values()):
                self._end(entry)
        except BaseException as error:  # `schedule` or `stats` raised: no one request is to blame
            log.exception("stage %s crashed", self._spec.name)
            on_crash(self, f"{type(error).__name__}: {error}")

    def _open_tasks(self) -> list[Task]:
        opened = [entry for entry in self._entries.values() if entry.opened]
        for entry in opened:
            entry.task.priority = self._priorities.get(entry.attempt, ORDINARY)
        return sorted((entry.task for entry in opened), key=lambda task: -task.priority)

    def _receive_all(self, messages: Sequence[Message], arrived: float) -> None:
        for message in messages:
            if isinstance(message, Priorities):
                self._priorities = message.by_attempt
                continue
            if isinstance(message, Floor):
                self._floor = message.attempt
                for old in [each for each in self._entries.values() if each.attempt <= self._floor]:
                    self._end(old)
            entry = self._entries.get(message.request_id)
            if message.attempt <= max(self._floor, self._ended.get(message.request_id, -1)):
                continue  # late
            if entry and message.attempt < entry.attempt:
                continue  # stale
            if entry and (message.attempt > entry.attempt or isinstance(message, Abort)):
                self._end(entry)
            if isinstance(message, Chunk):
                self._receive(message, arrived)
            else:
                self._remember_end(message.request_id, message.attempt)

    def _receive(self, chunk: Chunk, arrived: float) -> None:
        entry = self._entries.get(chunk.request_id)
        if entry is None:
            if chunk.job is None:
                return
            entry = self._entries[chunk.request_id] = self._new_entry(chunk, chunk.job)
            entry.arrived = arrived
        expected = entry.expected.get(chunk.source)
        if expected is None or chunk.offset < expected:
            return  # a repeat
        self._counts["chunks_received"] += 1
        if entry.job.traced:
            entry.note("handoff", chunk.sent_at, arrived, size(chunk.payload))
        with self._isolated(entry):
            if chunk.offset > expected:
                raise RuntimeError(f"chunk {expected} of its input was lost")
            entry.expected[chunk.source] += 1
            if chunk.end:
                del entry.expected[chunk.source]
                if chunk.source != FRONT:
                    self._tell(Fed(chunk.request_id, chunk.attempt, chunk.source, self._spec.name))
            extend_journal(entry.journal, chunk.journal)
            payload = unpack(chunk.payload)
            for port, value in payload.items():
                self._spec.inputs[port].check(port, value)
            if not self._prepares:
                self._feed(entry, payload)
                return
            entry.gathered.append(payload)
            if not entry.expected:
                entry.preparing = self._pool.submit(self._prepare, entry, join(entry.gathered))
                entry.preparing.add_done_callback(lambda _: self._inbox.put(partial(self._prepared, entry)))
                entry.gathered = []

    def _new_entry(self, chunk: Chunk, job: Job) -> _Entry:
        name, outputs = self._spec.name, self._spec.outputs
        sampling = dict(job.sampling.get(name, {}))
        seed = sampling.pop("seed", None)
        wanted = frozenset().union(*job.route.targets(name).values())
        task = Task(chunk.request_id, name, job.seed if seed is None else seed, job.voice, sampling, wanted, outputs)
        task.crowded, task.feeds = self._crowded, bool(job.route.targets(name).keys() - {FRONT})
        task.replay = {lane: values for (stage, lane), values in job.replay.items() if stage == name}
        return _Entry(task, chunk.attempt, job, dict.fromkeys(job.route.sources(name), 0))

    def _prepare(self, entry: _Entry, inputs: Payload) -> Payload:
        started = time.time()
        self._preparing_since[threading.get_ident()] = time.monotonic()
        try:
            prepared = self._stage.prepare(entry.task, inputs)
        finally:
            del self._preparing_since[threading.get_ident()]
        entry.note("queue", entry.arrived, started)
        entry.arrived = time.time()
        entry.note("prepare", started, entry.arrived)
        return prepared

    def _prepared(self, entry: _Entry) -> None:
        future, entry.preparing = entry.preparing, None
        if future is not None and self._entries.get(entry.task.id) is entry:
            with self._isolated(entry):
                self._feed(entry, future.result())

    def _feed(self, entry: _Entry, payload: Payload) -> None:
        first = not entry.opened
        if first:
            self._stage.open(entry.task)
            entry.opened = True
        entry.task.input_ended = not entry.expected
        if payload:
            self._stage.receive(entry.task, payload)
        if first and self._spec.name in entry.job.route.gates:
            self._tell(Accepted(entry.task.id, entry.attempt, self._spec.name))

    @contextmanager
    def _isolated(self, entry: _Entry) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            entry.task.fail(error)
        self._forward(entry)

    def _step(self, batch: Sequence[Task]) -> None:
        self._counts["steps"] += 1
        self._busy_since, failed = time.monotonic(), False
        try:
            self._stage.step(batch)
        except (Exception, SystemExit) as error:
            for task in batch:
                task.emitted, task.outcome = [], error if len(batch) == 1 else None
            failed = True
        # Outside the handler, whose traceback holds the failed step's memory.
        for task in batch if failed and len(batch) > 1 else ():
            self._step([task])
        for task in batch:
            self._entries[task.id] = self._entries.pop(task.id)

    def _record(self, batch: Sequence[Task], seconds: float) -> None:
        self._counts |= {"step_seconds": seconds, "batch": len(batch)}
        self._counts["busy_seconds"] += seconds
        entries, ended = [self._entries[task.id] for task in batch], time.time()
        for traced in (each for each in entries if each.job.traced):
            if traced.arrived:
                traced.note("queue", traced.arrived, ended - seconds)
            traced.arrived = 0
            traced.note("step", ended - seconds, ended, len(batch))
        if entry := next((each for each in entries if each.job.watched), None):
            name, now = self._spec.name, self._measure()
            counts = {
                key: now.get(key, 0) for key in ("active", "queued", "paused", "kv_blocks_used", "kv_blocks_total")
            }
            replica, tokens = entry.job.replicas[name], now.get("step_tokens", 0)
            stats = StepStats(name, replica, now["steps"], len(batch), tokens=tokens, seconds=seconds, **counts)
            self._tell(Stepped(entry.task.id, entry.attempt, stats))

    def _forward(self, entry: _Entry) -> None:
        """Queue what the task has emitted, and end it if it has an outcome."""
        task, name, outcome = entry.task, self._spec.name, entry.task.outcome
        if not task.emitted and outcome is None:
            return
        for target, ports in entry.job.route.targets(name).items():
            payloads = [{port: value for port, value in sent.items() if port in ports} for sent in task.emitted]
            pieces = [(payload, False) for payload in payloads if payload]
            if isinstance(outcome, dict) and target != FRONT:
                pieces.append(({}, True))
            for payload, end in pieces:
                offset = entry.sent.get(target, 0)
                entry.sent[target] = offset + 1
                job = entry.job if offset == 0 and target != FRONT else None
                address = Address(target, entry.job.replicas.get(target, 0))
                news = entry.journal_news(target)
                self._tell(Chunk(task.id, entry.attempt, name, offset, payload, end, job, news, time.time()), address)
                self._counts["chunks_sent"] += target != FRONT
                if payload and (name, target) in entry.job.taps:
                    self._tell(Tapped(task.id, entry.attempt, f"{name}->{target}", payload))
        task.emitted = []
        if outcome is not None:
            self._end(entry)
            if isinstance(outcome, dict):
                self._tell(Finished(task.id, entry.attempt, name, outcome | {"spans": entry.spans}))
            else:
                self._tell(Failed(task.id, entry.attempt, self._explain(task, outcome)))

    def _explain(self, task: Task, error: BaseException) -> OmniError:
        """An error that any process can unpickle, whatever the stage raised."""
        if isinstance(error, InvalidRequest):
            return InvalidRequest(str(error), error.param, error.code)
        log.error("stage %s failed on request %s", task.stage, task.id, exc_info=error)
        return StageError(f"stage {task.stage} failed on request {task.id}: {type(error).__name__}: {error}")

    def _end(self, entry: _Entry) -> None:
        del self._entries[entry.task.id]
        self._remember_end(entry.task.id, entry.attempt)
        if entry.preparing:
            entry.preparing.cancel()
        if entry.opened:
            try:
                self._stage.drop(entry.task)
            except Exception:
                log.exception("stage %s failed to drop request %s", self._spec.name, entry.task.id)

    def _remember_end(self, request_id: str, attempt: int) -> None:
        self._ended[request_id] = attempt
        self._ended.move_to_end(request_id)
        if len(self._ended) > REMEMBERED_ENDS:
            self._ended.popitem(last=False)

    def _tell(self, message: Message, address: Address | None = None) -> None:
        self._outgoing.setdefault(address or Address(FRONT), []).append(message)

    def _flush(self) -> None:
        """One call per receiver. Statistics come first, so a request that has ended is no longer counted."""
        before, self.stats = self.stats, self._measure()
        if any(before[key] != self.stats[key] for key in ("active", "queued", "paused")):
            self._outgoing.setdefault(Address(FRONT), [])  # has the front fetch them
        outgoing, self._outgoing = self._outgoing, {}
        for address, messages in outgoing.items():
            self._send(address, messages)

    def _measure(self) -> dict[str, Any]:
        own = self._stage.stats()
        queued = own.get("queued", 0) + sum(not entry.opened for entry in self._entries.values())
        active = len(self._entries) - queued - own.get("paused", 0)
        return self._fixed | self._counts | self._handoffs | own | {"active": active, "queued": queued}
