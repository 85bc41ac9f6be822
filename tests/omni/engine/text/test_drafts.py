"""Drafts change no reply, and they save steps."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import omni
from omni.config import load_config, parse_override
from omni.engine.structured_output.constraints import Constraint
from omni.engine.text.drafts import look_up
from omni.models import ThinkerSettings
from omni.types.events import collect
from tests.omni.engine import checkpoints

SCHEMA = {
    "type": "object",
    "properties": {"first_name": {"type": "string", "maxLength": 6}, "is_alive": {"type": "boolean"}},
    "required": ["first_name", "is_alive"],
    "additionalProperties": False,
}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
FEW_TOKENS = {str(token): 8 for token in (70, 71, 72)}  # so that a reply repeats itself
SAMPLING = st.fixed_dictionaries(
    {"temperature": st.sampled_from([0, 0.3, 1])},
    optional={
        "top_p": st.just(0.8),
        "repetition_penalty": st.just(1.2),
        "frequency_penalty": st.just(0.1),
        "logit_bias": st.just(FEW_TOKENS),
        "logprobs": st.just(True),
    },
)
ENDINGS = st.sampled_from([{}, {"response_format": AS_JSON}, {"stop": ["gh", "hh"]}, {"min_tokens": 5}])


@pytest.fixture(scope="module")
def thinkers(tiny, tmp_path_factory):
    other = shutil.copytree(tiny, tmp_path_factory.mktemp("draft") / "model")
    with (
        checkpoints.thinker(tiny, draft="off") as off,
        checkpoints.thinker(tiny) as auto,
        checkpoints.thinker(tiny, draft=str(tiny)) as copy,
        checkpoints.thinker(tiny, draft=str(other), kv_cache_mb=1.1, scheduler_policy="max_utilization") as model,
    ):
        yield {"off": off, "auto": auto, "copy": copy, "model": model}


def counts(pipeline):
    stats = pipeline.stats()["stages"][0]
    return stats["steps"], stats["accepted_tokens"]


@pytest.mark.parametrize("name", ["copy", "model"])
def test_a_draft_model_gives_transformers_tokens_in_fewer_steps(thinkers, tiny, name):
    steps, accepted = counts(thinkers[name])
    tokens = thinkers[name].generate("Why is that?", max_tokens=70, temperature=0).tokens
    assert list(tokens) == checkpoints.reference(tiny, "Why is that?", 70)
    assert counts(thinkers[name])[0] - steps < 0.75 * len(tokens)
    assert counts(thinkers[name])[1] > accepted


@settings(max_examples=25)
@given(st.lists(st.tuples(SAMPLING, ENDINGS, st.integers(5, 60)), min_size=1, max_size=3), st.integers(0, 99))
def test_replies_are_the_same_with_any_draft(thinkers, requests, seed):
    def replies(pipeline):
        streams = [
            pipeline.stream("ghi" * length, max_tokens=length, seed=seed, sampling={"thinker": sampling | ending})
            for sampling, ending, length in requests
        ]
        whole = [collect(list(stream)) for stream in streams]
        return [(reply.text, reply.tokens, reply.finish_reason, reply.logprobs) for reply in whole]

    expected, *others = map(replies, thinkers.values())
    assert others == [expected] * 3


def test_what_a_grammar_forces_takes_no_step_of_its_own(thinkers):
    steps, _ = counts(thinkers["auto"])
    reply = thinkers["auto"].generate("Who?", response_format=AS_JSON, max_tokens=80)
    assert list(json.loads(reply.text)) == SCHEMA["required"]
    assert counts(thinkers["auto"])[0] - steps < len(reply.tokens) / 2


def test_a_request_for_several_replies_gets_no_drafts(tiny):
    with checkpoints.thinker(tiny, max_batch=16) as pipeline:
        sampling = {"thinker": {"logit_bias": {"70": 100}, "n": 8}}
        pipeline.generate("Hi", max_tokens=30, sampling=sampling)
        assert counts(pipeline)[1] == 0
        pipeline.generate("Hi", max_tokens=30, sampling={"thinker": {"logit_bias": {"70": 100}}})
        assert counts(pipeline)[1] > 15


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 1, 2, 3], [4, 5, 6]),
        ([1, 2, 3, 4, 9, 1, 2, 3, 5, 6, 7, 1, 2, 3], [5, 6, 7]),
        ([0, 1, 2, 3, 4, 9, 1, 2, 3, 5, 0, 1, 2, 3], [4, 9, 1, 2, 3]),
        ([1, 2, 3, 9, 2, 3], []),
        ([1, 1], []),
    ],
)
def test_lookup_follows_the_longest_and_then_the_latest_match(tokens, draft):
    assert look_up(tokens) == draft


def test_off_needs_no_quotes():
    config = load_config("lite", dict([parse_override("thinker.draft=off")]))
    assert config.settings("thinker", ThinkerSettings).draft == "off"


def test_a_vocabulary_may_be_padded_otherwise_but_not_be_another(tiny, tmp_path):
    other = checkpoints.build("llama", tmp_path, tools=True)  # with four more tokens
    for thinker, draft in [(tiny, other), (other, tiny)]:
        with checkpoints.thinker(thinker, draft=str(draft)) as pipeline:
            assert list(pipeline.generate("Hi", max_tokens=20).tokens) == checkpoints.reference(thinker, "Hi", 20)
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"vocab_size": 5000}))
    with pytest.raises(omni.ConfigError, match=r"thinker\.draft has 5000 tokens.*same tokenizer"):
        checkpoints.thinker(tiny, draft=str(other))


def test_a_rejected_draft_leaves_no_trace_in_the_grammar():
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), '{"', 'a":"', 'b":"', '"}', '",']
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    grammar_tokenizer = LLTokenizer(tokenizer.to_str(), len(tokens) + 1, [len(tokens)])
    shapes = [
        {"properties": {key: {"type": "string"} for key in keys}, "required": list(keys), "additionalProperties": False}
        for keys in ("a", "bc")
    ]
    grammar = LLMatcher.grammar_from_json_schema({"type": "object", "anyOf": shapes}, {"whitespace_flexible": False})
    drafted, plain = (Constraint(LLMatcher(grammar_tokenizer, grammar), grammar_tokenizer) for _ in range(2))
    opening, rejected, sampled = map(tokens.index, ['{"', 'a":"', 'b":"'])
    drafted.allowed([opening])
    drafted.allowed([opening, rejected])
    assert drafted.allowed([opening, sampled]) == plain.allowed([opening, sampled])
