import contextlib
import itertools
import operator
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import omni
from omni.config import StageConfig
from omni.engine.text.chat import ChatThinker
from omni.models import threads
from omni.runtime.front import pacing
from omni.runtime.front.active import RoutedRequest
from omni.runtime.front.admission import admit
from omni.runtime.front.open_input import OpenInput
from omni.runtime.front.pacing import Pacer
from omni.runtime.messages import Address
from omni.types.request import as_request
from tests import toys
from tests.omni.engine import checkpoints
from tests.support import eventually

THINKER = Address("thinker")


def active(attempt, in_hand=None, live=True, modalities=None, timeout=900):
    """As it stands at the time 0."""
    job, inputs = admit(as_request("1", modalities=modalities), toys.graph, omni.Config())
    made = RoutedRequest(str(attempt), timeout, False, OpenInput({}, 1), job, inputs, live)
    made.start(attempt, dict.fromkeys(job.route.stages, 0), False)
    made.started = -1
    made.events.player.dry_at = in_hand
    made.last_message_at = 1000
    return made


def ranked(pacer, requests, now):
    """The priorities that change, by replica and attempt."""
    return {
        address: {attempt: priority for (_, attempt), priority in message.changes.items()}
        for address, message in pacer.rank(requests, now)
    }


def test_who_goes_first_and_who_yields():
    pacer = Pacer()
    text = active(4, modalities=["text"])
    text.events.first_seconds["text"] = 0.1
    requests = [active(0), active(1, 1.5), active(2, 9.0), active(3, live=False), text, active(5, 9.0, timeout=0.1)]
    sent = ranked(pacer, requests, 0.1)
    assert sent[THINKER] == {0: 2, 1: 1, 2: -1, 3: -1}
    assert ranked(Pacer(), [requests[2], active(6, modalities=["text"])], 0.1)[Address("codec")] == {2: -1}
    assert ranked(pacer, requests, 0.2) == {}
    assert ranked(pacer, requests[2:5], 0.3)[THINKER] == {2: 0, 3: 0}
    assert ranked(pacer, requests[2:5], 7.5)[THINKER] == {2: 1, 3: -1}


def test_nobody_yields_to_a_stalled_request_and_a_replay_hurries_to_catch_up():
    stalled = active(0)
    ahead = active(1, 99.0)
    stalled.last_message_at = 0
    assert ranked(Pacer(), [stalled, ahead], 2)[THINKER] == {0: 2, 1: -1}
    assert ranked(Pacer(), [stalled, ahead], 4)[THINKER] == {0: 2}
    ahead.events.delivered.skip("audio", 100)
    ahead.start(2, ahead.job.replicas, False)
    assert ranked(Pacer(), [stalled, ahead], 2)[THINKER] == {0: 2, 2: 1}


def test_each_request_without_a_listener_gets_ahead_in_its_turn_but_few_at_once():
    pacer = Pacer()
    requests = [active(0), active(1, modalities=["text"]), *(active(n, live=False) for n in range(2, 9))]
    requests[1].events.first_seconds["text"] = 0
    changes = [ranked(pacer, requests, tick / 10).get(THINKER, {}) for tick in range(120)]
    tables = itertools.accumulate(changes, operator.or_)
    first = [{attempt for attempt, priority in table.items() if priority == 2} for table in tables]
    assert set().union(*first) == set(range(9))
    assert max(map(len, first)) == 3


def test_a_whole_reply_begins_with_a_turn_unless_it_is_one_of_a_crowd():
    listener, *wholes = [active(0), *(active(n, live=False) for n in (1, 2, 3))]
    for whole in wholes:
        whole.started = 0
    assert [ranked(Pacer(), [listener, wholes[0]], now)[THINKER][1] for now in (0.1, 0.6)] == [2, -1]
    assert ranked(Pacer(), [listener, *wholes], 0.1)[THINKER] == {0: 2, 1: -1, 2: -1, 3: -1}


def test_one_request_or_a_batch_alone_costs_no_message():
    assert not Pacer().rank([active(0)], 0)
    assert not Pacer().rank([active(n, live=False) for n in range(3)], 0)


@given(st.lists(st.booleans(), min_size=1, max_size=30))
def test_a_whole_reply_gets_its_share_however_listeners_come_and_go(pattern):
    pacer = Pacer()
    whole = active(0, live=False)
    listener = active(1)
    priority = 0
    yielded = []
    for tick in range(400):
        present = [whole, listener] if pattern[tick % len(pattern)] else [whole]
        priority = ranked(pacer, present, tick / 10).get(THINKER, {}).get(0, priority)
        yielded.append(priority < 0)
    assert np.mean(yielded) < 0.85
    assert "1" * 23 not in "".join(str(int(each)) for each in yielded)


@pytest.mark.parametrize(("cores", "rests"), [(2, True), (64, False)])
def test_a_stream_far_ahead_leaves_shared_cores_to_one_that_has_not_spoken(monkeypatch, cores, rests):
    monkeypatch.setattr(threads, "core_count", lambda: cores)
    go = threading.Event()
    steps = []

    @omni.stage(inputs={"wait": "any"}, outputs={"seconds": "any"})
    def thinker(wait):
        go.wait(20 * wait)
        return 0.1 if wait else 600

    @omni.stage(inputs={"seconds": "any"}, outputs={"audio": "audio"})
    def codec(seconds):
        for _ in range(3000 if seconds > 1 else 1):
            steps.append(seconds)
            time.sleep(0.01)
            yield {"audio": {"samples": np.zeros(int(10 * seconds), np.float32), "sample_rate": 10}}

    with omni.Pipeline(omni.Graph([thinker, codec]), runtime="local") as pipeline:
        ahead = pipeline.stream(inputs={"wait": 0})
        next(ahead)
        new = pipeline.stream(inputs={"wait": 1})
        before = len(steps)
        time.sleep(0.5)
        assert (len(steps) <= before + 1) == rests
        go.set()
        assert isinstance(list(new)[-1], omni.Done)
        eventually(lambda: steps[-1] == 600)


def test_a_live_reply_overtakes_whole_replies_in_a_stage(runtime, monkeypatch):
    monkeypatch.setattr(pacing, "WAIT_SECONDS", 1e6)  # or a slow run would give the others a turn

    @omni.stage(inputs={"steps": "any"}, outputs={"order": "any"})
    class Counter(omni.Stage):
        """Tells a request, at its end, which of the stage's steps it has had."""

        count = 0

        def open(self, task):
            task.state = []

        def step(self, batch):
            (task,) = batch
            time.sleep(0.001)
            self.count += 1
            task.state.append(self.count)
            if len(task.state) == task.inbox[0]["steps"]:
                task.emit(order=task.state)
                task.finish()

    with omni.Pipeline(omni.Graph([Counter]), runtime=runtime) as pipeline, contextlib.ExitStack() as others:
        for _ in range(8):
            others.enter_context(pipeline.stream(inputs={"steps": 0}, live=False))
        order = pipeline.generate(inputs={"steps": 10}, live=True).outputs["order"]
        assert order == list(range(order[0], order[0] + 10))  # in turns, eight steps would lie between each two


def test_a_thinker_rests_unless_a_request_waits_for_its_blocks(tmp_path):
    context = omni.StageContext("thinker", StageConfig(kv_cache_mb=0.25), 1, 0)
    thinker = ChatThinker(context, checkpoints.build("qwen3", tmp_path))

    def task(priority):
        made = omni.Task("", "thinker", 0, None, {"max_tokens": thinker.capacity - 9}, frozenset(), {})
        made.priority = priority
        made.crowded = True
        thinker.begin(made, [5] * 8, {})
        thinker.open(made)
        return made

    ahead = task(-1)
    assert thinker.schedule([ahead]) == []
    assert thinker.schedule([task(2), ahead]) == [ahead]
