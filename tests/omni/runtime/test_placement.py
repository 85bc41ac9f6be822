import os
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import omni
from omni.config import load_config
from omni.runtime import placement
from tests.support import by_name, eventually


def sized(*sizes):
    def visible(x):
        return [*(x or []), os.environ.get("CUDA_VISIBLE_DEVICES")]

    ports = {"inputs": {"x": "any"}, "outputs": {"x": "any"}}
    return omni.Graph([omni.stage(name=f"s{i}", size=size, **ports)(visible) for i, size in enumerate(sizes)])


def plan(sizes, gpus, **overrides):
    allocations = placement.plan(sized(*sizes), load_config("graph", overrides), gpus)
    return [(allocation.gpu, round(allocation.share, 1)) for allocation in allocations.values()]


def test_plans():
    assert plan([60, 6, 0, 2], 8) == [(0, 1), (1, 1), (None, 0), (2, 1)]
    assert plan([60, 6, 2], 2) == [(0, 1), (1, 0.7), (1, 0.3)]
    assert plan([6, 3, 1], 1) == [(0, 0.6), (0, 0.3), (0, 0.1)]
    assert plan([6, 3], 0) == [(None, 0), (None, 0)]
    assert plan([6, 3, 1], 1, s1={"num_gpus": 0}, s2={"num_gpus": 0.4}) == [(0, 0.6), (None, 0), (0, 0.4)]


@given(st.lists(st.integers(1, 10**11), min_size=1, max_size=8), st.integers(1, 8), st.integers(1, 4))
def test_every_model_stage_gets_a_share_and_no_gpu_is_overbooked(sizes, gpus, replicas):
    allocations = placement.plan(sized(*sizes), load_config("graph", {"s0.replicas": replicas}), gpus)
    load = Counter()
    true = Counter()
    for allocation in allocations.values():
        assert allocation.share > 0
        load[allocation.gpu] += allocation.share
        true[allocation.gpu] += allocation.share_of(80 * 10**9)
    assert max(load.values()) <= 1 + 1e-9
    assert list(true.values()) == pytest.approx([0.95] * len(true))
    assert len(load) == min(gpus, len(allocations))


@pytest.fixture
def gpus(ray_cluster):
    import ray

    eventually(lambda: ray.available_resources().get("GPU") == 4)


@pytest.mark.slow
def test_ray_gives_each_stage_its_own_gpu_and_shares_when_there_are_too_few(gpus):
    with omni.Pipeline(sized(50, 40, 30, 6, 2), overrides={"s4.resources": {"microphone": 1}}) as pipeline:
        seen = pipeline.generate(inputs={"x": None}).outputs["x"]
        assert sorted(seen[:4]) == ["0", "1", "2", "3"]
        assert seen[4] == seen[3]
        assert [stage["gpu_ids"] for stage in by_name(pipeline.stats()).values()] == [[gpu] for gpu in seen]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"s0.num_gpus": 1, "s0.replicas": 5}, r"GPU: 5 needed \(s0 1, .* 4 free of 4"),
        ({"s0.resources": {"camera": 2}}, r"camera: 2 needed \(s0 2\), 0 free of 0"),
        ({"s0.accelerator_type": "H100"}, "accelerator_type:H100"),
    ],
)
def test_missing_resources_are_named(gpus, overrides, message):
    with pytest.raises(omni.ConfigError, match=message):
        omni.Pipeline(sized(1), overrides=overrides | {"limits.placement_timeout": 0.3})
