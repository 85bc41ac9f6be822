"""The `Kernels` of a CPU: float32 arithmetic on weights that stay as narrow as the checkpoint has them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omni.engine.cuda_graphs import Step
from omni.engine.kernels.attention import Layout
from omni.engine.kernels.base import LAYER_NORM_EPS, Kernels, Routing, check_shape
from omni.engine.kernels.cpu import attention, ops
from omni.engine.kernels.cpu.compiler import Compiled
from omni.engine.kernels.cpu.intrinsics import MULTIPLIES_BYTES, PANEL
from omni.engine.kernels.cpu.panels import PanelStore, in_integers, kind_of
from omni.engine.kernels.cpu.program import Program
from omni.engine.kernels.cpu.threads import Threads, float_bits
from omni.engine.kernels.cpu.tile import INPUT_BYTES, SIGNED_INT8
from omni.engine.kernels.delta import DeltaRule
from omni.engine.model.cache import KVCache
from omni.engine.model.linear import Adapter, Linear, Norm
from omni.engine.quantization.quantized import Matrix, Quantized
from omni.engine.scheduling.plan import Paging
from omni.engine.transfer import Transfer

_TASK_BYTES = 1 << 20  # of weights, at most. Long tasks stream best, so each thread gets a few, of equal length
_FEW_ROWS = 8  # in a task that only passes over its rows
_ALONE_BYTES = 1 << 20  # a single matmul that reads less is done before a helper could wake
_LEAST_CAPACITY = 64
_ALL = 1 << 40  # items in a task, for a kernel that cannot be split


class NumbaKernels(Kernels):
    """Each call is an instruction, which runs at once or, within `record`, joins a program. Each stage has its own."""

    name = "numba"
    multiplies_integers = MULTIPLIES_BYTES

    def __init__(self, compiled: Compiled, threads: int) -> None:
        super().__init__(torch.device("cpu"), torch.float32, threads)
        self._threads = Threads(compiled, threads)
        self._tiles = self._threads.addresses["tiles"]
        self._store = PanelStore()
        self._recording: Program | None = None

    def use_threads(self, count: int) -> None:
        self.threads = count
        super().use_threads(1)  # torch's pool would spin against ours after each operator

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        outputs, inputs = weight.shape[-2:]
        check_shape(bias, outputs)
        padded = None if bias is None else F.pad(bias.float(), (0, -outputs % PANEL))
        if not isinstance(weight, Quantized):
            return Linear(self._store.pack(weight), padded, inputs, outputs)
        if weight.group % 4:
            raise ValueError(f"the numba kernels take groups of a multiple of 4 weights, not {weight.group}")
        zeros = None if weight.zeros is None else weight.zeros.to("meta")
        shapes = replace(weight, codes=weight.codes.to("meta"), scales=weight.scales.to("meta"), zeros=zeros)
        return Linear(self._store.pack_quantized(weight), padded, inputs, outputs, shapes)

    def matmul(self, x: Tensor, linear: Linear) -> Tensor:
        x = self._inputs(x, linear)
        out = self._empty(len(x), linear.outputs)
        name, parts, shape = self._plan_matmul(linear)
        alone = len(x) * linear.weight.nbytes < _ALONE_BYTES
        self._call(name, len(x), ops.RUN, parts, x, out, linear.weight, linear.bias, *shape, alone=alone)
        return out

    def _inputs(self, x: Tensor, linear: Linear) -> Tensor:
        """x as the matrix's kernel reads it."""
        x = self._rows(x, linear.inputs)
        matrix = linear.quantized
        if matrix and matrix.order is not None:
            out = self._empty(*x.shape)
            self._call("reorder", len(x), _FEW_ROWS, 1, x, out, matrix.order, linear.inputs)
            return out
        if matrix and in_integers(matrix):
            groups = linear.inputs // matrix.group
            out = self._empty(len(x), groups, INPUT_BYTES, dtype=torch.uint8)
            middle = 0 if matrix.kind == "int8" and SIGNED_INT8 else matrix.middle
            self._call("quantize_inputs", len(x), _FEW_ROWS, 1, x, out, groups, middle)
            return out
        return x

    def _plan_matmul(self, linear: Linear) -> tuple[str, int, tuple[int, ...]]:
        """The kernel, the number of parts that its columns are split into, and its last arguments."""
        threads = self._threads.count
        rounds = math.ceil(math.prod(linear.weight.shape[-3:]) * linear.weight.itemsize / (threads * _TASK_BYTES))
        panels = math.ceil(linear.weight.shape[-3] / (threads * rounds))
        parts = -(-linear.outputs // (panels * PANEL))
        shape = (kind_of(linear), linear.inputs, linear.outputs, panels)
        if linear.quantized:
            name = "integer_matmul" if in_integers(linear.quantized) else "quantized_matmul"
            return name, parts, (*shape, linear.quantized.group)
        return "matmul", parts, (*shape, self._tiles)

    def in_place(self, x: Tensor, change: Callable[[Tensor], object]) -> None:
        if self._recording:
            self._recording.pause(x, change)
        else:
            change(x)

    def assign(self, adapters: Sequence[Adapter | None], transfer: Transfer) -> Tensor:
        """[tokens]: the address of each adapter's table, or 0. So a program serves adapters that came after it."""
        return torch.tensor([adapter.table.data_ptr() if adapter else 0 for adapter in adapters])

    def adapt(self, x: Tensor, out: Tensor, site: int, assigned: Tensor) -> None:
        self._call("adapt", len(x), 2, 1, self._rows(x, x.shape[1]), out, assigned, site, x.shape[1], out.shape[1])

    def gumbel(self, seeds: Tensor, count: int, stream: int) -> Tensor:
        pairs = -(-count // 2)
        out = self._empty(len(seeds), 2 * pairs)
        self._call("gumbel", len(seeds), 1, 1, seeds, out, pairs, (stream << 32) + 1)
        return out[:, :count].contiguous()

    def route(self, x: Tensor, logits: Tensor, top_k: int, renormalize: bool) -> Routing:
        tokens, experts = logits.shape
        pairs = len(x) * top_k
        width = x.shape[1]
        x = self._rows(x, width)
        logits = self._rows(logits, experts)
        places = self._empty(tokens, top_k, dtype=torch.int64)
        weights = self._empty(tokens, top_k)
        self._call("pick", tokens, _FEW_ROWS, 1, logits, places, weights, experts, top_k, renormalize)
        routing = Routing(self._empty(pairs, width), self._empty(pairs, 2, dtype=torch.int64), places, weights)
        ends = self._empty(experts, dtype=torch.int64)
        self._call("sort", pairs, _ALL, 1, x, places, routing.rows, routing.runs, ends, experts, top_k, width)
        return routing

    def routed_matmul(self, x: Tensor, linear: Linear, routing: Routing) -> Tensor:
        x = self._inputs(x, linear)
        out = self._empty(len(x), linear.outputs)
        name, parts, shape = self._plan_matmul(linear)
        weight = linear.weight
        kernel = self._threads.addresses[name]
        self._call("routed_matmul", len(x), 1, parts, kernel, x, out, weight, weight[0].nbytes, *shape, routing.runs)
        return out

    def combine(self, routed: Tensor, routing: Routing, shared: Tensor | None, gate: Tensor | None) -> Tensor:
        tokens, top_k = routing.weights.shape
        width = routed.shape[1]
        out = self._empty(tokens, width)
        check_shape(shared, tokens, width)
        check_shape(gate, tokens, 1)
        tensors = (routed, routing.places, routing.weights, shared, gate, out)
        self._call("combine", tokens, _FEW_ROWS, 1, *tensors, top_k, width)
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        x = self._rows(x, len(norm.weight))
        out = self._empty(*x.shape)
        self._call("norm", len(x), _FEW_ROWS, 1, x, out, norm.weight, x.shape[1], float_bits(norm.eps))
        return out

    def add(self, x: Tensor, delta: Tensor, scale: Tensor | None = None) -> Tensor:
        width = x.shape[1]
        out = self._empty(*x.shape)
        check_shape(delta, *x.shape)
        check_shape(scale, width)
        self._call("add", len(x), _FEW_ROWS, 1, self._rows(x, width), self._rows(delta, width), out, scale, width)
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return self._gated("silu_mul", gate_up)

    def gelu_mul(self, gate_up: Tensor) -> Tensor:
        return self._gated("gelu_mul", gate_up)

    def _gated(self, name: str, gate_up: Tensor) -> Tensor:
        out = self._empty(len(gate_up), gate_up.shape[1] // 2)
        self._call(name, len(out), _FEW_ROWS // 2, 1, self._rows(gate_up, 2 * out.shape[1]), out, out.shape[1])
        return out

    def sigmoid_mul(self, gate: Tensor, x: Tensor) -> Tensor:
        width = x.shape[1]
        out = self._empty(*x.shape)
        self._call("sigmoid_mul", len(x), _FEW_ROWS, 1, self._rows(gate, width), self._rows(x, width), out, width)
        return out

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        x = self._rows(x, len(weight))
        check_shape(bias, len(weight))
        out = self._empty(*x.shape)
        self._call("layer_norm", len(x), _FEW_ROWS, 1, x, out, weight, bias, len(weight), float_bits(LAYER_NORM_EPS))
        return out

    def gelu(self, x: Tensor) -> Tensor:
        x = self._rows(x, x.shape[1])
        self._call("gelu", len(x), _FEW_ROWS // 2, 1, x, x.shape[1])
        return x

    def head_matmul(self, x: Tensor, linear: Linear) -> Tensor:
        heads = len(linear.weight)
        x = self._rows(x, heads * linear.inputs)
        out = self._empty(len(x), heads * linear.outputs)
        shape = (kind_of(linear), heads, linear.inputs, linear.outputs, self._tiles)
        self._call("head_matmul", len(x), ops.RUN, heads, x, out, linear.weight, linear.weight[0].nbytes, *shape)
        return out

    def attend_all(self, qkv: Tensor, bias: Tensor) -> Tensor:
        tokens, _, heads, dim = qkv.shape
        check_shape(bias, tokens)
        padded = tokens + -tokens % PANEL
        out = self._empty(tokens, heads * dim)
        keys = self._empty(heads, padded // PANEL, dim, PANEL)
        values = self._empty(heads, -(-dim // PANEL), tokens, PANEL)
        scores = self._empty(self._threads.count, attention.QUERIES, padded + 1)
        shared = (self._rows(qkv.flatten(1), 3 * heads * dim), keys, values, tokens, heads, dim)
        self._call("pack_panels", padded, PANEL, 1, *shared)
        bias = F.pad(bias, (0, padded - tokens))
        self._call("attend_all", heads, 1, -(-tokens // attention.QUERIES), *shared, bias, out, scores, self._tiles)
        return out

    def cross_attend(
        self, queries: Tensor, states: Tensor, bias: Tensor, spans: Tensor, frames: int
    ) -> tuple[Tensor, Tensor]:
        width = states.shape[1]
        heads = queries.shape[1] // width
        queries = self._rows(queries, heads * width)
        out = self._empty(*queries.shape)
        scores = self._empty(len(queries), heads, frames)
        scratch = self._empty(self._threads.count, attention.cross_scratch(heads, width))
        tensors = (queries, states, bias, spans, out, scores, scratch, scratch[0].nbytes)
        self._call("cross_attend", len(queries), 1, 1, *tensors, heads, width, frames, self._tiles)
        return out, scores

    def lay_out(self, cache: KVCache, paging: Paging, transfer: Transfer | None = None, window: int = 0) -> Layout:
        if paging.blocks.max() >= cache.blocks:
            raise ValueError(f"the cache has only {cache.blocks} blocks")
        return Layout(tuple(map(torch.from_numpy, (paging.slots, paging.lengths, paging.starts, paging.blocks))))

    def rotate(
        self, qkv: Tensor, heads: int, cos: Tensor, sin: Tensor, norm: Norm | None, cache: Tensor | None = None,
        layout: Layout | None = None, pairs: range | None = None,
    ) -> None:  # fmt: skip
        tokens, all_heads, dim = qkv.shape
        kv_heads = (all_heads - heads) // 2
        weight, eps = (norm.weight, float_bits(norm.eps)) if norm else (None, 0)
        check_shape(weight, heads + kv_heads, dim)
        columns = cos.shape[1]
        pairs = range(dim // 2) if pairs is None else pairs
        if pairs.stop > columns or 2 * len(pairs) > dim:
            raise ValueError(f"RoPE's {pairs} does not fit {columns} columns and heads of {dim}")
        arguments: list[Tensor | int | None] = [qkv, self._rows(cos, columns), self._rows(sin, columns), weight, eps]
        arguments += [heads, kv_heads, dim, columns, pairs.start, len(pairs)]
        if cache is not None and layout:
            check_shape(cache[:, 0], 2 * kv_heads, dim)
            arguments += [cache, cache[0].nbytes, layout.slots]
        self._call("rotate", tokens, _FEW_ROWS // 2, 1, *arguments)

    def attend(
        self, qkv: Tensor, heads: int, cache: Tensor, layout: Layout, scale: float | None = None, window: int = 0
    ) -> Tensor:
        tokens, _, dim = qkv.shape
        kv_heads = len(cache) // 2
        out = self._empty(tokens, heads * dim)
        scratch = self._empty(self._threads.count, attention.attention_scratch(dim))
        per_task = max(1, attention.QUERIES // 2 // (heads // kv_heads))
        paged: tuple[Tensor | int, ...] = (cache, cache[0].nbytes, *layout.tensors[1:], scratch, scratch[0].nbytes)
        shape = (heads, kv_heads, dim, float_bits(scale or dim**-0.5), window or _ALL)
        self._call("attend", tokens, per_task, kv_heads, self._tiles, qkv, out, *shape, *paged)
        return out

    def delta_rule(
        self, qkvz: Tensor, gates: Tensor, rule: DeltaRule, states: Tensor, runs: tuple[Tensor, ...]
    ) -> Tensor:
        tokens = len(qkvz)
        qkvz = self._rows(qkvz, rule.channels + rule.heads * rule.value_dim)
        gates = self._rows(gates, 2 * rule.heads)
        check_shape(states[0], rule.state_width)
        mixed = self._empty(tokens, rule.channels)
        out = self._empty(tokens, rule.heads * rule.value_dim)
        scratch = self._empty(self._threads.count, rule.value_dim)
        shared: tuple[Tensor | int, ...] = (qkvz, mixed, states, *runs, rule.taps)
        shared += (rule.key_heads, rule.key_dim, rule.heads, rule.value_dim)
        self._call("short_convolution", tokens, 1, 2 * rule.key_heads + rule.heads, *shared, rule.convolution)
        weights = (rule.decay, rule.step_bias, rule.norm.weight, float_bits(rule.norm.eps))
        self._call("delta_rule", tokens, 1, rule.heads, *shared, gates, *weights, scratch, out)
        return out

    def record(self, step: Step) -> Step:
        program: Program | None = None

        def replay(*inputs: Tensor) -> Sequence[Tensor]:
            nonlocal program
            if program is None or len(inputs[0]) > program.capacity:
                program = self._recorded(step, inputs)
            return program.run(self._threads, self.threads, [tensor.contiguous() for tensor in inputs])

        return replay

    def _recorded(self, step: Step, like: Sequence[Tensor]) -> Program:
        self._recording = program = Program(max(_LEAST_CAPACITY, 2 * len(like[0])))
        try:
            inputs = [tensor.new_empty(program.capacity, *tensor.shape[1:]) for tensor in like]
            program.finish(inputs, step(*inputs))
        finally:
            self._recording = None
        return program

    def _rows(self, x: Tensor, width: int) -> Tensor:
        if x.dtype != torch.float32:
            raise ValueError(f"the numba kernels take float32, not {x.dtype}")
        check_shape(x, len(x), width)
        return x if self._recording else x.contiguous()

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._recording.empty(shape, dtype) if self._recording else torch.empty(shape, dtype=dtype)

    def _call(
        self, name: str, items: int, per_task: int, parts: int, *arguments: Tensor | int | None, alone: bool = False
    ) -> None:
        """`ops` says what items and parts are. With `alone`, no helper thread is woken."""
        fields = [_address(value) if isinstance(value, Tensor) else value or 0 for value in arguments]
        if program := self._recording:
            program.recorded.append(self._threads.instruction(name, items // program.capacity, per_task, parts, fields))
        else:
            instructions = np.array([self._threads.instruction(name, items, per_task, parts, fields)], np.int64)
            tasks = -(-items // per_task) * parts
            self._threads.run(instructions, 1, 1 if alone or tasks < (2 if parts > 1 else 3) else self.threads)


def _address(tensor: Tensor) -> int:
    if not tensor.is_contiguous():
        raise ValueError("the numba kernels take contiguous tensors")
    return tensor.data_ptr()
