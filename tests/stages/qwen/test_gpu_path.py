"""The code that a GPU runs: as far as it can be tested without one, and then on one."""

import logging

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import omni
from examples import tiny_qwen as tiny
from omni.engine.cuda_graphs import Graphed
from omni.engine.kernels.reference import TorchKernels
from omni.types.events import collect
from tests.stages.qwen.oracle import CASES, assert_equal, clip, picture, request, start, user
from tests.support import by_name

SOME = ["text", "long text", "turns", "clips", "all"]


def stages_of(pipeline):
    return [host._stage for host in pipeline._runtime._hosts.values()]


def graphs_of(pipeline):
    stages = stages_of(pipeline)
    holders = [*stages, *(vars(stage).get(name, stage) for stage in stages for name in ("runner", "flow", "predictor"))]
    return list({value for holder in holders for value in vars(holder).values() if isinstance(value, Graphed)})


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
            graphed.enabled = graphed.capturing = True
        assert_parity(pipeline, oracle, SOME[:3])
    assert sum(graphed.complete and bool(graphed._graphs) for graphed in graphs) == (
        2 if oracle.family == tiny.Q25 else 4
    )


@pytest.mark.slow
def test_qwen25s_flow_padded_and_replayed_gives_the_same_speech(folders, monkeypatch):
    """The last windows of these replies have no graph of their own length, and three make no whole bucket."""
    requests = [request(CASES["text"], seed=seed, min_tokens=41, max_tokens=10) for seed in range(3)]
    for each in requests:
        each.sampling["talker"]["max_tokens"] = 41
    with start(folders[tiny.Q25], **{"codec.max_batch": 3}) as pipeline:
        plain, codec = [pipeline.generate(each) for each in requests], stages_of(pipeline)[-1]
        monkeypatch.setattr(Graphed, "_capture", record)
        codec.flow.graphed.enabled = True
        with torch.inference_mode():
            codec.flow.capture(codec._usual_shapes())
        monkeypatch.setattr(codec.flow.graphed, "_step", None)  # so that only a replay can answer
        codes = [{"codes": reply.outputs["codes"]} for reply in plain]
        streams = [pipeline.stream(inputs=each, seed=seed) for seed, each in enumerate(codes)]
        for stream, reply in zip(streams, plain, strict=True):
            np.testing.assert_allclose(collect(list(stream)).audio.samples, reply.audio.samples, atol=1e-4, rtol=0)
    assert not torch.backends.cuda.matmul.allow_tf32


def test_the_trial_encodes_no_less_than_the_largest_legal_input(pipeline, monkeypatch):
    thinker, sizes = stages_of(pipeline)[0], []
    plain = thinker._encode
    monkeypatch.setattr(thinker, "_encode", lambda source: sizes.append((made := plain(source)).shape[1]) or made)
    monkeypatch.setattr(thinker.reader, "_limits", omni.Limits(max_audio_seconds=3))
    pipeline.generate(request(user(picture(900, 1200), clip(48_000))), modalities=["text"])
    with torch.inference_mode():
        thinker.trial()
    assert len(sizes) == 4 and sizes[2] >= sizes[0] and sizes[3] == sizes[1]


def test_qwen3s_codec_meets_all_its_shapes_at_the_start(folders, monkeypatch):
    with start(folders[tiny.Q3], kernels="torch") as pipeline:
        codec, captured = stages_of(pipeline)[-1], []
        monkeypatch.setattr(
            Graphed, "_capture", lambda self, buffers: captured.append(1) or (lambda: self._step(*buffers))
        )
        codec._decode.enabled = codec._decode.capturing = codec.kernels.bucketed = True
        codec._warm_up(2)
        codec._decode.capturing, count = True, len(captured)
        codes = np.zeros((45, codec.groups), np.int64)
        for stream in [pipeline.stream(inputs={"codes": codes}) for _ in range(2)]:
            assert len(collect(list(stream)).audio.samples) == 45 * 1920 - 555
    assert len(captured) == count == 14


def test_a_failed_capture_warns_and_runs_eagerly(caplog):
    graphed = Graphed(lambda x: [x + 1], torch.device("cpu"))
    graphed.enabled = True  # so that it tries, where there is no CUDA device to capture on
    with caplog.at_level(logging.WARNING):
        assert [graphed(torch.ones(1))[0].item() for _ in range(2)] == [2, 2]
    assert caplog.text.count("runs eagerly") == 1
    graphed._capture = lambda buffers: lambda: [buffers[0] + 2]  # other shapes are still captured
    assert graphed(torch.ones(2))[0].tolist() == [3, 3] and not graphed.complete


@pytest.mark.gpu
@pytest.mark.parametrize("cases", [[case] for case in SOME] + [list(CASES)], ids=lambda cases: cases[-1])
def test_parity_on_cuda_with_graphs(pipeline, oracle, cases, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert {stage["device"][:4] for stage in by_name(pipeline.stats()).values()} == {"cuda"}
    assert_parity(pipeline, oracle, cases, 1e-3)
    assert all(graphed.complete for graphed in graphs_of(pipeline))


@pytest.mark.gpu
def test_in_bfloat16_every_graph_is_captured_and_equals_the_eager_step(folders, family):
    one = request(CASES["all"], min_tokens=20)
    with omni.Pipeline(folders[family], runtime="local", overrides={"thinker.kv_cache_mb": 64}) as pipeline:
        replayed = pipeline.generate(one)
        for graphed in graphs_of(pipeline):
            assert graphed.complete and graphed._graphs
            graphed.enabled = False
        assert pipeline.generate(one).outputs["codes"].tolist() == replayed.outputs["codes"].tolist()
