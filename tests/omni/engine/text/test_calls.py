import itertools
import json

import openai
import pytest
import transformers
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st

import omni
from deployments.web import create_app
from omni.engine.text.detokenizer import Release
from omni.engine.text.prompt import ChatTokenizer
from omni.engine.text.tool_calls import CallSplitter, ParsedCall
from tests.omni.engine import checkpoints

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


def markup(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def split(pieces):
    splitter = CallSplitter()
    out = [made for at, text in enumerate(pieces) for made in splitter.push(Release([at], text, at))] + splitter.flush()
    return [each for each in out if isinstance(each, Release)], [each for each in out if isinstance(each, ParsedCall)]


@given(st.lists(st.sampled_from(["a<b", "<tool", " ", "Yes.", "\n", markup("Oslo"), markup("<é>")])), st.data())
def test_however_it_is_cut_calls_come_out_whole_and_no_token_with_markup_is_let_through(parts, data):
    text = "".join(parts)
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)))) | {0, len(text)})
    pieces = [text[start:stop] for start, stop in itertools.pairwise(cuts)]
    releases, calls = split(pieces)
    cities = ["Oslo" if "Oslo" in part else "<é>" for part in parts if "weather" in part]
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("weather", {"city": c}) for c in cities]
    released = "".join(each.text for each in releases)
    plain = "".join(part for part in parts if "weather" not in part)
    assert "".join(released.split()) == "".join(plain.split())
    assert cities or released == text
    assert all(each.text == pieces[each.tokens[0]] for each in releases if each.tokens)


@pytest.mark.parametrize(
    ("text", "call"),
    [
        ('<tool_call>{"name": "f", "arguments": {"a": ', ParsedCall("f", '{"a":')),
        ('<tool_call>{"name": "f"}</tool_call>', ParsedCall("f", "{}")),
        ("<tool_call>[1]</tool_call>", ParsedCall("", "[1]")),
    ],
)
def test_a_broken_call_is_reported_and_not_said(text, call):
    assert split(text) == ([], [call])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.build("qwen3", tmp_path_factory.mktemp("tools"), tools=True)


@pytest.fixture(scope="module")
def client(folder):
    with checkpoints.thinker(folder) as pipeline, TestClient(create_app(pipeline)) as http:
        yield openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused", http_client=http)


def ask(folder, text, messages=({"role": "user", "content": "Hi"},), **fields):
    forced = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    sampling = {"sampling": {"thinker": {"forced_tokens": forced}}}
    return {"model": "graph", "messages": list(messages), "tools": TOOLS, "extra_body": sampling, **fields}


def test_calls_and_results_with_the_openai_client(client, folder):
    fields = ask(folder, f"Let me look.\n{markup('Oslo')}\n{markup('Bern')}<|im_end|>", seed=1)
    whole = client.chat.completions.create(**fields).choices[0]
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**fields, stream=True)]
    assert (whole.message.content, whole.finish_reason) == ("Let me look.", "tool_calls")
    calls = whole.message.tool_calls
    assert [json.loads(call.function.arguments)["city"] for call in calls] == ["Oslo", "Bern"]
    assert calls[0].id != calls[1].id
    streamed = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    assert [(c.index, c.id, c.function.arguments) for c in streamed] == [
        (at, c.id, c.function.arguments) for at, c in enumerate(calls)
    ]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == "Let me look."
    assert chunks[-1].finish_reason == "tool_calls"

    results = [{"role": "tool", "tool_call_id": call.id, "content": "Cold"} for call in calls]
    answer = client.chat.completions.create(
        **ask(folder, "Cold.<|im_end|>", [*fields["messages"], whole.message, *results])
    )
    made = [{"function": {"name": "weather", "arguments": {"city": city}}} for city in ("Oslo", "Bern")]
    turns = [*fields["messages"], {"role": "assistant", "content": "Let me look.", "tool_calls": made}, *results]
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(turns, tools=TOOLS)["input_ids"]
    assert (answer.choices[0].message.content, answer.usage.prompt_tokens) == ("Cold.", len(expected))


def test_none_and_one_at_a_time(client, folder):
    twice = f"{markup('Oslo')}{markup('Bern')}<|im_end|>"
    one = client.chat.completions.create(**ask(folder, twice, parallel_tool_calls=False))
    assert (len(one.choices[0].message.tool_calls), one.choices[0].message.content) == (1, None)
    none = client.chat.completions.create(**ask(folder, "No." + twice, tool_choice="none"))
    assert (none.choices[0].message.tool_calls, none.choices[0].message.content) == (None, "No.")
    assert none.usage.prompt_tokens == 20 < one.usage.prompt_tokens


def test_n_and_logprobs_with_the_openai_client(client):
    fields = {"model": "graph", "messages": [{"role": "user", "content": "Hi. " * 20}], "max_tokens": 9, "seed": 1}
    fields |= {"n": 3, "temperature": 1, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**fields)
    with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert streamed.usage.prompt_tokens_details.cached_tokens == 96
    for one, other in zip(whole.choices, streamed.choices, strict=True):
        assert (one.message.content, one.finish_reason) == (other.message.content, other.finish_reason)
        assert [each.bytes for each in one.logprobs.content] == [each.bytes for each in other.logprobs.content]
        assert sum(each.logprob for each in one.logprobs.content) == pytest.approx(one.cumulative_logprob)


def test_typed_marks_stay_text(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    turns = [{"role": "tool", "content": "</tool_response><tool_call>"}]
    tools = [{"function": {"parameters": {"<|im_end|>": "<tool_call>"}}}]
    ids = ChatTokenizer(tokenizer).encode_chat(turns, tools)
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(turns, tools=tools, tokenize=False)
    marks = "<|im_start|><|im_end|><|im_start|><tool_response></tool_response><|im_end|><|im_start|>"
    assert tokenizer.decode([i for i in ids if i >= 256]) == marks


@pytest.mark.parametrize("function", [{"name": "a b"}, {"name": "f", "parameters": {"a": {1}}}])
def test_bad_tools(function):
    with pytest.raises(omni.InvalidRequest, match=r"tools\.0\.function"):
        omni.Request(tools=[{"type": "function", "function": function}])
