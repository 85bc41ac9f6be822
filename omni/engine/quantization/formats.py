"""From the tensors of a quantized layer, as each format stores them, to a `Quantized`."""

import math
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from omni.engine.quantization.quantized import Kind, Quantized, pack_nibbles, unpack_nibbles
from omni.models.quantization import Scheme

OUTPUTS = 0
INPUTS = 1
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's columns is


class Shard(NamedTuple):
    """One rank's slice of a matrix."""

    axis: int  # OUTPUTS or INPUTS
    rank: int
    ranks: int

    def of(self, tensor: Tensor) -> Tensor:
        """An axis of length 1, as of a scale for a whole row, belongs to every rank."""
        if self.ranks == 1 or (length := tensor.shape[self.axis]) == 1:
            return tensor
        if length % self.ranks:
            raise ValueError(f"its tensor of shape {list(tensor.shape)} cannot be split {self.ranks} ways")
        return tensor.narrow(self.axis, self.rank * length // self.ranks, length // self.ranks)

    @property
    def transposed(self) -> "Shard":
        return self._replace(axis=1 - self.axis)


WHOLE = Shard(OUTPUTS, 0, 1)


class Layer(Protocol):
    """A quantized layer's tensors, by the last part of their names."""

    def shape(self, name: str) -> tuple[int, ...] | None: ...
    def take(self, name: str, shard: Shard = WHOLE) -> Tensor: ...


def read(layer: Layer, scheme: Scheme, shard: Shard) -> Quantized:
    """Raises ValueError or RuntimeError if the tensors do not fit together."""
    if layer.shape("weight_scale_inv"):
        weight = _block_fp8(layer, scheme, shard)
    elif layer.shape("weight_packed"):
        weight = _compressed_tensors(layer, scheme, shard)
    else:
        weight = _gptq_or_awq(layer, scheme, shard)
    # The kernels trust these shapes.
    zeros = weight.scales if weight.zeros is None else weight.zeros
    if (
        len(weight.scales) != len(weight.codes)
        or weight.inputs % weight.scales.shape[1]
        or zeros.shape != weight.scales.shape
    ):
        raise ValueError(f"{list(weight.shape)} weights have {list(weight.scales.shape)} scales")
    return weight if weight.zeros is None or (weight.zeros != weight.middle).any() else replace(weight, zeros=None)


def _kind(words: int, values: int) -> Kind:
    if values not in (words * 8, words * 4):
        raise ValueError(f"{values} values in {words} words are neither 4 nor 8 bits each")
    return "int4" if words * 8 == values else "int8"


def _bytes(words: Tensor) -> Tensor:
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)


def _codes(words: Tensor, kind: Kind) -> Tensor:
    """int32 [rows, words], lowest bits first -> uint8 [rows, codes]"""
    return unpack_nibbles(_bytes(words)) if kind == "int4" else _bytes(words)


def _evened(values: Tensor, inputs: int, group: int) -> Tensor:
    """[outputs, groups] of which the last is short -> the same for smaller groups that are all alike."""
    if not group or values.shape[1] != -(-inputs // group) or inputs % group == 0 or values.shape[1] == 1:
        return values.contiguous()
    smaller = math.gcd(inputs, group)
    return values.repeat_interleave(group // smaller, 1)[:, : inputs // smaller].contiguous()


def _block_fp8(layer: Layer, scheme: Scheme, shard: Shard) -> Quantized:
    outputs, inputs = layer.shape("weight") or (0, 0)
    if (codes := layer.take("weight", shard)).dtype != torch.float8_e4m3fn:
        raise ValueError(f"its weight is {codes.dtype}, not float8_e4m3fn")
    scales = layer.take("weight_scale_inv").float().repeat_interleave(scheme.block_rows, 0)[:outputs]
    return Quantized("fp8", codes.view(torch.uint8), shard.of(_evened(scales, inputs, scheme.group)).contiguous())


def _compressed_tensors(layer: Layer, scheme: Scheme, shard: Shard) -> Quantized:
    inputs = int(layer.take("weight_shape")[1])
    kind = _kind((layer.shape("weight_packed") or (0, 0))[1], inputs)
    scales = _evened(layer.take("weight_scale", shard), inputs, scheme.group)
    zeros = None
    if layer.shape("weight_zero_point"):
        zeros = _codes(layer.take("weight_zero_point", shard).T, kind).T[: len(scales)]
        zeros = _evened(zeros, inputs, scheme.group)
    return Quantized(kind, _bytes(layer.take("weight_packed", shard)), scales, zeros)


def _gptq_or_awq(layer: Layer, scheme: Scheme, shard: Shard) -> Quantized:
    """Both store the transpose. GPTQ packs its inputs into words, and AWQ its outputs."""
    words, scales, zeros = (layer.take(name, shard.transposed) for name in ("qweight", "scales", "qzeros"))
    kind = _kind(zeros.shape[1], scales.shape[1])
    if words.shape[1] == scales.shape[1]:
        codes = _bytes(words.T)
        zeros = (_codes(zeros, kind) + scheme.zero_offset) & (15 if kind == "int4" else 255)
    elif kind == "int4":
        words, zeros = (_codes(x, kind).unflatten(1, (-1, 8))[:, :, _AWQ_NIBBLES].flatten(1) for x in (words, zeros))
        codes = pack_nibbles(words.T).contiguous()
    else:
        raise ValueError("it is in AWQ's layout with 8 bits")
    inputs = codes.shape[1] * (2 if kind == "int4" else 1)
    weight = Quantized(kind, codes, _evened(scales.T, inputs, scheme.group), _evened(zeros.T, inputs, scheme.group))
    groups = layer.take("g_idx") if layer.shape("g_idx") else None
    if groups is None or (groups.diff() >= 0).all():
        return weight
    groups, order = groups.sort(stable=True)
    if not torch.equal(groups.long(), torch.arange(inputs, device=groups.device) // weight.group):
        raise ValueError("its reordered inputs (desc_act) are split, or in groups of unequal size")
    codes = weight.unpacked().index_select(1, order)
    return replace(weight, codes=pack_nibbles(codes) if kind == "int4" else codes, order=order)
