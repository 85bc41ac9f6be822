"""Shaping a stream, cancelling, shutting down, and driving by callbacks."""

import copy
from collections import defaultdict

import numpy as np
import pytest

import omni
from omni.types.events import collect
from tests import toys
from tests.support import eventually, is_idle, of_kind


@pytest.fixture(scope="module")
def pipeline(runtime):
    with omni.Pipeline(toys.graph, runtime=runtime) as pipeline:
        yield pipeline


def test_kept_events_never_change_and_neither_does_the_request(pipeline):
    request = {"messages": [{"role": "user", "content": "50"}], "stream_step": 4, "output_kind": "cumulative"}
    request["sampling"] = {"talker": {"seed": 1}}
    before = copy.deepcopy(request)
    config = pipeline.config.model_dump()
    events = list(pipeline.stream(request))
    assert [event.index for event in events] == list(range(len(events)))
    assert [event.text for event in of_kind(events, omni.TextDelta)] == [toys.text(n) for n in [*range(4, 50, 4), 50]]
    for count, event in enumerate(of_kind(events, omni.AudioDelta), 1):
        np.testing.assert_array_equal(event.samples, toys.ramp(count))
        assert event.offset == 0
        assert not event.samples.flags.writeable
    assert count == 50
    assert pipeline.generate(request).text == toys.text(50)
    assert (request, pipeline.config.model_dump()) == (before, config)


def test_cancel_by_id_keeps_what_was_held_back(pipeline):
    with pipeline.stream(toys.ENDLESS, id="mine", stream_step=4096) as events:
        assert isinstance(next(events), omni.AudioDelta)
        with pytest.raises(omni.InvalidRequest, match="in use"):
            pipeline.generate("1", id="mine")
        eventually(lambda: events.poll() is None and events._shaper._held)
        assert (pipeline.cancel("mine"), pipeline.cancel("mine")) == (True, False)
        seen = []
        with pytest.raises(omni.Cancelled):
            seen.extend(events)
    assert seen[-1].text.startswith("0 ")
    assert pipeline.generate("1", id="mine").text == "0 "
    eventually(lambda: is_idle(pipeline.stats()))


def test_every_step_is_reported_and_a_failing_callback_harms_nothing(pipeline):
    steps = []
    with pipeline.watch(steps.append), pipeline.watch(lambda _: 1 / 0):
        pipeline.generate("3")
    pipeline.generate("3")
    assert [(step.batch, step.active) for step in steps if step.stage == "thinker"] == [(1, 1)] * 4
    assert {step.stage for step in steps} == {"thinker", "talker", "codec"}


@pytest.mark.parametrize("choice", ["finish", "cancel"])
def test_leaving_the_block_finishes_or_cancels(choice):
    with omni.Pipeline(toys.graph, runtime="local", on_exit=choice) as pipeline:
        stream = pipeline.stream("30 0.02")
    if choice == "finish":
        np.testing.assert_array_equal(collect(list(stream)).audio.samples, toys.ramp(30))
    else:
        with pytest.raises(omni.Cancelled):
            list(stream)


def test_a_shutdown_waits_no_longer_than_it_is_told():
    pipeline = omni.Pipeline(toys.graph, runtime="local")
    brief = pipeline.stream("3")
    endless = pipeline.stream(toys.ENDLESS)
    pipeline.shutdown(timeout=1)
    assert collect(list(brief)).text == toys.text(3)
    with pytest.raises(omni.Cancelled):
        list(endless)
    with pytest.raises(omni.Cancelled):
        pipeline.generate("1")


def test_a_host_drives_it_by_callbacks(pipeline):
    queue = [(1, "20"), (2, toys.ENDLESS), (3, {"voice": 5}), (4, "9 0 3"), (5, "7"), (-1, None), (6, "1")]
    events = defaultdict(list)
    ends = {}
    steps = []
    asked = []

    def fetch(count):
        asked.append(count)
        return [queue.pop(0)]

    def respond(name, outputs, final, error):
        assert name not in ends
        assert final or not error
        events[name] += outputs
        if final:
            ends[name] = type(error).__name__

    def poll_stop():
        return [2, 99] if events[2] else []

    omni.drive(
        pipeline, fetch=fetch, respond=respond, poll_stop=poll_stop, on_stats=steps.append, end_id=-1, max_active=2
    )
    assert ends == {1: "NoneType", 2: "Cancelled", 3: "InvalidRequest", 4: "StageError", 5: "NoneType"}
    assert [collect(events[name]).text for name in (1, 5)] == [toys.text(20), toys.text(7)]
    assert queue == [(6, "1")]
    assert set(asked) == {1, 2}
    assert len(steps) > 27
