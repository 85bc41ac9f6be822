"""The gated delta rule; see `DeltaRule`. A program does all of the sequence that begins at its token, if any."""

import triton
import triton.language as tl


@triton.jit
def short_convolution(
    qkvz, mixed, states, counts, reads, writes, weight,
    CHANNELS: tl.constexpr, STRIDE: tl.constexpr, STATE_WIDTH: tl.constexpr, TAPS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Grid: tokens x tiles of channels. With its SiLU."""
    first = tl.program_id(0).to(tl.int64)
    count = tl.load(counts + first).to(tl.int32)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    live = (columns < CHANNELS) & (count > 0)
    inputs = qkvz + first * STRIDE + columns
    old_tail = states + tl.load(reads + first) * STATE_WIDTH + (TAPS - 1) * CHANNELS + columns
    new_tail = states + tl.load(writes + first) * STATE_WIDTH + (TAPS - 1) * CHANNELS + columns
    for token in range(count):
        total = tl.zeros([TILE], tl.float32)
        for tap in tl.static_range(TAPS):
            value = _input(inputs, old_tail, token + tap - (TAPS - 1), live, STRIDE, CHANNELS)
            total += value * tl.load(weight + tap * CHANNELS + columns, live, 0)
        tl.store(mixed + (first + token) * CHANNELS + columns, total * tl.sigmoid(total), live)
    for back in tl.static_range(1, TAPS):
        tl.store(new_tail - back * CHANNELS, _input(inputs, old_tail, count - back, live, STRIDE, CHANNELS), live)


@triton.jit
def _input(inputs, tail, at, live, STRIDE: tl.constexpr, CHANNELS: tl.constexpr):
    """Before 0, it lies in the tail."""
    new = tl.load(inputs + at * STRIDE, live & (at >= 0), 0).to(tl.float32)
    return new + tl.load(tail + at * CHANNELS, live & (at < 0), 0)


@triton.jit
def delta_rule(
    qkvz, mixed, states, counts, reads, writes, gates, decay, step_bias, norm, out, eps, scale,
    CHANNELS: tl.constexpr, STRIDE: tl.constexpr, STATE_WIDTH: tl.constexpr, TAPS: tl.constexpr,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, HEADS: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr,
):  # fmt: skip
    """Grid: tokens x heads. The state stays in registers from a sequence's first token to its last."""
    first = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    count = tl.load(counts + first).to(tl.int32)
    rows = tl.arange(0, KEY_TILE)
    columns = tl.arange(0, VALUE_TILE)
    is_key = rows < KEY_DIM
    is_value = columns < VALUE_DIM
    live = is_key[:, None] & is_value[None, :] & (count > 0)
    places = states + (TAPS - 1) * CHANNELS + (head * KEY_DIM + rows[:, None]) * VALUE_DIM + columns[None, :]
    state = tl.load(places + tl.load(reads + first) * STATE_WIDTH, live, 0)
    key_head = head // (HEADS // KEY_HEADS)
    for at in range(count):
        token = first + at
        source = mixed + token * CHANNELS
        query = tl.load(source + key_head * KEY_DIM + rows, is_key, 0)
        key = tl.load(source + (KEY_HEADS + key_head) * KEY_DIM + rows, is_key, 0)
        value = tl.load(source + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns, is_value, 0)
        query *= scale * tl.rsqrt(tl.sum(query * query) + 1e-6)
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        strength = tl.sigmoid(tl.load(gates + 2 * token * HEADS + head).to(tl.float32))
        step = tl.load(gates + (2 * token + 1) * HEADS + head).to(tl.float32) + tl.load(step_bias + head)
        state *= tl.exp(tl.load(decay + head) * (tl.maximum(step, 0) + tl.log(1 + tl.exp(-tl.abs(step)))))
        state += key[:, None] * ((value - tl.sum(state * key[:, None], 0)) * strength)[None, :]
        result = tl.sum(state * query[:, None], 0)
        result *= tl.rsqrt(tl.sum(result * result) / VALUE_DIM + eps) * tl.load(norm + columns, is_value, 0)
        gate = tl.load(qkvz + token * STRIDE + CHANNELS + head * VALUE_DIM + columns, is_value, 0).to(tl.float32)
        tl.store(out + (token * HEADS + head) * VALUE_DIM + columns, result * gate * tl.sigmoid(gate), is_value)
    tl.store(places + tl.load(writes + first) * STATE_WIDTH, state, live)
