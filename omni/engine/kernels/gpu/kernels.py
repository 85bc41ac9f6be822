"""The `Kernels` of a GPU. Matmuls in 16 bits are torch's, and so is any kernel that fails its check at the start."""

import contextlib
import logging
import math
import threading
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from omni.engine.kernels import checks
from omni.engine.kernels.attention import Layout
from omni.engine.kernels.base import Dimensions, Kernels, Routing, check_shape
from omni.engine.kernels.delta import DeltaRule
from omni.engine.kernels.gpu import attention, delta, experts, pointwise, quantized, sampling
from omni.engine.model.cache import BlockTables, KVCache
from omni.engine.model.linear import Linear, Norm
from omni.engine.quantization.quantized import Quantized
from omni.engine.scheduling.plan import DRAFT_ROWS, GRAPHED_TOKENS, Paging, bucket
from omni.engine.transfer import Transfer, to_device

INTERPRETED: bool = triton.knobs.runtime.interpret
_ONE_AT_A_TIME = threading.Lock() if INTERPRETED else contextlib.nullcontext()  # the interpreter's state is global
_MAX_SPLITS = 3 if INTERPRETED else 32  # it runs the programs one after another
_PROGRAMS = 1024  # that a step's attention is split into, to keep every multiprocessor busy
_SHORT_PROMPT = 1 << 16  # positions that all its tokens read; up to here, a graph is worth reading them token by token
_COLUMNS = 1024

log = logging.getLogger(__name__)


class TritonKernels(Kernels):
    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype, threads: int) -> None:
        super().__init__(device, dtype, threads)
        self.bucketed = self.reads_tables = True

    def check(self, dimensions: Dimensions) -> None:
        if self.device.type == "meta":
            return
        for name in checks.needed(dimensions):
            if name not in self.fallbacks and (problem := checks.problem(self, name, dimensions)):
                log.warning("the Triton kernel for %s is replaced by torch's, which is slower: %s", name, problem)
                self.fallbacks[name] = problem
        self.reads_tables = "attention" not in self.fallbacks

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if self.device.type != "meta":  # which has shapes and no values
            with _ONE_AT_A_TIME:
                kernel[grid](*arguments, **constants)

    def matmul(self, x: Tensor, linear: Linear) -> Tensor:
        if not (matrix := linear.quantized) or "quantized" in self.fallbacks:
            return super().matmul(x, linear)
        x = x if matrix.order is None else x.index_select(1, matrix.order)
        height, width = (16, 32) if len(x) <= 16 else (64, 64)
        depth = 256 // x.itemsize
        grid = (triton.cdiv(len(x), height), triton.cdiv(linear.outputs, width))
        # With few tokens the weights' bytes are the cost, and more programs read them faster.
        spans = max(1, min(_PROGRAMS // 2 // grid[1], linear.inputs // (4 * depth))) if height == 16 else 1
        span = triton.cdiv(linear.inputs, spans * depth) * depth
        out = x.new_empty(spans, len(x), linear.outputs, dtype=torch.float32 if spans > 1 else None)
        (scales, zeros), constants = _quantization(matrix, depth)
        tensors = _checked(x, len(x), linear.inputs), matrix.codes, scales, zeros, _checked(linear.bias, linear.outputs)
        constants |= {"INPUTS": linear.inputs, "OUTPUTS": linear.outputs, "SPAN": span, "num_stages": 3}
        tiles = {"ROW_TILE": height, "INPUT_TILE": depth, "OUTPUT_TILE": width}
        self.launch(quantized.matmul, (*grid, spans), *tensors, out, len(x), **constants, **tiles)
        return out.sum(0).to(x.dtype) if spans > 1 else out[0]

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if x.ndim != 2 or "norm" in self.fallbacks:  # torch's `rotate` passes [tokens, heads, dim]
            return super().norm(x, norm)
        return self._add_norm(x, None, None, norm)[1]

    def add_norm(self, x: Tensor, delta: Tensor, scale: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        if "norm" in self.fallbacks:
            return super().add_norm(x, delta, scale, norm)
        return self._add_norm(x, delta, scale, norm)

    def _add_norm(self, x: Tensor, delta: Tensor | None, scale: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        x = x.contiguous()
        width = x.shape[1]
        delta = _checked(delta, *x.shape)
        summed = x if delta is None else x.new_empty(x.shape)
        out = x.new_empty(x.shape)
        tensors = x, delta, _checked(scale, width), _checked(norm.weight, width), summed, out
        self.launch(pointwise.add_norm, (len(x),), *tensors, norm.eps, WIDTH=width, TILE=bucket(width))
        return summed, out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return super().silu_mul(gate_up) if "silu_mul" in self.fallbacks else self._gated(gate_up, gelu=False)

    def gelu_mul(self, gate_up: Tensor) -> Tensor:
        return super().gelu_mul(gate_up) if "silu_mul" in self.fallbacks else self._gated(gate_up, gelu=True)

    def _gated(self, gate_up: Tensor, gelu: bool) -> Tensor:
        width = gate_up.shape[1] // 2
        out = gate_up.new_empty(len(gate_up), width)
        grid = len(out), triton.cdiv(width, _COLUMNS)
        self.launch(pointwise.silu_mul, grid, gate_up.contiguous(), out, WIDTH=width, TILE=_COLUMNS, GELU=gelu)
        return out

    def gumbel(self, seeds: Tensor, count: int, stream: int) -> Tensor:
        if "gumbel" in self.fallbacks:
            return super().gumbel(seeds, count, stream)
        out = seeds.new_empty(len(seeds), count, dtype=torch.float32)
        grid = (len(seeds), triton.cdiv(count, _COLUMNS))
        self.launch(sampling.gumbel, grid, seeds, out, count, STREAM=stream, TILE=_COLUMNS)
        return out

    def rotate(
        self, qkv: Tensor, heads: int, cos: Tensor, sin: Tensor, norm: Norm | None, cache: Tensor | None = None,
        layout: Layout | None = None, pairs: range | None = None,
    ) -> None:  # fmt: skip
        if "rotate" in self.fallbacks:
            return super().rotate(qkv, heads, cos, sin, norm, cache, layout, pairs)
        count, all_heads, dim = qkv.shape
        kv_heads = (all_heads - heads) // 2
        stored = (None, None, 0)
        weight, eps = (_checked(norm.weight, heads + kv_heads, dim), norm.eps) if norm else (None, 0.0)
        pairs = range(dim // 2) if pairs is None else pairs
        rope = (_checked(cos, count, cos.shape[1]), _checked(sin, *cos.shape))
        if cache is not None and layout:
            stored = (_checked(cache, 2 * kv_heads, cache.shape[1], dim), layout.slots, cache.shape[1])  # type: ignore[assignment]
        shape = {"HEADS": heads, "KV_HEADS": kv_heads, "HALF": dim // 2, "HEAD_TILE": 8, "TILE": bucket(dim // 2)}
        shape |= {"COLUMNS": cos.shape[1], "FIRST_PAIR": pairs.start, "PAIRS": len(pairs)}
        grid = (count, triton.cdiv(all_heads, 8))
        return self.launch(pointwise.rotate, grid, qkv, *rope, weight, *stored, eps, **shape)

    def lay_out(self, cache: KVCache, paging: Paging, transfer: Transfer | None = None, window: int = 0) -> Layout:
        """The tensors: each token's slot, length and batch slot, then the tables. Only a long prefill has contexts."""
        if not self.reads_tables:
            return super().lay_out(cache, paging, window=window)
        if transfer is None:
            with Transfer(self.device, 0) as transfer:  # its tensors may be kept for good
                return self._lay_out(cache, paging, BlockTables.fitting(paging, self.device), transfer)
        return self._lay_out(cache, paging, cache.tables or BlockTables.fitting(paging, self.device), transfer)

    def _lay_out(self, cache: KVCache, paging: Paging, tables: BlockTables, transfer: Transfer) -> Layout:
        batch_slots = tables.place(paging, transfer)
        count = len(paging.slots)
        sizes = np.bincount(batch_slots)
        decodes = int((sizes == 1).cumprod().sum())
        short = count <= GRAPHED_TOKENS and paging.lengths[decodes:].sum() <= _SHORT_PROMPT
        per_token = decodes == count or short or count <= DRAFT_ROWS
        packed = np.zeros((3, bucket(count) if per_token else count), np.int64)
        packed[0] = cache.spare_slot
        packed[:, :count] = paging.slots, paging.lengths, batch_slots
        tensors = (*map(transfer.add, packed), tables.data)
        return Layout(tensors, () if per_token else (_Prefill(decodes, sizes[decodes:].tolist()),))

    def attend(
        self, qkv: Tensor, heads: int, cache: Tensor, layout: Layout, scale: float | None = None, window: int = 0
    ) -> Tensor:
        if not self.reads_tables:
            return super().attend(qkv, heads, cache, layout, scale, window)
        count, _, dim = qkv.shape
        kv_heads = len(cache) // 2
        _, lengths, batch_slots, tables = layout.tensors
        out = qkv.new_empty(count, heads * dim)
        group = heads // kv_heads
        shape = {"HEADS": heads, "DIM": dim, "DIM_TILE": max(16, bucket(dim))}
        keys = 64 if shape["DIM_TILE"] * qkv.itemsize <= 256 else 32

        def run(runs: Tensor | None, count: int, splits: int, queries: int, *results: Tensor | None) -> None:
            tensors = (qkv, cache, lengths, batch_slots, tables, runs, *results)
            scalars = (cache.shape[1], tables.shape[1], scale or dim**-0.5)
            tiles = {"KV_HEADS": kv_heads, "QUERIES": queries, "KEYS": keys, "WINDOW": window, "num_stages": 2}
            self.launch(attention.attend, (count, kv_heads, splits), *tensors, *scalars, **shape, **tiles)

        decodes = layout.contexts[0].decodes if layout.contexts else count
        if decodes:
            splits = min(max(4, _PROGRAMS // (decodes * kv_heads)), _MAX_SPLITS, tables.shape[1])
            if splits == 1:
                run(None, decodes, 1, max(16, bucket(group)), out, None, None)
            else:
                parts = [qkv.new_empty(decodes, heads, splits, size, dtype=torch.float32) for size in (dim, 1, 1)]
                run(None, decodes, splits, max(16, bucket(group)), *parts)
                self.launch(attention.merge, (decodes, heads), *parts, out, splits, SPLIT_TILE=32, **shape)
        for prefill in layout.contexts:
            queries = max(64, bucket(group))
            runs = prefill.runs(queries // group, self.device)
            run(runs, len(runs), 1, queries, out, None, None)
        return out

    def delta_rule(
        self, qkvz: Tensor, gates: Tensor, rule: DeltaRule, states: Tensor, runs: tuple[Tensor, ...]
    ) -> Tensor:
        if "delta_rule" in self.fallbacks:
            return super().delta_rule(qkvz, gates, rule, states, runs)
        count = len(qkvz)
        width = rule.heads * rule.value_dim
        mixed = qkvz.new_empty(count, rule.channels, dtype=torch.float32)
        out = qkvz.new_zeros(count, width)  # padding is never written
        check_shape(states[0], rule.state_width)
        shared = (_checked(qkvz, count, rule.channels + width), mixed, states, *runs)
        shape = {"CHANNELS": rule.channels, "STRIDE": qkvz.shape[1], "STATE_WIDTH": rule.state_width, "TAPS": rule.taps}
        grid = (count, triton.cdiv(rule.channels, 128))
        self.launch(delta.short_convolution, grid, *shared, rule.convolution, **shape, TILE=128)
        shape |= {"KEY_HEADS": rule.key_heads, "KEY_DIM": rule.key_dim, "KEY_TILE": bucket(rule.key_dim)}
        shape |= {"HEADS": rule.heads, "VALUE_DIM": rule.value_dim, "VALUE_TILE": bucket(rule.value_dim)}
        weights = (_checked(gates, count, 2 * rule.heads), rule.decay, rule.step_bias, rule.norm.weight)
        scalars = (rule.norm.eps, rule.key_dim**-0.5)
        self.launch(delta.delta_rule, (count, rule.heads), *shared, *weights, out, *scalars, **shape, num_warps=8)
        return out

    def route(self, x: Tensor, logits: Tensor, top_k: int, renormalize: bool) -> Routing:
        """The tokens stay where they are. `places` holds the pairs by expert, or for one token just its ids."""
        if "experts" in self.fallbacks:
            return super().route(x, logits, top_k, renormalize)
        count, total = logits.shape
        ids = x.new_empty(count * top_k, dtype=torch.int32)
        weights = x.new_empty(count, top_k)
        shape = {"EXPERTS": total, "TOP_K": top_k, "RENORMALIZE": renormalize, "TILE": bucket(total)}
        self.launch(experts.pick, (count,), logits.contiguous(), ids, weights, **shape, num_warps=1)
        if count == 1:
            return Routing(x, ids[:0], ids, weights)
        order = ids.new_empty(len(ids))
        ends = ids.new_empty(total)
        self.launch(experts.sort, (total,), ids, order, ends, len(ids), TILE=512)
        return Routing(x, ends, order, weights)

    def routed_matmul(self, x: Tensor, linear: Linear, routing: Routing) -> Tensor:
        if "experts" in self.fallbacks:
            return super().routed_matmul(x, linear, routing)
        pairs = len(routing.places)
        total = len(linear.weight)
        out = x.new_empty(pairs, linear.outputs)
        # With few pairs for each expert the weights' bytes are the cost, and narrow tiles spread their reading.
        height, outputs, depth = (16, 32, 256) if pairs <= 16 * total else (64, 64, 128)
        tiles = {"PAIR_TILE": height, "OUTPUT_TILE": outputs, "INPUT_TILE": depth // x.itemsize}
        shape = {"EXPERTS": total, "INPUTS": linear.inputs, "OUTPUTS": linear.outputs}
        grid = min(pairs, pairs // height + total), triton.cdiv(linear.outputs, outputs)
        ends = routing.runs if len(routing.runs) else None
        groups, constants = _quantization(linear.quantized, tiles["INPUT_TILE"])
        tensors = _checked(x, len(x), linear.inputs), linear.weight, *groups, out, routing.places, ends
        shape |= constants | {"PAIRS_PER_TOKEN": pairs // len(x)}
        self.launch(experts.routed_matmul, grid, *tensors, **shape, **tiles, EXPERT_TILE=bucket(total), num_stages=4)
        return out

    def combine(self, routed: Tensor, routing: Routing, shared: Tensor | None, gate: Tensor | None) -> Tensor:
        if "experts" in self.fallbacks:
            return super().combine(routed, routing, shared, gate)
        count, top_k = routing.weights.shape
        width = routed.shape[1]
        out = routed.new_empty(count, width)
        grid = (count, triton.cdiv(width, 512))
        tensors = routed, routing.weights, _checked(shared, count, width), _checked(gate, count, 1), out
        self.launch(experts.combine, grid, *tensors, WIDTH=width, TOP_K=top_k, TILE=512)
        return out


class _Prefill:
    """The sequences with several tokens, which follow the `decodes`."""

    def __init__(self, decodes: int, sizes: list[int]) -> None:
        self.decodes = decodes
        self._sizes = sizes
        self._runs: Tensor | None = None

    def runs(self, most: int, device: torch.device) -> Tensor:
        """[runs, 2]: the first token and the count. Made for the first layer, since the heads decide `most`."""
        if self._runs is None:
            runs = []
            stop = self.decodes
            for size in self._sizes:
                start = stop
                stop = stop + size
                runs += [(first, min(most, stop - first)) for first in range(start, stop, most)]
            self._runs = to_device(torch.tensor(runs), device)
        return self._runs


def _quantization(matrix: Quantized | None, tile: int) -> tuple[tuple[Tensor | None, Tensor | None], dict[str, int]]:
    """The scales and zero points, and the constants of `quantized.dequant`."""
    if matrix is None:
        return (None, None), {"KIND": 0, "GROUP": 1, "RUN": 1}
    kind = ("int4", "int8", "fp8").index(matrix.kind)
    return (matrix.scales, matrix.zeros), {"KIND": kind, "GROUP": matrix.group, "RUN": math.gcd(matrix.group, tile)}


def _checked(tensor: Tensor | None, *shape: int) -> Tensor | None:
    check_shape(tensor, *shape)
    return None if tensor is None else tensor.contiguous()
