"""The kernels in plain torch. They run on any device, and the others are tested against them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.engine.kernels import attention
from omni.engine.kernels.base import Kernels, Layout, Routes
from omni.engine.model.cache import KVCache
from omni.engine.model.linear import Linear, Norm
from omni.engine.quantization.quantized import PIECE, Matrix, Quantized
from omni.engine.scheduling.plan import Paging
from omni.engine.transfer import Transfer


class TorchKernels(Kernels):
    name = "torch"

    def __init__(self, device: torch.device, dtype: torch.dtype, threads: int) -> None:
        super().__init__(device, dtype, threads)
        self.bucketed = device.type != "cpu"

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        (outputs, inputs) = weight.shape[-2:]
        bias = None if bias is None else bias.to(self.dtype)
        if isinstance(weight, Quantized):
            return Linear(weight.codes, bias, inputs, outputs, weight)
        return Linear(weight.to(self.dtype), bias, inputs, outputs)

    def matmul(self, x: Tensor, linear: Linear) -> Tensor:
        if not linear.quantized:
            return F.linear(x, linear.weight, linear.bias)
        out = _widening_matmul(x, linear.quantized)
        return out if linear.bias is None else out.add_(linear.bias)

    def route(self, x: Tensor, logits: Tensor, chosen: int, normalised: bool) -> Routes:
        """Rows are sorted on the device, so shapes do not depend on the routing."""
        shares, picks = logits.softmax(-1, dtype=torch.float32).topk(chosen)
        if normalised:
            shares = shares / shares.sum(-1, keepdim=True)
        picks, order = picks.flatten().sort(stable=True)
        ends = torch.searchsorted(picks, torch.arange(logits.shape[1], device=x.device), right=True, out_int32=True)
        return Routes(x.index_select(0, order // chosen), ends, order.argsort().view(-1, chosen), shares.to(x.dtype))

    def routed_matmul(self, x: Tensor, linear: Linear, routes: Routes) -> Tensor:
        if matrix := linear.quantized:  # this reads the routing on the host, so no CUDA graph can hold it
            runs = x.tensor_split(routes.runs[:-1].tolist())
            return torch.cat([_widening_matmul(run, matrix[i]) for i, run in enumerate(runs) if len(run)])
        if x.is_cpu and (linear.inputs * x.itemsize % 16 or linear.outputs * x.itemsize % 16):  # grouped_mm refuses
            runs = x.tensor_split(routes.runs[:-1].tolist())
            return torch.cat([F.linear(run, weight) for run, weight in zip(runs, linear.weight, strict=True)])
        return F.grouped_mm(x, linear.weight.mT, offs=routes.runs)

    def combine(self, made: Tensor, routes: Routes, shared: Tensor | None, gate: Tensor | None) -> Tensor:
        out = F.embedding(routes.places, made).mul_(routes.shares.unsqueeze(-1)).sum(1)
        return out if shared is None or gate is None else out.addcmul_(shared, gate.sigmoid())

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], eps=norm.eps).mul_(norm.weight)

    def add(self, x: Tensor, delta: Tensor, scale: Tensor | None = None) -> Tensor:
        return x + (delta if scale is None else delta * scale)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate).mul_(up)

    def lay_out(self, cache: KVCache, paging: Paging, transfer: Transfer | None = None) -> Layout:
        return attention.lay_out(cache, paging, self.bucketed)

    def rotate(
        self, qkv: Tensor, heads: int, cos: Tensor, sin: Tensor, norm: Norm | None, cache: Tensor | None = None,
        layout: Layout | None = None,
    ) -> None:  # fmt: skip
        query_key = qkv[:, : (qkv.shape[1] + heads) // 2]
        low, high = (self.norm(query_key, norm) if norm else query_key).chunk(2, -1)
        cos = cos.unsqueeze(1)
        sin = sin.unsqueeze(1)
        query_key.copy_(torch.cat([(low * cos).addcmul_(high, sin, value=-1), (high * cos).addcmul_(low, sin)], -1))
        if cache is not None and layout is not None:
            cache.index_copy_(1, layout.slots, qkv[:, heads:].transpose(0, 1))

    def attend(self, qkv: Tensor, heads: int, cache: Tensor, layout: Layout) -> Tensor:
        return attention.attend(qkv[:, :heads], cache, layout)


def _widening_matmul(x: Tensor, matrix: Quantized) -> Tensor:
    """Only a piece is wide at any time. A GPU takes larger ones, since each costs it several launches."""
    rows = max(1, PIECE * (1 if x.is_cpu else 64) // matrix.inputs)
    starts = range(0, len(matrix.codes), rows)
    return torch.cat([F.linear(x, matrix[start : start + rows].widened(x.dtype)) for start in starts], -1)
