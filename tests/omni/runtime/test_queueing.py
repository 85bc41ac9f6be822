"""Those who wait cost nothing. Work is counted in lines of Python run, so a scan shows wherever it is."""

import contextlib
import queue
import sys
import threading
import time
import types
from collections.abc import Sequence

import pytest

import omni
from omni.config import Limits, StageConfig
from omni.engine.text.chat import ChatThinker
from omni.graph import queues
from omni.graph.protocol import Outcome
from omni.graph.queues import TaskQueue
from omni.graph.route import FRONT, find_route
from omni.runtime.front import router as router_module
from omni.runtime.front.admission import admit
from omni.runtime.front.router import Router
from omni.runtime.messages import Abort, Accepted, Address, Chunk, Failed, Finished, Job, Priorities
from omni.runtime.worker.host import Host
from omni.types.request import as_request
from stages.qwen.codec import CodecState, QwenCodec
from tests import toys
from tests.omni.engine import checkpoints
from tests.support import eventually

THINKER = Address("thinker")


class Lines:
    """Of the thread that calls `start`."""

    count = 0

    def start(self):
        sys.settrace(self._trace)

    def stop(self):
        sys.settrace(None)

    def _trace(self, frame, event, _):
        self.count += 1
        return self._trace


@contextlib.contextmanager
def hosted(load, **settings):
    """Yields the host, a maker of chunks, and what the host sends."""
    spec = omni.StageSpec(name="s", load=load, inputs={"x": omni.Port("any")}, outputs={"y": omni.Port("any")})
    job = Job(0, None, {}, find_route(omni.Graph([spec]), ["x"]), {"s": 0})
    sent = queue.SimpleQueue()

    def chunk(number, x=None, offset=0, end=False):
        return Chunk(str(number), number, FRONT, offset, {} if x is None else {"x": x}, end, None if offset else job)

    context = omni.StageContext("s", StageConfig(**settings), 1, 0)
    host = Host(spec, context, lambda _, messages: [sent.put(each) for each in messages], print)
    try:
        yield host, chunk, sent
    finally:
        host.stop(5)


def until(sent, kind):
    while not isinstance(message := sent.get(timeout=5), kind):
        pass
    return message


def work_between_steps(stage, inputs, **settings):
    """Lines that the host's thread runs from its 5th step to its 25th, those within the steps left out."""
    lines = Lines()
    done = threading.Event()

    class Counted(stage):
        steps = 0

        def step(self, batch):
            lines.stop()
            super().step(batch)
            self.steps += 1
            if self.steps == 25:
                done.set()
            elif 5 <= self.steps < 25:
                lines.start()

    with hosted(Counted, **settings) as (host, chunk, _):
        host.deliver([chunk(number, x) for number, x in enumerate(inputs)])
        assert done.wait(60)
    return lines.count


@pytest.fixture
def no_polls(monkeypatch):
    """Which go by the clock."""
    monkeypatch.setattr(queues, "POLL_SECONDS", 1e6)


class Endless(omni.Stage):
    def step(self, batch):
        batch[0].emit(y=1)


class OwnReady(Endless):
    def ready(self, task):
        return bool(task.inbox)


class Voice(QwenCodec, Endless):
    step = Endless.step
    device = "cpu"

    def open(self, task):
        task.state = CodecState([1])

    def receive(self, task, payload):
        task.state.frames.append([0])

    def shape(self, task):
        return len(task.state.frames) or None


@pytest.mark.parametrize("stage", [Endless, OwnReady, Voice])
@pytest.mark.parametrize("others", [None, 1], ids=["input", "slot"])
def test_a_step_costs_the_same_however_many_wait_for(no_polls, stage, others):
    few, many = (work_between_steps(stage, [1] + [others] * count) for count in (100, 1000))
    assert many < 1.2 * few


def test_a_step_costs_the_same_however_many_are_being_prepared():
    def work(count):
        gate = threading.Event()

        class Slow(Endless):
            def prepare(self, task, inputs):
                gate.wait(60 * (task.id != "0"))
                return inputs

        lines = Lines()

        class Counted(Slow):
            steps = 0

            def step(self, batch):
                self.steps += 1
                lines.start() if self.steps < 20 else (lines.stop(), gate.set())

        with hosted(Counted) as (host, chunk, _):
            host.deliver([chunk(number, 1, end=True) for number in range(count)])
            assert gate.wait(60)
        return lines.count

    assert work(1000) < 1.2 * work(100)


@pytest.mark.parametrize("policy", ["guaranteed_no_evict", "max_utilization"])
@pytest.mark.parametrize("cache_mb", [0.25, 128], ids=["blocks", "slot"])
def test_a_thinkers_step_costs_the_same_however_many_wait_for(tmp_path, policy, cache_mb):
    folder = checkpoints.build("qwen3", tmp_path)

    class Thinker(ChatThinker):
        prepare = omni.Stage.prepare

        def __init__(self, context):
            super().__init__(context, folder)

        def open(self, task):
            task.sampling = {"min_tokens": 28, "max_tokens": 28}
            self.begin(task, [5], {})
            super().open(task)

        def release(self, *_):
            pass

    settings = {"kv_cache_mb": cache_mb, "scheduler_policy": policy, "max_batch": 2}
    few, many = (work_between_steps(Thinker, [1] * count, **settings) for count in (100, 1000))
    assert many < 1.2 * few


def test_an_own_schedule_gets_all_tasks_by_priority_and_then_longest_waiting_first():
    seen = queue.SimpleQueue()

    class Own(omni.Stage):
        def schedule(self, tasks):
            assert isinstance(tasks, Sequence)
            assert list(reversed(tasks)) == tasks[::-1]
            seen.put([(int(task.id), task.priority) for task in tasks])
            return super().schedule(tasks)

        def step(self, batch):
            batch[0].inbox.clear()

    with hosted(Own) as (host, chunk, _):
        host.deliver([Priorities("", 0, {("0", 0): -1, ("3", 3): 2}), chunk(0), chunk(1, 1), chunk(2), chunk(3)])
        assert seen.get(timeout=5) == [(3, 2), (1, 0), (2, 0), (0, -1)]
        assert seen.get(timeout=5) == [(3, 2), (2, 0), (1, 0), (0, -1)]
        host.deliver([Priorities("", 0, {("0", 0): 0, ("3", 3): 0})])
        eventually(lambda: seen.get(timeout=5) == [(0, 0), (2, 0), (3, 0), (1, 0)])


def test_a_task_outside_the_batch_may_emit_finish_and_fail():
    class Meddler(omni.Stage):
        def schedule(self, tasks):
            self.others = [task for task in tasks if not task.inbox]
            if len(tasks) == 1:
                tasks[0].fail(omni.InvalidRequest("alone"))
                return []
            return super().schedule(tasks)

        def step(self, batch):
            for task in self.others:
                task.emit(y=7)
                task.finish()

    with hosted(Meddler) as (host, chunk, sent):
        host.deliver([chunk(0), chunk(1, 1)])
        assert [until(sent, kind).request_id for kind in (Chunk, Finished, Failed)] == ["0", "0", "1"]


@pytest.mark.parametrize("count", [2, 200])
def test_ready_may_depend_on_outside_state(count):
    asked = set()
    allowed = set()

    class Gated(omni.Stage):
        def ready(self, task):
            asked.add(task.id)
            return task.id in allowed

        def step(self, batch):
            batch[0].finish()

    with hosted(Gated) as (host, chunk, sent):
        host.deliver([chunk(number, 1) for number in range(count)])
        eventually(lambda: len(asked) == count)
        allowed.add("1")
        assert until(sent, Finished).request_id == "1"


class Front:
    """A router, with no sweep, on a runtime that only records."""

    addresses = (THINKER, Address("talker"), Address("codec"))

    def __init__(self):
        self.sent = []
        self.on_send = lambda message: None
        self.router = Router(self, Limits(max_requests=4096), ())
        self.router.supervisor.started()
        self.router.started = True

    def send(self, address, messages):
        for message in messages:
            self.on_send(message)
            self.sent.append((address, message))

    def submit(self, number, live=True):
        request = as_request("1", live=live)
        active = self.router.submit(str(number), *admit(request, toys.graph, omni.Config()), request)
        return omni.Stream._of(active, self.router)

    def finish(self, number):
        self.router.receive([Accepted(str(number), number, "thinker")])
        self.router.receive([Finished(str(number), number, at.stage, Outcome()) for at in self.addresses])


@pytest.fixture
def front(monkeypatch):
    monkeypatch.setattr(router_module, "SWEEP_SECONDS", 1e6)
    with contextlib.ExitStack() as stack:

        def make():
            made = Front()
            stack.callback(made.router.close)
            return made

        yield make


@pytest.mark.parametrize("stage_is_up", [True, False])
def test_a_submit_and_a_finish_cost_the_same_among_many(front, stage_is_up, monkeypatch):
    still = types.SimpleNamespace(monotonic=lambda: 1000.0, time=time.time)  # or a slow run would have turns to give
    for module in ("router", "active"):
        monkeypatch.setattr(f"omni.runtime.front.{module}.time", still)

    def work(count):
        made = front()
        submits = Lines()
        ends = Lines()
        made.router.supervisor.replicas[THINKER].state = "ready" if stage_is_up else "starting"
        submits.start()
        streams = [made.submit(number, live=number % 2 == 0) for number in range(count)]
        ends.start()
        for number in range(count):
            made.finish(number) if stage_is_up else streams[number].close()
        ends.stop()
        assert made.router.running == 0
        assert not +made.router._load
        ranks = sum(len(message.changes) for _, message in made.sent if isinstance(message, Priorities))
        return submits.count / count, ends.count / count, ranks / count

    assert all(many <= 1.5 * few for few, many in zip(work(100), work(1000), strict=True))


def test_in_a_burst_each_request_has_its_priority_ahead_of_its_chunks(front, monkeypatch):
    made = front()
    table = {}
    monkeypatch.setattr(time, "monotonic", lambda: 1.0)  # or the whole replies would have their turn
    streams = [made.submit(number, live=number % 2 == 0) for number in range(200)]
    for message in (message for address, message in made.sent if address == THINKER):
        if isinstance(message, Priorities):
            table |= {attempt: priority for (_, attempt), priority in message.changes.items()}
        elif message.attempt > 5:
            assert table[message.attempt] == (-1 if message.attempt % 2 else 2)
    assert len(table) == len(streams)


def test_a_slow_send_holds_up_nobody_and_the_abort_follows_the_chunk(front):
    made = front()
    sending = threading.Event()
    go = threading.Event()
    streams = []
    made.on_send = lambda message: (sending.set(), go.wait(5))
    slow = threading.Thread(target=lambda: streams.append(made.submit(0)))
    slow.start()
    assert sending.wait(5)
    assert made.router.cancel("0")
    streams.append(made.submit(1))
    assert not made.sent
    go.set()
    slow.join()
    order = [(type(message), message.request_id) for address, message in made.sent if address == THINKER]
    assert order == [(Chunk, "0"), (Abort, "0"), (Chunk, "1")]


def test_input_that_cannot_be_sent_fails_its_own_request(front):
    made = front()
    made.on_send = lambda message: 1 / (message.request_id != "0" or not isinstance(message, Chunk))
    bad = made.submit(0)
    good = made.submit(1)
    with pytest.raises(omni.StageError, match="could not be sent to stage thinker"):
        list(bad)
    made.finish(1)
    assert isinstance(list(good)[-1], omni.Done)


def test_a_task_that_waits_for_another_is_ready_as_soon_as_that_one_is_gone():
    class OneAtATime(omni.Stage):
        owner = 0

        def ready(self, task):
            return int(task.id) == self.owner

    stage = OneAtATime(None)
    tasks = TaskQueue()
    for number in range(100):
        tasks.put(omni.Task(str(number), "s", 0, None, {}, frozenset(), {}), (-number,))
    for stage.owner in range(100):
        (task,) = stage.schedule(tasks)
        tasks.discard(task)
    assert not tasks
