"""The kernels themselves, and the loop that runs a list of them. They take addresses, and allocate nothing.

An instruction is (a kernel's address, items, items in a task, parts, *arguments). Its work is cut into tasks: each is a
range of items (`first` to `last`, usually rows) and one of the parts (some columns, or a head). No result depends on
that cut. A kernel takes its task and its thread's number, and then the arguments. Activations are contiguous float32.
"""

from typing import Any

import numpy as np

from omni.engine.kernels.cpu.attention import attend, attend_all, cross_attend, pack_panels, rotate
from omni.engine.kernels.cpu.delta import delta_rule, short_convolution
from omni.engine.kernels.cpu.intrinsics import (
    ARGUMENTS,
    INTEGER_ROWS,
    PANEL,
    READS_ONE_STREAM,
    TILE_ROWS,
    call,
    call_with,
    fetch_and_increment,
    floats,
    from_bits,
    integers,
    load_acquire,
    pause,
    to_bits,
)
from omni.engine.kernels.cpu.maths import ONE, ZERO, dot, exp, exponentiate, inner, log, rms_norm, summing
from omni.engine.kernels.cpu.tile import (
    FLOAT32,
    INPUT_BYTES,
    block_bytes,
    integer_block_bytes,
    integer_tile,
    quantize_group,
    quantized_tile,
    tile,
)
from omni.models.quantization import QUANTIZE_GROUP

FIELDS = 4 + ARGUMENTS
RUN = 8 * TILE_ROWS  # rows in a task of a matmul, which stay in the cache from panel to panel
_SPINS = 1000  # some tens of microseconds, or a task's length; after them a waiting thread leaves its core to others
_NAP_MICROSECONDS = 50


def streams_for(inputs: int) -> int:
    """A panel's lines are dealt out to this many places, which are read in turn."""
    return 1 if READS_ONE_STREAM else min(inputs & -inputs, 8)


_streams = inner(streams_for)
_block_bytes = inner(block_bytes)
_integer_block_bytes = inner(integer_block_bytes)


def tiles(
    kind: int, rows: int, x: int, x_stride: int, runs: int, run_stride: int, depth: int, panel: int,
    panel_run_stride: int, panel_stride: int, start: int, start_stride: int, out: int, out_stride: int, columns: int,
) -> None:  # fmt: skip
    """`tile` for any number of rows."""
    done = 0
    for left in range((rows + TILE_ROWS - 1) // TILE_ROWS, 0, -1):
        count = (rows - done) // left  # even tiles, since a short one cannot fill the processor's pipeline
        tile(
            kind, count, x + done * x_stride, x_stride, runs, run_stride, depth, panel, panel_run_stride, panel_stride,
            start + done * start_stride, start_stride, out + done * out_stride, out_stride, columns,
        )  # fmt: skip
        done += count


@inner
def _panel_product(
    tiles: int, kind: int, rows: int, x: int, x_stride: int, inputs: int, weight: int, column: int, bias: int, out: int,
    out_stride: int, outputs: int,
) -> None:  # fmt: skip
    """The PANEL columns from `column` on."""
    line = PANEL * (4 if kind == FLOAT32 else 2)
    streams = _streams(inputs)
    length = inputs // streams
    runs, depth, step = (1, inputs, line) if streams == 1 else (length, streams, length * line)
    call(
        tiles, kind, rows, x, x_stride, runs, 4 * streams, depth, weight + column // PANEL * inputs * line, line, step,
        bias + 4 * column if bias else 0, 0, out + 4 * column, out_stride, outputs - column,
    )  # fmt: skip


def matmul(
    first: int, last: int, part: int, thread: int, x: int, out: int, weight: int, bias: int, kind: int, inputs: int,
    outputs: int, panels: int, tiles: int,
) -> None:  # fmt: skip
    """A part is `panels` panels of the weight."""
    x += 4 * first * inputs
    out += 4 * first * outputs
    for column in range(part * panels * PANEL, min((part + 1) * panels * PANEL, outputs), PANEL):
        _panel_product(
            tiles, kind, last - first, x, 4 * inputs, inputs, weight, column, bias, out, 4 * outputs, outputs
        )


def quantized_matmul(
    first: int, last: int, part: int, thread: int, x: int, out: int, weight: int, bias: int, kind: int, inputs: int,
    outputs: int, panels: int, group: int,
) -> None:  # fmt: skip
    """As `matmul`, with the size of a group in the place of `tiles`."""
    panel_bytes = inputs // group * _block_bytes(kind, group)
    for index in range(part * panels, min((part + 1) * panels, (outputs + PANEL - 1) // PANEL)):
        column = index * PANEL
        row = first
        for left in range((last - first + TILE_ROWS - 1) // TILE_ROWS, 0, -1):
            count = (last - row) // left
            quantized_tile(
                kind, count, x + 4 * row * inputs, inputs, group, weight + index * panel_bytes,
                bias + 4 * column if bias else 0, out + 4 * (row * outputs + column), 4 * outputs, outputs - column,
            )  # fmt: skip
            row += count


def quantize_inputs(first: int, last: int, part: int, thread: int, x: int, out: int, groups: int, middle: int) -> None:
    for group in range(first * groups, last * groups):
        quantize_group(x + 4 * QUANTIZE_GROUP * group, out + INPUT_BYTES * group, middle)


def integer_matmul(
    first: int, last: int, part: int, thread: int, x: int, out: int, weight: int, bias: int, kind: int, inputs: int,
    outputs: int, panels: int, group: int,
) -> None:  # fmt: skip
    """As `quantized_matmul`, on the result of `quantize_inputs`."""
    groups = inputs // group
    for index in range(part * panels, min((part + 1) * panels, (outputs + PANEL - 1) // PANEL)):
        column = index * PANEL
        panel = weight + index * groups * _integer_block_bytes(kind)
        row = first
        for left in range((last - first + INTEGER_ROWS - 1) // INTEGER_ROWS, 0, -1):
            count = (last - row) // left
            integer_tile(
                kind, count, x + row * groups * INPUT_BYTES, groups, panel, bias + 4 * column if bias else 0,
                out + 4 * (row * outputs + column), 4 * outputs, outputs - column,
            )  # fmt: skip
            row += count


def reorder(first: int, last: int, part: int, thread: int, x: int, out: int, order: int, width: int) -> None:
    for row in range(first, last):
        source = floats(x + 4 * row * width)
        target = floats(out + 4 * row * width)
        for i in range(width):
            target[i] = source[integers(order)[i]]


def routed_matmul(
    first: int, last: int, part: int, thread: int, matmul: int, x: int, out: int, weight: int, expert_bytes: int,
    kind: int, inputs: int, outputs: int, panels: int, tiles: int, runs: int,
) -> None:  # fmt: skip
    """A task is one row. If a run of one expert's rows begins there (see `sort`), it does all of that run."""
    expert = integers(runs)[2 * first]
    count = integers(runs)[2 * first + 1]
    if count:
        matrix = weight + expert * expert_bytes
        call(matmul, first, first + count, part, thread, x, out, matrix, 0, kind, inputs, outputs, panels, tiles)


def head_matmul(
    first: int, last: int, head: int, thread: int, x: int, out: int, weight: int, head_bytes: int, kind: int,
    heads: int, inputs: int, outputs: int, tiles: int,
) -> None:  # fmt: skip
    x += 4 * (first * heads + head) * inputs
    out += 4 * (first * heads + head) * outputs
    weight += head * head_bytes
    for column in range(0, outputs, PANEL):
        _panel_product(
            tiles, kind, last - first, x, 4 * heads * inputs, inputs, weight, column, 0, out, 4 * heads * outputs,
            outputs,
        )  # fmt: skip


@summing
def _centre(source: Any, target: Any, width: int) -> None:
    total = ZERO
    for i in range(width):
        total += source[i]
    for i in range(width):
        target[i] = source[i] - total / np.float32(width)


def layer_norm(
    first: int, last: int, part: int, thread: int, x: int, out: int, weight: int, bias: int, width: int, eps: int
) -> None:
    for row in range(first, last):
        target = floats(out + 4 * row * width)
        _centre(floats(x + 4 * row * width), target, width)
        rms_norm(target, target, floats(weight), width, eps)
        for i in range(width):
            target[i] += floats(bias)[i]


def gelu(first: int, last: int, part: int, thread: int, x: int, width: int) -> None:
    """In place. The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, within 7.5e-8."""
    values = floats(x + 4 * first * width)
    for i in range((last - first) * width):
        value = values[i]
        t = ONE / (ONE + np.float32(0.2316419) * abs(value))
        series = ZERO
        for factor in (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530):
            series = (series + np.float32(factor)) * t
        tail = series * np.float32(0.3989422804) * exp(np.float32(-0.5) * value * value)
        values[i] = value * (ONE - tail if value > 0 else tail)


def norm(first: int, last: int, part: int, thread: int, x: int, out: int, weight: int, width: int, eps: int) -> None:
    for row in range(first, last):
        rms_norm(floats(x + 4 * row * width), floats(out + 4 * row * width), floats(weight), width, eps)


def add(first: int, last: int, part: int, thread: int, x: int, delta: int, out: int, scale: int, width: int) -> None:
    for at in range(4 * first * width, 4 * last * width, 4 * width):
        one = floats(x + at)
        other = floats(delta + at)
        target = floats(out + at)
        for i in range(width):
            target[i] = one[i] + (other[i] * floats(scale)[i] if scale else other[i])


def silu_mul(first: int, last: int, part: int, thread: int, gate_up: int, out: int, width: int) -> None:
    for row in range(first, last):
        gate = floats(gate_up + 8 * row * width)
        up = floats(gate_up + (8 * row + 4) * width)
        target = floats(out + 4 * row * width)
        for i in range(width):
            target[i] = gate[i] / (ONE + exp(-gate[i])) * up[i]


def gelu_mul(first: int, last: int, part: int, thread: int, gate_up: int, out: int, width: int) -> None:
    """(1 + tanh(u)) / 2 is the sigmoid of 2u."""
    for row in range(first, last):
        gate = floats(gate_up + 8 * row * width)
        up = floats(gate_up + (8 * row + 4) * width)
        target = floats(out + 4 * row * width)
        for i in range(width):
            doubled = np.float32(1.5957691216057308) * (gate[i] + np.float32(0.044715) * gate[i] * gate[i] * gate[i])
            target[i] = gate[i] / (ONE + exp(-doubled)) * up[i]


def sigmoid_mul(first: int, last: int, part: int, thread: int, gate: int, x: int, out: int, width: int) -> None:
    for i in range(first * width, last * width):
        floats(out)[i] = floats(x)[i] / (ONE + exp(-floats(gate)[i]))


def gumbel(
    first: int, last: int, part: int, thread: int, seeds: int, out: int, pairs: int, counter: int
) -> None:  # fmt: skip
    """As `base.gumbel_noise`."""
    for row in range(first, last):
        seed = np.uint64(integers(seeds)[row])
        bits = integers(out + 8 * row * pairs)
        for i in range(pairs):
            z = seed + np.uint64(counter + i) * np.uint64(0x9E3779B97F4A7C15)
            z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
            bits[i] = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        noise = floats(out + 8 * row * pairs)
        for i in range(2 * pairs):
            uniform = (np.float32(to_bits(noise[i]) >> 9) + np.float32((1 << 22) + 0.5)) * np.float32(2**-23)
            noise[i] = -log(-log(uniform))


def pick(
    first: int, last: int, part: int, thread: int, logits: int, ids: int, weights: int, experts: int, top_k: int,
    renormalize: int,
) -> None:  # fmt: skip
    """Each row's likeliest experts and their weights, which with `renormalize` add up to one. Overwrites logits."""
    for row in range(first, last):
        scores = floats(logits + 4 * row * experts)
        top_weights = floats(weights + 4 * row * top_k)
        total = exponentiate(scores, experts, np.float32(-np.inf))[1]
        kept = ZERO
        for choice in range(top_k):
            best = 0
            for expert in range(1, experts):
                best = expert if scores[expert] > scores[best] else best
            integers(ids)[row * top_k + choice] = best
            top_weights[choice] = scores[best]
            scores[best] = -1
            kept += top_weights[choice]
        for choice in range(top_k):
            top_weights[choice] /= kept if renormalize else total


def sort(
    first: int, pairs: int, part: int, thread: int, x: int, ids: int, rows: int, runs: int, ends: int, experts: int,
    top_k: int, width: int,
) -> None:  # fmt: skip
    """Copy x's rows to `rows` in order of expert, and put in each id the place that it went to.

    `runs` [pairs, 2] gets the expert and length of the run of up to RUN rows that begins at each place.
    """
    places = integers(ids)
    cursor = integers(ends)
    run = integers(runs)
    for expert in range(experts):
        cursor[expert] = 0
    for pair in range(pairs):
        cursor[places[pair]] += 1
        run[2 * pair + 1] = 0
    begin = 0
    for expert in range(experts):
        count = cursor[expert]
        cursor[expert] = begin
        for at in range(begin, begin + count, RUN):
            run[2 * at] = expert
            run[2 * at + 1] = min(RUN, begin + count - at)
        begin += count
    for pair in range(pairs):
        expert = places[pair]
        places[pair] = cursor[expert]
        cursor[expert] = cursor[expert] + 1
        source = floats(x + 4 * (pair // top_k) * width)
        target = floats(rows + 4 * places[pair] * width)
        for i in range(width):
            target[i] = source[i]


def combine(
    first: int, last: int, part: int, thread: int, routed: int, places: int, weights: int, shared: int, gate: int,
    out: int, top_k: int, width: int,
) -> None:  # fmt: skip
    for row in range(first, last):
        target = floats(out + 4 * row * width)
        gain = ONE / (ONE + exp(-floats(gate)[row])) if shared else ZERO
        for i in range(width):
            target[i] = floats(shared)[row * width + i] * gain if shared else ZERO
        for pair in range(row * top_k, (row + 1) * top_k):
            source = floats(routed + 4 * integers(places)[pair] * width)
            factor = floats(weights)[pair]
            for i in range(width):
                target[i] += source[i] * factor


def adapt(
    first: int, last: int, part: int, thread: int, x: int, out: int, tables: int, site: int, inputs: int, outputs: int
) -> None:
    """`tables` has, for each row, the address of an `Adapter.table`, or 0."""
    for row in range(first, last):
        table = integers(tables)[row]
        if not table:
            continue
        source = floats(x + 4 * row * inputs)
        for entry in range(3 * site, 3 * site + 3):
            fields = integers(table + 40 * entry)
            down = fields[0]
            up = fields[1]
            rank = fields[2]
            columns = fields[4]
            target = floats(out + 4 * (row * outputs + fields[3]))
            for j in range(rank):
                factor = dot(source, floats(down + 4 * j * inputs), inputs)
                line = floats(up + 4 * j * columns)
                for i in range(columns):
                    target[i] += factor * line[i]


@inner
def _gate(source: Any, target: Any, width: int) -> None:
    for i in range(width):
        tanh = np.float32(2) / (ONE + exp(np.float32(-2) * source[i])) - ONE
        target[i] = tanh / (ONE + exp(-source[width + i]))


def convolve(
    first: int, last: int, part: int, thread: int, tiles: int, x: int, length: int, offset: int, channels: int,
    above: int, below: int, weight: int, bias: int, kernel: int, dilation: int, outputs: int, out: int, addend: int,
    other_addend: int, scratch: int, scratch_bytes: int, gated: int,
) -> None:  # fmt: skip
    """out[t] = bias + addends[t] + the sum over k < kernel of f(x[t + offset + k * dilation]) @ weight[k].

    x is [length, channels] and zero beyond; f multiplies by `above` or `below`, by the sign.
    With `gated`, x is twice as wide, and f is the tanh of its first half times the sigmoid of its second.
    """
    rows = last - first
    scratch = scratch + thread * scratch_bytes
    line = 4 * channels
    reach = rows + (kernel - 1) * dilation
    gain = from_bits(above)
    slope = from_bits(below)
    begin = min(reach, max(0, -first - offset))
    end = max(begin, min(reach, length - first - offset))
    if gated:
        for row in range(begin, end):
            _gate(floats(x + 2 * (first + offset + row) * line), floats(scratch + row * line), channels)
    else:
        source = floats(x + (first + offset + begin) * line)
        ready = floats(scratch + begin * line)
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
            for k in range(kernel):
                total += dot(floats(scratch + (row + k * dilation) * line), floats(weight + k * line), channels)
            floats(out + at)[row] = total
    else:
        for column in range(0, outputs, PANEL):
            call(
                tiles, FLOAT32, rows, scratch, line, kernel, dilation * line, channels, weight + column * kernel * line,
                PANEL * line, 4 * PANEL, bias + 4 * column, 0, out + at + 4 * column, 4 * outputs, outputs - column,
            )  # fmt: skip
    target = floats(out + at)
    for residual in (addend, other_addend):
        if residual:
            source = floats(residual + at)
            for i in range(rows * outputs):
                target[i] += source[i]


def run(program: int, length: int, rows: int, counters: int, thread: int) -> None:
    """Work through `length` instructions, whose counts of items are for each of `rows`. Any number of threads may call.

    `counters` [length, 2] start at zero, and count the tasks taken and done. A thread takes whichever task is next,
    so one that comes late, or loses its core between two tasks, holds up nobody.
    """
    for at in range(length):
        address = program + 8 * FIELDS * at
        taken = counters + 16 * at
        done = counters + 16 * at + 8
        fields = integers(address)
        items = fields[1] * rows
        per_task = fields[2]
        parts = fields[3]
        tasks = (items + per_task - 1) // per_task * parts
        while load_acquire(taken) < tasks:
            task = fetch_and_increment(taken)
            if task >= tasks:
                break
            first = task // parts * per_task
            call_with(fields[0], address + 32, first, min(items, first + per_task), task % parts, thread)
            fetch_and_increment(done)
        spins = 0
        while load_acquire(done) < tasks:
            spins += 1
            pause(_NAP_MICROSECONDS if spins > _SPINS else 0)


KERNELS = (
    tiles, matmul, quantized_matmul, reorder, routed_matmul, norm, add, silu_mul, rotate, attend, pick, sort,
    combine, adapt, convolve, head_matmul, layer_norm, gelu, pack_panels, attend_all, cross_attend,
    quantize_inputs, integer_matmul, gumbel, gelu_mul, sigmoid_mul, short_convolution, delta_rule,
)  # fmt: skip
