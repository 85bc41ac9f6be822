"""Several pipelines, redeploys, metrics, and several nodes."""

import asyncio
import base64
import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import ray
from ray import serve
from websockets.exceptions import ConnectionClosed

import omni
from deployments.app import build
from omni.runtime.ray import cluster
from omni.types.events import collect
from tests import toys
from tests.deployments.servers import realtime, sound_of
from tests.deployments.test_app import body, parse, stream
from tests.omni.runtime.test_open_input import Adder
from tests.omni.runtime.test_recovery import assert_counts
from tests.support import by_name, eventually, free_port, sent

pytestmark = pytest.mark.slow
TOY = {"model": "tests.toys:graph"}


@contextlib.contextmanager
def deployed(serve_url, application):
    handle = serve.run(application, name="fleet", route_prefix="/fleet")
    try:
        with httpx.Client(base_url=f"{serve_url}/fleet", timeout=60, trust_env=False) as http:
            yield handle, http
    finally:
        serve.delete("fleet")


def pipelines(http):
    return {stage["pipeline"] for stage in http.get("/stats").json()["stages"]}


def samples(chunks):
    audio = [chunk["choices"][0]["delta"].get("audio", {}) for chunk in chunks]
    return np.frombuffer(b"".join(base64.b64decode(delta.get("data", "")) for delta in audio), "<i2").tolist()


def test_any_replica_answers_for_all_and_each_gives_its_gpu_back(serve_url):
    with deployed(serve_url, build(TOY | {"server.pipelines": 2, "codec.num_gpus": 1})) as (handle, http):
        assert all(len(pipelines(http)) == 2 for _ in range(6))
        assert ray.available_resources()["GPU"] == 2
        assert sum(group["state"] == "CREATED" for group in ray.util.placement_group_table().values()) == 2
        for number in range(8):
            name = http.post("/v1/chat/completions", json=body("3")).json()["choices"][0]["message"]["audio"]["id"]
            turns = [{"role": "assistant", "audio": {"id": name}}, {"role": "user", "content": "1"}]
            assert http.post("/v1/chat/completions", json={"messages": turns}).status_code == 200
            with stream(http, toys.ENDLESS) as response:
                name = response.headers["x-request-id"]
                assert (
                    handle.cancel.remote(name).result() if number % 2 else http.delete(f"/requests/{name}").is_success
                )
                assert "cancelled" in parse(response)[-1]["error"]["message"]
        assert all(stage["steps"] for stage in http.get("/stats").json()["stages"])
    eventually(lambda: ray.available_resources().get("GPU") == 4)


def test_open_input_through_connect_finds_its_replica(serve_url):
    application = build({"model": omni.Graph([Adder]), "server.pipelines": 2})
    with deployed(serve_url, application), omni.connect("fleet") as remote:
        pieces = [[number] for number in range(20)]
        assert collect(sent(remote, "n", pieces)).outputs["totals"] == np.cumsum(pieces).tolist()

        async def converse():
            async with remote.astream(open=["n"]) as call:
                for _ in range(4):
                    with pytest.raises(omni.InvalidRequest, match="must be list, not str"):
                        await call.send(n="one")
                await call.send(n=[2])
                return (await anext(call)).value

        assert asyncio.run(converse()) == [2]
        eventually(lambda: not remote.stats()["requests"])


def test_pipelines_scale_with_the_load(serve_url):
    eager = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 2, "look_back_period_s": 2}
    eager |= {"upscale_delay_s": 0, "downscale_delay_s": 2, "metrics_interval_s": 1}
    bound = build(TOY | {"server.max_pipelines": 2, "codec.num_gpus": 1})._bound_deployment
    with deployed(serve_url, bound.options(autoscaling_config=eager).bind(*bound.init_args)) as (_, http):
        with contextlib.ExitStack() as streams:
            for _ in range(6):
                streams.enter_context(stream(http, "1000 0.2"))
            eventually(lambda: len(pipelines(http)) == 2, 90)
        eventually(lambda: ray.available_resources().get("GPU") == 3, 90)


def test_a_redeploy_lets_replies_finish_and_closes_calls_between_turns(serve_url):
    url = f"{serve_url}/fleet"
    with (
        deployed(serve_url, build(TOY)) as (_, http),
        stream(http, "60 0.1") as response,
        realtime(url) as busy,
        realtime(url) as idle,
    ):
        busy.say("60 0.1")
        busy.send("response.create")
        serve.run(build(TOY | {"system_prompt": "New."}), name="fleet", route_prefix="/fleet")
        events = busy.until("response.done")
        assert np.frombuffer(sound_of(events), "<i2").tolist() == samples(parse(response)) == list(range(480))
        for call in (busy, idle):
            assert "restarting" in call.next()["error"]["message"]
            with pytest.raises(ConnectionClosed, match="1012"):
                call.next()


def test_losing_the_replica_ends_its_requests_with_an_error(serve_url):
    with deployed(serve_url, build(TOY)), omni.connect("fleet") as remote, remote.stream(toys.ENDLESS) as events:
        (replica,) = [
            p for p in psutil.Process().children(recursive=True) if "ServeReplica:fleet" in " ".join(p.cmdline())
        ]
        replica.kill()
        with pytest.raises(omni.StageDied):
            list(events)


def test_metrics_and_then_sigterm_lets_a_reply_finish():
    port = free_port()
    metrics_port = free_port()
    command = [
        Path(sys.executable).with_name("omni"),
        "serve",
        TOY["model"],
        "--port",
        str(port),
        "--metrics-port",
        str(metrics_port),
    ]
    environment = os.environ | {"RAY_AUTH_TOKEN": "a" * 64}
    environment.pop("RAY_AUTH_TOKEN_PATH", None)

    def scrape():
        text = http.get(
            f"http://127.0.0.1:{metrics_port}/metrics", headers={"Authorization": f"Bearer {'a' * 64}"}
        ).text
        totals = {}
        for name, value in re.findall(r"^ray_omni_(\w+)\{.*\} (\S+)$", text, re.MULTILINE):
            totals[name] = totals.get(name, 0) + float(value)
        return (
            totals.get("requests_total") and totals.get("restarts_total") and totals.get("stage_ready") == 3 and totals
        )

    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment) as process:
        try:
            assert any(b"Serving" in line for line in process.stderr)
            http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
            with stream(http, "8 0.3") as response:
                eventually(lambda: by_name(http.get("/stats").json())["codec"]["steps"])
                psutil.Process(by_name(http.get("/stats").json())["talker"]["pid"]).kill()
                parse(response)
            totals = eventually(scrape, 60)
            with stream(http, "30 0.1") as response:
                process.terminate()
                assert samples(parse(response)) == list(range(240))
            assert process.wait(60) == 143
        finally:
            process.terminate()
    counts = [
        "first_token_seconds_count",
        "first_audio_seconds_count",
        "real_time_factor_count",
        "resumes_total",
        "restarts_total",
    ]
    assert [totals[name] for name in counts] == [1] * 5
    assert (totals["queue_depth"], totals["kv_blocks_used"]) == (0, 0)
    assert totals["playback_underruns_total"] == 7
    assert totals["batch_size"] == 3
    assert totals["handoff_bytes_total"] >= 8 * 64
    assert totals["handoff_seconds_total"] > 0


def test_a_node_is_removed_mid_reply():
    code = "from tests.deployments.test_fleet import lose_a_node; lose_a_node()"
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | cluster.private_environment(Path(home))
        subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=240)


def lose_a_node():
    from ray.cluster_utils import Cluster

    assert Path.home().joinpath("ray_bootstrap_config.yaml").exists()
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    try:
        ray.init(nodes.address, log_to_driver=False)  # first, or it may attach to any node of this machine
        far = nodes.add_node(num_cpus=1, resources={"voice": 2})
        with omni.Pipeline(
            toys.graph, overrides={"talker.resources": {"voice": 1}, "codec.resources": {"voice": 1}}
        ) as pipeline:
            before = {name: stage["node"] for name, stage in by_name(pipeline.stats()).items()}
            assert before["thinker"] != before["talker"] == before["codec"] == far.node_id
            spare = nodes.add_node(num_cpus=1, resources={"voice": 2})
            with pipeline.stream("100 0.05") as events:
                heard = [next(events) for _ in range(30)]
                nodes.remove_node(far, allow_graceful=False)
                assert_counts([*heard, *events], 100)
            assert [stage["node"] for stage in pipeline.stats()["stages"]] == [before["thinker"], *[spare.node_id] * 2]
    finally:
        ray.shutdown()
        nodes.shutdown()
