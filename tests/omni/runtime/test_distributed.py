import contextlib
import ipaddress
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import omni
from omni.runtime.ray import distributed
from tests import toys
from tests.omni.runtime.test_recovery import assert_counts
from tests.support import by_name, eventually, is_idle, is_running

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_a_reply_outlives_each_of_its_actors():
    with omni.Pipeline(toys.graph) as pipeline:
        for victim in ("thinker", "talker", "codec"):
            with pipeline.stream("40 0.01") as stream:
                events = [next(stream) for _ in range(20)]
                psutil.Process(by_name(pipeline.stats())[victim]["pid"]).kill()
                assert_counts([*events, *stream], 40)
        eventually(lambda: is_idle(pipeline.stats()))
        assert [(stage["state"], stage["restarts"]) for stage in pipeline.stats()["stages"]] == [("ready", 1)] * 3
        processes = [psutil.Process(stage["pid"]) for stage in pipeline.stats()["stages"]]
    eventually(lambda: not any(map(is_running, processes)))


@pytest.mark.slow
def test_a_frozen_actor_is_ended_and_its_spare_takes_over(monkeypatch):
    monkeypatch.setattr(distributed, "SILENT_SECONDS", 3)
    with omni.Pipeline(toys.graph, overrides={"talker.replicas": 2}) as pipeline:
        frozen = psutil.Process(pipeline.stats()["stages"][1]["pid"])
        frozen.suspend()
        try:
            assert_counts(list(pipeline.stream("9")), 9)
            assert "no heartbeat" in pipeline.stats()["stages"][1]["error"]
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                frozen.resume()
        eventually(lambda: not is_running(frozen))


def test_a_long_step_is_not_taken_for_death(monkeypatch):
    monkeypatch.setattr(distributed, "SILENT_SECONDS", 2)
    with omni.Pipeline(omni.Graph([toys.thinker])) as pipeline:
        assert pipeline.generate("1 4").text == "0 "
        assert (pipeline.stats()["resumes"], pipeline.stats()["stages"][0]["error"]) == (0, None)


def test_our_cluster_runs_with_the_silent_settings_and_listens_on_loopback():
    """By inspection of the running processes."""
    processes = psutil.Process().children(recursive=True)
    heads = [p for p in processes if is_running(p) and p.name() in ("gcs_server", "raylet")]
    assert len(heads) == 2
    for head in heads:
        environment = head.environ()
        assert Path(environment["HOME"], "ray_bootstrap_config.yaml").read_text().strip() == "{}"
        assert environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == environment["RAY_USAGE_STATS_ENABLED"] == "0"
        assert environment["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] == "0"
        assert "://" not in environment["RAY_USAGE_STATS_REPORT_URL"]
        assert environment["HOME"] != str(Path.home())
    bound = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if "ServeReplica" not in " ".join(process.cmdline()):  # no setting confines a replica's gRPC port
                bound += [ipaddress.ip_address(s.laddr.ip) for s in process.net_connections() if s.status == "LISTEN"]
    assert bound
    assert all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in bound)


def test_a_cluster_that_is_there_is_left_running():
    """In a process that has connected by itself, so that the pipeline is the connection's only user."""
    import ray

    script = f"""
import ray, omni
from tests import toys
ray.init({ray.get_runtime_context().gcs_address!r})
with omni.Pipeline(omni.Graph([toys.thinker])) as pipeline:
    assert pipeline.generate("1").text == "0 "
assert ray.is_initialized() and ray.get(ray.put(7)) == 7
"""
    environment = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[3], env=environment, check=True, timeout=99
    )
