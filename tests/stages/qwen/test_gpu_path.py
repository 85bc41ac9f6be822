"""The code that a GPU runs: as far as it can be tested without one, and then on one."""

import logging

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import omni
from examples import tiny_qwen as tiny
from omni.config import load_config
from omni.engine.cuda_graphs import Graphed
from omni.engine.kernels.reference import TorchKernels
from omni.engine.plan import Inputs, Paging
from omni.types.events import collect
from stages.qwen3_omni.graph import FAMILY
from tests.stages.qwen import hollow
from tests.stages.qwen.oracle import CASES, assert_equal, request, start
from tests.support import by_name

SOME = ["text", "long text", "turns", "clips", "all"]


def stages_of(pipeline):
    return [host._stage for host in pipeline._runtime._hosts.values()]


def graphs_of(pipeline):
    holders = [each for stage in stages_of(pipeline) for each in (stage, getattr(stage, "runner", None)) if each]
    return [value for holder in holders for value in vars(holder).values() if isinstance(value, Graphed)]


def assert_parity(pipeline, oracle, cases, tolerance=1e-4):
    streams = [pipeline.stream(request(CASES[case], codec=oracle.exact_codec)) for case in cases]
    for case, reply in zip(cases, [collect(list(stream)) for stream in streams], strict=True):
        assert_equal(reply, oracle.answer(CASES[case]), tolerance)


def record(graphed, buffers):
    """Stands in for CUDA's capture: it records the operators, refuses any read of a value, and replays them."""
    with torch.inference_mode(False), torch.no_grad():
        recorded = make_fx(lambda *inputs: graphed._step(*inputs))(*(buffer.clone() for buffer in buffers))
    return lambda: recorded(*buffers)


@pytest.mark.slow
def test_padded_buckets_replayed_from_a_recording_equal_the_reference(folders, oracle, monkeypatch):
    def bucketed(self, *arguments, plain=TorchKernels.__init__):
        plain(self, *arguments)
        self.bucketed = True

    monkeypatch.setattr(TorchKernels, "__init__", bucketed)
    with start(folders[oracle.family], kernels="torch") as pipeline:
        assert_parity(pipeline, oracle, SOME)

        lock = omni.engine.cuda_graphs._CAPTURING

        def capture(self, buffers):
            with lock:
                return record(self, buffers)

        monkeypatch.setattr(Graphed, "_capture", capture)
        graphs = graphs_of(pipeline)
        for graphed in graphs:
            graphed.enabled = True
        assert_parity(pipeline, oracle, SOME[:3])
    assert [graphed.enabled and bool(graphed._graphs) for graphed in graphs] == [True] * (
        2 if oracle.family == tiny.Q25 else 4
    )


def test_a_failed_capture_warns_and_runs_eagerly(caplog):
    graphed = Graphed(lambda x: [x + 1], torch.device("cpu"))
    graphed.enabled = True  # so that it tries, where there is no CUDA device to capture on
    with caplog.at_level(logging.WARNING):
        assert [graphed(torch.ones(1))[0].item() for _ in range(2)] == [2, 2]
    assert caplog.text.count("runs eagerly") == 1


class OnMeta(omni.StageContext):
    device = "meta"


class NoStrayTensor(TorchDispatchMode):
    """The meta device has no values to read, and this refuses operands on any other."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert len({tensor.device for tensor in tensors}) <= 1, function
        return function(*args, **kwargs or {})


@torch.inference_mode()
def test_the_full_size_model_builds_and_steps_on_the_meta_device(tmp_path):
    config = load_config(hollow.full_size(tmp_path))
    graph = FAMILY.graph(config, hollow.Hollow)
    thinker, talker, codec = (spec.load(OnMeta(name, config.stage(name), 1, 1)) for name, spec in graph.stages.items())

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    decode = [(range(40, 41), [0, 1]), (range(5, 6), [2]), (range(9, 10), [3])]
    with NoStrayTensor():
        hidden = thinker.runner.forward(Inputs(x=empty(3, 2048)), Paging.of(decode)).hidden
        assert thinker.runner.logits(hidden).shape == (4, 152_064)
        at, deepstack = empty(20, dtype=torch.long), empty(3, 20, 2048)
        media = Inputs(np.zeros(21, np.int64), empty(20, 2048), at, torch.zeros(21, 3), deepstack)
        assert thinker.runner.forward(media, Paging.of([decode[0], (range(20), [4])])).layer_outputs[24].shape == (
            21,
            2048,
        )
        rows = talker.frame_rows(empty(3, 16, dtype=torch.long), empty(3, 2048))
        hidden = talker.runner.forward(Inputs(x=rows), Paging.of(decode)).hidden
        assert talker.predictor(hidden, hidden, empty(4, 15, 2048, dtype=torch.float32))[0].shape == (4, 15)
        first, *state = codec.model(empty(2, 1, 16, dtype=torch.long))
        assert (first.shape, codec.model(empty(2, 8, 16, dtype=torch.long), *state)[0].shape) == (
            (2, 1365),
            (2, 15_360),
        )


@pytest.mark.gpu
@pytest.mark.parametrize("cases", [[case] for case in SOME] + [list(CASES)], ids=lambda cases: cases[-1])
def test_parity_on_cuda_with_graphs(pipeline, oracle, cases, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert {stage["device"][:4] for stage in by_name(pipeline.stats()).values()} == {"cuda"}
    assert_parity(pipeline, oracle, cases, 1e-3)
    if oracle.family == tiny.Q25:  # Qwen3's grouped product has a kernel for bfloat16 alone
        assert all(graphed.enabled for graphed in graphs_of(pipeline))


@pytest.mark.gpu
def test_in_bfloat16_every_graph_is_captured_and_equals_the_eager_step(folders, family):
    one = request(CASES["all"], min_tokens=20)
    with omni.Pipeline(folders[family], runtime="local", overrides={"thinker.kv_cache_mb": 64}) as pipeline:
        replayed = pipeline.generate(one)
        for graphed in graphs_of(pipeline):
            assert graphed.enabled and graphed._graphs
            graphed.enabled = False
        assert pipeline.generate(one).outputs["codes"].tolist() == replayed.outputs["codes"].tolist()
