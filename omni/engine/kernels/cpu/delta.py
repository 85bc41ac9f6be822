"""The gated delta rule; see `DeltaRule`. A task is a token, and does all of the sequence that begins there, if any."""

from typing import Any

import numpy as np

from omni.engine.kernels.cpu.intrinsics import floats, integers
from omni.engine.kernels.cpu.maths import ONE, ZERO, dot, exp, inner, log, rms_norm

_L2_EPS = np.float32(1e-6)


@inner
def _log1p(x: Any) -> Any:
    """The quotient makes up for what the sum has rounded away."""
    return x if ONE + x == ONE else log(ONE + x) * x / (ONE + x - ONE)


def short_convolution(
    first: int, _: int, part: int, thread: int, qkvz: int, mixed: int, states: int, counts: int, reads: int,
    writes: int, taps: int, key_heads: int, key_dim: int, heads: int, value_dim: int, weight: int,
) -> None:  # fmt: skip
    """With its SiLU, and for queries and keys their L2 norm. A part is one head of queries, keys or values."""
    count = integers(counts)[first]
    if not count:
        return
    is_value = part >= 2 * key_heads
    width = value_dim if is_value else key_dim
    column = 2 * key_heads * key_dim + (part - 2 * key_heads) * value_dim if is_value else part * key_dim
    channels = 2 * key_heads * key_dim + heads * value_dim
    stride = channels + heads * value_dim
    state_width = (taps - 1) * channels + heads * key_dim * value_dim
    old_tail = states + 4 * (integers(reads)[first] * state_width + (taps - 1) * channels + column)
    new_tail = states + 4 * (integers(writes)[first] * state_width + (taps - 1) * channels + column)
    inputs = qkvz + 4 * (first * stride + column)
    for token in range(count):
        target = floats(mixed + 4 * ((first + token) * channels + column))
        for i in range(width):
            target[i] = 0
        for tap in range(taps):
            at = token + tap - (taps - 1)  # before 0, it lies in the tail
            source = floats(inputs + 4 * at * stride if at >= 0 else old_tail + 4 * at * channels)
            factors = floats(weight + 4 * (tap * channels + column))
            for i in range(width):
                target[i] += source[i] * factors[i]
        for i in range(width):
            target[i] /= ONE + exp(-target[i])
        if not is_value:
            gain = ONE / np.sqrt(dot(target, target, width) + _L2_EPS)
            for i in range(width):
                target[i] *= gain
    for back in range(1, taps):
        at = count - back
        source = floats(inputs + 4 * at * stride if at >= 0 else old_tail + 4 * at * channels)
        for i in range(width):
            floats(new_tail - 4 * back * channels)[i] = source[i]


def delta_rule(
    first: int, _: int, head: int, thread: int, qkvz: int, mixed: int, states: int, counts: int, reads: int,
    writes: int, taps: int, key_heads: int, key_dim: int, heads: int, value_dim: int, gates: int, decay: int,
    step_bias: int, norm: int, eps: int, scratch: int, out: int,
) -> None:  # fmt: skip
    channels = 2 * key_heads * key_dim + heads * value_dim
    state_width = (taps - 1) * channels + heads * key_dim * value_dim
    offset = (taps - 1) * channels + head * key_dim * value_dim
    old = states + 4 * (integers(reads)[first] * state_width + offset)
    new = states + 4 * (integers(writes)[first] * state_width + offset)
    key_head = head // (heads // key_heads)
    error = floats(scratch + 4 * thread * value_dim)
    scale = np.float32(1 / np.sqrt(key_dim))
    for token in range(first, first + integers(counts)[first]):
        query = floats(mixed + 4 * (token * channels + key_head * key_dim))
        key = floats(mixed + 4 * (token * channels + (key_heads + key_head) * key_dim))
        value = floats(mixed + 4 * (token * channels + 2 * key_heads * key_dim + head * value_dim))
        result = floats(out + 4 * (token * heads + head) * value_dim)
        strength = ONE / (ONE + exp(-floats(gates)[2 * token * heads + head]))
        step = floats(gates)[(2 * token + 1) * heads + head] + floats(step_bias)[head]
        kept = exp(floats(decay)[head] * (max(step, ZERO) + _log1p(exp(-abs(step)))))
        for j in range(value_dim):
            error[j] = 0
            result[j] = 0
        for i in range(key_dim):
            row = floats(old + 4 * i * value_dim)
            for j in range(value_dim):
                error[j] += key[i] * row[j]
        for j in range(value_dim):
            error[j] = (value[j] - kept * error[j]) * strength
        if old != new:  # a sequence's first token; from here on the state changes in place
            for i in range(key_dim * value_dim):
                floats(new)[i] = floats(old)[i]
            old = new
        for i in range(key_dim):
            row = floats(new + 4 * i * value_dim)
            written = key[i]
            read = query[i] * scale
            for j in range(value_dim):
                row[j] = row[j] * kept + written * error[j]
                result[j] += read * row[j]
        rms_norm(result, result, floats(norm), value_dim, eps)
        gate = floats(qkvz + 4 * (token * (channels + heads * value_dim) + channels + head * value_dim))
        for j in range(value_dim):
            result[j] *= gate[j] / (ONE + exp(-gate[j]))
