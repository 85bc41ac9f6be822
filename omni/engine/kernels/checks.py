"""Small seeded inputs on which a backend must agree with torch's, which runs them in float32 on the CPU."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from omni.engine.kernels.base import Dimensions, Kernels
from omni.engine.kernels.delta import DeltaRule
from omni.engine.model.cache import KVCache
from omni.engine.model.linear import Linear, Norm
from omni.engine.quantization.quantized import QuantFormat, Quantized
from omni.engine.scheduling.plan import GRAPHED_TOKENS, Paging
from omni.models.gpu import check_alive

TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}  # of a result's largest value
Random = Callable[..., Tensor]


def needed(dimensions: Dimensions) -> list[str]:
    absent = {"experts": not dimensions.experts, "quantized": not dimensions.formats}
    absent["delta_rule"] = not dimensions.delta_rule
    return [name for name in CHECKS if not absent.get(name)]


def problem(kernels: Kernels, name: str, dimensions: Dimensions) -> str | None:
    try:
        found = error(kernels, name, dimensions)
    except Exception as failure:
        check_alive(str(kernels.device))  # or torch's kernel would fail too
        return f"{type(failure).__name__}: {str(failure)[-300:]}"
    return None if found <= TOLERANCE[kernels.dtype] else f"it differs from torch's by {found:.2g} of the largest value"


@torch.inference_mode()
def error(kernels: Kernels, name: str, dimensions: Dimensions, seed: int = 0) -> float:
    """The largest difference from torch's results, as a share of their largest value; NaN if a result has one."""

    def results(k: Kernels) -> list[Tensor]:
        generator = torch.Generator().manual_seed(seed)

        def random(*shape: int, size: float = 1) -> Tensor:
            return (size * torch.randn(shape, generator=generator)).to(kernels.dtype).to(k.device, k.dtype)

        return [result.float().cpu() for result in CHECKS[name](k, dimensions, random)]

    pairs = zip(results(kernels), results(Kernels(torch.device("cpu"), torch.float32, 1)), strict=True)
    return float(torch.stack([(ours - theirs).abs().max() / theirs.abs().max() for ours, theirs in pairs]).max())


def _norm(k: Kernels, d: Dimensions, random: Random) -> Iterator[Tensor]:
    norm = Norm(random(d.width), 1e-5)
    yield k.norm(random(3, d.width, size=0.01), norm)
    for scale in (None, random(d.width)):
        yield from k.add_norm(random(3, d.width), random(3, d.width), scale, norm)


def _silu_mul(k: Kernels, d: Dimensions, random: Random) -> Iterator[Tensor]:
    yield k.silu_mul(random(3, 2 * d.intermediate, size=3))
    yield k.gelu_mul(random(3, 2 * d.intermediate, size=3))


def _gumbel(k: Kernels, d: Dimensions, random: Random) -> Iterator[Tensor]:
    seeds = torch.tensor([[0], [2**63 - 1], [7]])
    yield from (k.gumbel(seeds.to(k.device), 3000, stream) for stream in (0, 1))


def _cache(k: Kernels, d: Dimensions) -> KVCache:
    return KVCache(16, 1, d.kv_heads, d.head_dim, k.dtype, k.device)


def _rotate(k: Kernels, d: Dimensions, random: Random) -> Iterator[Tensor]:
    cache = _cache(k, d)
    paging = Paging.of([(range(40, 41), [5, 2]), (range(31, 34), [7, 0])])
    layout = k.lay_out(cache, paging)
    norm = Norm(random(d.heads + d.kv_heads, d.head_dim), 1e-6) if d.qk_norm else None
    cache.data.zero_()
    for layer, pairs in ((cache.layers[0], range(1, 1 + d.head_dim // 4)), (None, None), (None, range(0))):
        qkv = random(4, d.heads + 2 * d.kv_heads, d.head_dim)
        k.rotate(qkv, d.heads, random(4, d.head_dim // 2), random(4, d.head_dim // 2), norm, layer, layout, pairs)
        yield qkv
    yield cache.data


def _attention(k: Kernels, d: Dimensions, random: Random) -> Iterator[Tensor]:
    """Tokens that decode, with padding; beside a short prompt; and beside a long one. Slots never written hold NaN."""
    long = (range(230, 231), [9, 1, 4, 14, 3, 12, 6, 10])
    short = (range(2, 3), [5])
    prompt = [15, 0, 13, 2, 11]
    for spans in (
        [short],
        [long, short, (range(33, 34), prompt)],
        [short, (range(30, 33), prompt)],
        [long, (range(20, 21 + GRAPHED_TOKENS), prompt)],
    ):
        cache = _cache(k, d)
        paging = Paging.of(spans)
        cache.data[:, :, : cache.spare_slot] = torch.nan if k.reads_tables else 0
        for tokens, blocks in spans:
            filled = random(2 * d.kv_heads, tokens.stop, d.head_dim)
            cache.layers[0][:, cache.slots(range(tokens.stop), blocks)] = filled
        kept = cache.data.clone()
        qkv = random(len(paging.slots), d.heads + 2 * d.kv_heads, d.head_dim, size=2)
        for window in [0, 45] if d.window else [0]:
            layout = k.lay_out(cache, paging, window=window)
            padded = torch.nn.functional.pad(qkv, (0, 0, 0, 0, 0, len(layout.slots) - len(qkv)))
            yield k.attend(padded, d.heads, kept[0], layout, window=window)[: len(qkv)]


def _delta_rule(k: Kernels, d: Dimensions, random: Random) -> Iterator[Tensor]:
    """A token that decodes, a sequence that goes on, one that begins, and padding."""
    key_heads, key_dim, heads, value_dim, taps = d.delta_rule
    channels = 2 * key_heads * key_dim + heads * value_dim
    convolution, decay, step_bias, gain = (
        random(*shape).float() for shape in [(taps, channels), [heads], [heads], [value_dim]]
    )
    rule = DeltaRule(key_heads, key_dim, convolution, -decay.abs(), step_bias, Norm(gain, 1e-6))
    states = random(6, rule.state_width).float()
    states[5] = 0
    paging = Paging.of([(range(9, 10), [0]), (range(3, 5), [0]), (range(6), [0])], [[0, 3], [1, 2], [5, 4]])
    runs = torch.from_numpy(paging.recurrent(11, 5)).to(k.device).unbind()
    yield k.delta_rule(random(11, channels + heads * value_dim), random(11, 2 * heads), rule, states, runs)[:9]
    yield states


def random_quantized(format: QuantFormat, random: Random, *shape: int) -> Quantized:
    """A matrix whose rows have a norm of about 1."""
    *outer, inputs = shape
    groups = inputs // math.gcd(format.group, inputs)
    top = {"int4": 15, "int8": 255, "fp8": 447}[format.kind]

    def random_bytes(count: int) -> Tensor:
        return random(*outer, count, size=90).int().to(torch.uint8)

    codes = random_bytes(inputs // 2 if format.kind == "int4" else inputs)
    if format.kind == "fp8":
        codes = codes.masked_fill(codes & 127 == 127, 0)  # those are NaN
    zeros = None if format.symmetric else random_bytes(groups) & top
    return Quantized(format.kind, codes, random(*outer, groups, size=3 / top * inputs**-0.5), zeros)


def _quantized(k: Kernels, d: Dimensions, random: Random) -> Iterator[Tensor]:
    for format in d.formats:
        for inputs, bias in ((d.width, random(70)), (d.intermediate, None)):
            linear = k.linear(random_quantized(format, random, 70, inputs), bias)
            yield from (k.matmul(random(tokens, inputs), linear) for tokens in (1, 70))


def _experts(k: Kernels, d: Dimensions, random: Random) -> Iterator[Tensor]:
    """One token, a few, and so many that an expert has several tiles. Only the few experts in use are filled."""
    width = d.width
    used = np.linspace(0, d.experts - 1, min(d.experts, d.top_k + 2)).round().astype(int).tolist()

    def spread(filled: Tensor) -> Tensor:
        whole = filled.new_empty(d.experts, *filled.shape[1:])
        whole[used] = filled
        return whole

    def stacked(outputs: int, inputs: int, format: QuantFormat | None) -> Linear:
        if format is None:
            return k.linear(spread(random(len(used), outputs, inputs, size=inputs**-0.5)))
        matrix = random_quantized(format, random, len(used), outputs, inputs)
        zeros = None if matrix.zeros is None else spread(matrix.zeros)
        return k.linear(Quantized(matrix.kind, spread(matrix.codes), spread(matrix.scales), zeros))

    for format in d.formats or [None]:
        up = stacked(2 * d.intermediate, width, format)
        down = stacked(width, d.intermediate, format)
        for tokens in (1, 5, 17 * d.experts // d.top_k + 1):
            logits = torch.full((tokens, d.experts), -4.0)  # those in use all differ, as torch breaks ties freely
            logits[:, used] = (torch.arange(len(used)) + torch.arange(tokens)[:, None]) % len(used) / 4
            routing = k.route(random(tokens, width), logits.to(k.device, k.dtype), d.top_k, tokens != 5)
            inner = k.routed_matmul(routing.rows, up, routing)
            routed = k.routed_matmul(inner[:, : d.intermediate] + inner[:, d.intermediate :], down, routing)
            shared, gate = (random(tokens, width), random(tokens, 1)) if tokens > 5 else (None, None)
            yield k.combine(routed, routing, shared, gate)


CHECKS = {"norm": _norm, "silu_mul": _silu_mul, "rotate": _rotate, "attention": _attention}
CHECKS |= {"experts": _experts, "quantized": _quantized, "gumbel": _gumbel, "delta_rule": _delta_rule}
