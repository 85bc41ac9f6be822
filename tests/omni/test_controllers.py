"""With a thinker whose reply is forced, and a talker whose sound is the bytes of its text."""

import asyncio

import numpy as np
import pytest
import transformers
from fastapi.testclient import TestClient
from hypothesis import example, given
from hypothesis import strategies as st

import omni
from deployments.web import create_app
from omni.controllers import best_of, budget, guard
from omni.media.sentences import first_part
from omni.types.events import collect
from tests.omni.engine import checkpoints
from tests.support import eventually, is_idle, of_kind

PARAMETERS = {"type": "object", "properties": {"a": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]


@omni.stage(inputs={"text": "text"}, outputs={"audio": "audio"})
def talker(text):
    samples = np.frombuffer((text or "").encode(), np.uint8).astype(np.float32) / 256
    return {"samples": samples, "sample_rate": 24_000, "text_end": len(text or "")}


def voiced(reply):
    return bytes((reply.audio.samples * 256).astype(np.uint8)).decode() if reply.audio else ""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.build("qwen3", tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def pipeline(folder):
    graph = omni.Graph([checkpoints.spec(folder), talker], outputs=["text", "audio"])
    settings = {"controllers.short.use": "budget", "controllers.short.limit": "15", "limits.max_requests": 2}
    with omni.Pipeline(graph, runtime="local", overrides=settings) as pipeline:
        yield pipeline
        eventually(lambda: is_idle(pipeline.stats()))


@pytest.fixture(scope="module")
def saying(folder):
    encode = transformers.AutoTokenizer.from_pretrained(folder).encode
    return lambda text: {"sampling": {"thinker": {"forced_tokens": encode(text + "<|im_end|>")}}}


def test_a_budget_keeps_and_speaks_what_was_made(pipeline, saying):
    text = "One, two and three. Four is next. " * 5
    events = list(pipeline.stream("Hi", controller=budget, **saying(text)))
    reply = collect(events)
    assert (reply.text, voiced(reply), reply.finish_reason) == (text[:110], text[:110], "length")
    assert reply.usage == omni.Usage(20, 110)
    assert [event.index for event in events] == list(range(len(events)))
    assert [len(event.tokens) for event in of_kind(events, omni.TextDelta)] == [10] * 11
    assert [event.text_end for event in of_kind(events, omni.AudioDelta)][:3] == [5, 20, 34]
    assert pipeline.generate("Hi", controller=budget(every=4, limit=8), **saying(text)).text == text[:12]
    short = pipeline.generate("Hi", controller=budget(limit=3), **saying("Fine."))
    assert (short.text, voiced(short), short.finish_reason) == ("Fine.", "Fine.", "stop")


def test_best_of_n_speaks_the_likeliest(pipeline):
    reply = pipeline.generate("Hi", controller=best_of(n=5), seed=10, max_tokens=30)
    fields = {"max_tokens": 30, "temperature": 0.8, "logprobs": True, "modalities": ["text"]}
    drawn = [pipeline.generate("Hi", seed=seed, **fields) for seed in range(10, 15)]
    best = max(drawn, key=lambda each: each.cumulative_logprob / each.usage.completion_tokens)
    assert reply.tokens == best.tokens != drawn[0].tokens
    assert voiced(reply) == best.text
    assert not reply.logprobs
    assert reply.usage.completion_tokens == sum(each.usage.completion_tokens for each in drawn)


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("Yes. It is TOP  **secret**, you know.", "Yes. It is "),
        ("It is top.\nSecret", "It is "),
        ("cat", ""),
        ("A catalogue, a bobcat, and a cat.", "A catalogue, a bobcat, and a "),
        ("这是秘密的", "这是"),
        ("राजधानी दिल्ली है।", "राजधानी "),
        ("The top secretary's top", None),
    ],
)
def test_a_guard_stops_before_the_phrase(pipeline, saying, text, kept):
    reply = pipeline.generate(
        "Hi", controller=guard(phrases=["top secret", "cat", "秘密", "दिल्ली"], instead="No."), **saying(text)
    )
    expected, reason = (text, "stop") if kept is None else (kept + "No.", "content_filter")
    assert (reply.text, voiced(reply), reply.finish_reason) == (expected, expected, reason)


def test_sampling_layers_partial_output_and_retries(pipeline):
    seen = {}

    @omni.controller(sampling={"thinker": {"max_tokens": 7, "min_tokens": 3, "temperature": 1}})
    async def steer(run):
        default, own = await asyncio.gather(run.submit("thinker"), run.submit("thinker", max_tokens=4))
        call = run.submit("thinker", max_tokens=400, stream_step=5, logprobs=True)
        await anext(call)
        again = call.retry(max_tokens=3)
        seen.update(default=default, own=own, cut=await call, again=await again, logprobs=call.logprobs)
        run.send(await run.submit("talker", inputs={"text": "Direct"}))

    assert voiced(pipeline.generate("Hi", controller=steer, seed=1)) == "Direct"
    assert [seen[name].usage.completion_tokens for name in ("default", "own", "again")] == [7, 4, 3]
    assert seen["cut"].finish_reason == "cancelled"
    assert len(seen["cut"].tokens) == len(seen["logprobs"])
    assert 5 <= len(seen["cut"].tokens) < 20  # one event, which waits until its characters are whole
    pipeline.generate("Hi", controller=steer, seed=1, max_tokens=5)
    assert [seen[name].usage.completion_tokens for name in ("default", "own")] == [5, 4]


def test_a_controllers_request_is_cancelled_counted_and_fails_like_any_other(pipeline):
    async def forever(run):
        run.say("Wait")
        while True:
            await run.submit("thinker")

    async def broken(run):
        run.submit("thinker", max_tokens=400)
        raise SystemExit

    with pipeline.stream("Hi", controller=forever, id="a") as one, pipeline.stream("Hi", controller=forever):
        with pytest.raises(omni.InvalidRequest, match="in use"):
            pipeline.generate("Hi", id="a")
        with pytest.raises(omni.Overloaded):
            pipeline.generate("Hi")
        assert pipeline.cancel("a")
        with pytest.raises(omni.Cancelled):
            list(one)
    eventually(lambda: is_idle(pipeline.stats()))
    with pytest.raises(omni.StageError, match="controller broken failed"):
        pipeline.generate("Hi", controller=broken)
    with pytest.raises(omni.InvalidRequest, match="context is 512"):
        pipeline.stream("x" * 600, controller=budget).__enter__()


def test_over_http_only_registered_names_are_taken(pipeline, saying):
    http = TestClient(create_app(pipeline))
    body = {"messages": [{"role": "user", "content": "Hi"}], **saying("x" * 50)}
    choice = http.post("/v1/chat/completions", json=body | {"controller": "short"}).json()["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("x" * 20, "length")
    for name in ("budget", "os:system", {"use": "budget"}):
        assert http.post("/v1/chat/completions", json=body | {"controller": name}).status_code == 400


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"use": "nope"}, "best_of, budget, guard"),
        ({"use": "budget", "limt": 3}, "limt is not supported"),
        ({"use": "guard"}, "phrases"),
        ({"use": "guard", "phrases": ["..."]}, "phrases.0"),
        ({"use": "os:system"}, "async def"),
    ],
)
def test_bad_registrations(entry, message):
    with pytest.raises(omni.ConfigError, match=message):
        omni.Pipeline("echo", runtime="local", overrides={"controllers": {"mine": entry}})


@given(st.text("Aa1 .,!\n。", max_size=30), st.text("Aa1 .", max_size=5), st.booleans())
@example(".\n ", "1", False)
@example(",\n ", "a", True)
def test_a_cut_never_depends_on_later_text(text, later, clauses):
    assert first_part(text, clauses) in (0, first_part(text + later, clauses))


def test_an_id_is_free_once_cancelled_and_a_stage_seed_moves_on(pipeline):
    drawn = []

    async def twice(run, **options):
        drawn.extend([(await run.submit("thinker", **options)).tokens for _ in range(2)])

    for _ in range(20):
        with pipeline.stream("Hi", id="a", controller=budget, max_tokens=400):
            pipeline.cancel("a")
    steer = omni.controller()(twice)(max_tokens=9)
    pipeline.generate("Hi", controller=steer, sampling={"thinker": {"seed": 1, "temperature": 1}})
    assert drawn[0] != drawn[1]
    for fields in ({"modalities": ["tokens"]}, {"modalities": ["text"], "sampling": {"thinker": {"n": "2"}}}):
        with pytest.raises(omni.InvalidRequest, match="controller"):
            pipeline.generate("Hi", controller=budget, **fields)


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("<think>It is top secret.</think>Hello", {"reasoning": True}),
        ("<think>It is top secret</think>Hello", {"reasoning": True}),
        ('<tool_call>\n{"name": "f", "arguments": {"a": "top\\nsecret"}}\n</tool_call>', {"tools": TOOLS}),
    ],
    ids=["reasoning", "at its end", "a call"],
)
def test_a_guard_reads_reasoning_and_tool_calls(pipeline, saying, text, fields):
    reply = pipeline.generate("Hi", controller=guard(phrases=["top secret"], instead="No."), **saying(text), **fields)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ("No.", (), "content_filter")
    assert reply.reasoning.strip() in ("", "It is")
    harmless = pipeline.generate("Hi", controller=guard(phrases=["cat"]), **saying(text), **fields)
    plain = pipeline.generate("Hi", **saying(text), **fields)
    assert (harmless.text, harmless.reasoning) == (plain.text, plain.reasoning)
    assert [call.arguments for call in harmless.tool_calls] == [call.arguments for call in plain.tool_calls]


async def with_its_own_speech(run):
    run.send(await run.submit("talker", modalities=["text", "audio"]))


def test_no_request_gets_round_the_configs_controller(folder, saying):
    graph = omni.Graph([checkpoints.spec(folder), talker], outputs=["text", "audio"])
    controllers = {"safe": {"use": "guard", "phrases": ["secret"]}, "short": {"use": "budget", "every": 1, "limit": 3}}
    with omni.Pipeline(
        graph, runtime="local", overrides={"controllers": controllers, "controller": "safe"}
    ) as pipeline:
        for own in (None, "safe", best_of(n=2), budget, with_its_own_speech):
            reply = pipeline.generate("Hi", controller=own, **saying("It is secret."))
            assert (reply.text, voiced(reply), reply.finish_reason) == ("It is ", "It is ", "content_filter")
        assert pipeline.generate("Hi", controller="short", **saying("It is secret.")).text == "It i"
        body = {"messages": [{"role": "user", "content": "Hi"}], **saying("It is secret.")}
        answer = TestClient(create_app(pipeline)).post("/v1/chat/completions", json=body).json()
        assert answer["choices"][0]["message"]["content"] == "It is "
        for fields in ({"modalities": ["tokens"]}, {"taps": ["thinker->talker"]}, {"n": 2, "modalities": ["text"]}):
            with pytest.raises(omni.InvalidRequest, match="controller"):
                pipeline.generate("Hi", **fields)
        with pytest.raises(omni.InvalidRequest, match="controller"):
            pipeline.run_stage("thinker", [{"messages": [{"role": "user", "content": []}]}])
        assert voiced(pipeline.generate(inputs={"text": "My secret."}, modalities=["audio"])) == "My secret."
        eventually(lambda: is_idle(pipeline.stats()))
    with pytest.raises(omni.ConfigError, match="controller is 'sfae'"):
        omni.Pipeline(graph, runtime="local", overrides={"controllers": controllers, "controller": "sfae"})


def test_the_configs_controller_binds_a_function_that_thinks_and_runs_on_the_realtime_socket(folder):
    def think(messages, tools):
        return "It is secret."

    settings = {"controllers.safe": {"use": "guard", "phrases": ["secret"]}, "controller": "safe"}
    graph = omni.Graph([checkpoints.spec(folder), talker], outputs=["text", "audio"]).replace("thinker", think)
    with omni.Pipeline(graph, runtime="local", overrides=settings) as pipeline:
        assert pipeline.generate("Hi", sampling={"thinker": {"score_turn_end": True}}).text == "It is "
        with TestClient(create_app(pipeline)).websocket_connect("/v1/realtime?timeline=true") as socket:
            socket.send_json({"type": "response.create"})
            done = next(event for event in iter(socket.receive_json, None) if event["type"] == "response.done")
    assert done["response"]["output"][0]["content"][0]["transcript"] == "It is "
    with pytest.raises(omni.ConfigError, match="this graph has none"):
        omni.Pipeline(omni.Graph([talker]), runtime="local", overrides=settings)
