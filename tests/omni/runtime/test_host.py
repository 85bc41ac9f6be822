import queue
import threading

import pytest
import torch

import omni
from omni.config import StageConfig
from omni.graph.route import FRONT
from omni.runtime.messages import Abort, Address, Chunk, Failed, Finished, Job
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


JOB = Job(0, None, {}, omni.Graph([Inverse]).route(["x"]), {"inverse": 0})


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


def test_a_stage_whose_loop_breaks_is_dead(runtime):
    @omni.stage(inputs={"x": "any"}, outputs={"y": "any"})
    class Muddled(omni.Stage):
        def ready(self, task):
            raise KeyError("oops")

    with omni.Pipeline(omni.Graph([Muddled]), runtime=runtime, overrides={"limits.max_restarts": 0}) as pipeline:
        with pytest.raises(omni.StageDied, match="oops"):
            pipeline.generate(inputs={"x": 1})
        eventually(lambda: not pipeline.healthy)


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
