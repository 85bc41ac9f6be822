"""The decoder's building blocks, as plain functions, each in the fastest form that changes no result."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.engine.weights import Weights

Function = Callable[[Tensor], Tensor]

_HALF_STEP = 2.0**-25  # the most that float16 rounds a number below its normal range, 6e-5


def linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Function:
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


def fused(weights: Weights, dtype: torch.dtype, *names: str) -> Function:
    """The named linear layers as one product, their outputs side by side."""
    weight = torch.cat([weights.take(f"{name}.weight") for name in names])
    bias = torch.cat([weights.take(f"{name}.bias") for name in names]) if f"{names[0]}.bias" in weights else None
    return linear(weight, bias, dtype)


def gated_mlp(weights: Weights, dtype: torch.dtype, prefix: str) -> Function:
    gate_up = fused(weights, dtype, f"{prefix}gate_proj", f"{prefix}up_proj")
    down = fused(weights, dtype, f"{prefix}down_proj")

    def mlp(x: Tensor) -> Tensor:
        gate, up = gate_up(x).chunk(2, -1)
        return down(F.silu(gate).mul_(up))

    return mlp


def experts(config: Any, weights: Weights, dtype: torch.dtype, prefix: str) -> Function:
    """Mixture of experts. Rows are sorted by expert on the device, so shapes do not depend on the routing."""
    router = fused(weights, dtype, f"{prefix}gate")
    count, chosen, inner = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    gate_up = torch.empty(count, 2 * inner, config.hidden_size, dtype=dtype, device=weights.device)
    down = torch.empty(count, config.hidden_size, inner, dtype=dtype, device=weights.device)
    for i in range(count):
        for name, place in [("gate", gate_up[i, :inner]), ("up", gate_up[i, inner:]), ("down", down[i])]:
            place.copy_(weights.take(f"{prefix}experts.{i}.{name}_proj.weight"))
    gate_up, down, ids = gate_up.mT, down.mT, torch.arange(count, device=weights.device)

    def routed(x: Tensor) -> Tensor:
        shares, picks = router(x).softmax(-1, dtype=torch.float32).topk(chosen)  # each [rows, chosen]
        if config.norm_topk_prob:
            shares = shares / shares.sum(-1, keepdim=True)
        picks, order = picks.flatten().sort(stable=True)
        ends = torch.searchsorted(picks, ids, right=True, out_int32=True)
        gate, up = F.grouped_mm(x.index_select(0, order // chosen), gate_up, offs=ends).chunk(2, -1)
        out = F.grouped_mm(F.silu(gate).mul_(up), down, offs=ends)
        out = torch.empty_like(out).index_copy_(0, order, out).view(x.shape[0], chosen, -1)
        return out.mul_(shares.to(dtype).unsqueeze(-1)).sum(1)

    if not getattr(config, "shared_expert_intermediate_size", 0):
        return routed
    shared = gated_mlp(weights, dtype, f"{prefix}shared_expert.")
    shared_gate = fused(weights, dtype, f"{prefix}shared_expert_gate")
    return lambda x: routed(x).addcmul_(shared(x), shared_gate(x).sigmoid_())


def rms_norm(weight: Tensor, eps: float, dtype: torch.dtype) -> Function:
    weight, width = weight.to(dtype), weight.shape[-1]
    if dtype != torch.float32 or weight.device.type != "cpu":
        return lambda x: F.rms_norm(x, (width,), eps=eps).mul_(weight)
    # On the CPU, F.rms_norm is a dozen operators. The same in four, as hypot(|x|, floor) = sqrt(width * (mean + eps)).
    gain, floor = weight * width**0.5, torch.tensor((width * eps) ** 0.5)
    return lambda x: (x * gain).div_(torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor))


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
