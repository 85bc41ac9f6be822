"""One thinker on several processes, through gloo."""

import os

import psutil
import pytest
import torch

import omni
from examples import tiny_qwen as tiny
from omni.config import load_config
from omni.models.loading import build_graph
from omni.runtime.ray import followers
from omni.types.events import collect
from tests import packers
from tests.omni.engine import checkpoints
from tests.omni.engine.test_adapters import train
from tests.stages.qwen.oracle import CASES, Oracle, assert_equal, request, start
from tests.stages.qwen.weights.test_quantized import DECODERS, widened
from tests.support import by_name, eventually, is_idle, is_running

on_ray = pytest.mark.parametrize("runtime", ["ray"], indirect=True)
ON_CPUS = {f"{name}.num_gpus": 0 for name in ("thinker", "talker", "codec")}


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    tiny.build(family, folder := tmp_path_factory.mktemp("ranks"), resize=lambda config: widened(config, kv_heads=4))
    return folder


def split(folder, ranks, **settings):
    return start(folder, "ray", **{"thinker.tensor_parallel": ranks, "limits.max_restarts": 9} | ON_CPUS | settings)


def ranks_of(pipeline):
    return list(map(psutil.Process, by_name(pipeline.stats())["thinker"]["pids"]))


@on_ray
def test_four_ranks_equal_transformers_with_media_the_prefix_cache_taps_beams_and_adapters(runtime, folder, tmp_path):
    oracle = Oracle(folder)
    names = ["all", "text", "turns"]
    with split(folder, 4) as pipeline, start(folder) as alone:
        streams = [pipeline.stream(request(CASES[name], codec=oracle.exact_codec)) for name in names]
        for name, stream in zip(names, streams, strict=True):
            assert_equal(collect(list(stream)), oracle.answer(CASES[name]))

        ours, theirs = (each.generate(request(CASES["all"]), taps=["thinker->talker"]) for each in (pipeline, alone))
        assert ours.outputs["codes"].tolist() == theirs.outputs["codes"].tolist()
        rows = [
            [chunk["token_embeds"] for chunk in each.taps["thinker->talker"] if "token_embeds" in chunk]
            for each in (ours, theirs)
        ]
        torch.testing.assert_close(*(torch.cat(list(map(torch.as_tensor, each))) for each in rows), atol=1e-4, rtol=0)

        beams = {"max_tokens": 40, "modalities": ["tokens"], "sampling": {"thinker": {"beam_width": 3}}}
        searched = [each.generate("Tell me all about it. " * 5, **beams) for each in (alone, pipeline, pipeline)]
        assert searched[0].tokens == searched[1].tokens == searched[2].tokens
        assert searched[2].usage.cached_tokens

        plain = oracle.answer(CASES["image"])
        targets = ["q_proj", "v_proj", "o_proj"]
        train(
            oracle.model.thinker, tmp_path, r"model\.(language_model\.)?layers", target_modules=targets, lora_alpha=64
        )
        pipeline.add_adapter("tuned", tmp_path)
        tuned = pipeline.generate(request(CASES["image"], codec=oracle.exact_codec), adapter="tuned")
        assert list(tuned.tokens) == oracle.answer(CASES["image"])[0] != plain[0]

        ranks = ranks_of(pipeline)
        listening = [each.laddr.ip for rank in ranks for each in rank.net_connections() if each.status == "LISTEN"]
        assert len(set(ranks)) == 4 < len(listening)
        assert {ip.removeprefix("::ffff:") for ip in listening} <= {"127.0.0.1", "::1"}
    eventually(lambda: not any(map(is_running, ranks)))


@on_ray
def test_two_quantized_ranks_equal_transformers_also_when_one_dies_or_hangs(
    runtime, family, folder, tmp_path, monkeypatch
):
    name = "awq" if family == tiny.Q25 else "compressed-4-zeros"
    packers.pack(folder, tmp_path, [name], DECODERS)
    oracle = Oracle(tmp_path / f"{name}-unpacked")
    long = {"max_tokens": 400, "modalities": ["tokens"], "sampling": {"thinker": {"min_tokens": 400, "temperature": 0}}}
    with split(tmp_path / name, 2) as pipeline:
        assert_equal(pipeline.generate(request(CASES["all"], codec=oracle.exact_codec)), oracle.answer(CASES["all"]))
        expected = pipeline.generate("Hi", **long).tokens
        for rank, harm in [(1, "kill"), (0, "kill")] if family == tiny.Q25 else [(1, "suspend")]:
            monkeypatch.setattr(followers, "SILENT_SECONDS", 5 if harm == "suspend" else 10)
            ranks = ranks_of(pipeline)
            stream = iter(pipeline.stream("Hi", **long))
            events = [next(stream), next(stream)]
            getattr(ranks[rank], harm)()
            assert collect([*events, *stream]).tokens == expected
            assert not set(ranks) & set(ranks_of(pipeline))
            eventually(lambda ranks=ranks: not any(map(is_running, ranks)) and is_idle(pipeline.stats()))


@on_ray
def test_two_ranks_copy_the_templates_opening_too(runtime, tmp_path):
    graph = omni.Graph([checkpoints.spec(checkpoints.build("qwen3", tmp_path))])
    with omni.Pipeline(graph, runtime="ray", overrides={"thinker": {"tensor_parallel": 2, "num_gpus": 0}}) as pipeline:
        reply = pipeline.generate("Hi", max_tokens=9)
        assert pipeline.stats()["stages"][0]["tokens"] < reply.usage.total_tokens - 1
    assert reply.outputs["tokens"] == checkpoints.reference(tmp_path, "Hi", 9)


def test_a_split_that_cannot_work_is_refused_with_what_would(folder):
    with pytest.raises(omni.ConfigError, match=r"tensor_parallel is 3, but must divide.*these would do: 1, 2, 4$"):
        build_graph(load_config(folder, {"thinker.tensor_parallel": 3}))
    with pytest.raises(omni.ConfigError, match=r"in groups of 32; these would do: 1(, 2)?$"):
        build_graph(load_config(folder, {"thinker.tensor_parallel": 4, "thinker.quantize": "int8"}))
    with pytest.raises(omni.ConfigError, match="use the ray runtime"):
        start(folder, **{"thinker.tensor_parallel": 2})


class NeedsSockets(omni.Stage):
    """Fails as NCCL does between cards that have no peer access."""

    def __init__(self, context):
        if not os.environ.get("NCCL_P2P_DISABLE") == os.environ.get("NCCL_SHM_DISABLE") == "1":
            raise RuntimeError("Cuda failure 217 'peer access is not supported between these two devices'")
        super().__init__(context)

    def step(self, batch):
        batch[0].emit(x=os.environ["NCCL_SHM_DISABLE"])
        batch[0].finish()


@on_ray
def test_a_stage_whose_gpus_lack_peer_access_starts_again_without(runtime):
    ports = {"x": omni.Port("text")}
    with omni.Pipeline(omni.Graph([omni.StageSpec(name="s", load=NeedsSockets, inputs=ports, outputs=ports)])) as pipe:
        assert pipe.generate(inputs={"x": ""}).outputs["x"] == "1"
