"""The one layout of quantized weights, whatever format they came in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor

from omni.models.quantization import QUANTIZE_BITS, QUANTIZE_GROUP

Kind = Literal["int4", "int8", "fp8"]
PIECE = 1 << 18  # values that are widened at once


class QuantFormat(NamedTuple):
    kind: Kind
    group: int  # 0 for a whole row
    symmetric: bool


@dataclass(frozen=True)
class Quantized:
    """weight[o, i] = (code[o, i] - zero[o, i // group]) * scale[o, i // group]

    Each tensor may have the experts as a further, first axis. An fp8 code is the bits of a float8_e4m3fn.
    """

    kind: Kind
    codes: Tensor  # uint8 [outputs, inputs]; for int4 half as wide, with the first of each pair in the low bits
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # uint8, like scales. None is `middle`
    order: Tensor | None = None  # int64 [inputs]: the input that each column takes, if they were reordered
    # Whether a kernel may round activations to 8 bits, to multiply integers. A published checkpoint's stay exact.
    quantizes_inputs: bool = False

    @property
    def inputs(self) -> int:
        return self.codes.shape[-1] * (2 if self.kind == "int4" else 1)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.inputs

    @property
    def group(self) -> int:
        return self.inputs // self.scales.shape[-1]

    @property
    def format(self) -> QuantFormat:
        return QuantFormat(self.kind, self.group if self.scales.shape[-1] > 1 else 0, self.zeros is None)

    @property
    def middle(self) -> int:
        return {"int4": 8, "int8": 128, "fp8": 0}[self.kind]

    def __getitem__(self, index: int | slice | Tensor) -> "Quantized":
        """An expert, or some outputs."""
        zeros = None if self.zeros is None else self.zeros[index]
        return replace(self, codes=self.codes[index], scales=self.scales[index], zeros=zeros)

    def unpacked(self) -> Tensor:
        """A byte for each code."""
        return unpack_nibbles(self.codes) if self.kind == "int4" else self.codes

    def widened(self, dtype: torch.dtype = torch.float32) -> Tensor:
        codes = self.codes.view(torch.float8_e4m3fn) if self.kind == "fp8" else self.unpacked()
        values = codes.float().unflatten(-1, (-1, self.group))
        values -= self.middle if self.zeros is None else self.zeros.unsqueeze(-1)
        weight = values.mul_(self.scales.unsqueeze(-1)).flatten(-2).to(dtype)
        return weight if self.order is None else weight.index_select(-1, self.order.argsort())

    def stacked(self, experts: int) -> "Quantized":
        """The outputs are those of each expert in turn."""
        if self.order is not None:
            raise ValueError("experts with reordered inputs (desc_act) are not supported")
        codes, scales = (each.unflatten(0, (experts, -1)) for each in (self.codes, self.scales))
        zeros = None if self.zeros is None else self.zeros.view(scales.shape)
        return replace(self, codes=codes, scales=scales, zeros=zeros)


Matrix = Tensor | Quantized


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def pack_nibbles(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


def quantize(weight: Matrix, kind: Kind) -> Matrix:
    """To the nearest code, with each group's largest value on the lowest, which has no positive twin.

    A weight whose inputs are no whole number of groups is left as it is.
    """
    outputs, inputs = weight.shape
    if isinstance(weight, Quantized) or inputs % QUANTIZE_GROUP:
        return weight
    codes = weight.new_empty(outputs, inputs * QUANTIZE_BITS[kind] // 8, dtype=torch.uint8)
    scales = weight.new_empty(outputs, inputs // QUANTIZE_GROUP, dtype=torch.float16)
    quantized = Quantized(kind, codes, scales, quantizes_inputs=True)
    rows = max(1, PIECE // inputs)
    middle = quantized.middle
    if weight.is_meta:
        return quantized
    for start in range(0, outputs, rows):
        values = weight[start : start + rows].float()
        part = quantized[start : start + rows]
        values = values.unflatten(1, (-1, QUANTIZE_GROUP))
        highest = values.amax(2, keepdim=True)
        lowest = values.amin(2, keepdim=True)
        scales = (torch.where(highest > -lowest, highest, lowest) / -middle).half()
        steps = (values / scales.float()).nan_to_num_(0).round_().flatten(1)
        nearest = steps.add_(middle).clamp_(0, 2 * middle - 1).byte()
        part.codes.copy_(pack_nibbles(nearest) if kind == "int4" else nearest)
        part.scales.copy_(scales.squeeze(2))
    return quantized


def joined(parts: Sequence[Matrix], dtype: torch.dtype = torch.float32) -> Matrix:
    """One above the other, with no value changed: in the finest of their formats, or if there is none, widened."""
    if len(parts) == 1:
        return parts[0]
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if not quantized:
        return torch.cat(cast(list[Tensor], list(parts)))
    if len(quantized) < len(parts) or not all(_are_alike(quantized[0], part) for part in quantized[1:]):
        return torch.cat([part.widened(dtype) if isinstance(part, Quantized) else part.to(dtype) for part in parts])
    kind = max(part.kind for part in quantized)
    group = math.gcd(*(part.group for part in quantized))

    def regrouped(part: Quantized, values: Tensor) -> Tensor:
        return values if part.group == group else values.repeat_interleave(part.group // group, 1)

    def zeros_of(part: Quantized) -> Tensor:
        return torch.full_like(part.scales, part.middle, dtype=torch.uint8) if part.zeros is None else part.zeros

    symmetric = all(part.zeros is None and part.kind == kind for part in quantized)
    return Quantized(
        kind,
        torch.cat([part.codes if part.kind == kind else part.unpacked() for part in quantized]),
        torch.cat([regrouped(part, part.scales) for part in quantized]),
        None if symmetric else torch.cat([regrouped(part, zeros_of(part)) for part in quantized]),
        quantized[0].order,
        symmetric and all(part.quantizes_inputs for part in quantized),
    )


def _are_alike(one: Quantized, other: Quantized) -> bool:
    if one.order is not None and other.order is not None:
        return torch.equal(one.order, other.order)
    return one.order is other.order and (one.kind == "fp8") == (other.kind == "fp8")
