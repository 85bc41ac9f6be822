"""The kernels in plain torch. They run on any device, and say what the numba and Triton kernels must compute."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omni.engine.cuda_graphs import Step
from omni.engine.kernels import attention, delta
from omni.engine.kernels.attention import Layout
from omni.engine.model.cache import KVCache
from omni.engine.model.linear import Adapter, Linear, Norm
from omni.engine.quantization.quantized import PIECE, Matrix, QuantFormat, Quantized
from omni.engine.scheduling.plan import Paging
from omni.engine.transfer import Transfer

LAYER_NORM_EPS = 1e-5
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MIX = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


class Routing(NamedTuple):
    """The (token, expert) pairs of a mixture of experts. Each backend has its own form of all but `weights`."""

    rows: Tensor  # the input of the first matmul: as a rule [pairs, width], in order of expert
    runs: Tensor  # which pairs belong to which expert
    places: Tensor  # where each pair is
    weights: Tensor  # [tokens, top_k]


class Dimensions(NamedTuple):
    """Of a decoder."""

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool
    intermediate: int  # of an MLP, or of one expert
    experts: int = 0
    top_k: int = 0
    formats: tuple[QuantFormat, ...] = ()  # of its quantized weights
    window: int = 0
    delta_rule: tuple[int, ...] = ()  # its key heads, their size, its heads, their size, and its convolution's taps


class Kernels:
    """A backend, which knows nothing of the model that calls it. Activations are [tokens, width] in `dtype`.

    No kernel reads a value on the host, so that a step can be replayed.
    """

    name = "torch"
    multiplies_integers = False  # whether it does so where `Quantized.quantizes_inputs` allows
    reads_tables = False  # whether attention reads `KVCache.tables`, so that a step's shapes depend on its tokens alone

    def __init__(self, device: torch.device, dtype: torch.dtype, threads: int) -> None:
        self.device = device
        self.dtype = dtype
        self.threads = threads
        self.bucketed = device.type != "cpu"  # whether decode steps are padded to a few shapes, as CUDA graphs need
        self.fallbacks: dict[str, str] = {}  # the kernels that were replaced by torch's, and why

    def check(self, dimensions: Dimensions) -> None:
        """Called by each decoder, before its first step."""

    def use_threads(self, count: int) -> None:
        """For the kernels that follow, on this thread. torch gets what they leave, for the small operators between."""
        if count != torch.get_num_threads():
            torch.set_num_threads(count)

    def record(self, step: Step) -> Step:
        """The same function, perhaps faster. It must do nothing but call kernels and take views of their results.

        Its inputs and outputs have one entry for each token, but for block tables.
        """
        return step

    def in_place(self, x: Tensor, change: Callable[[Tensor], object]) -> None:
        """Call what is no kernel, such as an all-reduce, also in each replay of a recorded step."""
        change(x)

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        """From `weight` [outputs, inputs] or [experts, outputs, inputs], as a checkpoint stores it."""
        outputs, inputs = weight.shape[-2:]
        bias = None if bias is None else bias.to(self.dtype)
        if isinstance(weight, Quantized):
            return Linear(weight.codes, bias, inputs, outputs, weight)
        return Linear(weight.to(self.dtype), bias, inputs, outputs)

    def matmul(self, x: Tensor, linear: Linear) -> Tensor:
        if not linear.quantized:
            return F.linear(x, linear.weight, linear.bias)
        out = _quantized_matmul(x, linear.quantized)
        return out if linear.bias is None else out.add_(linear.bias)

    def assign(self, adapters: Sequence[Adapter | None], transfer: Transfer) -> Any:
        """Each token's adapter, as `adapt` reads it: one tensor, or by adapter a mask [tokens, 1] of the others."""
        used = filter(None, dict.fromkeys(adapters))
        return {adapter: transfer.add(np.array([[other is not adapter] for other in adapters])) for adapter in used}

    def adapt(self, x: Tensor, out: Tensor, site: int, assigned: Any) -> None:
        """Add to `out`, the matmul of x at that site, what each token's LoRA adapter changes."""
        for adapter, others in assigned.items():
            for part in adapter.parts.get(site, ()):
                low_rank = (x @ part.down.T).masked_fill_(others, 0)
                out.narrow(1, part.offset, part.up.shape[1]).addmm_(low_rank, part.up)

    def gumbel(self, seeds: Tensor, count: int, stream: int) -> Tensor:
        return gumbel_noise(seeds, count, stream)

    def route(self, x: Tensor, logits: Tensor, top_k: int, renormalize: bool) -> Routing:
        """Give each token to its `top_k` likeliest experts. `logits` [tokens, experts] may be overwritten."""
        weights, ids = logits.softmax(-1, dtype=torch.float32).topk(top_k)
        if renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        ids, order = ids.flatten().sort(stable=True)  # on the device, so shapes do not depend on the routing
        ends = torch.searchsorted(ids, torch.arange(logits.shape[1], device=x.device), right=True, out_int32=True)
        return Routing(x.index_select(0, order // top_k), ends, order.argsort().view(-1, top_k), weights.to(x.dtype))

    def routed_matmul(self, x: Tensor, linear: Linear, routing: Routing) -> Tensor:
        """x is `routing.rows` or, like the result, has a row for each pair."""
        if matrix := linear.quantized:  # this reads the routing on the host, so no CUDA graph can hold it
            runs = x.tensor_split(routing.runs[:-1].tolist())
            return torch.cat([_quantized_matmul(run, matrix[i]) for i, run in enumerate(runs) if len(run)])
        if x.is_cpu and (linear.inputs * x.itemsize % 16 or linear.outputs * x.itemsize % 16):  # grouped_mm refuses
            runs = x.tensor_split(routing.runs[:-1].tolist())
            return torch.cat([F.linear(run, weight) for run, weight in zip(runs, linear.weight, strict=True)])
        return F.grouped_mm(x, linear.weight.mT, offs=routing.runs)

    def combine(self, routed: Tensor, routing: Routing, shared: Tensor | None, gate: Tensor | None) -> Tensor:
        """Each token's weighted sum of its experts' outputs, plus `shared` times the sigmoid of `gate`."""
        out = F.embedding(routing.places, routed).mul_(routing.weights.unsqueeze(-1)).sum(1)
        return out if shared is None or gate is None else out.addcmul_(shared, gate.sigmoid())

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], eps=norm.eps).mul_(norm.weight)

    def add(self, x: Tensor, delta: Tensor, scale: Tensor | None = None) -> Tensor:
        return x + (delta if scale is None else delta * scale)

    def add_norm(self, x: Tensor, delta: Tensor, scale: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        """The sum, and its norm."""
        x = self.add(x, delta, scale)
        return x, self.norm(x, norm)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate).mul_(up)

    def gelu_mul(self, gate_up: Tensor) -> Tensor:
        """With GELU's approximation by tanh."""
        gate, up = gate_up.chunk(2, -1)
        return F.gelu(gate, approximate="tanh").mul_(up)

    def sigmoid_mul(self, gate: Tensor, x: Tensor) -> Tensor:
        return gate.sigmoid().mul_(x)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias, LAYER_NORM_EPS)

    def gelu(self, x: Tensor) -> Tensor:
        """It may overwrite x."""
        return F.gelu(x)

    def head_matmul(self, x: Tensor, linear: Linear) -> Tensor:
        """x [tokens, heads * inputs] -> [tokens, heads * outputs], with one matrix for each head and no bias."""
        return (x.unflatten(1, (-1, linear.inputs)).transpose(0, 1) @ linear.weight.mT).transpose(0, 1).flatten(1)

    def attend_all(self, qkv: Tensor, bias: Tensor) -> Tensor:
        """An encoder's attention: qkv [tokens, 3, heads, dim], with a bias [tokens] on each key -> [tokens, width]"""
        query, key, value = qkv[None].transpose(1, 3).unbind(2)
        return F.scaled_dot_product_attention(query, key, value, bias[None])[0].transpose(0, 1).flatten(1)

    def cross_attend(
        self, queries: Tensor, states: Tensor, bias: Tensor, spans: Tensor, frames: int
    ) -> tuple[Tensor, Tensor]:
        """Attention with no scale, in which an encoder's `states` [all frames, width] are both keys and values.

        queries are [tokens, heads * width]. A token sees the states from `spans` [tokens, 2], its start and its stop,
        which are at most `frames` apart. Returns the results, shaped as the queries, and the scores
        [tokens, heads, frames] from each start on, which are -inf past the stop.
        """
        index = spans[:, :1] + torch.arange(frames, device=spans.device)
        unseen = index >= spans[:, 1:]
        index = torch.where(unseen, spans[:, :1], index)  # its own, since another sequence's may hold anything
        seen = F.embedding(index, states)
        offsets = bias.take(index).masked_fill(unseen, -torch.inf)
        scores = torch.baddbmm(offsets[:, None], queries.unflatten(1, (-1, states.shape[1])), seen.mT)
        return (scores.softmax(-1) @ seen).flatten(1), scores

    def lay_out(self, cache: KVCache, paging: Paging, transfer: Transfer | None = None, window: int = 0) -> Layout:
        """With a step's `transfer`, the layout may be good for that step only."""
        return attention.lay_out(cache, paging, self.bucketed, window)

    def rotate(
        self, qkv: Tensor, heads: int, cos: Tensor, sin: Tensor, norm: Norm | None, cache: Tensor | None = None,
        layout: Layout | None = None, pairs: range | None = None,
    ) -> None:  # fmt: skip
        """Apply the norm and RoPE to the queries and keys in place, and write keys and values to one layer's `cache`.

        qkv [tokens, heads + 2 * kv_heads, dim]; cos and sin [tokens, dim / 2]; norm.weight [heads + kv_heads, dim].
        With `pairs`, only those columns of cos and sin count. They turn the first twice as many values of each head.
        """
        query_key = qkv[:, : (qkv.shape[1] + heads) // 2]
        normed = self.norm(query_key, norm) if norm else query_key
        columns = slice(None) if pairs is None else slice(pairs.start, pairs.stop)
        cos = cos[:, None, columns]
        sin = sin[:, None, columns]
        low, high, rest = normed.tensor_split([cos.shape[2], 2 * cos.shape[2]], -1)
        turned = [(low * cos).addcmul_(high, sin, value=-1), (high * cos).addcmul_(low, sin), rest]
        query_key.copy_(torch.cat(turned, -1))
        if cache is not None and layout is not None:
            cache.index_copy_(1, layout.slots, qkv[:, heads:].transpose(0, 1))

    def attend(
        self, qkv: Tensor, heads: int, cache: Tensor, layout: Layout, scale: float | None = None, window: int = 0
    ) -> Tensor:
        """Causal attention of qkv's queries to the cache -> [tokens, heads * dim]

        With a `window`, which must be the layout's, a token sees only that many positions, its own among them.
        """
        return attention.attend(qkv[:, :heads], cache, layout, scale or qkv.shape[2] ** -0.5)

    def delta_rule(
        self, qkvz: Tensor, gates: Tensor, rule: delta.DeltaRule, states: Tensor, runs: tuple[Tensor, ...]
    ) -> Tensor:
        """Qwen3.5's linear attention, from its convolution to its gated norm -> [tokens, heads * value_dim]

        qkvz has the convolution's channels and then the norm's gate. gates [tokens, 2 * heads] are for writing, and
        for the decay. `states` are one layer's, and `runs` the rows of `Paging.recurrent`.
        """
        return delta.delta_rule(qkvz, gates, rule, states, runs)


def gumbel_noise(seeds: Tensor, count: int, stream: int) -> Tensor:
    """seeds [draws, 1] -> [draws, count] of float32 noise. Each 64 bits of SplitMix64 make two values."""
    first = (stream << 32) + 1
    z = seeds.add(torch.arange(first, first + (count + 1) // 2, device=seeds.device), alpha=_GOLDEN)
    for shift, factor in zip((30, 27), _MIX, strict=True):
        z ^= (z >> shift).bitwise_and_((1 << 64 - shift) - 1)  # the mask makes the shift a logical one
        z *= factor
    signed = z.view(torch.int32)[:, :count].bitwise_right_shift_(9)  # 23 bits, which a float32 holds exactly
    uniform = signed.float().add_((1 << 22) + 0.5).mul_(2**-23)
    return uniform.log_().neg_().log_().neg_()


def check_shape(tensor: Tensor | None, *shape: int) -> None:
    """Compiled kernels trust their addresses, so a checkpoint that does not match its config must be caught here."""
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"expected a tensor of shape {list(shape)}, not {list(tensor.shape)}")


def _quantized_matmul(x: Tensor, matrix: Quantized) -> Tensor:
    """Dequantizes a few rows at a time. A GPU takes more, since each piece costs it several launches."""
    rows = max(1, PIECE * (1 if x.is_cpu else 64) // matrix.inputs)
    starts = range(0, len(matrix.codes), rows)
    return torch.cat([F.linear(x, matrix[start : start + rows].widened(x.dtype)) for start in starts], -1)
