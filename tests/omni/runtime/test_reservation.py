"""What a pipeline asks of its machine and its cluster."""

import builtins
import dataclasses
import io
import os

import pytest
import ray
from ray.util.placement_group import placement_group_table

import omni
from omni.config import load_config
from omni.models import hub, threads
from omni.runtime.ray import internals, reservation
from tests import toys
from tests.support import eventually

HEAVY = omni.Graph([dataclasses.replace(toys.thinker, size=10**9)])


def test_threads_keep_to_a_containers_quota(monkeypatch):
    quota = "/sys/fs/cgroup/cpu.max"
    real_open = open
    exists = os.path.exists
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota or exists(path))
    monkeypatch.setattr(
        builtins,
        "open",
        lambda path, *a, **k: io.StringIO("300000 100000") if path == quota else real_open(path, *a, **k),
    )
    assert threads.core_count() == 3


@pytest.mark.slow
def test_a_model_on_the_cpu_reserves_its_memory_and_starts_without_if_it_must(ray_cluster, caplog):
    settings = {"thinker.num_gpus": 0, "limits.placement_timeout": 2}
    free = ray.available_resources()["memory"]
    with omni.Pipeline(HEAVY, overrides=settings):
        assert free - ray.available_resources()["memory"] == 10**9 + reservation.PROCESS_BYTES
        vast = omni.Graph([dataclasses.replace(toys.thinker, size=int(free))])
        with omni.Pipeline(vast, overrides=settings) as second:
            assert second.generate("1").text == "0 "
            assert "no node has" in caplog.text
    eventually(lambda: ray.available_resources()["memory"] == free)


def test_gpus_that_the_autoscaler_has_yet_to_start_are_asked_for(ray_cluster, monkeypatch):
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 2})
    monkeypatch.setattr(ray, "available_resources", lambda: {"CPU": 2})
    for limits, share in [({}, 0), ({"GPU": 8}, 1)]:
        monkeypatch.setattr(internals, "autoscaler_limits", lambda: limits)  # noqa: B023
        room = reservation.Reservation(HEAVY, load_config("graph"), None)
        room.make()
        room.close()
        assert [allocation.share for allocation in room.allocations.values()] == [share]
    assert not [group for group in placement_group_table().values() if group["state"] == "PENDING"]


def test_a_revision_is_resolved_once_whatever_another_cache_holds(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(hub, "commits", {})
    old = "a" * 40
    new = "b" * 40
    for node, main in [("one", old), ("two", new)]:
        repository = tmp_path / node / "models--some--model"
        for commit in (old, new):
            (repository / "snapshots" / commit).mkdir(parents=True)
            (repository / "snapshots" / commit / "config.json").write_text(f'{{"made": "{commit}"}}')
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(main)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / node))
        assert hub.read_config("some/model") == {"made": old}


def test_and_the_actors_are_told(ray_cluster, monkeypatch):
    @omni.stage(inputs={"x": "any"}, outputs={"commit": "any"})
    def tell(x):
        from omni.models import hub

        return hub.commits["some/model", None]

    monkeypatch.setattr(hub, "commits", {("some/model", None): "a" * 40})
    with omni.Pipeline(omni.Graph([tell])) as pipeline:
        assert pipeline.generate(inputs={"x": 1}).outputs == {"commit": "a" * 40}
