"""`omni plan` and the Serve files for small cards, at full size on the meta device."""

import gc
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from typer.testing import CliRunner

import deployments
import omni
from deployments.cli.commands import app
from omni.config import load_config
from omni.engine.model import follower
from omni.engine.scheduling.plan import Inputs, Paging
from omni.models import Sizing, hub
from omni.models.loading import build_graph
from omni.runtime import fit, local
from stages.qwen.omni2_5.spec import FAMILY as QWEN25
from stages.qwen.omni3.spec import FAMILY as QWEN3
from tests.stages.qwen import hollow
from tests.stages.qwen.weights.test_meta import OnMeta

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
PACKED = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 32}}}}


def held_bytes():
    """By all tensors on the meta device."""
    gc.collect()
    storages = (each.untyped_storage() for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    return sum({each._cdata: each.nbytes() for each in storages if each.device.type == "meta"}.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted(Path(deployments.__file__).parent.glob("configs/*gb.yaml")), ids=lambda p: p.stem
)
@torch.inference_mode()
def test_a_serve_file_fits_its_cards_and_its_thinker_holds_what_was_planned(path, tmp_path, monkeypatch):
    family, make, scheme = (
        (QWEN3, hollow.full_size, PACKED) if "3-" in path.stem else (QWEN25, hollow.seven_billion, AWQ)
    )
    folder = hollow.quantized(make(tmp_path), scheme) if "4bit" in path.stem else make(tmp_path)
    settings = yaml.safe_load(path.read_text())["applications"][0]["args"] | {"model": str(folder)}
    cards, size = map(int, re.search(r"(\d)x(\d+)gb", path.stem).groups())
    config = load_config("lite", settings)
    placed = fit.lay_out(graph := family.graph(config, hollow.Hollow), config, cards, int(size * fit.GB))
    print(path.stem, fit.at_once(placed), *placed, sep="\n")
    assert fit.at_once(placed) >= 8
    assert {each.gpu for each in placed} == set(range(cards))

    ranks = SimpleNamespace(rank=0, count=cards, sum=id, broadcast=id, together=lambda *_: torch.inference_mode())
    monkeypatch.setattr(follower, "Ranks", lambda *_: ranks)
    for name in ("thinker", "talker"):
        before = held_bytes()
        own = config.stage(name).model_copy(update={"kv_cache_mb": 64})
        stage = graph[name].load(OnMeta(name, own, 1, 1))
        planned = next(each.weights for each in placed if each.worker == (name, 0, 0))
        assert held_bytes() - before == pytest.approx(planned, rel=0.04, abs=0.2e9)
        x = torch.empty(3, stage.decoder.width, device="meta")
        hidden = stage.runner.forward(Inputs(x=x), Paging.of([(range(3), [0])])).hidden
        assert stage.runner.logits(hidden).shape[1] > 3000
        del stage, hidden


def plan(*arguments):
    return (
        CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False, env={"COLUMNS": "120"}).output
    )


def test_plan_shows_each_rank_and_advises_what_then_fits_as_the_start_does(tmp_path, monkeypatch):
    folder = hollow.full_size(tmp_path)
    with pytest.raises(omni.ConfigError, match="What would fit") as planned:
        plan(folder, "--gpus", "24,24")
    monkeypatch.setattr(local, "gpu_memory", lambda: [int(24 * fit.GB)] * 2)
    with pytest.raises(omni.ConfigError) as started:
        local.prefetch(build_graph(config := load_config(folder)), config)
    assert str(started.value) == str(planned.value)

    ways = str(planned.value).partition("What would fit: ")[2].split("; or ")
    assert len(ways) == 3
    assert "thinker.quantize=int4" in ways[0]
    for way in ways:
        count, size = next(iter(re.findall(r"(\d) GPU.s. of (\d+) GB", way)), ("2", "24"))
        settings = [word for each in re.findall(r"thinker\.\S+", way) for word in ("--set", each)]
        shown = plan(folder, "--gpus", ",".join([size] * int(count)), *settings)
        assert re.search(r"(\d+) at once", way)[1] + " can speak at once" in shown
    shown = plan(folder, "--gpus", "48, 48GB", "--set", "thinker.tensor_parallel=2")
    assert re.search(r"thinker, rank 0 +0 +0\.\d+ +33\.\d GB .*\nthinker, rank 1 +1 +0\.\d+ +29\.9 GB", shown)


@pytest.mark.parametrize("gpus", ["", "24,,24", "nan", "-1", "24 24", "1e9"])
def test_plan_names_a_bad_list_of_cards(gpus):
    with pytest.raises(omni.ConfigError, match=r"--gpus takes .* such as 24,24"):
        plan("--gpus", gpus)


def test_plan_refuses_a_cache_that_the_card_cannot_hold_or_that_holds_no_reply(tmp_path):
    folder = hollow.full_size(tmp_path)
    for megabytes, problem in [(40_000, "weights and kv_cache_mb|does not fit|needs"), (1, "no room for one reply")]:
        with pytest.raises(omni.ConfigError, match=problem):
            plan(folder, "--gpus", "80,80", "--set", f"thinker.kv_cache_mb={megabytes}")


def test_one_plain_expert_makes_its_whole_stack_count_as_plain(monkeypatch):
    config = {"num_hidden_layers": 1, "hidden_size": 64, "num_experts": 2, "moe_intermediate_size": 32}
    names = [f"model.layers.0.mlp.experts.{n}.{kind}_proj.qweight" for n in "01" for kind in ("gate", "up", "down")]
    names[0] = names[0].replace("qweight", "weight")
    monkeypatch.setattr(hub, "read_config", lambda *_: {"quantization_config": {"quant_method": "gptq", "bits": 4}})
    monkeypatch.setattr(hub, "tensor_names", lambda *_: names)
    assert Sizing.read("m", None, config, 10**6).quantized == 2 * 64 * 32  # the down projections
