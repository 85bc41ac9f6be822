import contextlib

import psutil
import pytest

import omni
from omni.types.events import collect
from tests.support import assert_same_reply, at_step, by_name, doom, eventually, is_idle, spoken

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def case(lite, question):
    request = omni.Request(
        **spoken(question, "Tell me more."),
        seed=4,
        temperature=0.7,
        sampling={"thinker": {"min_tokens": 30}},
        max_tokens=30,
    )
    return request, lite.generate(request)


@pytest.mark.parametrize(
    ("stage", "step"),
    [
        ("listener", 1),
        ("thinker", 1),
        ("thinker", 8),
        ("thinker", 18),
        ("talker", 0),
        ("talker", 1),
        ("talker", 3),
        ("codec", 1),
        ("codec", 2),
        ("codec", 3),
    ],
)
def test_injected_deaths(lite, case, stage, step):
    before = by_name(lite.stats())[stage]["restarts"]
    for status in lite._router.supervisor.replicas.values():
        status.attempts = 0  # no back-off
    # The thinker's steps depend on its drafts and the talker's on timing, so they count tokens and phrases.
    reached = {
        "thinker": lambda batch: len(batch[0].state.reply(0)) >= step,
        "talker": lambda batch: batch[0].state.num_utterances >= step,
    }
    doom(lite, stage, reached.get(stage, at_step(step)))
    reply = lite.generate(case[0])
    assert_same_reply(reply, case[1])
    assert reply.transcript == case[1].transcript
    assert by_name(lite.stats())[stage]["restarts"] == before + 1


def test_killing_each_actor(ray_cluster, case):
    moments = {"listener": None, "thinker": omni.TextDelta, "talker": omni.TextDelta, "codec": omni.AudioDelta}
    with omni.Pipeline("lite") as pipeline:
        for stage, moment in moments.items():
            victim = psutil.Process(by_name(pipeline.stats())[stage]["pid"])
            events = []
            with pipeline.stream(case[0]) if moment else contextlib.nullcontext(pipeline.stream(case[0])) as stream:
                while moment and not (events and isinstance(events[-1], moment)):
                    events.append(next(stream))
                victim.kill()
                assert_same_reply(collect([*events, *stream]), case[1])
        eventually(lambda: is_idle(pipeline.stats()))
        assert pipeline.stats()["resumes"] == 4


@pytest.mark.parametrize(("stage", "step"), [("talker", 3), ("codec", 3), ("codec", 4)])
def test_pauses_and_warnings_come_once_after_a_death(lite, stage, step):
    request = omni.Request(inputs={"text": "# Cost\n\n- $49.95\n- 你好\n- 8:05 pm\n\nDone."}, seed=4)
    expected = lite.generate(request)
    before = by_name(lite.stats())[stage]["restarts"]
    for status in lite._router.supervisor.replicas.values():
        status.attempts = 0
    doom(lite, stage, at_step(step))
    reply = lite.generate(request)
    assert_same_reply(reply, expected)
    assert len(reply.warnings) == 1
    assert by_name(lite.stats())[stage]["restarts"] == before + 1
