import asyncio
import contextlib
import gc
import queue
import threading
import time
import weakref

import numpy as np
import pytest
import torch

import omni
from omni.config import Limits, StageConfig
from omni.graph.route import FRONT, find_route
from omni.media import VideoSource
from omni.runtime.messages import Abort, Address, Chunk, Failed, Finished, Job
from omni.runtime.worker import preparer
from omni.runtime.worker.host import Host
from tests.support import eventually


@omni.stage(inputs={"x": "any"}, outputs={"y": "any"})
class Inverse(omni.Stage):
    max_batch = 8

    def step(self, batch):
        for task in batch:
            if task.inbox:
                task.emit(y=1 / task.inbox[0]["x"])
        for task in batch:
            task.inbox.popleft() if task.inbox else task.finish()


JOB = Job(0, None, {}, find_route(omni.Graph([Inverse]), ["x"]), {"inverse": 0})


def chunk(request_id, x, offset=0, attempt=1, end=False):
    return Chunk(request_id, attempt, FRONT, offset, {"x": x}, end, None if offset else JOB)


@pytest.fixture
def run():
    """Deliver messages in one call, and return the calls that the host makes until `ends` requests have ended."""
    sent = queue.SimpleQueue()
    host = Host(Inverse, omni.StageContext("inverse", StageConfig(), 1, 0), lambda *call: sent.put(call), print)

    def run(messages, ends=1):
        host.deliver(messages)
        calls = []
        while sum(isinstance(message, Finished | Failed) for call in calls for message in call) < ends:
            address, call = sent.get(timeout=10)
            assert address == Address(FRONT)
            calls.append(call)
        assert host.stats["active"] == 0
        return calls

    yield run
    host.stop(5)


def values(calls):
    return [(m.request_id, m.attempt, m.payload["y"]) for call in calls for m in call if isinstance(m, Chunk)]


def test_repeated_stale_and_late_chunks_are_dropped(run):
    messages = [
        chunk("a", 8, attempt=0),
        chunk("a", 1),
        chunk("a", 1),
        chunk("a", 8, 1, attempt=0),
        chunk("a", 2, 1, end=True),
    ]
    assert values(run(messages)) == [("a", 1, 1), ("a", 1, 0.5)]
    assert values(run([chunk("a", 4), Abort("b", 1), chunk("b", 4), chunk("c", 1, end=True)])) == [("c", 1, 1)]


def test_a_lost_chunk_fails_the_request(run):
    assert "chunk 1 of its input was lost" in str(run([chunk("a", 1), chunk("a", 1, 2)])[-1][-1].error)


def test_a_step_leaves_in_one_call(run):
    calls = run([chunk(name, 1, end=True) for name in "abc"], ends=3)
    assert [len(values([call])) for call in calls if values([call])] == [3]


def test_a_failed_batch_is_retried_one_request_at_a_time(run):
    calls = run([chunk("a", 1, end=True), chunk("b", 0, end=True), chunk("c", 2, end=True)], ends=3)
    assert values(calls) == [("a", 1, 1), ("c", 1, 0.5)]
    assert [m.request_id for call in calls for m in call if isinstance(m, Failed)] == ["b"]


def test_a_slow_prepare_holds_up_no_other_request_and_its_refusal_comes_on_entry():
    gate = threading.Event()

    @omni.stage(inputs={"x": "any"}, outputs={"y": "any"})
    class Picky(omni.Stage):
        def prepare(self, task, inputs):
            if inputs["x"] < 0 and gate.wait(20):
                raise omni.InvalidRequest("x is negative")
            return inputs

        def step(self, batch):
            batch[0].emit(y=batch[0].inbox[0]["x"])
            batch[0].finish()

    with omni.Pipeline(omni.Graph([Picky]), runtime="local") as pipeline:
        slow = pipeline.stream(inputs={"x": -1})
        assert pipeline.generate(inputs={"x": 1}).outputs == {"y": 1}
        gate.set()
        with pytest.raises(omni.InvalidRequest, match="negative"):
            slow.__enter__()


def test_a_stage_whose_loop_breaks_with_no_task_is_dead(runtime):
    @omni.stage(inputs={"x": "any"}, outputs={"y": "any"})
    class Muddled(omni.Stage):
        broken = False

        def schedule(self, tasks):
            self.broken |= bool(tasks)
            if self.broken:
                raise KeyError("oops")

    with omni.Pipeline(omni.Graph([Muddled]), runtime=runtime, overrides={"limits.max_restarts": 0}) as pipeline:
        with pytest.raises(omni.StageDied, match="oops"):
            pipeline.generate(inputs={"x": 1})
        eventually(lambda: not pipeline.healthy)


class Unprintable(Exception):
    def __str__(self):
        raise ValueError


@pytest.mark.parametrize("error", [KeyError, SystemExit, asyncio.CancelledError, Unprintable])
@pytest.mark.parametrize("method", ["prepare", "open", "receive", "ready", "schedule", "step", "drop", "stats"])
def test_no_exception_from_one_task_ends_the_stage(method, error):
    gate = threading.Event()
    bad = set()

    def trip(name, *tasks):
        if name == method and any(task.id == "bad" for task in tasks):
            raise error

    @omni.stage(inputs={"x": "any"}, outputs={"y": "any"})
    class Touchy(omni.Stage):
        max_batch = 8

        def prepare(self, task, inputs):
            return trip("prepare", task) or inputs

        def open(self, task):
            bad.add(task)
            trip("open", task)

        def receive(self, task, payload):
            trip("receive", task) or super().receive(task, payload)

        def ready(self, task):
            return trip("ready", task) or task.id == "bad" or gate.is_set()

        def schedule(self, tasks):
            return trip("schedule", *tasks) or super().schedule(tasks)

        def step(self, batch):
            trip("step", *batch)
            for task in batch:
                task.emit(y=task.inbox[0]["x"])
                task.finish()

        def drop(self, task):
            trip("drop", task)

        def stats(self):
            return trip("stats", *bad) or {}

    with omni.Pipeline(omni.Graph([Touchy]), runtime="local") as pipeline:
        mate = pipeline.stream(inputs={"x": 1}).__enter__()
        with (
            contextlib.nullcontext()
            if method in ("drop", "stats")
            else pytest.raises(omni.StageError, match=error.__name__)
        ):
            pipeline.generate(inputs={"x": 2}, id="bad")
        gate.set()
        assert next(mate).value == 1
        assert (pipeline.stats()["resumes"], pipeline.stats()["stages"][0]["error"]) == (0, None)


@pytest.mark.parametrize(
    "spoil", [lambda task: task.journal[0].append(print), lambda task: task.finish(choices=[print])]
)
def test_nor_does_what_cannot_be_sent(spoil):
    @omni.stage(inputs={"x": "any"}, outputs={"y": "any"})
    def odd(x, task):
        return x or spoil(task) or 0

    with omni.Pipeline(omni.Graph([odd]), runtime="local") as pipeline:
        with pytest.raises(omni.StageError, match="TypeError"):
            pipeline.generate(inputs={"x": 0})
        assert pipeline.generate(inputs={"x": 1}).outputs == {"y": 1}
        assert not pipeline.stats()["resumes"]


def preparing(work, **overrides):
    @omni.stage(inputs={"x": "any"}, outputs={"y": "any"})
    class Slow(omni.Stage):
        def prepare(self, task, inputs):
            inputs["x"] or work(task)
            return inputs

        def step(self, batch):
            batch[0].emit(y=batch[0].inbox[0]["x"])
            batch[0].finish()

    return omni.Pipeline(omni.Graph([Slow]), runtime="local", overrides=overrides)


def test_slow_prepares_fail_alone_and_leave_their_places_to_others():
    gate = threading.Event()
    with preparing(lambda task: gate.wait(60), slow={"step_timeout": 0.3}) as pipeline:
        for stream in [pipeline.stream(inputs={"x": 0}) for _ in range(preparer.AT_ONCE + 1)]:
            with pytest.raises(omni.StageError, match=r"preparing its input took over 0\.3 s.*slow\.step_timeout"):
                list(stream)
        assert pipeline.generate(inputs={"x": 1}).outputs == {"y": 1}
        assert pipeline.stats()["stages"][0]["error"] is None
    gate.set()


def test_more_abandoned_prepares_than_threads_only_make_the_next_wait():
    gate = threading.Event()
    with preparing(lambda task: gate.wait(60)) as pipeline:
        for _ in range(preparer.THREADS + 2):
            with contextlib.closing(pipeline.stream(inputs={"x": 0})):
                eventually(lambda: pipeline.stats()["stages"][0]["queued"])
            eventually(lambda: not pipeline.stats()["stages"][0]["queued"])
        time.sleep(0.5)
        gate.set()
        assert pipeline.generate(inputs={"x": 1}).outputs == {"y": 1}
        assert not pipeline.stats()["stages"][0]["restarts"]


def test_a_refused_request_is_freed_without_the_collector():
    tasks = weakref.WeakSet()

    def refuse(task):
        tasks.add(task)
        raise omni.InvalidRequest("no")

    with preparing(refuse) as pipeline, contextlib.ExitStack() as undo:
        gc.disable()
        undo.callback(gc.enable)
        with pytest.raises(omni.InvalidRequest):
            pipeline.generate(inputs={"x": 0})
        eventually(lambda: not tasks, 5)


def test_decoding_stops_when_its_request_ends():
    video = VideoSource({"pixels": np.zeros((1, 2, 2, 3), np.uint8), "fps": 1}, Limits(), "it")
    stopped = queue.SimpleQueue()

    def decode(task):
        try:
            for _ in video.frames([0] * 3000):
                time.sleep(0.01)
        except omni.Cancelled:
            stopped.put(task.ended)

    with preparing(decode) as pipeline:
        with pytest.raises(omni.RequestTimeout):
            pipeline.generate(inputs={"x": 0}, timeout=0.1)
        assert stopped.get(timeout=20)


def test_neither_odd_audio_nor_a_failing_clean_up_kills_a_stage():
    @omni.stage(inputs={"x": "any"}, outputs={"audio": "audio"})
    def careless(x):
        try:
            while True:
                yield {"samples": torch.ones(2, requires_grad=True) * x, "sample_rate": 8000}
        finally:
            raise OSError("clean-up")

    with omni.Pipeline(omni.Graph([careless]), runtime="local") as pipeline:
        for x in (1, 2):
            with pipeline.stream(inputs={"x": x}) as events:
                assert next(events).samples.tolist() == [x, x]
