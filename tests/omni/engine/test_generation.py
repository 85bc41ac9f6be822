"""Policies, the prefix cache, log-probabilities, n and beams, against transformers."""

import pytest
import torch
import transformers

import omni
from tests.omni.engine import checkpoints
from tests.omni.engine.test_thinker import PROMPTS, together
from tests.support import is_idle


@pytest.fixture(scope="module")
def pipeline(tiny):
    with checkpoints.thinker(tiny, prefill_chunk=24) as pipeline:
        yield pipeline


def prompt_ids(folder, prompt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template([{"role": "user", "content": prompt}], return_tensors="pt")["input_ids"]


def logprobs_of(folder, prompt, tokens):
    """[tokens, vocabulary]"""
    ids = prompt_ids(folder, prompt)
    with torch.no_grad():
        logits = checkpoints.oracle(folder)(torch.cat([ids, torch.tensor([tokens])], 1)).logits[0]
    return logits[ids.shape[1] - 1 : -1].log_softmax(1)


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_replies_are_the_same_when_paused_and_computed_again(pipeline, tiny, prefix_cache):
    long = {"max_tokens": 120, "sampling": {"thinker": {"min_tokens": 120}}, "logprobs": True}
    requests = [(p, long | {"seed": i, "temperature": i % 2}) for i, p in enumerate(PROMPTS)]
    requests += [("Hi", long | {"beam_width": 2}), ("Ho", long | {"n": 2, "seed": 1, "temperature": 1})]
    settings = {"kv_cache_mb": 0.65, "scheduler_policy": "max_utilization", "prefix_cache": prefix_cache}
    steps = []
    with checkpoints.thinker(tiny, **settings) as tight, tight.watch(steps.append):
        replies = together(tight, requests)
        stats = tight.stats()
    assert is_idle(stats)
    assert stats["stages"][0]["pauses"] > 2
    assert [step.step for step in steps] == list(range(1, stats["stages"][0]["steps"] + 1))
    assert sum(step.tokens for step in steps) == stats["stages"][0]["tokens"]
    assert any(step.paused for step in steps)
    assert any(step.queued for step in steps)
    assert max(step.kv_blocks_used for step in steps) == steps[0].kv_blocks_total
    assert list(replies[0].tokens) == checkpoints.reference(tiny, PROMPTS[0], 120, min_new_tokens=120)
    for reply, expected in zip(replies, together(pipeline, requests), strict=True):
        assert [choice.tokens for choice in reply.choices] == [choice.tokens for choice in expected.choices]
        assert reply.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-2)


def test_a_shared_prefix_is_reused_and_changes_nothing(pipeline, tiny):
    shared = "The same long preamble. " * 8  # 192 tokens, after the 6 of the turn's header
    prompts = [shared + "One?", shared + "Two?", shared[:100] + "Three?", "x" + shared]
    replies = [pipeline.generate(prompt, max_tokens=20) for prompt in prompts]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 192, 96, 0]
    assert [list(reply.tokens) for reply in replies] == [checkpoints.reference(tiny, p, 20) for p in prompts]


def test_the_next_turn_reuses_the_reply_too(pipeline, tiny):
    forced = {"thinker": {"forced_tokens": transformers.AutoTokenizer.from_pretrained(tiny).encode("\n" + "g" * 99)}}
    turns = [{"role": "user", "content": "Go."}]
    first = pipeline.generate(messages=turns, sampling=forced, max_tokens=100)
    second = pipeline.generate(
        messages=[*turns, {"role": "assistant", "content": first.text[1:]}, *turns], max_tokens=1
    )
    assert second.usage.cached_tokens == 96 > first.usage.prompt_tokens


@pytest.mark.parametrize("forced", [[], list(range(40, 100))])
def test_logprobs_equal_transformers(pipeline, tiny, forced):
    fields = {"max_tokens": 80, "temperature": 0.7, "seed": 3, "logprobs": True, "top_logprobs": 3}
    for _ in range(2):  # the second time, the prefix cache has the forced tokens
        reply = pipeline.generate("Hi", sampling={"thinker": {"forced_tokens": forced, "min_tokens": 80}}, **fields)
        expected = logprobs_of(tiny, "Hi", reply.tokens)
        chosen = expected[range(80), reply.tokens]
        assert [each.token for each in reply.logprobs] == list(reply.tokens)
        assert [each.logprob for each in reply.logprobs] == pytest.approx(chosen.tolist(), abs=1e-3)
        assert [[other.token for other in each.top] for each in reply.logprobs] == expected.topk(3).indices.tolist()
        assert reply.cumulative_logprob == pytest.approx(float(chosen.sum()), abs=1e-2)


def test_the_bytes_of_logprobs_join_into_the_text(pipeline, tiny):
    forced = transformers.AutoTokenizer.from_pretrained(tiny).encode("né 你<|im_end|>")
    reply = pipeline.generate("Hi", sampling={"thinker": {"forced_tokens": forced}}, logprobs=True)
    assert b"".join(each.bytes for each in reply.logprobs) == "né 你".encode()
    assert reply.cumulative_logprob == pytest.approx(
        float(logprobs_of(tiny, "Hi", forced)[range(8), forced].sum()), 1e-4
    )


@pytest.fixture(scope="module")
def terse(tmp_path_factory):
    """A checkpoint with many end tokens, so that beams end at different lengths."""
    folder = checkpoints.build("qwen3", tmp_path_factory.mktemp("terse"))
    transformers.GenerationConfig(eos_token_id=[258, *range(0, 250, 25)], pad_token_id=256).save_pretrained(folder)
    with checkpoints.thinker(folder, prefill_chunk=24, max_batch=5) as pipeline:
        yield folder, pipeline


@pytest.mark.parametrize(
    ("width", "options"),
    [(2, {}), (4, {}), (8, {"length_penalty": 0.0}), (3, {"length_penalty": 2.0, "repetition_penalty": 1.3})],
)
def test_beams_equal_transformers(terse, width, options):
    folder, pipeline = terse
    fields = {"beam_width": width, "n": width, "max_tokens": 45, "logprobs": True, "sampling": {"thinker": options}}
    model = checkpoints.oracle(folder)
    reasons = set()
    for prompt, reply in zip(PROMPTS, together(pipeline, [(p, fields) for p in PROMPTS]), strict=True):
        ids = prompt_ids(folder, prompt)
        ends = model.generation_config.eos_token_id
        beams = {"num_beams": width, "num_return_sequences": width, "return_dict_in_generate": True}
        made = model.generate(ids, max_new_tokens=45, output_scores=True, **beams, **options)
        lengths = (made.beam_indices >= 0).sum(1).tolist()
        expected = [row[ids.shape[1] :][:n] for row, n in zip(made.sequences.tolist(), lengths, strict=True)]
        assert [list(choice.tokens) for choice in reply.choices] == [[t for t in e if t not in ends] for e in expected]
        if not options:
            merits = [choice.cumulative_logprob / n for choice, n in zip(reply.choices, lengths, strict=True)]
            assert merits == pytest.approx(made.sequences_scores.tolist(), abs=1e-3)
        reasons |= {choice.finish_reason for choice in reply.choices}
    assert "stop" in reasons
    assert is_idle(pipeline.stats())


def test_n_samples_differ_end_apart_and_are_each_a_true_sample(terse):
    folder, pipeline = terse
    fields = {"temperature": 1, "seed": 5, "max_tokens": 60, "logprobs": True}
    reply = pipeline.generate(PROMPTS[1], n=6, **fields)
    assert reply.tokens == pipeline.generate(PROMPTS[1], **fields).tokens
    assert len({len(choice.tokens) for choice in reply.choices}) > 3
    assert reply.usage.completion_tokens == sum(len(c.tokens) + (c.finish_reason == "stop") for c in reply.choices)
    for choice in filter(lambda choice: choice.tokens, reply.choices):
        expected = logprobs_of(folder, PROMPTS[1], choice.tokens)[range(len(choice.tokens)), choice.tokens]
        assert [each.logprob for each in choice.logprobs] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n": 9}, "thinker.max_beam_width"),
        ({"beam_width": 9}, "at most 8"),
        ({"beam_width": 2, "n": 3}, "at most beam_width"),
        ({"beam_width": 2, "temperature": 1}, "does not sample"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"tool_choice": "required"}, "tools has none such"),
    ],
)
def test_refusals(pipeline, fields, message):
    with pytest.raises(omni.InvalidRequest, match=message):
        pipeline.generate("Hi", **fields)
