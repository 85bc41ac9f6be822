"""Tokens, codes and samples against transformers."""

import functools
import time

import pytest

import omni
from examples import tiny_qwen as tiny
from omni.types.events import collect
from tests.stages.qwen.oracle import CASES, assert_equal, clip, request, start, user
from tests.support import assert_same_reply, by_name, is_idle, of_kind


@functools.cache
def expected(oracle, case):
    return oracle.answer(CASES[case])


@pytest.mark.parametrize("case", CASES)
def test_alone(pipeline, oracle, case):
    reply = pipeline.generate(request(CASES[case], codec=oracle.exact_codec))
    assert reply.usage.prompt_tokens == oracle.inputs(CASES[case])["input_ids"].shape[1]
    assert_equal(reply, expected(oracle, case))


@pytest.mark.parametrize(
    ("runtime", "kernels"), [("local", "numba"), ("local", "torch"), ("ray", "numba")], indirect=["runtime"]
)
def test_staggered_among_others(folders, oracle, runtime, kernels):
    with start(folders[oracle.family], runtime, kernels) as pipeline:
        streams = {}
        for case, messages in CASES.items():
            streams[case] = pipeline.stream(request(messages, codec=oracle.exact_codec))
            time.sleep(0.01)
        replies = {case: collect(list(stream)) for case, stream in streams.items()}
        stats = pipeline.stats()
    for case, reply in replies.items():
        assert_equal(reply, expected(oracle, case))
    assert is_idle(stats)
    assert {by_name(stats)[name]["kernels"] for name in ("thinker", "talker")} == {kernels}


def test_every_stage_batches_across_requests(pipeline):
    def steps(count):
        before = by_name(pipeline.stats())
        one = sampled(CASES["turns"], 0, min_tokens=60, max_tokens=60)
        one = one.model_copy(update={"max_tokens": 60, "sampling": one.sampling | {"thinker": {"min_tokens": 60}}})
        for stream in [pipeline.stream(one) for _ in range(count)]:
            list(stream)
        return {name: stage["steps"] - before[name]["steps"] for name, stage in by_name(pipeline.stats()).items()}

    alone = steps(1)
    together = steps(8)
    assert [name for name in ("thinker", "talker") if together[name] > 4 * alone[name]] == []  # codecs: test_codecs


@pytest.mark.parametrize("max_tokens", [1, 2, 3])
def test_the_last_token_of_a_cut_off_reply_is_spoken(pipeline, oracle, max_tokens):
    reply = pipeline.generate(request(CASES["text"], max_tokens=max_tokens, codec=oracle.exact_codec))
    assert_equal(reply, oracle.answer(CASES["text"], max_tokens=max_tokens))


def test_every_speaker(pipeline, oracle):
    assert len(pipeline.graph.voices) == (2 if oracle.family == tiny.Q25 else 3)
    for voice in pipeline.graph.voices:
        reply = pipeline.generate(request(CASES["text"], voice=voice.upper(), codec=oracle.exact_codec))
        assert_equal(reply, oracle.answer(CASES["text"], speaker=voice))


def test_a_talker_waits_for_slow_text_and_starts_before_it_ends(folders, oracle):
    with start(folders[oracle.family]) as pipeline:
        thinker = pipeline._runtime._hosts["thinker", 0]._stage
        step = thinker.step
        thinker.step = lambda batch: (time.sleep(0.05), step(batch))
        events = list(pipeline.stream(request(CASES["text"], codec=oracle.exact_codec)))
    assert_equal(collect(events), expected(oracle, "text"))
    names = [event.name for event in of_kind(events, omni.TensorDelta)]
    assert "tokens" in names[names.index("codes") :]


def sampled(messages, seed, **talker):
    sampling = {"talker": {"max_tokens": 40, "min_tokens": 30} | talker, "thinker": {"min_tokens": 6}}
    fields = {"modalities": ["text", "tokens", "codes", "audio"], "temperature": 1, "max_tokens": 12}
    return omni.Request(messages=messages, seed=seed, sampling=sampling, **fields)


def test_sampled_replies_are_the_same_alone_and_together_with_clips_of_any_length(pipeline):
    requests = [sampled(user(clip(int(16_000 * seconds))), seed) for seed, seconds in enumerate([0.5, 3, 8.4, 10.5])]
    for one, stream in [(one, pipeline.stream(one)) for one in requests]:
        together = collect(list(stream))
        alone = pipeline.generate(one)
        assert together.outputs["codes"].tolist() == alone.outputs["codes"].tolist()
        assert_same_reply(together, alone)


def test_a_reply_resumes_from_forced_tokens_and_codes(pipeline):
    first = pipeline.generate(sampled(CASES["audio"], 7))
    again = sampled(CASES["audio"], 7, forced_tokens=first.outputs["codes"][:17].flatten().tolist())
    again.sampling["thinker"]["forced_tokens"] = first.outputs["tokens"][:4]
    assert_same_reply(pipeline.generate(again), first)
    other = pipeline.generate(sampled(CASES["audio"], 8))
    assert other.outputs["codes"][:9].tolist() != first.outputs["codes"][:9].tolist()
