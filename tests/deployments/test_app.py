"""The application with toy stages, under another name and prefix, and inside a user's own."""

import asyncio
import base64
import contextlib
import json
import time
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import ray
from ray import serve

import omni
from deployments.app import bind, build
from omni.config import load_config
from tests import toys
from tests.support import by_name, eventually, is_idle

ARGS = {"model": "tests.toys:graph", "limits": {"max_requests": 10, "max_input_mb": 1}}


@pytest.fixture(scope="module")
def handle(serve_url):
    yield serve.run(build(ARGS), name="toy", route_prefix="/some/where")
    serve.delete("toy")


@pytest.fixture
def http(handle, serve_url):
    with httpx.Client(base_url=f"{serve_url}/some/where", timeout=30, trust_env=False) as http:
        yield http
        eventually(lambda: is_idle(http.get("/stats").json()))


def body(prompt, **fields):
    return {"messages": [{"role": "user", "content": prompt}], "modalities": ["text", "audio"], **fields}


def stream(http, prompt):
    return http.stream("POST", "/v1/chat/completions", json=body(prompt, stream=True))


def parse(response):
    *lines, end = [line.removeprefix("data: ") for line in response.iter_lines() if line]
    assert end == "[DONE]"
    return [json.loads(line) for line in lines]


def test_every_sample_reaches_a_slow_reader_once(http):
    with stream(http, "2000") as response:
        time.sleep(2)
        choices = [chunk["choices"][0] for chunk in parse(response)]
    audio = [choice["delta"].get("audio", {}) for choice in choices]
    pcm = b"".join(base64.b64decode(delta.get("data", "")) for delta in audio)
    np.testing.assert_array_equal(np.frombuffer(pcm, "<i2"), np.arange(2000 * toys.RUN))
    assert "".join(delta.get("transcript", "") for delta in audio) == toys.text(2000)
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["stop"]


def test_streams_run_together_up_to_the_limit_and_end_with_their_connections(http):
    with contextlib.ExitStack() as open_streams:
        assert [open_streams.enter_context(stream(http, toys.ENDLESS)).status_code for _ in range(10)] == [200] * 10
        refused = http.post("/v1/chat/completions", json=body("1"))
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert (http.get("/health").status_code, http.get("/stats").json()["requests"]) == (200, 10)
        assert http.delete("/requests/absent").json() == {"cancelled": False}


def test_giving_up_on_a_whole_reply_stops_it(http):
    with pytest.raises(httpx.ReadTimeout):
        http.post("/v1/chat/completions", json=body(toys.ENDLESS), timeout=0.5)


def test_cancelling_through_a_handle_or_connect_stops_the_work(http, handle):
    events = handle.options(stream=True).stream.remote(toys.ENDLESS)
    assert next(events).index == 0
    events.cancel()

    async def in_a_notebook():
        with remote.stream(toys.ENDLESS) as events:
            assert next(events).index == 0

    with omni.connect("toy") as remote:
        asyncio.run(in_a_notebook())
        assert next(remote.stream(toys.ENDLESS)).index == 0
        eventually(lambda: is_idle(remote.stats()))
        with pytest.raises(omni.InvalidRequest, match="no output 'smell'") as refusal:
            remote.generate("1", modalities=["smell"])
        assert refusal.value.param == "modalities"
    with pytest.raises(omni.ConfigError, match="no Serve application is named 'absent'"):
        omni.connect("absent")


def test_errors_have_openais_shape(http):
    with stream(http, "9 0 3") as response:
        assert parse(response)[-1]["error"]["type"] == "server_error"
    for response, status in [
        (http.post("/v1/chat/completions", json=body("9 0 3")), 500),
        (http.post("/v1/chat/completions", content=b" " * 2**21), 413),
        (http.post("/v1/chat/completions", content=iter([b" " * 2**20] * 2)), 413),
        (http.post("/v1/chat/completions", json=body("1", stream=True, audio={"format": "mp3"})), 400),
        (http.get("/v1/nothing"), 404),
    ]:
        assert response.status_code == status
        assert response.json()["error"]["message"]


@pytest.mark.slow
def test_it_binds_into_a_users_own_application(serve_url):
    @serve.deployment(ray_actor_options={"num_cpus": 0}, graceful_shutdown_wait_loop_s=0.1)
    class Shouter:
        def __init__(self, pipeline):
            self.pipeline = pipeline

        async def __call__(self, request):
            return (await self.pipeline.generate.remote(request.query_params["n"])).text + "!"

    serve.run(Shouter.bind(build(ARGS)), name="mine", route_prefix="/shout")
    try:
        assert httpx.get(f"{serve_url}/shout?n=3", trust_env=False).text == "0 1 2 !"
    finally:
        serve.delete("mine")


@pytest.mark.slow
def test_health_answers_while_a_stage_loads_and_a_failed_start_says_why(serve_url, tmp_path):
    config = load_config("tests.toys:gated", {"system_prompt": str(tmp_path / "gate")})
    started = serve.run(bind(config, wait=False), name="slow", route_prefix="/slow").started.remote()
    try:
        with httpx.Client(base_url=f"{serve_url}/slow", trust_env=False) as http:
            assert (http.get("/health").status_code, http.get("/health/live").status_code) == (503, 200)
            assert http.get("/stats").json()["stages"][0]["state"] == "starting"
            assert http.post("/v1/chat/completions", json=body("1", modalities=["text"])).status_code == 503
        (tmp_path / "gate").touch()
        with pytest.raises(omni.ConfigError, match="no weights"):
            started.result()
    finally:
        serve.delete("slow")


def test_a_stage_that_dies_mid_stream_is_a_pause(http):
    with stream(http, "100 0.01") as response:
        psutil.Process(by_name(http.get("/stats").json())["codec"]["pid"]).kill()
        eventually(lambda: http.get("/health").status_code == 503)
        assert http.get("/health/live").status_code == 200
        assert http.post("/v1/chat/completions", json=body("1", modalities=["text"])).status_code == 200
        audio = [chunk["choices"][0]["delta"].get("audio", {}) for chunk in parse(response)]
    pcm = b"".join(base64.b64decode(delta.get("data", "")) for delta in audio)
    np.testing.assert_array_equal(np.frombuffer(pcm, "<i2"), np.arange(100 * toys.RUN))
    assert http.get("/health").status_code == 200


def test_one_id_names_a_request_everywhere(http):
    failed = http.post("/v1/chat/completions", json=body("9 0 3"))
    name = failed.headers["x-request-id"]
    assert failed.json()["request_id"] == name
    assert name in failed.json()["error"]["message"]
    logs = Path(ray._private.worker.global_worker.node.get_logs_dir_path())
    eventually(lambda: any(f"failed on request {name}" in log.read_text() for log in logs.glob("worker-*.err")))
    with http.stream(
        "POST", "/v1/chat/completions", json=body(toys.ENDLESS, stream=True), headers={"X-Request-ID": "mine"}
    ) as response:
        assert [http.delete("/requests/mine").status_code for _ in range(2)] == [200, 404]
        assert response.headers["x-request-id"] == parse(response)[-1]["request_id"] == "mine"
    assert http.post("/v1/chat/completions", json=body(toys.ENDLESS, timeout=0.2)).status_code == 504


def test_a_handle_takes_the_keywords_of_generate(handle):
    assert handle.generate.remote("2", modalities=["text"], seed=5).result().seed == 5
    events = handle.options(stream=True).stream.remote(messages=[{"role": "user", "content": "2"}], modalities=["text"])
    assert [type(event) for event in events] == [omni.TextDelta, omni.TextDelta, omni.Done]
