"""The Qwen models on a real GPU. tests/gpu has the same on a stand-in."""

import logging

import pytest
import torch

import omni
from omni.engine.cuda_graphs import Graphed
from omni.types.events import collect
from tests.stages.qwen.oracle import CASES, assert_equal, picture, request, user
from tests.support import by_name

SOME = ["text", "long text", "turns", "clips", "all"]


def stages_of(pipeline):
    return [host._stage for host in pipeline._runtime._hosts.values()]


def graphs_of(pipeline):
    stages = stages_of(pipeline)
    holders = [
        *stages,
        *(
            vars(stage).get(name, stage)
            for stage in stages
            for name in ("runner", "flow", "predictor", "audio_encoder")
        ),
    ]
    return list({value for holder in holders for value in vars(holder).values() if isinstance(value, Graphed)})


def assert_parity(pipeline, oracle, cases, tolerance=1e-4):
    streams = [pipeline.stream(request(CASES[case], codec=oracle.exact_codec)) for case in cases]
    for case, reply in zip(cases, [collect(list(stream)) for stream in streams], strict=True):
        assert_equal(reply, oracle.answer(CASES[case]), tolerance)


def test_the_trial_encodes_no_less_than_the_largest_legal_picture(pipeline, monkeypatch):
    thinker = stages_of(pipeline)[0]
    sizes = []
    plain = thinker._encode_pixels
    monkeypatch.setattr(
        thinker, "_encode_pixels", lambda source: sizes.append((made := plain(source)).shape[1]) or made
    )
    pipeline.generate(request(user(picture(900, 1200))), modalities=["text"])
    with torch.inference_mode():
        thinker.profile_run()
    sent, tried = sizes
    assert tried >= sent


def test_a_failed_capture_warns_and_runs_eagerly(caplog):
    graphed = Graphed(lambda x: [x + 1], torch.device("cpu"))
    graphed.enabled = True  # so that it tries, where there is no CUDA device to capture on
    with caplog.at_level(logging.WARNING):
        assert [graphed(torch.ones(1))[0].item() for _ in range(2)] == [2, 2]
    assert caplog.text.count("runs eagerly") == 1
    graphed._capture = lambda buffers: lambda: [buffers[0] + 2]  # other shapes are still captured
    assert graphed(torch.ones(2))[0].tolist() == [3, 3]
    assert not graphed.complete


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
            assert graphed.complete
            assert graphed._graphs
            graphed.enabled = False
        assert pipeline.generate(one).outputs["codes"].tolist() == replayed.outputs["codes"].tolist()
