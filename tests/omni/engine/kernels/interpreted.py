"""Triton's kernels in its interpreter. `test_gpu.py` runs this file, since that must be chosen before the import."""

import logging

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.gpu_parts import FORMATS
from omni.engine import autoregressive, memory, runner, transfer
from omni.engine.cuda_graphs import Graphed
from omni.engine.kernels import checks
from omni.engine.kernels.base import Dimensions
from omni.engine.kernels.gpu import pointwise
from omni.engine.kernels.gpu.kernels import TritonKernels
from omni.engine.model import rank_runner
from omni.types.events import collect
from tests.omni.engine import checkpoints


@st.composite
def dimensions(draw, quantized=False):
    kv_heads = draw(st.integers(1, 2))
    experts = draw(st.integers(3, 9))
    heads = kv_heads * draw(st.sampled_from([1, 3, 8, 17]))
    dim = draw(st.sampled_from([2, 20, 64]))
    widths = st.sampled_from([8, 96, 200, 1152]) if quantized else st.integers(1, 150) | st.just(1100)
    shape = draw(widths), heads, kv_heads, dim, draw(st.booleans()), draw(widths)
    delta_rule = (
        kv_heads,
        dim,
        kv_heads * draw(st.integers(1, 3)),
        draw(st.sampled_from([5, 16])),
        draw(st.integers(2, 4)),
    )
    return Dimensions(*shape, experts, draw(st.integers(2, experts - 1)), (), draw(st.integers(0, 1)), delta_rule)


@pytest.mark.parametrize("name", ["quantized", "experts"])
@pytest.mark.parametrize("format", FORMATS, ids=str)
@settings(max_examples=2)
@given(dimensions(quantized=True), st.sampled_from([torch.float32, torch.float16]))
def test_each_format_equals_torchs(name, format, dimensions, dtype):
    kernels = TritonKernels(torch.device("cpu"), dtype, 1)
    assert checks.error(kernels, name, dimensions._replace(formats=(format,)), 0) <= checks.TOLERANCE[dtype]


@pytest.mark.parametrize("name", [name for name in checks.CHECKS if name != "quantized"])
@settings(max_examples=6)
@given(dimensions(), st.sampled_from([torch.float32, torch.float16]), st.integers(0, 99))
def test_each_equals_torchs(name, dimensions, dtype, seed):
    assert checks.error(TritonKernels(torch.device("cpu"), dtype, 1), name, dimensions, seed) <= checks.TOLERANCE[dtype]


def test_nan_logits_pick_experts_that_exist():
    kernels = TritonKernels(torch.device("cpu"), torch.float32, 1)
    assert kernels.route(torch.ones(1, 4), torch.full((1, 5), torch.nan), 3, True).places.tolist() == [0, 1, 2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.build("qwen3", tmp_path_factory.mktemp("qwen3"))


REQUESTS = [{"temperature": 0, "max_tokens": 3 + n, "repetition_penalty": 1 + n} for n in range(3)]


def replies(folder, **settings):
    with checkpoints.thinker(folder, **settings) as pipeline:
        streams = [pipeline.stream("Hi " * 4 * n + "!", **each) for n, each in enumerate(REQUESTS)]
        return [collect(list(stream)).tokens for stream in streams], pipeline.stats()["stages"][0]


def test_one_that_is_wrong_or_does_not_compile_gives_way_to_torchs(folder, monkeypatch, caplog):
    def launch(self, kernel, grid, *arguments, plain=TritonKernels.launch, **constants):
        if kernel.__name__ == "merge":
            raise RuntimeError("out of resource: shared memory")
        plain(self, kernel, grid, *arguments, **constants)
        if kernel is pointwise.silu_mul:
            arguments[1].mul_(1.01)

    monkeypatch.setattr(TritonKernels, "launch", launch)
    with caplog.at_level(logging.WARNING):
        tokens, stats = replies(folder, kernels="triton")
    assert tokens == replies(folder, kernels="torch")[0]
    assert caplog.text.count("replaced by torch's") == 2
    assert "shared memory" in stats["kernel_fallbacks"].pop("attention")
    assert list(stats["kernel_fallbacks"]) == ["silu_mul"]


@pytest.mark.parametrize("name", checks.CHECKS)
def test_any_one_can_give_way_alone(name):
    kernels = TritonKernels(torch.device("cpu"), torch.float32, 1)
    dimensions = Dimensions(8, 2, 1, 4, True, 4, 3, 2, FORMATS[:1], 0, (1, 4, 2, 4, 2))
    kernels.fallbacks[name] = "as a test"
    kernels.check(dimensions)
    assert list(kernels.fallbacks) == [name]
    assert checks.problem(kernels, name, dimensions) is None


def test_all_of_a_gpus_step_gives_torchs_tokens_and_captures_nothing_after_the_start(folder, monkeypatch):
    """With stand-ins for CUDA: a staged copy, graphs that replay on their own buffers, and the device's sampler."""
    expected = replies(folder, kernels="torch")[0]
    captured = []
    eager = []

    def staged(self, device, capacity=1 << 16, plain=transfer.Transfer.__init__):
        plain(self, device)
        self._data = torch.full((capacity,), 255, dtype=torch.uint8)

    def graphed(self, step, *arguments, plain=Graphed.__init__):
        plain(self, lambda *inputs: eager.append(1) or step(*inputs), *arguments)
        self.enabled = True
        self._capture = lambda buffers: captured.append(len(buffers[0])) or (lambda: step(*buffers))

    def cache_mb(context, device, profile_runs):
        return [profile_run() for profile_run in profile_runs] and 8

    def started(self, context, made, plain=autoregressive.AutoregressiveStage.__init__):
        eager.clear()
        plain(self, context, made)

    monkeypatch.setattr(transfer.Transfer, "__init__", staged)
    monkeypatch.setattr(Graphed, "__init__", graphed)
    monkeypatch.setattr(autoregressive.AutoregressiveStage, "__init__", started)
    monkeypatch.setattr(memory, "is_measured", lambda device: True)
    monkeypatch.setattr(memory, "cache_mb", cache_mb)
    monkeypatch.setattr(runner, "MAX_WIDTH", 1)
    monkeypatch.setattr(rank_runner, "GRAPHED_TOKENS", 16)
    tokens, stats = replies(folder, kernels="triton", max_batch=4, prefill_chunk=8)
    assert tokens == expected
    assert captured == [16, 8, 4, 2, 1]
    assert not eager
    assert stats["cuda_graphs"]
