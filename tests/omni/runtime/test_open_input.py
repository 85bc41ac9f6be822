"""Input that stays open, on stages whose right output is known."""

import asyncio
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import omni
from omni.runtime.front import open_input
from omni.types.events import collect
from tests.support import at_step, doom, eventually, is_idle, of_kind, sent

GATE = []  # open when it has an entry
SEEN = []


@omni.stage(inputs={"n": omni.Port("list", stream=True)}, outputs={"totals": "list"})
class Adder(omni.Stage):
    """Running totals, with a restart point after each chunk whose total is even."""

    def prepare(self, task, inputs):
        time.sleep(0.02)  # so that open input comes meanwhile
        task.state = task.restored or 0
        return inputs

    def step(self, batch):
        (task,) = batch
        if not task.inbox:
            task.finish()
            return
        SEEN.append(numbers := task.inbox.popleft()["n"])
        task.emit(totals=(task.state + np.cumsum(numbers)).tolist())
        task.state += sum(numbers)
        if task.state % 2 == 0:
            task.restart_point(task.state)


@omni.stage(inputs={"text": omni.Port("text", stream=True)}, outputs={"loud": "text"}, per_chunk=True)
def shout(text):
    return text.upper()


@omni.stage(inputs={"loud": "text"}, outputs={"echo": "text"}, per_chunk=True)
def slow(loud):
    if loud.startswith("WAIT"):
        eventually(lambda: GATE)
    return loud


@omni.stage(inputs={"audio": omni.Port("audio", stream=True)}, outputs={"samples": "float32"}, per_chunk=True)
def samples(audio):
    return audio.samples


graph = omni.Graph([Adder, shout, slow, samples], [("shout", "slow")])


@pytest.fixture(scope="module")
def pipeline(runtime):
    with omni.Pipeline(graph, runtime=runtime) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def local():
    with omni.Pipeline(graph, runtime="local", overrides={"limits.max_input_mb": 1}) as pipeline:
        yield pipeline


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=4), min_size=1, max_size=20))
def test_the_output_is_that_of_the_whole_input(pipeline, pieces):
    totals = collect(sent(pipeline, "n", pieces)).outputs["totals"]
    assert totals == np.cumsum(np.concatenate(pieces)).tolist()


def test_output_comes_while_the_input_is_open(pipeline):
    async def converse():
        async with pipeline.astream(open=["text"]) as call:
            for word in ("one", "two"):
                await call.send(text=word)
                assert (await anext(call)).value == word.upper()
            await call.end()
            return [type(event) async for event in call]

    assert asyncio.run(converse()) == [omni.Done]


def test_a_caller_may_reuse_its_buffer_and_send_more_than_the_stages_may_lag(pipeline):
    buffer = np.zeros(8000 * 7, np.float32)
    with pipeline.stream(open=["audio"]) as call:
        for number in range(12):
            buffer[:] = number
            call.send(audio=omni.Audio(buffer, 8000))
        call.end()
        np.testing.assert_array_equal(collect(list(call)).outputs["samples"], np.arange(12).repeat(len(buffer)))


def test_a_sender_waits_for_a_later_stage_and_harms_nobody(local):
    GATE.clear()
    count = []

    def send():
        for _ in range(10):
            call.send(text="wait".ljust(open_input.MAX_CHARACTERS // 4))
            count.append(1)
        call.end()

    with local.stream(open=["text"]) as call:
        threading.Thread(target=send, daemon=True).start()
        eventually(lambda: len(count) == 4)
        assert local.generate(inputs={"n": [1, 2]}).outputs == {"totals": [1, 3]}
        time.sleep(0.2)
        assert len(count) == 4
        GATE.append(True)
        assert collect(list(call)).outputs["echo"].split() == ["WAIT"] * 10


@pytest.mark.parametrize("step", [2, 6, 9])
def test_a_death_replays_from_the_last_restart_point(local, step):
    for status in local._router.supervisor.replicas.values():
        status.attempts = 0  # no back-off
    SEEN.clear()
    resumes = local.stats()["resumes"]
    doom(local, "adder", at_step(step))
    pieces = [[number] for number in range(1, 12)]
    assert collect(sent(local, "n", pieces)).outputs["totals"] == np.cumsum(pieces).tolist()
    assert local.stats()["resumes"] == resumes + 1
    assert len(SEEN) <= len(pieces) + 3  # every fourth total, at least, is even


def test_a_chain_replays_from_its_start(local):
    doom(local, "slow", at_step(3))
    assert collect(sent(local, "text", "abcdef")).outputs["echo"] == "ABCDEF"


def test_what_a_restart_point_has_passed_is_not_kept(local):
    assert len(of_kind(sent(local, "n", [[2] * 20_000] * 12), omni.TensorDelta)) == 12
    with pytest.raises(omni.InvalidRequest, match=r"would keep over 1 MB.*limits\.max_input_mb"):
        sent(local, "text", ["a" * 200_000] * 12)


def test_a_bad_send_is_refused_and_the_request_goes_on(pipeline):
    sound = np.ones(3, np.float32)
    with pipeline.stream(open=["audio"]) as call:
        call.send(audio=omni.Audio(sound, 16_000))
        for values, message in [
            ({"audio": "words"}, "must be audio, not str"),
            ({"audio": omni.Audio(sound, 8000)}, "began at 16000 Hz, and this is at 8000"),
            ({"text": "a"}, "not open; this request takes: audio"),
            ({}, "nothing to send"),
        ]:
            with pytest.raises(omni.InvalidRequest, match=message):
                call.send(**values)
        call.end()
        call.end()
        with pytest.raises(omni.InvalidRequest, match="has ended, so nothing more can be sent"):
            call.send(audio=omni.Audio(sound, 16_000))
        assert collect(list(call)).outputs["samples"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"open": ["loud"]}, "no input 'loud' that can stay open; it has: "),
        ({"open": ["text"], "inputs": {"text": "a"}}, "both given and open"),
        ({"open": ["text", "n"], "modalities": ["echo"]}, "'n' plays no part"),
        ({"open": ["text"], "controller": "budget"}, "a controller needs its request whole"),
    ],
)
def test_a_request_that_cannot_stay_open_is_refused(local, fields, message):
    with pytest.raises(omni.InvalidRequest, match=message):
        local.stream(**fields)


def test_a_whole_reply_takes_no_open_input(local):
    with pytest.raises(omni.InvalidRequest, match="use stream"):
        local.generate(open=["text"])


def test_a_quiet_caller_is_timed_out_and_a_slow_one_is_not(local):
    with local.stream(open=["text"], timeout=1) as call:
        for _ in range(6):
            time.sleep(0.25)
            call.send(text="a")
        with pytest.raises(omni.RequestTimeout, match="no input and made no output for 1 s"):
            list(call)
        with pytest.raises(omni.RequestTimeout):
            call.send(text="a")
    eventually(lambda: is_idle(local.stats()))


def test_after_its_end_a_request_may_take_longer_than_a_quiet_caller(local):
    GATE.clear()
    threading.Timer(0.8, GATE.append, [True]).start()
    assert collect(sent(local, "text", ["wait"], timeout=0.3)).outputs["echo"] == "WAIT"


def test_a_later_stage_that_checks_its_prompt_does_not_hold_up_the_sender():
    with omni.Pipeline(omni.Graph([shout, replace(slow, checks_prompt=True)]), runtime="local") as pipeline:
        assert collect(sent(pipeline, "text", "ab", timeout=5)).outputs["echo"] == "AB"


def test_a_filter_that_needs_its_text_whole_gets_it_by_the_sentence():
    clean = omni.stage(name="clean", inputs={"text": "text"}, outputs={"text": "text"})(lambda text: text.strip())

    @omni.stage(inputs={"text": omni.Port("text", stream=True)}, outputs={"audio": "audio"}, per_chunk=True)
    def talker(text):
        return omni.Audio(np.ones(len(text), np.float32), 8000)

    with omni.Pipeline(omni.Graph([clean, talker]), runtime="local") as pipeline:
        events = sent(pipeline, "text", ["One. T", "hree."], modalities=["audio"])
    assert [len(event.samples) for event in of_kind(events, omni.AudioDelta)] == [4, 6]
