"""RoPE, and attention: over the paged cache, in an encoder, and across. `ops` says how a kernel is called."""

from typing import Any

import numpy as np

from omni.engine.kernels.cpu.intrinsics import PANEL, TILE_ROWS, call, floats, from_bits, integers
from omni.engine.kernels.cpu.maths import ZERO, exp, exponentiate, inner, rms_norm, summing
from omni.engine.kernels.cpu.tile import FLOAT32
from omni.engine.scheduling.plan import BLOCK_SIZE

QUERIES = 2 * TILE_ROWS  # that attend together
SPAN = 8 * BLOCK_SIZE  # positions scored before the running softmax is brought up to date
FRAMES = 64  # the same in cross-attention, whose keys are as wide as the model


def rotate(
    first: int, last: int, part: int, thread: int, qkv: int, cos: int, sin: int, norm: int, eps: int, heads: int,
    kv_heads: int, dim: int, columns: int, first_pair: int, pairs: int, cache: int, head_bytes: int, slots: int,
) -> None:  # fmt: skip
    """In the cache a block lies as panels: its keys [dim, BLOCK_SIZE], and its values [BLOCK_SIZE, PANEL] in turn."""
    for token in range(first, last):
        token_cos = floats(cos + 4 * (token * columns + first_pair))
        token_sin = floats(sin + 4 * (token * columns + first_pair))
        for head in range(heads + 2 * kv_heads):
            address = qkv + 4 * dim * (token * (heads + 2 * kv_heads) + head)
            values = floats(address)
            is_value = head >= heads + kv_heads
            if not is_value:
                if norm:
                    rms_norm(values, values, floats(norm + 4 * dim * head), dim, eps)
                for i in range(pairs):
                    low = values[i]
                    high = values[pairs + i]
                    values[i] = low * token_cos[i] - high * token_sin[i]
                    values[pairs + i] = high * token_cos[i] + low * token_sin[i]
            if cache and head >= heads:
                block, slot = divmod(integers(slots)[token], BLOCK_SIZE)
                stored = floats(cache + (head - heads) * head_bytes + 4 * block * BLOCK_SIZE * dim)
                for column in range(0, dim, PANEL):
                    width = min(PANEL, dim - column)
                    origin, stride = (slot * width, 1) if is_value else (slot, BLOCK_SIZE)
                    for i in range(width):
                        stored[column * BLOCK_SIZE + origin + i * stride] = values[column + i]


@inner
def _update_softmax(scores: Any, count: int, maxima: Any, totals: Any, query: int, sums: Any, dim: int) -> None:
    """Turn a query's new scores into weights, and bring what it has summed so far to their scale."""
    maximum, total = exponentiate(scores, count, maxima[query])
    rescale = exp(maxima[query] - maximum)
    maxima[query] = maximum
    totals[query] = totals[query] * rescale + total
    for i in range(dim):
        sums[i] *= rescale


@inner
def _attend_together(
    tiles: int, count: int, dim: int, scratch: int, keys: int, values: int, table: Any, lengths: Any, window: int
) -> None:
    """`count` queries of one sequence and key head, in order of length. Scratch holds them, and then the results."""
    mixed = scratch + 4 * QUERIES * dim
    scores = mixed + 4 * QUERIES * dim
    maxima = floats(scores + 4 * QUERIES * SPAN)
    totals = floats(scores + 4 * QUERIES * (SPAN + 1))
    for i in range(count * dim):
        floats(mixed)[i] = 0
    for query in range(count):
        maxima[query] = -np.inf
        totals[query] = 0
    earliest = max(0, lengths[0] - window)  # the blocks before this position's have been given back
    for begin in range(earliest - earliest % SPAN, lengths[count - 1], SPAN):
        reach = min(SPAN, lengths[count - 1] - begin)
        skipped = max(0, earliest - begin) // BLOCK_SIZE * BLOCK_SIZE
        for at in range(skipped, reach, PANEL):  # unused slots may hold anything, and their scores are never read
            block, slot = divmod(begin + at, BLOCK_SIZE)
            panel = keys + 4 * (table[block] * BLOCK_SIZE * dim + slot)
            call(
                tiles, FLOAT32, count, scratch, 4 * dim, 1, 0, dim, panel, 0, 4 * BLOCK_SIZE,
                0, 0, scores + 4 * at, 4 * SPAN, PANEL,
            )  # fmt: skip
        for query in range(count):
            query_scores = floats(scores + 4 * query * SPAN)
            visible = max(0, min(reach, lengths[query] - begin))
            hidden = max(0, min(visible, lengths[query] - window - begin))
            if hidden < visible:
                seen = floats(scores + 4 * (query * SPAN + hidden))
                _update_softmax(seen, visible - hidden, maxima, totals, query, floats(mixed + 4 * query * dim), dim)
            for i in range(skipped, hidden):
                query_scores[i] = 0
            for i in range(visible, reach):
                query_scores[i] = 0
        for at in range(skipped, reach, BLOCK_SIZE):
            block = values + 4 * table[(begin + at) // BLOCK_SIZE] * BLOCK_SIZE * dim
            filled = min(BLOCK_SIZE, reach - at)
            for column in range(0, dim, PANEL):
                sums = mixed + 4 * column
                call(
                    tiles, FLOAT32, count, scores + 4 * at, 4 * SPAN, 1, 0, filled, block + 4 * column * BLOCK_SIZE,
                    0, 4 * min(PANEL, dim - column), sums, 4 * dim, sums, 4 * dim, dim - column,
                )  # fmt: skip
    for query in range(count):
        for i in range(query * dim, (query + 1) * dim):
            floats(scratch)[i] = floats(mixed)[i] / totals[query]


def attention_scratch(dim: int) -> int:
    """Floats for each thread: the queries' lengths, the queries, their sums, scores, maxima and totals."""
    return QUERIES * (2 + 2 * dim + SPAN + 2)


def attend(
    first: int, last: int, kv_head: int, thread: int, tiles: int, qkv: int, out: int, heads: int, kv_heads: int,
    dim: int, scale_bits: int, window: int, cache: int, head_bytes: int, lengths: int, starts: int, blocks: int,
    scratch: int, scratch_bytes: int,
) -> None:  # fmt: skip
    """The heads that share a key, of neighbouring tokens of one sequence, are the rows of one matmul."""
    group = heads // kv_heads
    scale = from_bits(scale_bits)
    scratch = scratch + thread * scratch_bytes
    query_lengths = integers(scratch)
    queries = scratch + 8 * QUERIES
    keys = cache + kv_head * head_bytes
    values = cache + (kv_heads + kv_head) * head_bytes
    pair = first * group  # counts (token, head of the group)
    while pair < last * group:
        start = integers(starts)[pair // group]
        count = 0
        while count < QUERIES and pair + count < last * group and integers(starts)[(pair + count) // group] == start:
            token, head = divmod(pair + count, group)
            source = floats(qkv + 4 * dim * (token * (heads + 2 * kv_heads) + kv_head * group + head))
            for i in range(dim):
                floats(queries)[count * dim + i] = source[i] * scale
            query_lengths[count] = integers(lengths)[token]
            count += 1
        _attend_together(tiles, count, dim, queries, keys, values, integers(blocks + 8 * start), query_lengths, window)
        for query in range(count):
            token, head = divmod(pair + query, group)
            target = floats(out + 4 * dim * (token * heads + kv_head * group + head))
            for i in range(dim):
                target[i] = floats(queries)[query * dim + i]
        pair += count


def pack_panels(
    first: int, last: int, part: int, thread: int, qkv: int, keys: int, values: int, tokens: int, heads: int, dim: int
) -> None:
    """One panel of tokens, for `attend_all`.

    keys become [heads, panels of tokens, dim, PANEL], scaled; values [heads, panels of dim, tokens, PANEL].
    """
    scale = np.float32(1 / np.sqrt(dim))
    key_panels = (tokens + PANEL - 1) // PANEL
    value_panels = (dim + PANEL - 1) // PANEL
    for head in range(heads):
        panel = floats(keys + 4 * (head * key_panels * PANEL + first) * dim)
        for token in range(first, last):
            source = min(token, tokens - 1)  # the padding must be finite
            key = floats(qkv + 4 * dim * ((3 * source + 1) * heads + head))
            value = floats(qkv + 4 * dim * ((3 * source + 2) * heads + head))
            for i in range(dim):
                panel[i * PANEL + token - first] = key[i] * scale
            for index in range(value_panels):
                line = floats(values + 4 * PANEL * ((head * value_panels + index) * tokens + source))
                for i in range(PANEL):
                    line[i] = value[min(index * PANEL + i, dim - 1)]


def attend_all(
    head: int, _: int, part: int, thread: int, qkv: int, keys: int, values: int, tokens: int, heads: int, dim: int,
    bias: int, out: int, scratch: int, tiles: int,
) -> None:  # fmt: skip
    """An item is a head and a part is QUERIES tokens, so that a head's keys and values stay in the cache."""
    first = part * QUERIES
    count = min(QUERIES, tokens - first)
    padded = (tokens + PANEL - 1) // PANEL * PANEL
    scores = scratch + 4 * thread * QUERIES * (padded + 1)
    queries = qkv + 4 * dim * (3 * first * heads + head)
    for at in range(0, padded, PANEL):
        call(
            tiles, FLOAT32, count, queries, 12 * heads * dim, 1, 0, dim, keys + 4 * (head * padded + at) * dim, 0,
            4 * PANEL, bias + 4 * at, 0, scores + 4 * at, 4 * padded, PANEL,
        )  # fmt: skip
    totals = floats(scores + 4 * QUERIES * padded)
    for query in range(count):
        totals[query] = exponentiate(floats(scores + 4 * query * padded), tokens, np.float32(-np.inf))[1]
    panels = (dim + PANEL - 1) // PANEL
    for index in range(panels):
        call(
            tiles, FLOAT32, count, scores, 4 * padded, 1, 0, tokens,
            values + 4 * PANEL * (head * panels + index) * tokens, 0, 4 * PANEL, 0, 0,
            out + 4 * ((first * heads + head) * dim + index * PANEL), 4 * heads * dim, dim - index * PANEL,
        )  # fmt: skip
    for query in range(count):
        target = floats(out + 4 * ((first + query) * heads + head) * dim)
        for i in range(dim):
            target[i] /= totals[query]


@summing
def _score_pairs(
    queries: int, heads: int, states: int, count: int, width: int, bias: Any, scores: int, stride: int
) -> None:
    """Two heads against four frames at a time, so that each value that is loaded serves several sums."""
    for frame in range(0, count, 4):
        f0, f1, f2, f3 = frame, min(frame + 1, count - 1), min(frame + 2, count - 1), min(frame + 3, count - 1)
        s0, s1 = floats(states + 4 * f0 * width), floats(states + 4 * f1 * width)
        s2, s3 = floats(states + 4 * f2 * width), floats(states + 4 * f3 * width)
        for head in range(0, heads, 2):
            other = min(head + 1, heads - 1)
            p, q = floats(queries + 4 * head * width), floats(queries + 4 * other * width)
            p0 = p1 = p2 = p3 = q0 = q1 = q2 = q3 = ZERO
            for i in range(width):
                p0, p1, p2, p3 = p0 + p[i] * s0[i], p1 + p[i] * s1[i], p2 + p[i] * s2[i], p3 + p[i] * s3[i]
                q0, q1, q2, q3 = q0 + q[i] * s0[i], q1 + q[i] * s1[i], q2 + q[i] * s2[i], q3 + q[i] * s3[i]
            out = floats(scores + head * stride)
            out[f0], out[f1], out[f2], out[f3] = p0 + bias[f0], p1 + bias[f1], p2 + bias[f2], p3 + bias[f3]
            out = floats(scores + other * stride)
            out[f0], out[f1], out[f2], out[f3] = q0 + bias[f0], q1 + bias[f1], q2 + bias[f2], q3 + bias[f3]


def cross_scratch(heads: int, width: int) -> int:
    """Floats for each thread: the sums, a run's weights, the maxima and the totals."""
    return heads * (width + FRAMES + 2) + PANEL


def cross_attend(
    token: int, _: int, part: int, thread: int, queries: int, states: int, bias: int, spans: int, out: int, scores: int,
    scratch: int, scratch_bytes: int, heads: int, width: int, frames: int, tiles: int,
) -> None:  # fmt: skip
    """With a running softmax, so that the states are fetched once and serve as keys and as values."""
    sums = scratch + thread * scratch_bytes
    weights = sums + 4 * heads * width
    maxima = floats(weights + 4 * heads * FRAMES)
    totals = floats(weights + 4 * heads * (FRAMES + 1))
    start = integers(spans)[2 * token]
    length = integers(spans)[2 * token + 1] - start
    scores = scores + 4 * token * heads * frames
    for i in range(heads * width):
        floats(sums)[i] = 0
    for head in range(heads):
        maxima[head] = -np.inf
        totals[head] = 0
        for i in range(head * frames + length, (head + 1) * frames):
            floats(scores)[i] = -np.inf
    for at in range(0, length, FRAMES):
        count = min(FRAMES, length - at)
        run = states + 4 * (start + at) * width
        offsets = floats(bias + 4 * (start + at))
        _score_pairs(
            queries + 4 * token * heads * width, heads, run, count, width, offsets, scores + 4 * at, 4 * frames
        )
        for head in range(heads):
            own = floats(weights + 4 * head * FRAMES)
            for i in range(count):
                own[i] = floats(scores + 4 * (head * frames + at))[i]
            _update_softmax(own, count, maxima, totals, head, floats(sums + 4 * head * width), width)
        for column in range(0, width, PANEL):
            call(
                tiles, FLOAT32, heads, weights, 4 * FRAMES, 1, 0, count, run + 4 * column, 0, 4 * width,
                sums + 4 * column, 4 * width, sums + 4 * column, 4 * width, width - column,
            )  # fmt: skip
    for head in range(heads):
        target = floats(out + 4 * (token * heads + head) * width)
        for i in range(width):
            target[i] = floats(sums + 4 * head * width)[i] / totals[head]
