"""Redeploys, with and without room for two pipelines, and replicas that freeze."""

import contextlib
import dataclasses
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import ray
from ray import serve
from ray.serve.schema import ServeDeploySchema
from websockets.exceptions import ConnectionClosed

import omni
from deployments.app import build
from deployments.replica import WAITING, check_guarded
from deployments.server import ServeOptions, serving
from omni.config import load_config
from omni.runtime.ray import internals
from tests import toys
from tests.deployments.servers import realtime
from tests.deployments.test_app import body, parse, stream
from tests.deployments.test_fleet import TOY, deployed, pipelines, samples
from tests.support import eventually

FULL = {"model": "tests.toys:with_vision", "thinker.num_gpus": 1, "codec": {"num_gpus": 1, "replicas": 2}}  # 3 of the 4
FULL |= {"limits.placement_timeout": 2}
LONG = "8 -100 " * 3000


def redeploy(args):
    serve.run(build(args), name="fleet", route_prefix="/fleet")


def ask(http):
    return http.post("/v1/chat/completions", json=body("2", modalities=["text"])).status_code


@pytest.mark.slow
def test_with_no_room_for_both_the_new_pipeline_waits_and_so_do_its_requests(serve_url):
    with deployed(serve_url, build(FULL)) as (_, http), ThreadPoolExecutor(2) as threads:
        old = pipelines(http)
        with (
            stream(http, LONG),
            realtime(f"{serve_url}/fleet", audio={"input": {"turn_detection": None}}) as call,
        ):
            call.hear(bytes(4800))  # a turn that the client never ends
            deploying = threads.submit(redeploy, FULL | {"system_prompt": "New."})
            eventually(lambda: http.get("/health", timeout=10).json().get("reason") == WAITING, 90)
            assert "restarting" in call.next()["error"]["message"]
            with pytest.raises(ConnectionClosed, match="1012"):
                call.next()
            held = threads.submit(ask, http)
            eventually(lambda: http.get("/stats").json()["waiting"] == 1)
            assert http.get("/health").status_code == 503
            assert serve.status().applications["fleet"].status == "DEPLOYING"
        assert held.result() == 200
        deploying.result()
        assert http.get("/health").json() == {"status": "healthy"}
        assert not old & pipelines(http)

        with pytest.raises(RuntimeError):  # what can never fit fails, and the running pipeline stays
            redeploy(FULL | {"thinker.replicas": 3})
        assert "GPU: 5 needed" in str(serve.status().applications["fleet"])
        assert ask(http) == 200
    eventually(lambda: ray.available_resources().get("GPU") == 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "args", [{"codec.num_gpus": 1}, {"codec.num_gpus": 1, "talker.num_gpus": 1, "server.pipelines": 2}]
)
def test_with_room_for_both_or_a_second_pipeline_there_is_no_gap(serve_url, args):
    args = TOY | args | {"limits.placement_timeout": 2}
    done = threading.Event()
    seen = set()

    def keep_asking():
        while not done.wait(0.2):
            seen.update([http.get("/health", timeout=5).status_code, ask(http)])

    with deployed(serve_url, build(args)) as (_, http), ThreadPoolExecutor(1) as threads:
        old = pipelines(http)
        asking = threads.submit(keep_asking)
        try:
            with stream(http, "150 0.1") as response:
                redeploy(args | {"system_prompt": "New."})
                assert samples(parse(response)) == list(range(1200))
        finally:
            done.set()
        asking.result()
        assert seen == {200}
        assert not old & pipelines(http)


@pytest.mark.slow
def test_a_model_that_fits_the_memory_only_once_takes_over_the_old_ones(serve_url):
    total = ray.cluster_resources()["memory"]
    graph = omni.Graph([dataclasses.replace(toys.thinker, size=int(0.6 * total))])
    args = {"model": graph, "thinker.num_gpus": 0, "limits.placement_timeout": 2}
    with deployed(serve_url, build(args)) as (_, http):
        redeploy(args | {"system_prompt": "New."})
        assert ask(http) == 200
        assert ray.available_resources()["memory"] < 0.4 * total


@pytest.mark.slow
def test_a_frozen_replica_is_ended_and_its_successor_gets_its_gpus(serve_url):
    with deployed(serve_url, build(FULL)) as (_, http):
        children = psutil.Process().children(recursive=True)
        (replica,) = [process for process in children if "ServeReplica:fleet" in " ".join(process.cmdline())]
        try:
            with stream(http, LONG) as response, contextlib.suppress(httpx.RemoteProtocolError):
                replica.suspend()
                response.read()  # or the client's 60 s run out
            eventually(lambda: ask(http) == 200, 60)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                replica.resume()
        assert http.get("/health").status_code == 200
        assert ray.available_resources()["GPU"] == 1


@pytest.mark.slow
def test_the_status_of_a_bad_serve_file_begins_with_the_cause(serve_url):
    causes = {
        "bad configuration: voic is not supported": {"voic": "john"},
        "tests.toys:graph has no stage 'thinkr'": {"stages": {"thinkr": {"threads": 1}}},
        "cannot load 'tests.toys:grap'": {"model": "tests.toys:grap"},
        "server.require_key is set": {"server": {"require_key": True}},
        "Serve writes a file's args to its logs": {"server": {"api_key": "sesame"}},
    }
    try:
        for cause, args in causes.items():
            application = {"name": "typo", "route_prefix": "/typo", "import_path": "deployments.app:build"}
            file = ServeDeploySchema(applications=[application | {"args": TOY | args}])
            internals.running_serve().deploy_apps(file)
            time.sleep(1)
            message = eventually(lambda: serve.status().applications["typo"].message, 60)
            assert message.splitlines()[1].startswith(cause)
            assert "Traceback" not in message
    finally:
        serve.delete("typo")


@pytest.mark.parametrize("variable", ["OMNI_API_KEY", "MY_KEY"])
def test_the_key_comes_from_the_environment(monkeypatch, variable):
    args = TOY | ({"server.api_key_env": variable} if variable == "MY_KEY" else {"server.require_key": True})
    with pytest.raises(omni.ConfigError, match="no key"):
        build(args)
    monkeypatch.setenv(variable, "secret")
    (config, *_) = build(args)._bound_deployment.init_args
    assert config.server.api_key.get_secret_value() == "secret"
    check_guarded("0.0.0.0", 80, config)


def test_a_server_beyond_loopback_needs_a_key_unless_its_config_says_otherwise():
    for host in ["127.0.0.1", "127.0.0.2", "::1", "localhost", None]:
        check_guarded(host, 80, load_config())
    for host in ["0.0.0.0", "::", "10.0.0.1", "example"]:
        check_guarded(host, 80, load_config("lite", {"server.require_key": False}))
        with pytest.raises(omni.ConfigError, match="anyone who can reach"):
            check_guarded(host, 80, load_config())
    with pytest.raises(omni.ConfigError, match="anyone who can reach"):  # before anything listens
        serving(load_config(), ServeOptions("0.0.0.0"), None, print).__enter__()
