"""The real models on four actors behind Serve, through every door."""

import asyncio
import base64
import io
import wave

import httpx
import numpy as np
import openai
import pytest
import soxr
from ray import serve

import omni
from deployments.app import build
from omni.media.encode import encode
from omni.types.events import collect
from tests.support import assert_same_reply, by_name, eventually, is_idle, spoken

SKY = [{"role": "user", "content": "Why is the sky blue?"}]
SPEECH = {"model": "lite", "modalities": ["text", "audio"], "seed": 3, "max_tokens": 20}


@pytest.fixture(scope="module")
def handle(serve_url):
    yield serve.run(build({"model": "lite"}), name="omni")
    serve.delete("omni")


@pytest.fixture
def http(handle, serve_url):
    with httpx.Client(base_url=serve_url, timeout=60, trust_env=False) as http:
        yield http
        eventually(lambda: is_idle(http.get("/stats").json()))


@pytest.fixture
def client(http, serve_url):
    return openai.OpenAI(base_url=f"{serve_url}/v1", api_key="unused", max_retries=0)


def audio_part(data):
    return [{"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"}}]


def test_four_actors_are_ready(http, client):
    stages = by_name(http.get("/stats").json())
    assert list(stages) == ["listener", "thinker", "talker", "codec"]
    assert {stage["state"] for stage in stages.values()} == {"ready"}
    assert len({stage["pid"] for stage in stages.values()}) == len({s["gpu_ids"][0] for s in stages.values()}) == 4
    assert http.get("/health").status_code == http.get("/health/live").status_code == 200
    assert [model.id for model in client.models.list()] == [client.models.retrieve("lite").id] == ["lite"]


def test_a_handles_errors_read_as_a_pipelines(handle, lite):
    with pytest.raises(omni.InvalidRequest) as local:
        lite.generate("Hello", voice="nobody")
    with pytest.raises(omni.InvalidRequest) as whole:
        handle.generate.remote("Hello", voice="nobody").result()
    with pytest.raises(omni.InvalidRequest) as streamed:
        list(handle.options(stream=True).stream.remote("Hello", voice="nobody"))
    assert str(whole.value) == str(streamed.value) == str(local.value)
    assert whole.value.param == local.value.param == "voice"


def test_ray_equals_local_through_the_handle_and_connect(handle, lite, question):
    request = omni.Request(**spoken(question), seed=5, temperature=0.7, max_tokens=16)
    expected = lite.generate(request)
    handle = serve.get_app_handle("omni")
    assert_same_reply(handle.generate.remote(request).result(), expected)
    assert_same_reply(collect(list(handle.options(stream=True).stream.remote(request.model_dump()))), expected)
    with omni.connect() as remote:
        assert_same_reply(asyncio.run(remote.agenerate(request)), expected)
        with remote.stream(request) as stream:
            next(event for event in stream if isinstance(event, omni.TextDelta))
            assert stream.usage.prompt_tokens == expected.usage.prompt_tokens
            assert list(stream)[-1].usage == stream.usage


def test_text_whole_and_streamed(client, lite):
    expected = lite.generate(messages=SKY, max_tokens=12, modalities=["text"])
    fields = {
        "model": "lite",
        "messages": SKY,
        "max_completion_tokens": 12,
        "user": "u",
        "store": False,
        "n": 1,
    }
    whole = client.chat.completions.create(**fields)
    (choice,) = whole.choices
    assert (choice.message.content, choice.message.audio, choice.finish_reason) == (
        expected.text,
        None,
        "length",
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (
        36,
        12,
        48,
    )
    *chunks, last = client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert (last.choices, last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens) == ([], 48, 32)


def test_speech_whole_and_streamed_is_the_pipelines_at_24_khz(client, lite, question):
    messages = [{"role": "user", "content": audio_part(encode(question.samples, question.sample_rate, "wav"))}]
    whole = client.chat.completions.create(messages=messages, audio={"voice": "john", "format": "wav"}, **SPEECH)
    message = whole.choices[0].message
    with wave.open(io.BytesIO(base64.b64decode(message.audio.data))) as file:
        assert file.getparams()[:3] == (1, 2, 24_000)
        pcm = file.readframes(file.getnframes())
    expected = lite.generate(messages=messages, voice="john", seed=3, max_tokens=20)
    assert message.content == message.audio.transcript == expected.text
    assert "Paris" in expected.text
    resampled = soxr.resample(expected.audio.samples, 22_050, 24_000)
    np.testing.assert_allclose(np.frombuffer(pcm, "<i2") / 32768, resampled, atol=1e-4, rtol=0)

    audio = {"voice": "john", "format": "pcm16"}
    choices = [
        c.choices[0] for c in client.chat.completions.create(messages=messages, audio=audio, stream=True, **SPEECH)
    ]
    deltas = [choice.delta.audio for choice in choices if choice.delta.audio]
    assert b"".join(base64.b64decode(delta.data or "") for delta in deltas) == pcm
    assert "".join(delta.transcript or "" for delta in deltas) == expected.text
    assert not any(choice.delta.content for choice in choices)
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["stop"]

    follow_up = [*messages, message, {"role": "user", "content": "And of Italy?"}]
    assert (
        "Rome"
        in client.chat.completions.create(model="lite", messages=follow_up, max_tokens=12).choices[0].message.content
    )


def test_the_sdk_can_assemble_a_streamed_reply(client):
    with client.chat.completions.stream(
        **user_message("What is the capital of France?"), audio={"voice": "alloy", "format": "pcm16"}, **SPEECH
    ) as stream:
        audio = stream.get_final_completion().choices[0].message.audio
    assert audio.transcript == "The capital of France is Paris."
    assert audio.id.count("audio_") == 1


def user_message(content):
    return {"messages": [{"role": "user", "content": content}]}


BAD = [
    ({"model": "llama"}, 404, "unknown model 'llama'"),
    ({"modalities": ["audio"], "audio": {"voice": "bob", "format": "pcm16"}}, 400, "ljspeech, john"),
    (user_message("word " * 9000), 400, "context is 8192"),
    (
        user_message([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]),
        400,
        "not take image input; send only text and audio; a small model that sees is HuggingFaceTB/SmolVLM",
    ),
    (
        user_message([{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}]),
        400,
        "server.media_hosts",
    ),
    (user_message(audio_part(b"not audio")), 400, "cannot be decoded"),
    (user_message(audio_part(encode(np.zeros(0, np.float32), 16_000, "wav"))), 400, "no samples"),
    (user_message([{"type": "audio", "audio": "README.md"}]), 400, "'audio' are not supported"),
    (user_message(""), 400, "empty"),
    (user_message(None), 400, "content"),
    ({"messages": []}, 400, "messages"),
    ({"temperature": -1}, 400, "temperature"),
    ({"n": 2, "modalities": ["audio"]}, 400, "n above 1"),
    ({"tool_choice": "required"}, 400, "tools has none such"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, 400, "response_format"),
    ({"logit_bias": {"1": 101}}, 400, "logit_bias"),
    ({"inputs": {"text": "hi"}}, 400, "inputs is not supported"),
    ({"modalities": ["video"]}, 400, "modalities"),
    ({"sampling_params_list": [{}, {"top_q": 5}]}, 400, "talker.top_q"),
]


def test_bad_requests_get_a_4xx_before_the_first_byte_and_harm_no_other(http, handle, lite):
    healthy = omni.Request(messages=SKY, seed=1, max_tokens=40)
    running = handle.generate.remote(healthy)
    for fields, status, message in BAD:
        for stream in (False, True):
            response = http.post("/v1/chat/completions", json={"messages": SKY, "stream": stream} | fields)
            error = response.json()["error"]
            assert (response.status_code, error["type"]) == (status, "invalid_request_error"), fields
            assert message in error["message"]
            assert error.keys() == {"message", "type", "param", "code"}
    for body in (
        b"{",
        b"[]",
        b"\xff",
        b"[" * 100_000,
        b'{"messages": [{"role": "\\ud800"}]}',
        b'{"\\ud800": 1}',
    ):
        response = http.post("/v1/chat/completions", content=body)
        assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")
    assert_same_reply(running.result(), lite.generate(healthy))


def test_a_dropped_connection_frees_the_kv_cache_early(http):
    before = by_name(http.get("/stats").json())["thinker"]["steps"]
    body = {
        "messages": SKY,
        "modalities": ["audio"],
        "stream": True,
        "sampling": {"thinker": {"min_tokens": 4000}},
    }
    with http.stream("POST", "/v1/chat/completions", json=body) as response:
        next(line for line in response.iter_lines() if '"data"' in line)
    eventually(lambda: is_idle(http.get("/stats").json()))
    assert by_name(http.get("/stats").json())["thinker"]["steps"] - before < 1000
