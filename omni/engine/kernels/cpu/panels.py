"""Weights in the order in which a matmul reads them: panels of a few columns, with a line for each input."""

import contextlib
import math
import mmap

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.engine.kernels.cpu.intrinsics import LANES, MULTIPLIES_BYTES, PANEL, WIDENS_FLOAT16
from omni.engine.kernels.cpu.ops import streams_for
from omni.engine.kernels.cpu.tile import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FP8,
    INT4,
    INT4_ZEROS,
    INT8,
    INT8_ZEROS,
    SIGNED_INT8,
    block_bytes,
    integer_block_bytes,
)
from omni.engine.model.linear import Linear
from omni.engine.quantization.quantized import Quantized

_ARENA_BYTES = 1 << 28
_PIECE = 1 << 20  # values that are converted at once
_HALF_STEP = 2.0**-25  # the most that float16 rounds a number below its normal range, 6e-5


class PanelStore:
    """Its weights lie end to end in huge pages, since a step reads them all in turn."""

    def __init__(self) -> None:
        self._arena = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor) -> Tensor:
        """[..., outputs, inputs] -> [..., panels, inputs, PANEL], in the narrowest type that holds its values."""
        *experts, outputs, inputs = weight.shape
        packed = self._empty((*experts, -(-outputs // PANEL), inputs, PANEL), _narrowest(weight))
        at_once = max(1, _PIECE // (inputs * PANEL))
        matrices = weight.reshape(-1, outputs, inputs)
        for source, target in zip(matrices, packed.view(-1, *packed.shape[-3:]), strict=True):
            for piece, panels in zip(source.split(at_once * PANEL), target.split(at_once), strict=True):
                piece = F.pad(piece, (0, 0, 0, -len(piece) % PANEL)).view(-1, 2, LANES, inputs)
                if packed.dtype == torch.bfloat16:  # see `tile._widen`
                    piece = piece.transpose(1, 2)
                interleaved = piece.reshape(len(panels), PANEL, -1, streams_for(inputs)).permute(0, 3, 2, 1)
                panels.view(interleaved.shape).copy_(interleaved)
        return packed

    def pack_quantized(self, matrix: Quantized) -> Tensor:
        """-> uint8 [..., panels, groups, bytes]; see `tile.block_bytes` and `tile.integer_block_bytes`."""
        *experts, outputs, inputs = matrix.shape
        kind = _quantized_kind(matrix)
        size = integer_block_bytes(kind) if in_integers(matrix) else block_bytes(kind, matrix.group)
        blocks_of = _integer_blocks if in_integers(matrix) else _blocks
        packed = self._empty((*experts, -(-outputs // PANEL), inputs // matrix.group, size), torch.uint8)
        at_once = max(1, _PIECE // (inputs * PANEL))
        for expert, target in enumerate(packed.view(-1, *packed.shape[-3:])):
            for index, panels in enumerate(target.split(at_once)):
                piece = (matrix[expert] if experts else matrix)[index * at_once * PANEL : (index + 1) * at_once * PANEL]
                torch.cat([part.view(*panels.shape[:2], -1) for part in blocks_of(piece)], 2, out=panels)
        return packed

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._arena):  # pages that are never touched cost nothing
            memory = mmap.mmap(-1, max(size, _ARENA_BYTES), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._arena = torch.frombuffer(memory, dtype=torch.uint8)
        taken = self._arena[:size]
        self._arena = self._arena[size + -size % 64 :]
        return taken.view(dtype).view(shape)


def in_integers(matrix: Quantized) -> bool:
    return matrix.quantizes_inputs and MULTIPLIES_BYTES


def _by_panel(values: Tensor) -> Tensor:
    """[outputs, columns] -> [panels, columns, PANEL]"""
    return F.pad(values, (0, 0, 0, -len(values) % PANEL)).unflatten(0, (-1, PANEL)).mT.contiguous()


def _paired(codes: Tensor) -> Tensor:
    """Nibbles [..., PANEL] -> bytes [..., LANES], also where an element holds four of them."""
    return codes[..., :LANES] | codes[..., LANES:] << 4


def _blocks(matrix: Quantized) -> list[Tensor]:
    """The parts of its blocks, as bytes."""
    codes = _by_panel(matrix.unpacked() ^ 128 if _quantized_kind(matrix) == INT8 else matrix.unpacked())
    zeros = [] if matrix.zeros is None else [_by_panel(matrix.zeros)]
    scales = _by_panel(matrix.scales.float()).view(torch.uint8)
    return [scales, *zeros, _paired(codes) if matrix.kind == "int4" else codes]


def _integer_blocks(matrix: Quantized) -> list[Tensor]:
    codes = matrix.unpacked() ^ 128 if matrix.kind == "int8" and SIGNED_INT8 else matrix.unpacked()
    fours = _by_panel(codes.view(torch.int32))
    fours = _paired(fours) if matrix.kind == "int4" else fours
    return [_by_panel(matrix.scales).view(torch.uint8), fours.view(torch.uint8)]


def kind_of(linear: Linear) -> int:
    plain = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}
    return _quantized_kind(linear.quantized) if linear.quantized else plain[linear.weight.dtype]


def _quantized_kind(matrix: Quantized) -> int:
    if matrix.zeros is not None:
        return INT4_ZEROS if matrix.kind == "int4" else INT8_ZEROS
    return {"int4": INT4, "int8": INT8, "fp8": FP8}[matrix.kind]


def _narrowest(weight: Tensor) -> torch.dtype:
    """A checkpoint in float32 is often one of 16 bits that was widened."""

    def fits(dtype: torch.dtype, error: float) -> bool:
        errors = ((piece.to(dtype).float() - piece).abs_().max() for piece in weight.flatten().split(_PIECE))
        return weight.dtype == dtype or all(found <= error for found in errors)

    if fits(torch.bfloat16, 0):
        return torch.bfloat16
    return torch.float16 if WIDENS_FLOAT16 and fits(torch.float16, _HALF_STEP) else torch.float32
