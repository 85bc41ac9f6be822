"""Quantized checkpoints as each format's own package writes them, each with a twin of the weights that it unpacks.

The packages pin other versions than ours, so `make test` puts them in a folder apart, for a process of their own.
"""

import json
import re
import shutil
import subprocess
import sys
import types
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

PACKAGES = Path(sys.prefix, "packers")
PROJECTIONS = r"layers\.\d+\..*(q|k|v|o|gate|up|down)_proj$"


def pack(source, target, names, layers=PROJECTIONS):
    """Writes target/NAME and target/NAME-unpacked."""
    assert PACKAGES.is_dir(), f"run `make {PACKAGES}/.built`"
    subprocess.run([sys.executable, __file__, source, target, layers, *names], check=True, timeout=600)
    return target


def grid(weight, bits, group, symmetric):
    """Scales and zero points [outputs, groups] that clip no weight. AWQ's packer does not clamp."""
    groups = weight.unflatten(1, (-1, group if group > 0 else weight.shape[1]))
    middle = 2 ** (bits - 1)
    scales = (groups.abs().amax(2) / (middle - 3) + 1e-4).half().float()
    return scales, torch.full_like(scales, middle) if symmetric else torch.randint_like(scales, middle - 2, middle + 3)


def as_linear(weight):
    linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
    linear.weight.data = weight
    return linear


def compressed_tensors(weight, bits, group, symmetric):
    from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    own = QuantizationArgs(num_bits=bits, symmetric=symmetric, group_size=group)
    scheme = QuantizationScheme(targets=["Linear"], weights=own)
    (scales, zeros) = grid(weight, bits, group, symmetric)
    state = {"weight": weight, "weight_scale": scales, "weight_zero_point": (zeros - 2 ** (bits - 1)).to(torch.int8)}
    packed = Compressor.compress(state, scheme)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized").model_dump(mode="json")
    return packed, Compressor.decompress(packed, scheme)["weight"], config


def gptq(weight, bits, group, symmetric, plus_one=True, **config):
    # It imports this only to fetch calibration data.
    sys.modules.setdefault("datasets", mock.MagicMock(__spec__=ModuleSpec("datasets", None), __version__="4.0.0"))
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    (outputs, inputs) = weight.shape
    (scales, zeros) = grid(weight, bits, group, symmetric)
    layer = (qlinear_torch_zp if plus_one else qlinear_torch).QuantLinear(bits, group, inputs, outputs, False)
    layer.device = "cpu"
    layer.pack(as_linear(weight), scales, zeros, None, device="cpu")
    packed = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}
    if config["quant_method"] == "gptq":
        groups = torch.arange(inputs, dtype=torch.int32) // (group if group > 0 else inputs)
        # The order follows from a layer's inputs, so those that share them share it.
        shuffled = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
        packed["g_idx"] = shuffled if config["desc_act"] else groups
        layer.g_idx = packed["g_idx"].repeat(-(-outputs // inputs))  # it unpacks `inputs` outputs for each copy
    layer.scales = layer.scales.float()
    return packed, layer(torch.eye(inputs)).T, {"bits": bits, "group_size": group, "sym": symmetric} | config


def mixed(weight):
    """As AutoRound's `extra_config` allows: keys and values in 8 bits, beside queries in 4."""
    return gptq(weight, 8 if len(weight) == 32 else 4, 32, True, quant_method="auto-round")


def awq(weight, group, **config):
    sys.modules["awq"] = package = types.ModuleType("awq")  # its own __init__ needs an older transformers
    package.__path__ = [str(PACKAGES / "awq")]
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    scales, zeros = (each.T.contiguous() for each in grid(weight, 4, group, False))
    layer = WQLinear_GEMM.from_linear(as_linear(weight), 4, group, scales=scales, zeros=zeros)
    packed = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}
    unpacked = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group).T
    return packed, unpacked, {"bits": 4, "group_size": group} | config


def fp8(weight):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize, _dequantize_fp8_weight

    config = FineGrainedFP8Config(weight_block_size=(32, 16))
    made = Fp8Quantize(types.SimpleNamespace(quantization_config=config))._quantize_one("x.weight", weight)
    packed = {name.removeprefix("x."): tensor for name, tensor in made.items()}
    unpacked = _dequantize_fp8_weight(packed["weight"], packed["weight_scale_inv"], (32, 16), torch.float32)
    return packed, unpacked, json.loads(config.to_json_string(use_diff=False))


_gptq = partial(gptq, quant_method="gptq", desc_act=False)
FORMATS = {
    "compressed-4": partial(compressed_tensors, bits=4, group=16, symmetric=True),
    "compressed-4-zeros": partial(compressed_tensors, bits=4, group=16, symmetric=False),
    "compressed-8-rows": partial(compressed_tensors, bits=8, group=-1, symmetric=True),
    "compressed-8-zeros": partial(compressed_tensors, bits=8, group=32, symmetric=False),
    "gptq-4": partial(_gptq, bits=4, group=16, symmetric=True),
    "gptq-4-rows": partial(_gptq, bits=4, group=-1, symmetric=False),
    "gptq-4-reordered": partial(_gptq, bits=4, group=32, symmetric=False, desc_act=True),
    "gptq-8": partial(_gptq, bits=8, group=32, symmetric=False),
    "gptq-v2": partial(_gptq, bits=4, group=32, symmetric=False, plus_one=False, checkpoint_format="gptq_v2"),
    "auto-round-mixed": mixed,
    "auto-round": partial(
        gptq, bits=4, group=16, symmetric=False, plus_one=False, quant_method="auto-round", packing_format="auto_round"
    ),
    "auto-round-awq": partial(awq, group=32, quant_method="auto-round", packing_format="auto_round:auto_awq"),
    "awq": partial(awq, group=16, quant_method="awq", zero_point=True, version="gemm"),
    "fp8": fp8,
}


def main(source, target, layers, *names):
    sys.path.append(str(PACKAGES))
    stored = {name: each for path in Path(source).glob("*.safetensors") for name, each in load_file(path).items()}
    chosen = [layer for name in stored if re.search(layers, layer := name.removesuffix(".weight"))]
    for name in names:
        torch.manual_seed(0)
        small = dict(stored)
        wide = dict(stored)
        for layer in chosen:
            packed, wide[f"{layer}.weight"], scheme = FORMATS[name](small.pop(f"{layer}.weight").float())
            small |= {f"{layer}.{key}": tensor for key, tensor in packed.items()}
        for suffix, tensors, more in [("", small, {"quantization_config": scheme}), ("-unpacked", wide, {})]:
            folder = shutil.copytree(source, Path(target, name + suffix), ignore=shutil.ignore_patterns("*.safet*"))
            save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors")
            (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | more))


if __name__ == "__main__":
    main(*sys.argv[1:])
