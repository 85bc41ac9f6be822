import pytest

from tests.stages.qwen.oracle import CASES, start
from tests.stages.qwen.test_parity import sampled
from tests.support import assert_same_reply, at_step, by_name, doom, eventually, is_idle


@pytest.fixture(scope="module")
def mortal(folders, family):
    with start(folders[family], **{"thinker.prefill_chunk": 256, "limits.max_restarts": 99}) as pipeline:
        one = sampled(CASES["audio"], 3, max_tokens=60, min_tokens=60)
        one.sampling["thinker"]["min_tokens"] = 12
        yield pipeline, one, pipeline.generate(one)


@pytest.mark.parametrize(
    ("stage", "step"),
    [
        ("thinker", 1),
        ("thinker", 12),
        ("talker", 1),
        ("talker", 50),
        ("codec", 1),
        ("codec", 3),
    ],
)
def test_a_reply_goes_on_as_if_nothing_had_happened(mortal, stage, step):
    pipeline, one, expected = mortal
    before = by_name(pipeline.stats())[stage]["restarts"]
    for status in pipeline._router.supervisor.replicas.values():
        status.attempts = 0  # no back-off
    doom(pipeline, stage, at_step(step))
    reply = pipeline.generate(one)
    assert_same_reply(reply, expected)
    assert reply.outputs["codes"].tolist() == expected.outputs["codes"].tolist()
    assert by_name(pipeline.stats())[stage]["restarts"] == before + 1
    eventually(lambda: is_idle(pipeline.stats()))
