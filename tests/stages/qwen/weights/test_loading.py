import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import omni
from examples import tiny_qwen as tiny
from omni.config import load_config
from omni.models import hub
from omni.models.gpu import fixed_bytes
from omni.models.loading import build_graph
from omni.runtime import local, placement
from stages.qwen.omni import sizes
from tests.stages.qwen import hollow
from tests.stages.qwen.oracle import CASES, assert_equal, request, start


@pytest.fixture
def copy(folders, family, tmp_path):
    return shutil.copytree(folders[family], tmp_path / "copy")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite(folder, change):
    """One shard for each part, after `change` has had the tensors."""
    tensors = {}
    for path in hub.weight_files(folder):
        tensors |= load_file(path)
        path.unlink()
    change(tensors)
    shards = {name: f"model-{name.split('.')[0]}.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({name: tensor for name, tensor in tensors.items() if shards[name] == shard}, folder / shard)
    edit(folder / "model.safetensors.index.json", weight_map=shards)


def test_a_fine_tuned_thinker_works_with_the_stock_talker_and_neither_needs_the_others_shards(copy, oracle, tmp_path):
    oracle.model.thinker.save_pretrained(tmp_path / "tuned")
    oracle.processor.tokenizer.save_pretrained(tmp_path / "tuned")
    shutil.copy(copy / "preprocessor_config.json", tmp_path / "tuned")
    rewrite(copy, lambda tensors: None)
    (copy / "model-thinker.safetensors").unlink()
    with start(copy, **{"thinker.model": tmp_path / "tuned"}) as pipeline:
        assert_equal(pipeline.generate(request(CASES["all"], codec=oracle.exact_codec)), oracle.answer(CASES["all"]))


@pytest.mark.parametrize("part", ["thinker.visual", "talker", "2wav"])
def test_a_missing_or_unused_weight_is_an_error(copy, part):
    name = next(name for name in hollow.shapes(copy) if part in name)
    rewrite(copy, lambda tensors: tensors.update({f"{name}2": tensors[name].clone()}))
    with pytest.raises(omni.ConfigError, match=f"does not explain, such as {name}2"):
        start(copy)
    rewrite(copy, lambda tensors: tensors.pop(name))
    with pytest.raises(omni.ConfigError, match=f"lacks the weight {name}"):
        start(copy)


def test_a_checkpoint_without_a_talker_serves_text_and_refuses_audio(copy, oracle):
    edit(copy / "config.json", enable_audio_output=False)
    with omni.Pipeline(copy, runtime="local") as pipeline:
        reply = pipeline.generate(request(CASES["turns"]), sampling={}, modalities=["tokens"], max_tokens=2)
        assert reply.outputs["tokens"] == oracle.answer(CASES["turns"], speaks=False)[0][:2]
        with pytest.raises(omni.InvalidRequest, match="no output 'audio'"):
            pipeline.generate("Hi", modalities=["text", "audio"])


def test_an_unknown_quantization_or_a_mismatched_checkpoint_is_refused(copy, folders, family):
    other = next(folder for name, folder in folders.items() if name != family)
    with pytest.raises(omni.ConfigError, match=f"not a {family} one"):
        build_graph(load_config(copy, {"talker.model": other}))
    edit(copy / "config.json", quantization_config={"quant_method": "hqq"})
    with pytest.raises(omni.ConfigError, match=r"quantized \('hqq'\)"):
        build_graph(load_config(copy))


def test_bfloat16_runs_end_to_end(folders, family):
    stages = ["thinker", "talker"] + ["codec"] * (family == tiny.Q3)
    with start(folders[family], **{f"{stage}.dtype": "bfloat16" for stage in stages}) as pipeline:
        reply = pipeline.generate(request(CASES["all"], min_tokens=20))
    assert len(reply.audio.samples) == (20 * 480 if family == tiny.Q25 else 19 * 1920 - 555)
    assert 0.01 < reply.audio.samples.std() < 0.5


def test_sizes_follow_from_the_config(tmp_path):
    shapes = hollow.shapes(hollow.full_size(tmp_path))
    for part in ("thinker", "talker", "code2wav"):
        exact = sum(math.prod(shape) for name, shape in shapes.items() if name.startswith(part))
        assert sizes.parameters(part, hollow.FULL_SIZE[f"{part}_config"]) == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize(
    ("gigabytes", "message"),
    [([48], "thinker needs over 66.* GB"), ([24, 24, 24], "would get 22.8 GB"), ([85], "lacks safetensors")],
)
def test_the_fit_is_checked_before_the_download(tmp_path, monkeypatch, gigabytes, message):
    monkeypatch.setattr(local, "gpu_memory", lambda: [size * 10**9 for size in gigabytes])
    config = load_config(hollow.full_size(tmp_path))
    with pytest.raises(omni.ConfigError, match=message):
        local.prefetch(build_graph(config), config)


def test_on_one_gpu_the_talker_has_room_for_as_many_replies_as_the_thinker(tmp_path):
    config = load_config(hollow.full_size(tmp_path))
    graph = build_graph(config)
    row_bytes = {"thinker": 48 * 2 * 4 * 128 * 2, "talker": 20 * 2 * 2 * 128 * 2}
    shares = {at.stage: allocation.share_of(85 * 10**9) for at, allocation in placement.plan(graph, config, 1).items()}
    rows = {name: (shares[name] * 85e9 - fixed_bytes(graph[name])) / size for name, size in row_bytes.items()}
    assert sum(shares.values()) == pytest.approx(0.95)
    assert rows["talker"] / 4096 == pytest.approx(rows["thinker"] / 2048)
    assert rows["talker"] / 4096 > 12


def test_the_loader_leaves_torch_as_it_found_it(pipeline):
    assert not torch.nn.Linear(1, 1).weight.is_meta
