"""Which quantized checkpoints the engine can read, and which of their layers are quantized, before any is fetched."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from omni.errors import ConfigError, quote

QUANTIZE_GROUP = 32  # inputs that share a scale under the `quantize` setting
QUANTIZE_BITS = {"int8": 8, "int4": 4}
SUPPORTED = "compressed-tensors (pack-quantized), GPTQ and AutoRound at 4 or 8 bits, AWQ (gemm), and block FP8"
# A layer is quantized if it has a tensor with one of these names.
MARKS = ("weight_packed", "qweight", "weight_scale_inv")


@dataclass(frozen=True)
class Scheme:
    """What a config says of all layers. Each layer's own bits and groups follow from its tensors."""

    bits: int
    group: int  # 0 if a whole row shares a scale
    symmetric: bool = True
    zero_offset: int = 0  # to add to the zero points in GPTQ's tensors
    reordered: bool = False  # whether a group's inputs lie scattered
    block_rows: int = 1  # outputs that share a scale
    exceptions: Mapping[str, int] = field(default_factory=dict)  # the bits of single layers

    def bytes_per_weight(self, layer: str) -> float:
        scale = 4 if self.block_rows > 1 else 2
        extra = scale if self.symmetric else scale + 1  # the bytes of a group beside its codes
        return self.exceptions.get(layer, self.bits) / 8 + (extra / self.group if self.group else 0)


def scheme_of(model: str, config: Mapping[str, Any]) -> Scheme | None:
    """None unless the checkpoint is quantized. `config` is all of config.json."""
    sections = [config, config.get("thinker_config") or {}, config.get("text_config") or {}]
    stated = next(filter(None, (each.get("quantization_config") for each in sections)), None)
    if not stated:
        return None
    method = "an unknown method"
    try:
        method = stated.get("quant_method") or method
        if method not in _READERS:
            raise _Unsupported
        scheme = _READERS[method](stated)
        if others := {scheme.bits, *scheme.exceptions.values()} - {4, 8}:
            raise _Unsupported(f"{min(others)} bits")
    except (_Unsupported, AttributeError, LookupError, TypeError, ValueError) as error:
        detail = str(error) if isinstance(error, _Unsupported) else f"a config that cannot be read: {error!r}"
        what = f"{quote(method)}, {detail}" if detail else quote(method)
        raise ConfigError(f"{model} is quantized ({what}), which is not supported; choose one in {SUPPORTED}") from None
    return scheme


class _Unsupported(Exception):
    pass


def _require(stated: Mapping[str, Any], **allowed: tuple[Any, ...]) -> None:
    """The first of each key's values is its default."""
    for key, values in allowed.items():
        value = stated.get(key, values[0])
        if (value.lower() if isinstance(value, str) else value) not in values:
            raise _Unsupported(f"{key}: {quote(value)}" if isinstance(value, str | int) else key)


def _group(stated: Mapping[str, Any]) -> int:
    return max(0, int(stated.get("group_size") or 0))


def _compressed_tensors(stated: Mapping[str, Any]) -> Scheme:
    nothing: tuple[Any, ...] = (None, {})
    _require(stated, format=("pack-quantized",), kv_cache_scheme=nothing, transform_config=nothing)
    _require(stated.get("sparsity_config") or {}, format=("dense",))
    schemes = []
    for group in stated["config_groups"].values():
        _require(group, input_activations=nothing, output_activations=nothing, format=(None, "pack-quantized"))
        fields = group["weights"]
        _require(fields, type=("int",), strategy=("group", "channel"), actorder=(None, False, "weight", "static"))
        _require(fields, num_bits=(8, 4))
        schemes.append(Scheme(fields.get("num_bits", 8), _group(fields), fields.get("symmetric", True)))
    return max(schemes, key=lambda scheme: (scheme.bits, scheme.group))


def _gptq(stated: Mapping[str, Any]) -> Scheme:
    _require(stated, checkpoint_format=("gptq", "gptq_v2"), format=("gptq", "gptq_v2"), pack_dtype=("int32",))
    second = "gptq_v2" in (stated.get("checkpoint_format"), stated.get("format"))
    static = stated.get("static_groups") or (stated.get("meta") or {}).get("static_groups")
    reordered = bool(stated.get("desc_act") and _group(stated) and not static)
    return Scheme(stated["bits"], _group(stated), stated.get("sym", True), int(not second), reordered)


def _auto_round(stated: Mapping[str, Any]) -> Scheme:
    packings = ("auto_round:auto_gptq", "auto_round", "auto_round:gptqmodel", "auto_round:auto_awq")
    _require(stated, packing_format=packings, data_type=("int",), act_bits=(16, None))
    layers = (stated.get("extra_config") or {}).items()
    exceptions = {name: fields["bits"] for name, fields in layers if fields.get("bits", 16) < 16}
    offset = int(stated.get("packing_format", packings[0]) == packings[0])
    return Scheme(stated["bits"], _group(stated), stated.get("sym", True), offset, exceptions=exceptions)


def _awq(stated: Mapping[str, Any]) -> Scheme:
    _require(stated, version=("gemm",), bits=(4,), zero_point=(True,))
    return Scheme(4, _group(stated), symmetric=False)


def _fp8(stated: Mapping[str, Any]) -> Scheme:
    _require(stated, activation_scheme=("dynamic",), fmt=("e4m3",))
    if not stated.get("weight_block_size"):
        raise _Unsupported("with no weight_block_size")
    rows, columns = stated["weight_block_size"]
    return Scheme(8, int(columns), block_rows=int(rows))


_READERS = {
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "awq": _awq,
    "fp8": _fp8,
}


def quantized_layers(tensors: list[str], prefixes: tuple[str, ...]) -> list[str]:
    """The names of those under `prefixes`, from the names of a checkpoint's tensors."""
    split = (name.rpartition(".") for name in tensors if name.startswith(prefixes))
    return [layer for layer, _, last in split if last in MARKS]
