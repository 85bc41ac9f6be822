"""Under Serve: user_config, several models, calls across replicas, and the dashboard's queries."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from ray import serve
from ray.serve.schema import ServeDeploySchema
from websockets.exceptions import InvalidStatus

from deployments.app import build
from omni.runtime.ray import internals
from tests.deployments.api.test_callers import KEYS, bearer, digest, http_of
from tests.deployments.peer import webrtc_call
from tests.deployments.servers import client_of, realtime, wire
from tests.deployments.test_app import body
from tests.deployments.test_fleet import TOY, deployed
from tests.support import eventually, free_port

pytestmark = pytest.mark.slow
DASHBOARD = Path(__file__).parents[2] / "deployments/configs/grafana.json"


async def shout(run):
    run.say("Changed.")


def test_user_config_changes_keys_limits_and_controllers_under_a_running_call(serve_url):
    url = f"{serve_url}/live"
    args = TOY | {"server": {"api_keys": KEYS, "models": {"second": "echo"}}}

    def deploy(user_config):
        application = {"name": "live", "route_prefix": "/live", "import_path": "deployments.app:build", "args": args}
        application["deployments"] = [{"name": "Omni", "user_config": user_config}]
        internals.running_serve().deploy_apps(ServeDeploySchema(applications=[application]))

    def status(key):
        return http_of(url, key).get("/v1/models").status_code

    def processes():
        return {
            (stage["model"], stage["name"]): stage["pid"]
            for stage in http_of(url, "key-b").get("/stats").json()["stages"]
        }

    try:
        deploy({"limits": {"max_sockets": 1}})
        eventually(lambda: status("key-a") == 200, 120)
        before = processes()
        assert {model for model, _ in before} == {"tests.toys:graph", "second"}
        with pytest.raises(InvalidStatus, match="401"), wire(f"{url}/v1/realtime"):
            pass
        with realtime(url, "key-b") as call:
            call.say("60 0.1")
            call.send("response.create")
            changes = {
                "server": {"api_keys": {"b": KEYS["b"], "c": {"key_sha256": digest("key-c")}}},
                "controllers": {"shout": {"use": f"{__name__}:shout"}},
                "controller": "shout",
            }
            deploy(changes)
            eventually(lambda: status("key-c") == 200, 60)
            assert status("key-a") == 401
            assert call.until("response.done")[-1]["response"]["status"] == "completed"
            with realtime(url, "key-c"):  # the limit of one socket has left user_config
                assert client_of(url, "key-c").responses.create(input="1").output_text == "Changed."

            deploy(changes | {"voice": "other"})
            eventually(lambda: "cannot change voice" in http_of(url, "key-c").get("/stats").text, 60)
            assert "user_config" in http_of(url, "none").get("/health").json()["reason"]
            reply = call.respond(output_modalities=["text"])[-1]["response"]
            assert reply["output"][0]["content"][0]["text"] == "Changed."
        assert processes() == before
        inputs = {"input_text": np.array([b"Hello"], object)}
        echoed = serve.get_app_handle("live").generate.remote(model="second", inputs=inputs).result()
        assert echoed.outputs["output_text"].tolist() == [b"Hello"]
    finally:
        serve.delete("live")


def test_a_call_is_reached_from_any_replica_and_holds_up_a_drain(serve_url):
    url = f"{serve_url}/fleet"
    args = TOY | {"server": {"api_keys": KEYS, "pipelines": 2, "webrtc": True}}

    def backend(call_id, number):
        with wire(f"{url}/v1/realtime?call_id={call_id}", additional_headers=bearer("key-b")) as sideband:
            sideband.send("session.update", session={"type": "realtime", "instructions": str(number)})
            return sideband.next()["session"]["instructions"]

    async def converse():
        secret = await asyncio.to_thread(lambda: client_of(url, "key-b").realtime.client_secrets.create().value)
        for _ in range(4):
            async with webrtc_call(url, secret) as peer:
                assert [await asyncio.to_thread(backend, peer.id, number) for number in range(3)] == list("012")
                await asyncio.to_thread(client_of(url, "key-b").realtime.calls.hangup, peer.id)
                await asyncio.to_thread(eventually, lambda: peer.connection.connectionState == "closed")
        async with webrtc_call(url, secret) as peer:
            peer.ask("60 0.1")
            await peer.until("response.created")
            await asyncio.to_thread(serve.delete, "fleet", _blocking=False)
            assert (await peer.until("response.done"))[-1]["response"]["status"] == "completed"
            assert "restarting" in (await peer.until("error"))[-1]["error"]["message"]

    with deployed(serve_url, build(args)):
        asyncio.run(converse())


def test_usage_is_logged_and_the_dashboard_asks_only_for_what_is_exported(lite, question, tmp_path):
    """`lite` has fetched the models."""
    port, metrics_port = free_port(), free_port()
    url = f"http://127.0.0.1:{port}"
    command = [
        Path(sys.executable).with_name("omni"),
        "serve",
        "--port",
        str(port),
        "--metrics-port",
        str(metrics_port),
    ]
    command += ["--set", "server.api_keys.ada.key_env=ADA_KEY"]
    environment = os.environ | {"RAY_AUTH_TOKEN": "a" * 64, "ADA_KEY": "sesame"}
    environment.pop("RAY_AUTH_TOKEN_PATH", None)
    queries = [target["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]]
    asked = {name for query in queries for name in re.findall(r"ray_omni_\w+", query)}

    def scrape():
        text = httpx.get(f"http://127.0.0.1:{metrics_port}/metrics", headers=bearer("a" * 64), trust_env=False).text
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        replies = sum(sample.value for sample in samples if sample.name == "ray_omni_replies_total")
        return replies == 3 and asked <= {sample.name for sample in samples} and samples

    log = tmp_path / "log"
    with log.open("w") as file, subprocess.Popen(command, stderr=file, env=environment) as process:
        try:
            eventually(lambda: "Serving" in log.read_text(), 120)
            question.save(tmp_path / "question.wav")
            with realtime(url, "sesame"):
                client_of(url, "sesame").audio.transcriptions.create(model="lite", file=tmp_path / "question.wav")
                chat = body("Say swordfish. " * 20, max_tokens=4)
                replies = [http_of(url, "sesame").post("/v1/chat/completions", json=chat).json() for _ in range(2)]
                samples = eventually(scrape, 60)
        finally:
            process.terminate()

    for query in queries:
        labels = {*re.findall(r"(\w+)=~", query), *re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))}
        for name in re.findall(r"ray_omni_\w+", query):
            assert labels <= next(sample.labels.keys() for sample in samples if sample.name == name), query

    def total(name):
        return sum(each.value for each in samples if each.name == f"ray_omni_{name}" and each.labels["caller"] == "ada")

    lines = [json.loads(line) for line in re.findall(r"usage (\{.*\})", log.read_text())]
    assert [line["caller"] for line in lines] == ["ada"] * 3
    assert total("prompt_tokens_total") == sum(reply["usage"]["prompt_tokens"] for reply in replies)
    assert total("heard_seconds_total") == pytest.approx(question.duration, abs=0.01)
    assert total("spoken_seconds_total") == pytest.approx(sum(line["spoken_seconds"] for line in lines))
    assert total("open_sockets") == 1
    assert "swordfish" not in log.read_text()
    assert "sesame" not in log.read_text()
