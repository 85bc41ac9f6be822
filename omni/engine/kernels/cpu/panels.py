"""Weights in the order in which a product reads them: panels of a few columns, with a line for each input."""

import contextlib
import math
import mmap

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.engine.kernels.cpu.intrinsics import LANES, PANEL, WIDENS_FLOAT16
from omni.engine.kernels.cpu.ops import streams_for

_ARENA_BYTES = 1 << 28
_PIECE = 1 << 20  # values that are converted at once
_HALF_STEP = 2.0**-25  # the most that float16 rounds a number below its normal range, 6e-5


class PanelStore:
    """Its weights lie end to end in huge pages, since a step reads them all in turn."""

    def __init__(self) -> None:
        self._room = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor) -> Tensor:
        """[..., outputs, inputs] -> [..., panels, inputs, PANEL], in the narrowest type that holds its values."""
        *experts, outputs, inputs = weight.shape
        packed = self._empty((*experts, -(-outputs // PANEL), inputs, PANEL), _narrowest(weight))
        at_once = max(1, _PIECE // (inputs * PANEL))
        for source, target in zip(
            weight.reshape(-1, outputs, inputs), packed.view(-1, *packed.shape[-3:]), strict=True
        ):
            for piece, panels in zip(source.split(at_once * PANEL), target.split(at_once), strict=True):
                piece = F.pad(piece, (0, 0, 0, -len(piece) % PANEL)).view(-1, 2, LANES, inputs)
                if packed.dtype == torch.bfloat16:  # see `intrinsics._widen`
                    piece = piece.transpose(1, 2)
                dealt = piece.reshape(len(panels), PANEL, -1, streams_for(inputs)).permute(0, 3, 2, 1)
                panels.view(dealt.shape).copy_(dealt)
        return packed

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._room):  # pages that are never touched cost nothing
            memory = mmap.mmap(-1, max(size, _ARENA_BYTES), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._room = torch.frombuffer(memory, dtype=torch.uint8)
        taken, self._room = self._room[:size], self._room[size + -size % 64 :]
        return taken.view(dtype).view(shape)


def _narrowest(weight: Tensor) -> torch.dtype:
    """A checkpoint in float32 is often one of 16 bits that was widened."""
    for dtype, error in [(torch.bfloat16, 0), *[(torch.float16, _HALF_STEP)] * WIDENS_FLOAT16]:
        pieces = weight.flatten().split(_PIECE)
        if weight.dtype == dtype or all((each.to(dtype).float() - each).abs_().max() <= error for each in pieces):
            return dtype
    return torch.float32
