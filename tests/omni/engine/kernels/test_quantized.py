"""Quantized checkpoints against transformers on the weights that each format's own package unpacks."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import omni
from omni.config import load_config
from omni.engine.kernels.checks import random_quantized
from omni.engine.model.weights import Weights
from omni.engine.quantization.formats import Shard
from omni.engine.quantization.quantized import QuantFormat, Quantized, joined, quantize
from omni.models.loading import build_graph
from tests import packers
from tests.omni.engine import checkpoints
from tests.omni.engine.kernels.test_kernels import FORMATS, noise
from tests.omni.engine.test_adapters import PROMPT, train

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    return packers.pack(checkpoints.build("llama", folder / "plain"), folder, packers.FORMATS)


def reply(folder, **settings):
    with checkpoints.thinker(folder, **settings) as pipeline:
        return pipeline.generate(PROMPT, max_tokens=12, temperature=0).tokens


@pytest.mark.parametrize("name", packers.FORMATS)
def test_every_weight_and_every_ranks_slice_is_what_the_package_unpacks(packed, name):
    expected = load_file(packed / f"{name}-unpacked/model.safetensors")
    plain = Weights(packed / "plain", CPU)
    shards = [Shard(0, 0, 1), Shard(0, 1, 2)] + [Shard(1, 1, 2)] * ("reordered" not in name)
    for shard in shards:
        weights = Weights(packed / name, CPU)
        for layer in (f"model.layers.1.{each}_proj" for each in ("self_attn.k", "self_attn.o", "mlp.up")):
            matrix = weights.matrix(layer, shard)
            wanted = shard.of(expected[f"{layer}.weight"])
            assert isinstance(matrix, Quantized)
            torch.testing.assert_close(matrix.widened(), wanted, atol=0, rtol=1e-6)
    if "reordered" not in name:  # the packer was used rightly
        assert 0 < (plain.take(f"{layer}.weight") - expected[f"{layer}.weight"]).std() < 0.04


@pytest.mark.parametrize("name", packers.FORMATS)
def test_tokens_equal_transformers(packed, name):
    expected = checkpoints.reference(packed / f"{name}-unpacked", PROMPT, 12)
    assert reply(packed / name, kernels="numba") == reply(packed / name, kernels="torch") == tuple(expected)


def test_an_adapter_by_request_on_a_quantized_base_equals_peft_and_merging_is_refused(packed, tmp_path):
    model = train(checkpoints.oracle(packed / "awq-unpacked"), tmp_path / "tuned", target_modules="all-linear")
    merged = shutil.copytree(packed / "awq-unpacked", tmp_path / "merged")
    model.merge_and_unload().save_pretrained(merged)
    with checkpoints.thinker(packed / "awq", adapters={"tuned": str(tmp_path / "tuned")}) as pipeline:
        tokens = pipeline.generate(PROMPT, max_tokens=12, adapter="tuned").tokens
    assert tokens == tuple(checkpoints.reference(merged, PROMPT, 12)) != reply(packed / "awq")
    with pytest.raises(omni.ConfigError, match=r"is quantized, so it cannot be merged.*thinker.adapters"):
        reply(shutil.copytree(packed / "awq", tmp_path / "tuned", dirs_exist_ok=True))


@pytest.mark.parametrize(("kind", "levels"), [("int8", 128), ("int4", 8)])
def test_quantization_at_the_start_gives_transformers_tokens_on_the_rounded_weights(packed, kind, levels, tmp_path):
    model = checkpoints.oracle(packed / "plain")
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):  # as llama.cpp's Q4_0 rounds
            groups = layer.weight.data.view(-1, 32)
            most = 128 if name == "lm_head" else levels
            step = (torch.where(groups.amax(1) > -groups.amin(1), groups.amax(1), groups.amin(1)) / -most).half()
            groups.copy_((groups / step[:, None]).round().clamp(-most, most - 1) * step[:, None])
    model.save_pretrained(shutil.copytree(packed / "gptq-4-unpacked", tmp_path / "rounded"))
    expected = checkpoints.reference(tmp_path / "rounded", PROMPT, 12)
    assert reply(packed / "plain", quantize=kind, kernels="torch") == tuple(expected)  # numba's round activations too


@given(st.integers(1, 9), st.integers(1, 4), st.sampled_from(["int4", "int8"]), st.sampled_from([0, 1e-3, 1, 300]))
def test_quantization_is_never_off_by_more_than_a_step(outputs, groups, kind, size):
    weight = noise(outputs)(outputs, 32 * groups) * size
    steps = weight.view(outputs, groups, 32).abs().amax(2).repeat_interleave(32, 1) / (8 if kind == "int4" else 128)
    assert ((quantize(weight, kind).widened() - weight).abs() <= 1.1 * steps).all()


@given(st.lists(FORMATS | st.none(), min_size=2, max_size=3))
def test_joining_layers_of_any_formats_changes_no_value(formats):
    random = noise(0)
    parts = [random_quantized(each, random, 5, 96) if each else random(5, 96) for each in formats]

    def wide(matrix):
        return matrix.widened() if isinstance(matrix, Quantized) else matrix

    assert torch.equal(wide(whole := joined(parts)), torch.cat([wide(part) for part in parts]))
    assert isinstance(whole, Quantized) or None in formats or "fp8" in {each.kind for each in formats}


@pytest.mark.parametrize("name", ["gptq-4", "awq", "gptq-8", "plain"])
def test_the_stated_size_is_that_of_the_files(packed, name):
    tensors = [each for path in (packed / name).glob("*.safetensors") for each in load_file(path).items()]
    stored = sum(t.numel() * (2 if t.is_floating_point() else t.itemsize) for key, t in tensors if "g_idx" not in key)
    config = load_config("lite", {"thinker.model": str(packed / name)})
    assert build_graph(config).stages["thinker"].size == pytest.approx(stored, rel=0.05)


def group(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}


@pytest.mark.parametrize(
    ("scheme", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"quant_method": "gptq", "bits": 3}, "'gptq', 3 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format: 'marlin'"),
        ({"quant_method": "awq", "version": "GEMV"}, "version: 'GEMV'"),
        ({"quant_method": "fp8"}, "no weight_block_size"),
        ({"quant_method": "auto-round", "bits": 4, "extra_config": {"a": {"bits": 2}}}, "2 bits"),
        (group(num_bits=4) | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (group(num_bits=4, actorder="group"), "actorder: 'group'"),
        (group(type="float"), "type: 'float'"),
        ({"quant_method": "gptq"}, "cannot be read"),
        ("yes", "cannot be read"),
    ],
)
def test_a_scheme_that_does_not_run_is_refused_from_the_config_alone(packed, scheme, named, tmp_path):
    config = json.loads((packed / "plain/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    with pytest.raises(omni.ConfigError, match=f"is quantized.*{named}.*choose one in compressed-tensors"):
        build_graph(load_config("lite", {"thinker.model": str(tmp_path)}))


def test_damage_and_quantization_twice_are_named(packed, tmp_path):
    with pytest.raises(omni.ConfigError, match="quantized already; remove it"):
        reply(packed / "awq", quantize="int8")
    tensors = load_file(packed / "awq/model.safetensors")
    layer = "model.layers.0.mlp.up_proj"
    folder = shutil.copytree(packed / "awq", tmp_path / "damaged")
    save_file(tensors | {f"{layer}.scales": tensors[f"{layer}.scales"][:3]}, folder / "model.safetensors")
    with pytest.raises(omni.ConfigError, match=f"the quantized layer {layer} in .* cannot be read"):
        reply(folder)
    shutil.copy(packed / "plain/config.json", folder)
    with pytest.raises(omni.ConfigError, match="no quantization_config; copy it"):
        reply(folder)


def test_four_bits_take_under_a_third_of_sixteen():
    kernels = checkpoints.kernels_named("numba")
    weight = noise(0)(256, 512).bfloat16()
    assert quantize(weight, "int4").format == QuantFormat("int4", 32, True)
    assert kernels.linear(quantize(weight, "int4")).weight.nbytes <= 0.33 * kernels.linear(weight).weight.nbytes
