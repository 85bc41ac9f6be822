"""`thinker.url`, against a mock with the habits of real servers, and against a second pipeline."""

import asyncio
import contextlib
import json
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from hypothesis import given
from hypothesis import strategies as st

import omni
from stages.endpoint.stage import MAX_KEPT, MAX_PIECES, _KeptCalls
from stages.endpoint.turns import CONTINUE, NO_RESULT, in_order
from tests.deployments.servers import b64, client_of, listening, served
from tests.omni.media.files import image_file
from tests.support import at_step, doom, eventually, free_port, spoken

KEY = "sk-very-secret"
DONE = "data: [DONE]\n\n"
TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]


def chat_turn(role, content):
    return {"role": role, "content": content}


def calling(*ids):
    calls = [{"id": id, "type": "function", "function": {"name": "f", "arguments": "{}"}} for id in ids]
    return chat_turn("assistant", "") | {"tool_calls": calls}


def result(id, content):
    return chat_turn("tool", content) | {"tool_call_id": id}


def event(delta=None, reason=None, **more):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": reason}]
    return f"data: {json.dumps({'choices': choices} | more, ensure_ascii=False)}\n\n"


def streamed(*texts):
    return [*(event({"content": text}) for text in texts), event({}, "stop"), DONE]


@pytest.fixture(scope="module")
def _mock():
    """`script` is a status, a body and maybe headers, or what to send: text, or an Event to wait for.

    `refuses` has the error for each field that it does not take.
    """
    app = FastAPI()
    mock = SimpleNamespace(bodies=[], keys=[], open=0, script=[])

    async def lines(script):
        mock.open += 1
        try:
            for each in script:
                while isinstance(each, threading.Event) and not each.is_set():
                    await asyncio.sleep(0.01)
                yield each if isinstance(each, str) else ": keep-alive\n\n"
        finally:
            mock.open -= 1

    @app.post("/v1/chat/completions")
    async def chat(http: Request):
        mock.bodies.append(await http.json())
        mock.keys.append(http.headers.get("authorization"))
        for name in sorted(mock.refuses.keys() & mock.bodies[-1].keys()):
            return JSONResponse({"error": mock.refuses[name]}, 400)
        if isinstance(mock.script, tuple):
            return JSONResponse(mock.script[1], mock.script[0], *mock.script[2:])
        return StreamingResponse(lines(mock.script), media_type="text/event-stream")

    with listening(app) as mock.url:
        yield mock


@omni.stage(inputs={"text": "text"}, outputs={"audio": "audio"}, per_chunk=True)
def talker(text):
    return omni.Audio(np.float32(list(text.encode())), 8000)


@contextlib.contextmanager
def proxy_to(url, model="big", **settings):
    overrides = {"thinker": {"url": f"{url}/v1", "model": model, **settings}}
    graph = omni.Graph([omni.load("lite", overrides)["thinker"], talker], outputs=["text", "audio"])
    with omni.Pipeline(graph, runtime="local", overrides=overrides) as pipeline:
        yield pipeline


@pytest.fixture
def mock(_mock, monkeypatch):
    monkeypatch.setenv("MOCK_KEY", KEY)
    _mock.bodies = []
    _mock.refuses = {}
    _mock.script = streamed("Hi")
    with proxy_to(_mock.url, api_key_env="MOCK_KEY", step_timeout=3) as _mock.pipeline:
        yield _mock
    eventually(lambda: not _mock.open)


def voiced(reply):
    return bytes(reply.audio.samples.astype(np.uint8)).decode()


def test_what_goes_out(mock):
    mock.script = streamed("Hi")
    png = image_file(np.zeros((4, 4, 3), np.uint8))
    tools = [{"type": "function", "function": {"name": "f"}}]
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": "é"}'}}
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64(png)}", "detail": "low"}}
    messages = [
        {"role": "user", "content": [picture, {"type": "text", "text": "What?"}], "name": "Ada"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "42"},
    ]
    settings = {
        "temperature": 0,
        "max_tokens": 5,
        "seed": 7,
        "response_format": {"type": "json_object"},
        "tools": tools,
    }
    mock.pipeline.generate(messages=messages, **settings, n=1)
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    assert mock.bodies == [{"model": "big", "messages": messages} | settings | streaming]
    assert mock.keys[-1] == f"Bearer {KEY}"
    assert KEY not in str(mock.pipeline.stats()) + str(mock.pipeline.config)
    for name, value in {"beam_width": 2, "logprobs": True, "adapter": "a"}.items():
        with pytest.raises(omni.InvalidRequest, match=f"{name} is not supported"):
            mock.pipeline.generate("Hi", **{name: value})


def test_settings_go_in_the_form_that_all_servers_read(mock):
    def sent(**fields):
        mock.pipeline.generate("Hi", **fields)
        usual = ("model", "messages", "stream", "stream_options")
        return {name: value for name, value in mock.bodies[-1].items() if name not in usual}

    def schema(**name):
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": {}, **name}}}

    named = {"type": "function", "function": {"name": "g"}}
    assert sent() == {}
    assert sent(sampling={"thinker": {"seed": 0}}) == {"seed": 0}
    assert sent(tools=TOOLS, tool_choice="none", parallel_tool_calls=False) == {}
    assert sent(tools=TOOLS, tool_choice=named) == {"tools": TOOLS[1:], "tool_choice": "required"}
    assert sent(reasoning=False) == {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False}}
    assert sent(**schema()) == schema(name="reply")
    assert sent(**schema(name="Box[int]")) == schema(name="Box_int_")
    for name, value in [("tool_choice", named), ("response_format", "a+"), ("response_format", ["yes", "no"])]:
        with pytest.raises(omni.InvalidRequest) as refusal:
            sent(tools=TOOLS[:1], **{name: value})
        assert refusal.value.param == name


def test_a_refused_field_is_renamed_or_left_out_with_a_warning(mock):
    mock.refuses = {
        "max_tokens": {"message": "Unsupported parameter", "param": "max_tokens", "code": "unsupported_parameter"},
        "chat_template_kwargs": {"message": "Unknown parameter: 'chat_template_kwargs'."},
        "repeat_penalty": {"message": "repeat_penalty is not supported"},
        "reasoning_effort": {"message": '"llama3.2" does not support thinking'},
        "seed": {"message": 'Unknown name "seed": Cannot find field.'},
        "top_k": {"message": "Unknown parameter: 'top_k'."},
    }
    reply = mock.pipeline.generate("Hi", max_tokens=5, reasoning=True, seed=1, repetition_penalty=2)
    assert (reply.text, [each.split()[0] for each in reply.warnings]) == ("Hi", ["reasoning_effort", "seed"])
    assert (mock.bodies[-1]["max_completion_tokens"], mock.bodies[-1]["repetition_penalty"]) == (5, 2)

    mock.bodies.clear()
    del mock.refuses["reasoning_effort"]
    assert mock.pipeline.generate("Hi", max_tokens=6, reasoning=False).warnings == ()
    assert [(each["max_completion_tokens"], each["reasoning_effort"]) for each in mock.bodies] == [(6, "none")]
    with pytest.raises(omni.InvalidRequest, match="top_k"):
        mock.pipeline.generate("Hi", top_k=3)


def test_what_an_endpoint_passes_over_is_named(mock):
    def warned(**fields):
        return [each.split()[0] for each in mock.pipeline.generate("Hi", **fields).warnings]

    assert warned(top_k=3) == []
    assert warned(tools=TOOLS, tool_choice="required") == ["tool_choice"]
    mock.script = [event({"content": "Hi"}, "stop", system_fingerprint="fp_ollama"), DONE]
    assert warned(top_k=3, top_p=0.5, logit_bias={1: 1}) == ["top_k", "logit_bias"]
    mock.script = [event({"tool_calls": calling("a", "b")["tool_calls"]}, "tool_calls"), DONE]
    reply = mock.pipeline.generate("Hi", tools=TOOLS, parallel_tool_calls=False)
    assert ([call.id for call in reply.tool_calls], len(reply.warnings)) == (["a"], 1)
    mock.script = streamed("Hmm.</th", "ink>Yes.")
    assert "--reasoning-parser" in mock.pipeline.generate("Hi").warnings[0]
    mock.script = streamed("<think>Hmm.</think>Yes.")
    assert warned(modalities=["text"]) == []


def test_a_live_conversation_is_put_in_order(mock):
    ask = chat_turn("user", "Look.")
    more = chat_turn("user", "Well?")
    answer = chat_turn("assistant", "Wait.")
    mock.pipeline.generate(messages=[result("old", "0"), ask, calling("a", "b"), more, answer, result("b", "2")])
    assert mock.bodies[0]["messages"] == [
        chat_turn("user", "A tool returned: 0"), ask, calling("a", "b"), result("a", NO_RESULT), result("b", "2"), more,
        answer, chat_turn("user", CONTINUE),
    ]  # fmt: skip


IDS = st.sampled_from("abc")
TURNS = st.one_of(
    st.builds(chat_turn, st.sampled_from(["user", "assistant", "tool"]), st.just("")),
    st.lists(IDS, min_size=1, unique=True).map(lambda ids: calling(*ids)),
    st.builds(result, IDS, st.just("")),
)


@given(st.lists(TURNS, min_size=1))
def test_any_conversation_keeps_its_words_and_meets_the_rules_of_chat_apis(turns):
    turns = [turn | {"content": f"<{at}>"} for at, turn in enumerate(turns)]
    ordered = in_order(turns)
    due = []
    for turn in ordered:
        if due:
            assert turn["tool_call_id"] == due.pop(0)
        else:
            assert turn["role"] != "tool"
            due = [call["id"] for call in turn.get("tool_calls", ())]
    assert ordered[-1]["role"] != "assistant"
    assert all(str(ordered).count(turn["content"]) == 1 for turn in turns)
    assert in_order(ordered) == ordered


def test_levels_reasoning_tokens_and_a_cut_over_http(mock):
    usage = {"prompt_tokens": 5, "completion_tokens": 100}
    thinking = [event({"reasoning": "Hm"}), event({"reasoning": "m."}), event({"content": "Well,"}, "length")]
    with served(mock.pipeline) as url:
        client = client_of(url)
        for details, expected in [({"reasoning_tokens": 10}, 10), (None, 2)]:
            mock.script = [*thinking, event(usage=usage | {"completion_tokens_details": details}), DONE]
            response = client.responses.create(model="graph", input="Hi", reasoning={"effort": "high"})
            assert response.usage.output_tokens_details.reasoning_tokens == expected
        switch = {"chat_template_kwargs": {"enable_thinking": True}}
        client.chat.completions.create(
            model="graph", messages=[chat_turn("user", "Hi")], reasoning_effort="low", extra_body=switch
        )
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.warnings == []
    assert [body["reasoning_effort"] for body in mock.bodies] == ["high", "high", "low"]


def test_a_reply_ends_soon_after_its_finish_reason(mock):
    mock.script = [event({"content": "Hi"}, "length"), threading.Event()]
    start = time.monotonic()
    assert mock.pipeline.generate("Hi").finish_reason == "length"
    assert time.monotonic() - start < 2.9  # step_timeout is 3


def test_each_servers_words_for_too_long(mock):
    for words in [
        "This model's maximum context length is 4096 tokens.",
        "The decoder prompt (length 5000) is longer than the maximum model length of 4096.",
        "the input is longer than the context length",
    ]:
        mock.script = (400, {"error": {"message": words, "param": "max_tokens"}})
        with pytest.raises(omni.InvalidRequest) as refusal:
            mock.pipeline.generate("Hi", max_tokens=9)
        assert refusal.value.code == "context_length_exceeded"
    assert len(mock.bodies) == 3


def test_whether_and_when_to_try_again_is_passed_on(mock):
    with served(mock.pipeline) as url:
        for mock.script, expected in [
            ((429, {}, {"Retry-After": "40"}), (429, "40", None)),
            ((503, {}, {"Retry-After": "nan"}), (503, "1", None)),
            ((429, {"error": {"code": "insufficient_quota"}}), (500, None, "false")),
            ((500, {}), (500, "1", None)),
            ((500, {}, {"x-should-retry": "false"}), (500, None, "false")),
        ]:
            answer = httpx.post(f"{url}/v1/responses", json={"input": "Hi"}, trust_env=False)
            assert (answer.status_code, *map(answer.headers.get, ["retry-after", "x-should-retry"])) == expected


def test_what_comes_back(mock):
    def piece(index, name=None, arguments=None, id=None):
        return event({"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]})

    whole = event({"content": "One\u2028é"})
    mock.script = [
        ": ping\r\n\r\n", event(), event({"role": "assistant", "content": None}), event({"reasoning": "Hmm. "}),
        event({"content": "<think>So.</th"}), event({"content": "ink>"}), whole[:30], whole[30:].replace("\n", "\r\n"),
        piece(0, "f", "", "a"), piece(1, "g", '{"y"', "b"), piece(0, None, '{"x": 1}'), piece(1, None, ": 2}"),
        piece(1, "h", {"z": 3}, "c"), event({}, "tool_calls"),
        event(usage={"prompt_tokens": 9, "completion_tokens": 4, "prompt_tokens_details": None}), DONE,
    ]  # fmt: skip
    reply = mock.pipeline.generate("Hi")
    assert (reply.text, voiced(reply), reply.reasoning) == ("One\u2028é", "One\u2028é", "Hmm. So.")
    assert [(c.id, c.name, c.arguments) for c in reply.tool_calls] == [
        ("a", "f", '{"x": 1}'), ("b", "g", '{"y": 2}'), ("c", "h", '{"z": 3}'),
    ]  # fmt: skip
    assert (reply.finish_reason, reply.usage) == ("tool_calls", omni.Usage(9, 4, 0, 2))


@pytest.mark.parametrize(
    ("script", "status", "message"),
    [
        ((400, {"error": {"message": f"bad top_k for {KEY}"}}), 400, "bad top_k for ***"),
        ((429, {"error": "slow down"}), 429, "slow down"),
        ((401, {"error": {"message": f"wrong key {KEY[:9]}..."}}), 500, "check the key"),
        ((404, {"detail": "no model"}), 500, "check thinker.url and thinker.model"),
        ([event({"content": "Half"})], 503, "cut short"),
        ([event({"content": "Half"}, "abort"), DONE], 503, "gave up"),
        ([DONE], 503, "cut short"),
        (['data: {"object": "error", "message": "no", "code": 400}\n\n', DONE], 400, "no"),
        (['error: {"code": 400, "message": "too long"}\n\n'], 400, "too long"),
        (["data: <html>\n\n"], 500, "not a JSON object"),
        ([threading.Event()], 504, "did not answer in time"),
    ],
)
def test_errors_keep_their_meaning(mock, script, status, message, caplog):
    mock.script = script
    with served(mock.pipeline) as url:
        body = {"messages": [{"role": "user", "content": "Hi"}], "stream": isinstance(script, tuple)}
        answer = httpx.post(f"{url}/v1/chat/completions", json=body, trust_env=False, timeout=30)
    assert answer.status_code == status
    assert message in answer.text
    assert KEY[:9] not in answer.text + caplog.text


def test_a_refused_connection_and_bad_settings():
    with (
        proxy_to(f"http://127.0.0.1:{free_port()}") as pipeline,
        pytest.raises(omni.StageDied, match="cannot connect"),
    ):
        pipeline.generate("Hi")
    for url, settings, message in [
        ("127.0.0.1:9", {}, "thinker.url: it is like"),
        (f"http://me:{KEY}@127.0.0.1:9", {}, "api_key_env"),
        ("http://127.0.0.1:9", {"model": None}, "needs thinker.model"),
        ("http://127.0.0.1:9", {"api_key_env": KEY}, "holds no key"),
    ]:
        with pytest.raises(omni.ConfigError, match=message) as refusal, proxy_to(url, **settings):
            pass
        assert KEY not in str(refusal.value)


def test_many_run_at_once_with_no_thread_each_and_a_cancel_closes_its_request(mock):
    mock.script = [event({"content": "a"}), go := threading.Event(), *streamed("b")]
    before = threading.active_count()
    streams = [mock.pipeline.stream("Hi", modalities=["text"]) for _ in range(60)]
    assert {next(each).text for each in streams} == {"a"}
    assert mock.open == 60
    assert threading.active_count() < before + 40
    streams.pop().close()
    eventually(lambda: mock.open == 59, 2)
    go.set()
    assert {next(each).text for each in streams} == {"b"}


@pytest.mark.parametrize("ended", [False, True])
def test_a_later_stages_death_does_not_ask_again(mock, ended):
    go = threading.Event()
    mock.script = [event({"content": "One. "}), *[go] * (not ended), *streamed("Two.")]
    finished = lambda _: not ended or eventually(lambda: not mock.pipeline.stats()["stages"][0]["active"])  # noqa: E731
    doom(mock.pipeline, "talker", finished)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(mock.pipeline.generate, "Hi")
        eventually(lambda: mock.pipeline.stats()["resumes"])
        go.set()
        reply = running.result()
    assert (reply.text, voiced(reply), len(mock.bodies)) == ("One. Two.", "One. Two.", 1)


def test_kept_replies_are_bounded_in_number_and_size_and_an_evicted_one_is_read_no_further():
    def call(pieces):
        return SimpleNamespace(completion=SimpleNamespace(pieces=range(pieces)), reading=Future())

    kept = _KeptCalls(MAX_PIECES)
    calls = [call(1) for _ in range(MAX_KEPT + 1)]
    kept.update(enumerate(calls))
    assert len(kept) == MAX_KEPT
    assert [call.reading.cancelled() for call in calls[:2]] == [True, False]
    assert not kept.pop(1).reading.cancelled()
    kept["long"] = call(2 * MAX_PIECES)
    assert list(kept) == ["long"]


def test_a_budget_counts_pieces(mock):
    mock.script = [*streamed(*"abcdefgh")[:-2], threading.Event()]
    reply = mock.pipeline.generate("Hi", controller=omni.controllers.budget(every=2, limit=3), modalities=["text"])
    assert (reply.text, reply.finish_reason) == ("abcd", "length")


def test_its_own_death_fails_a_reply_that_has_begun(mock):
    mock.script = [event({"content": "One. "}), go := threading.Event(), *streamed("Two.")]
    with mock.pipeline.stream("Hi", modalities=["text"]) as events:
        assert next(events).text == "One. "
        doom(mock.pipeline, "thinker", at_step(1))
        go.set()
        with pytest.raises(omni.StageDied, match="lost in mid-reply"):
            list(events)
    assert len(mock.bodies) == 1


@pytest.mark.slow
def test_a_second_server_as_the_thinker_gives_the_same_reply(lite, question):
    with (
        served(lite) as url,
        omni.Pipeline("lite", runtime="local", overrides={"thinker.url": f"{url}/v1", "thinker.model": "lite"}) as own,
    ):
        ours, theirs = (each.generate(spoken(question), seed=3, max_tokens=20) for each in (own, lite))
    assert (ours.text, ours.usage.completion_tokens) == (theirs.text, theirs.usage.completion_tokens)
    np.testing.assert_allclose(ours.audio.samples, theirs.audio.samples, atol=1e-4)
