"""Constrained decoding on random weights, which follow no format by themselves. jsonschema and re are the judges."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import omni
from omni.engine.scheduling.plan import Draw
from omni.engine.structured_output.grammar import shape_of
from omni.engine.text.turns import called_since_user
from omni.types.sampling import TextSampling, TokenSampling
from tests.omni.engine import checkpoints
from tests.omni.engine.test_sampler import batch_of
from tests.support import at_step, doom


def object_of(properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def tool(name, schema, **more):
    return {"type": "function", "function": {"name": name, "parameters": schema, **more}}


LEAVES = [
    {"type": "boolean"}, {"type": "null"}, {"type": "integer", "minimum": -5, "maximum": 120},
    {"type": "string", "maxLength": 4}, {"type": "string", "pattern": "^[a-c]{2}$"},
    {"enum": ["<tool_call>", "</think>", "é\n"]},
]  # fmt: skip
SCHEMAS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.dictionaries(st.sampled_from(["a", "b c", '"']), inner, max_size=2).map(object_of)
        | inner.map(lambda each: {"type": "array", "items": each, "maxItems": 2})
        | st.lists(inner, min_size=1, max_size=2).map(lambda each: {"anyOf": each})
    ),
    max_leaves=3,
)
CITY = object_of({"city": {"enum": ["Oslo", "</tool_call>"]}})
TOOLS = [tool("weather", CITY, strict=True), tool("time", object_of({}), strict=True)]
HOT = {"temperature": 1.5, "max_tokens": 200}


@pytest.fixture(scope="module", params=["plain", "trained"])
def pipeline(request, tmp_path_factory):
    """Only the second has tools in its template, and tokens for their marks."""
    folder = checkpoints.build("qwen3", tmp_path_factory.mktemp("formats"), tools=request.param == "trained")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    with checkpoints.thinker(folder) as made:
        yield made


@pytest.fixture(scope="module")
def plain(tiny):
    with checkpoints.thinker(tiny) as made:
        yield made


@settings(max_examples=25)
@given(SCHEMAS, st.integers(0, 99))
def test_a_reply_is_valid_for_its_schema(pipeline, schema, seed):
    reply = pipeline.generate("Hi", response_format=held_to(schema), seed=seed, **HOT)
    assert reply.finish_reason == "stop"
    jsonschema.validate(json.loads(reply.text), schema)


def test_pythons_forms(plain):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        tame: bool

    def texts(format):
        return [each.text for each in plain.generate("Hi", response_format=format, n=4, seed=0, **HOT).choices]

    assert all(Pet.model_validate_json(text) for text in texts(Pet))
    assert set(texts(['a "/\\', 'b "/\\'])) <= {'a "/\\', 'b "/\\'}
    for pattern in (r"[0-9]{3}/[a-f]+?\.", re.compile("ab[cd]", re.IGNORECASE)):
        assert all(re.fullmatch(pattern, text) for text in texts(pattern))


def test_blanks_cannot_run_on(plain, tiny):
    blanks = dict.fromkeys(transformers.AutoTokenizer.from_pretrained(tiny).encode(" \n\t"), 100)
    reply = plain.generate("Hi", response_format=held_to(object_of({"a": {"const": 1}})), logit_bias=blanks)
    assert reply.text == '{"a": 1}'


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_forced_call_fits_its_tool(pipeline, choice):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    names = set()
    for seed in range(8):
        reply = pipeline.generate("Hi", tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, seed=seed, **HOT)
        (call,) = reply.tool_calls
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
        jsonschema.validate(json.loads(call.arguments), schemas[call.name])
        names.add(call.name)
    assert names == (set(schemas) if choice == "required" else {"weather"})


def test_a_call_that_the_model_opens_itself_is_held_too(pipeline):
    tokenizer = pipeline._runtime._hosts[next(iter(pipeline._runtime._hosts))]._stage.tokenizer
    opening = tokenizer.encode_text("Well.") + (tokenizer.call_tokens or tokenizer.encode_text("<tool_call>"))
    forced = {"thinker": {"forced_tokens": opening}}
    reply = pipeline.generate("Hi", tools=TOOLS[:1], parallel_tool_calls=False, sampling=forced, seed=0, **HOT)
    assert reply.text == "Well."
    jsonschema.validate(json.loads(reply.tool_calls[0].arguments), CITY)


def test_held_and_free_requests_share_a_batch_and_resume(plain, tiny):
    requests = [{"response_format": "[a-z]{30}"}, {}, {"response_format": "[0-9]{20}"}, {"logit_bias": {40: 3}}]

    def ask(fields):
        return plain.generate("Hi", seed=1, temperature=1, max_tokens=40, **fields).text

    alone = list(map(ask, requests))
    sizes = []
    assert re.fullmatch("[a-z]{30}", alone[0])
    assert len(set(alone)) == 4
    due = at_step(12)
    doom(plain, "thinker", lambda batch: sizes.append(len(batch)) or due(batch))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, requests)) == alone
    assert plain.stats()["resumes"]
    assert max(sizes) > 1


def test_logit_bias_equals_transformers(plain, tiny):
    free = checkpoints.reference(tiny, "Hi", 12)
    bias = {free[0]: -100.0, 70: 2.5}
    expected = checkpoints.reference(tiny, "Hi", 12, sequence_bias={(token,): each for token, each in bias.items()})
    assert list(plain.generate("Hi", max_tokens=12, logit_bias=bias).tokens) == expected != free


def test_a_mask_and_a_bias_hold_for_their_own_row():
    allowed = np.packbits([1, 0, 1, 0, 0, 0, 0, 0, 0, 1, *[1] * 22], bitorder="little").tobytes()
    draws = [Draw(TokenSampling(), 0, bias={"1": 2.0}), Draw(TokenSampling(), 0, allowed=allowed, bias={"9": -1.0})]
    expected = [[0, 2, *[0] * 8], [0, -np.inf, 0, *[-np.inf] * 6, -1]]
    assert batch_of(draws, 10).adjust(torch.zeros(2, 10)).tolist() == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"response_format": held_to({"type": "array", "uniqueItems": True})}, "response_format is not .*uniqueItems"),
        ({"response_format": held_to({"$ref": "http://127.0.0.1:9/a"})}, "response_format is not supported"),
        ({"response_format": held_to({"type": "integer", "minimum": 2, "maximum": 1})}, "response_format"),
        ({"response_format": held_to({"description": "a" * 300_000})}, "at most 262144"),
        ({"response_format": "(a"}, "response_format is not supported"),
        ({"response_format": "a\\"}, "lone backslash"),
        ({"response_format": "json"}, "read as a regex"),
        ({"response_format": ["a"], "stop": "a"}, "stop cannot be used"),
        ({"response_format": ["a"], "sampling": {"thinker": {"forced_tokens": [1]}}}, "forced_tokens do not fit"),
        ({"tool_choice": "required"}, "tools has none such"),
        ({"tools": [tool("f", {"type": "object", "not": {}}, strict=True)]}, r"tools\.0\.function\.parameters"),
        ({"logit_bias": {10**6: 1}}, "must be below"),
    ],
)
def test_refusals(plain, fields, message):
    with pytest.raises(omni.InvalidRequest, match=message), plain.stream("Hi", **fields):
        pass


def test_a_schema_that_stalls_the_compiler_is_refused_and_long_fixed_text_is_not_followed_ahead(plain):
    levels = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2, "properties": {f"p{n}": {}}} for n in range(40)}
    with pytest.raises(omni.InvalidRequest, match="response_format is"):
        plain.generate("Hi", response_format=held_to({"$ref": "#/$defs/d0", "$defs": levels | {"d40": CITY}}))
    assert plain.generate("Hi", response_format="x(a{1000}){1000}", max_tokens=4).text == "xaaa"


def test_a_loose_tool_with_a_schema_that_we_lack_takes_any_object(plain):
    loose = [tool("f", {"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}})]
    reply = plain.generate("Hi", tools=loose, tool_choice="required", max_tokens=45)
    assert reply.tool_calls[0].arguments.startswith("{")
    assert "any JSON object" in reply.warnings[0]


def test_a_thinker_with_no_tools_of_its_own_calls_each_once_before_its_format():
    def offered(trained):
        return list(shape_of(TextSampling(response_format=["a"]), TOOLS, trained, called_since_user(turns)).tools)

    call = {"role": "assistant", "tool_calls": [{"function": {"name": "weather"}}]}
    turns = [{"role": "user"}, call, {"role": "tool"}]
    assert (offered(False), offered(True)) == (["time"], ["weather", "time"])
    turns.append({"role": "user"})
    assert offered(False) == ["weather", "time"]


def test_a_stop_string_does_not_cut_a_held_call(plain, tiny):
    forced = {"thinker": {"forced_tokens": transformers.AutoTokenizer.from_pretrained(tiny).encode("<tool_call>")}}
    reply = plain.generate("Hi", tools=[tool("f", CITY)], stop=["\n", "city"], sampling=forced, max_tokens=80)
    assert reply.finish_reason == "tool_calls"
    jsonschema.validate(json.loads(reply.tool_calls[0].arguments), CITY)
