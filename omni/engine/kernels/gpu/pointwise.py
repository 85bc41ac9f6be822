"""Kernels that pass once over each token. They compute in float32, and round where transformers does."""

import triton
import triton.language as tl


@triton.jit
def _normed(x, squares, weight, eps, WIDTH: tl.constexpr):
    return (x * tl.rsqrt(squares / WIDTH + eps)).to(weight.dtype).to(tl.float32) * weight.to(tl.float32)


@triton.jit
def add_norm(x, delta, scale, weight, summed, out, eps, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """Grid: tokens. summed = x + delta * scale and out = its norm. `delta` and `scale` may be None."""
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    value = tl.load(x + at, inside, 0).to(tl.float32)
    if delta is not None:
        branch = tl.load(delta + at, inside, 0).to(tl.float32)
        if scale is not None:
            branch = (branch * tl.load(scale + columns, inside, 0).to(tl.float32)).to(x.dtype.element_ty).to(tl.float32)
        rounded = (value + branch).to(x.dtype.element_ty)
        tl.store(summed + at, rounded, inside)
        value = rounded.to(tl.float32)
    tl.store(out + at, _normed(value, tl.sum(value * value), tl.load(weight + columns, inside, 0), eps, WIDTH), inside)


@triton.jit
def silu_mul(gate_up, out, WIDTH: tl.constexpr, TILE: tl.constexpr, GELU: tl.constexpr):
    """Grid: tokens x tiles of columns. GELU's approximation by tanh differs only in the sigmoid's argument."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, inside, 0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + columns, inside, 0).to(tl.float32)
    argument = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    active = (gate * tl.sigmoid(argument)).to(out.dtype.element_ty).to(tl.float32)
    tl.store(out + token * WIDTH + columns, active * up, inside)


@triton.jit(do_not_specialize=["head_slots"])
def rotate(
    qkv, cos, sin, weight, cache, slots, head_slots, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, HEAD_TILE: tl.constexpr, TILE: tl.constexpr,
    COLUMNS: tl.constexpr, FIRST_PAIR: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """Grid: tokens x tiles of heads. See `Kernels.rotate`; `weight` and `cache` may be None."""
    token = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, TILE)[None, :]
    head = (tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE))[:, None]
    inside = (head < HEADS + 2 * KV_HEADS) & (pairs < HALF)
    roped = inside & (head < HEADS + KV_HEADS)  # the values stay as they are
    turns = pairs < PAIRS
    lower = tl.where(turns, pairs, pairs + PAIRS)  # the values that RoPE leaves alone are paired up too
    upper = tl.where(turns, pairs + PAIRS, pairs + HALF)
    at = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF
    plain_low = tl.load(at + lower, inside, 0)
    plain_high = tl.load(at + upper, inside, 0)
    low = plain_low.to(tl.float32)
    high = plain_high.to(tl.float32)
    if weight is not None:
        squares = tl.sum(low * low + high * high, 1)[:, None]
        gain = weight + head * 2 * HALF
        low = _normed(low, squares, tl.load(gain + lower, roped, 0), eps, 2 * HALF).to(plain_low.dtype).to(tl.float32)
        high = _normed(high, squares, tl.load(gain + upper, roped, 0), eps, 2 * HALF).to(plain_low.dtype).to(tl.float32)
    c = tl.load(cos + token * COLUMNS + FIRST_PAIR + pairs, turns, 1).to(tl.float32)
    s = tl.load(sin + token * COLUMNS + FIRST_PAIR + pairs, turns, 0).to(tl.float32)
    new_low = tl.where(roped, (low * c - high * s).to(plain_low.dtype), plain_low)
    new_high = tl.where(roped, (high * c + low * s).to(plain_low.dtype), plain_high)
    tl.debug_barrier()  # in a small tile several warps read each value, and none may see it already rotated
    tl.store(at + lower, new_low, roped)
    tl.store(at + upper, new_high, roped)
    if cache is not None:
        stored = cache + ((head - HEADS).to(tl.int64) * head_slots + tl.load(slots + token)) * 2 * HALF
        tl.store(stored + lower, new_low, inside & (head >= HEADS))
        tl.store(stored + upper, new_high, inside & (head >= HEADS))
