"""The kernels themselves, and the loop that runs a list of them. They take addresses, and allocate nothing.

An instruction is (a kernel's address, items, items in a task, parts, *arguments). Its work is cut into tasks: each is a
range of items (`first` to `last`, usually rows) and one of the parts (some columns, or a head). No result depends on
that cut. A kernel takes its task and its thread's number, and then the arguments. Activations are contiguous float32.
"""

from typing import Any

import numba
import numpy as np

from omni.engine.kernels.cpu.intrinsics import (
    ARGUMENTS,
    FLOAT32,
    PANEL,
    TILE_ROWS,
    call,
    call_with,
    fetch_and_increment,
    floats,
    from_bits,
    integers,
    load_acquire,
    pause,
    tile,
)
from omni.engine.plan import BLOCK_SIZE

FIELDS = 4 + ARGUMENTS
QUERIES = 2 * TILE_ROWS  # that attend together
SPAN = 8 * BLOCK_SIZE  # positions scored before the running softmax is brought up to date
RUN = 8 * TILE_ROWS  # rows in a task of a product, which stay in the cache from panel to panel
_SPINS = 1000  # some tens of microseconds, or a task's length; after them a waiting thread leaves its core to others
_NAP_MICROSECONDS = 50

OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}
_INNER = OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_inner: Any = numba.njit(**_INNER)
# Its sums may be regrouped, so that they use vectors. Infinities and NaNs keep their meaning.
_summing: Any = numba.njit(**_INNER | {"fastmath": {"reassoc", "contract", "nsz"}})
_ZERO, _ONE = np.float32(0), np.float32(1)


@_inner
def _exp(x: Any) -> Any:
    """Within two units in the last place from -87 to 88, and constant beyond. The C library's takes no vectors."""
    x = np.float32(-87) if x < -87 else x
    x = np.float32(88) if x > 88 else x
    n = np.floor(x * np.float32(1.4426950408889634) + np.float32(0.5))
    r = x - n * np.float32(0.693359375) + n * np.float32(2.1219444005469057e-4)  # ln 2 in two parts
    series = np.float32(1 / 5040)
    for factor in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * r + np.float32(factor)
    return series * from_bits((np.int32(n) + 127) << 23)


def streams_for(inputs: int) -> int:
    """A panel's lines are dealt out to this many runs, since a core reads several places at once faster than one."""
    return min(inputs & -inputs, 8)


_streams = _inner(streams_for)


def tiles(
    kind: int, rows: int, x: int, x_stride: int, taps: int, tap_stride: int, depth: int, panel: int,
    panel_tap_stride: int, panel_stride: int, start: int, start_stride: int, out: int, out_stride: int, columns: int,
) -> None:  # fmt: skip
    """`tile` for any number of rows."""
    done = 0
    for left in range((rows + TILE_ROWS - 1) // TILE_ROWS, 0, -1):
        count = (rows - done) // left  # even tiles, since a short one cannot fill the processor's pipeline
        tile(
            kind, count, x + done * x_stride, x_stride, taps, tap_stride, depth, panel, panel_tap_stride, panel_stride,
            start + done * start_stride, start_stride, out + done * out_stride, out_stride, columns,
        )  # fmt: skip
        done += count


def product(
    first: int, last: int, part: int, thread: int, tiles: int, x: int, out: int, weight: int, bias: int, kind: int,
    inputs: int, outputs: int, panels: int,
) -> None:  # fmt: skip
    """A part is `panels` panels of the weight."""
    line, streams = PANEL * (4 if kind == FLOAT32 else 2), _streams(inputs)
    length = inputs // streams
    for index in range(part * panels, min((part + 1) * panels, (outputs + PANEL - 1) // PANEL)):
        column = index * PANEL
        call(
            tiles, kind, last - first, x + 4 * first * inputs, 4 * inputs, length, 4 * streams, streams,
            weight + index * inputs * line, line, length * line,
            bias + 4 * column if bias else 0, 0, out + 4 * (first * outputs + column), 4 * outputs, outputs - column,
        )  # fmt: skip


def routed_product(
    first: int, last: int, part: int, thread: int, product: int, tiles: int, x: int, out: int, weight: int,
    expert_bytes: int, kind: int, inputs: int, outputs: int, panels: int, runs: int,
) -> None:  # fmt: skip
    """One task for each row, which does the whole run that begins there, if one does."""
    expert, count = integers(runs)[2 * first], integers(runs)[2 * first + 1]
    if count:
        own = weight + expert * expert_bytes
        call(product, first, first + count, part, thread, tiles, x, out, own, 0, kind, inputs, outputs, panels)


@_summing
def _normalise(source: Any, target: Any, gain: Any, width: int, eps: int) -> None:
    total = _ZERO
    for i in range(width):
        total += source[i] * source[i]
    scale = _ONE / np.sqrt(total / np.float32(width) + from_bits(eps))
    for i in range(width):
        target[i] = gain[i] * (source[i] * scale)


def norm(first: int, last: int, part: int, thread: int, x: int, out: int, weight: int, width: int, eps: int) -> None:
    for row in range(first, last):
        _normalise(floats(x + 4 * row * width), floats(out + 4 * row * width), floats(weight), width, eps)


def add(first: int, last: int, part: int, thread: int, x: int, branch: int, out: int, scale: int, width: int) -> None:
    for at in range(4 * first * width, 4 * last * width, 4 * width):
        one, other, target = floats(x + at), floats(branch + at), floats(out + at)
        for i in range(width):
            target[i] = one[i] + (other[i] * floats(scale)[i] if scale else other[i])


def silu_mul(first: int, last: int, part: int, thread: int, gate_up: int, out: int, width: int) -> None:
    for row in range(first, last):
        gate, up = floats(gate_up + 8 * row * width), floats(gate_up + (8 * row + 4) * width)
        target = floats(out + 4 * row * width)
        for i in range(width):
            target[i] = gate[i] / (_ONE + _exp(-gate[i])) * up[i]


def rotate(
    first: int, last: int, part: int, thread: int, qkv: int, cos: int, sin: int, norm: int, eps: int, heads: int,
    kv_heads: int, dim: int, cache: int, head_bytes: int, slots: int,
) -> None:  # fmt: skip
    """In the cache a block's keys lie transposed, [dim, BLOCK_SIZE], so that they serve as a panel."""
    half = dim // 2
    for row in range(first, last):
        turn_cos, turn_sin = floats(cos + 4 * row * half), floats(sin + 4 * row * half)
        for head in range(heads + 2 * kv_heads):
            address = qkv + 4 * dim * (row * (heads + 2 * kv_heads) + head)
            values, is_value = floats(address), head >= heads + kv_heads
            if norm and not is_value:
                _normalise(values, values, floats(norm + 4 * dim * head), dim, eps)
            for i in range(0 if is_value else half):
                low, high = values[i], values[half + i]
                values[i] = low * turn_cos[i] - high * turn_sin[i]
                values[half + i] = high * turn_cos[i] + low * turn_sin[i]
            if cache and head >= heads:
                block, slot = divmod(integers(slots)[row], BLOCK_SIZE)
                stored = floats(cache + (head - heads) * head_bytes + 4 * block * BLOCK_SIZE * dim)
                origin, stride = (slot * dim, 1) if is_value else (slot, BLOCK_SIZE)
                for i in range(dim):
                    stored[origin + i * stride] = values[i]


@_summing
def _exponentiate(scores: Any, count: int, top: Any) -> tuple[Any, Any]:
    """scores = exp(scores - their new maximum). Returns that maximum and their sum."""
    for i in range(count):
        top = np.fmax(top, scores[i])
    total = _ZERO
    for i in range(count):
        scores[i] = _exp(scores[i] - top)
        total += scores[i]
    return top, total


@_inner
def _attend_together(
    tiles: int, count: int, dim: int, scratch: int, keys: int, values: int, table: Any, lengths: Any
) -> None:
    """`count` queries of one sequence and key head, in order of length. Scratch holds them, and then the results."""
    mixed = scratch + 4 * QUERIES * dim
    scores = mixed + 4 * QUERIES * dim
    tops, totals = floats(scores + 4 * QUERIES * SPAN), floats(scores + 4 * QUERIES * (SPAN + 1))
    for i in range(count * dim):
        floats(mixed)[i] = 0
    for query in range(count):
        tops[query], totals[query] = -np.inf, 0
    for begin in range(0, lengths[count - 1], SPAN):
        reach = min(SPAN, lengths[count - 1] - begin)
        for at in range(0, reach, PANEL):  # unused slots may hold anything, and their scores are never read
            block, slot = divmod(begin + at, BLOCK_SIZE)
            panel = keys + 4 * (table[block] * BLOCK_SIZE * dim + slot)
            call(
                tiles, FLOAT32, count, scratch, 4 * dim, 1, 0, dim, panel, 0, 4 * BLOCK_SIZE,
                0, 0, scores + 4 * at, 4 * SPAN, PANEL,
            )  # fmt: skip
        for query in range(count):
            own, seen = floats(scores + 4 * query * SPAN), max(0, min(reach, lengths[query] - begin))
            top, total = _exponentiate(own, seen, tops[query])
            for i in range(seen, reach):
                own[i] = 0
            fade = _exp(tops[query] - top)
            tops[query], totals[query] = top, totals[query] * fade + total
            for i in range(query * dim, (query + 1) * dim):
                floats(mixed)[i] *= fade
        for at in range(0, reach, BLOCK_SIZE):
            block, filled = (
                values + 4 * table[(begin + at) // BLOCK_SIZE] * BLOCK_SIZE * dim,
                min(BLOCK_SIZE, reach - at),
            )
            for column in range(0, dim, PANEL):
                sums = mixed + 4 * column
                call(
                    tiles, FLOAT32, count, scores + 4 * at, 4 * SPAN, 1, 0, filled, block + 4 * column, 0, 4 * dim,
                    sums, 4 * dim, sums, 4 * dim, dim - column,
                )  # fmt: skip
    for query in range(count):
        for i in range(query * dim, (query + 1) * dim):
            floats(scratch)[i] = floats(mixed)[i] / totals[query]


def attention_scratch(dim: int) -> int:
    """Floats for each thread: the queries' lengths, the queries, their sums, scores, maxima and totals."""
    return QUERIES * (2 + 2 * dim + SPAN + 2)


def attend(
    first: int, last: int, kv_head: int, thread: int, tiles: int, qkv: int, out: int, heads: int, kv_heads: int,
    dim: int, cache: int, head_bytes: int, lengths: int, starts: int, blocks: int, scratch: int, scratch_bytes: int,
) -> None:  # fmt: skip
    """The heads that share a key, of neighbouring rows of one sequence, are the rows of one product."""
    group, scale, scratch = heads // kv_heads, np.float32(1 / np.sqrt(dim)), scratch + thread * scratch_bytes
    own_lengths, queries = integers(scratch), scratch + 8 * QUERIES
    keys, values = cache + kv_head * head_bytes, cache + (kv_heads + kv_head) * head_bytes
    pair = first * group  # counts (row, head of the group)
    while pair < last * group:
        start, count = integers(starts)[pair // group], 0
        while count < QUERIES and pair + count < last * group and integers(starts)[(pair + count) // group] == start:
            row, head = divmod(pair + count, group)
            source = floats(qkv + 4 * dim * (row * (heads + 2 * kv_heads) + kv_head * group + head))
            for i in range(dim):
                floats(queries)[count * dim + i] = source[i] * scale
            own_lengths[count] = integers(lengths)[row]
            count += 1
        _attend_together(tiles, count, dim, queries, keys, values, integers(blocks + 8 * start), own_lengths)
        for query in range(count):
            row, head = divmod(pair + query, group)
            target = floats(out + 4 * dim * (row * heads + kv_head * group + head))
            for i in range(dim):
                target[i] = floats(queries)[query * dim + i]
        pair += count


def pick(
    first: int, last: int, part: int, thread: int, logits: int, picks: int, shares: int, experts: int, chosen: int,
    whole: int,
) -> None:  # fmt: skip
    """Each row's likeliest experts and their shares, which with `whole` add up to one. Overwrites the logits."""
    for row in range(first, last):
        scores, own = floats(logits + 4 * row * experts), floats(shares + 4 * row * chosen)
        total, kept = _exponentiate(scores, experts, np.float32(-np.inf))[1], _ZERO
        for choice in range(chosen):
            best = 0
            for expert in range(1, experts):
                best = expert if scores[expert] > scores[best] else best
            integers(picks)[row * chosen + choice], own[choice], scores[best] = best, scores[best], -1
            kept += own[choice]
        for choice in range(chosen):
            own[choice] /= kept if whole else total


def sort(
    first: int, pairs: int, part: int, thread: int, x: int, picks: int, rows: int, runs: int, ends: int, experts: int,
    chosen: int, width: int,
) -> None:  # fmt: skip
    """Copy x's rows to `rows` in order of expert, and put in each pick the place that it went to.

    `runs` [pairs, 2] gets the expert and length of the run of up to RUN rows that begins at each place.
    """
    places, cursor, run = integers(picks), integers(ends), integers(runs)
    for expert in range(experts):
        cursor[expert] = 0
    for pair in range(pairs):
        cursor[places[pair]] += 1
        run[2 * pair + 1] = 0
    begin = 0
    for expert in range(experts):
        count, cursor[expert] = cursor[expert], begin
        for at in range(begin, begin + count, RUN):
            run[2 * at], run[2 * at + 1] = expert, min(RUN, begin + count - at)
        begin += count
    for pair in range(pairs):
        expert = places[pair]
        places[pair], cursor[expert] = cursor[expert], cursor[expert] + 1
        source, target = floats(x + 4 * (pair // chosen) * width), floats(rows + 4 * places[pair] * width)
        for i in range(width):
            target[i] = source[i]


def combine(
    first: int, last: int, part: int, thread: int, made: int, places: int, shares: int, shared: int, gate: int,
    out: int, chosen: int, width: int,
) -> None:  # fmt: skip
    for row in range(first, last):
        target = floats(out + 4 * row * width)
        opening = _ONE / (_ONE + _exp(-floats(gate)[row])) if shared else _ZERO
        for i in range(width):
            target[i] = floats(shared)[row * width + i] * opening if shared else _ZERO
        for pair in range(row * chosen, (row + 1) * chosen):
            source, share = floats(made + 4 * integers(places)[pair] * width), floats(shares)[pair]
            for i in range(width):
                target[i] += source[i] * share


@_summing
def _dot(one: Any, other: Any, count: int) -> Any:
    total = _ZERO
    for i in range(count):
        total += one[i] * other[i]
    return total


def convolve(
    first: int, last: int, part: int, thread: int, tiles: int, x: int, length: int, offset: int, channels: int,
    above: int, below: int, weight: int, bias: int, taps: int, dilation: int, outputs: int, out: int, addend: int,
    other_addend: int, scratch: int, scratch_bytes: int,
) -> None:  # fmt: skip
    """out[t] = bias + addends[t] + the sum over taps of f(x[t + offset + tap * dilation]) @ weight[tap].

    x is [length, channels] and zero beyond; f multiplies by `above` or `below`, by the sign.
    """
    rows, scratch, line = last - first, scratch + thread * scratch_bytes, 4 * channels
    reach, gain, slope = rows + (taps - 1) * dilation, from_bits(above), from_bits(below)
    begin = min(reach, max(0, -first - offset))
    end = max(begin, min(reach, length - first - offset))
    source, ready = floats(x + (first + offset + begin) * line), floats(scratch + begin * line)
    for i in range((end - begin) * channels):
        ready[i] = source[i] * (gain if source[i] > 0 else slope)
    for i in range(begin * channels):
        floats(scratch)[i] = 0
    for i in range((reach - end) * channels):
        floats(scratch + end * line)[i] = 0
    at = 4 * first * outputs
    if outputs == 1:  # a tile would be all padding, so this weight lies flat
        for row in range(rows):
            total = floats(bias)[0]
            for tap in range(taps):
                total += _dot(floats(scratch + (row + tap * dilation) * line), floats(weight + tap * line), channels)
            floats(out + at)[row] = total
    for column in range(0, outputs if outputs > 1 else 0, PANEL):
        call(
            tiles, FLOAT32, rows, scratch, line, taps, dilation * line, channels, weight + column * taps * line,
            PANEL * line, 4 * PANEL, bias + 4 * column, 0, out + at + 4 * column, 4 * outputs, outputs - column,
        )  # fmt: skip
    for each in (addend, other_addend):
        target, source = floats(out + at), floats(each + at)
        for i in range(rows * outputs if each else 0):
            target[i] += source[i]


def run(program: int, length: int, rows: int, counters: int, thread: int) -> None:
    """Work through `length` instructions, whose counts of items are for each of `rows`. Any number of threads may call.

    `counters` [length, 2] start at zero, and count the tasks taken and done. A thread takes whichever task is next,
    so one that comes late, or loses its core between two tasks, holds up nobody.
    """
    for at in range(length):
        address, taken, done = program + 8 * FIELDS * at, counters + 16 * at, counters + 16 * at + 8
        fields = integers(address)
        items, each, parts = fields[1] * rows, fields[2], fields[3]
        tasks = (items + each - 1) // each * parts
        while load_acquire(taken) < tasks:
            task = fetch_and_increment(taken)
            if task >= tasks:
                break
            first = task // parts * each
            call_with(fields[0], address + 32, first, min(items, first + each), task % parts, thread)
            fetch_and_increment(done)
        spins = 0
        while load_acquire(done) < tasks:
            spins += 1
            pause(_NAP_MICROSECONDS if spins > _SPINS else 0)


KERNELS = (tiles, product, routed_product, norm, add, silu_mul, rotate, attend, pick, sort, combine, convolve)
