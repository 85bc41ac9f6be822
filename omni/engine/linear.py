"""Matrix products, in the fastest form that changes no result."""

import functools
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor], Tensor]

_HALF_STEP = 2.0**-25  # the most that float16 rounds a number below its normal range, 6e-5


def linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Linear:
    """`weight` [out, in] is as the checkpoint stores it; the product is in `dtype`.

    A CPU decode step is bound by reading the weights. Those that a checkpoint holds in 16 bits are kept
    as float16 and widened inside the kernel: float32 arithmetic on half the bytes.
    """
    bias = None if bias is None else bias.to(dtype)
    if dtype == torch.float32 and weight.device.type == "cpu" and _can_pack() and _fits_float16(weight):
        packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), bias)
        product = torch.ops.quantized.linear_dynamic_fp16.default
        return lambda x: product(x, packed)
    return functools.partial(F.linear, weight=weight.to(dtype), bias=bias)


def _fits_float16(weight: Tensor) -> bool:
    pieces = weight.flatten().split(1 << 20)
    return all((piece.half().float() - piece.float()).abs_().max() <= _HALF_STEP for piece in pieces)


@functools.cache
def _can_pack() -> bool:
    """The packed operators exist only on x86, and may leave torch."""
    try:
        with warnings.catch_warnings(action="ignore"):
            packed = torch.ops.quantized.linear_prepack_fp16(torch.eye(2), None)
            return bool(torch.ops.quantized.linear_dynamic_fp16(torch.ones(1, 2), packed).eq(1).all())
    except (RuntimeError, AttributeError):
        return False
