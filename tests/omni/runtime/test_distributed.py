import contextlib
import ipaddress
import time
from pathlib import Path

import psutil
import pytest

import omni
from omni.runtime import cluster
from tests import toys
from tests.support import by_name, eventually, is_idle, is_running

pytestmark = pytest.mark.usefixtures("ray_cluster")


@pytest.mark.parametrize("victim", ["thinker", "talker", "codec"])
def test_a_dead_stage_fails_its_requests_within_five_seconds(victim):
    with omni.Pipeline(toys.graph) as pipeline:
        processes = {name: psutil.Process(stage["pid"]) for name, stage in by_name(pipeline.stats()).items()}
        with pipeline.stream(toys.ENDLESS) as stream:
            next(event for event in stream if isinstance(event, omni.AudioDelta))
            processes[victim].kill()
            killed = time.monotonic()
            with pytest.raises(omni.StageDied, match=victim):
                list(stream)
        assert time.monotonic() - killed < 5
        assert not pipeline.healthy and by_name(pipeline.stats())[victim]["state"] == "dead"
        eventually(lambda: is_idle(pipeline.stats()))
        with pytest.raises(omni.StageDied, match=victim):
            pipeline.generate("2")
        if victim != "thinker":
            assert pipeline.generate("2", modalities=["text"]).text == toys.text(2)
    eventually(lambda: not any(map(is_running, processes.values())))


def test_a_frozen_stage_counts_as_dead_until_it_answers_again():
    with omni.Pipeline(toys.graph) as pipeline:
        talker = psutil.Process(by_name(pipeline.stats())["talker"]["pid"])
        talker.suspend()
        try:
            with pytest.raises(omni.StageDied, match="no heartbeat"):
                pipeline.generate(toys.ENDLESS)
        finally:
            talker.resume()
        eventually(lambda: pipeline.healthy)
        assert pipeline.generate("3").audio.samples.tolist() == toys.ramp(3).tolist()


def test_a_long_step_is_not_taken_for_death():
    with omni.Pipeline(omni.Graph([toys.thinker])) as pipeline:
        assert pipeline.generate("1 5").text == "0 "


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
    assert bound and all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in bound)


def test_a_cluster_that_is_there_is_left_running():
    import ray

    with cluster.connection():
        pass
    assert ray.is_initialized()
