"""RoPE and attention over the paged cache. `ops` says how a kernel is called."""

from typing import Any

import numpy as np

from omni.engine.kernels.cpu.intrinsics import PANEL, TILE_ROWS, call, floats, integers
from omni.engine.kernels.cpu.maths import exp, exponentiate, inner, rms_norm
from omni.engine.kernels.cpu.tile import FLOAT32
from omni.engine.scheduling.plan import BLOCK_SIZE

QUERIES = 2 * TILE_ROWS  # that attend together
SPAN = 8 * BLOCK_SIZE  # positions scored before the running softmax is brought up to date


def rotate(
    first: int, last: int, part: int, thread: int, qkv: int, cos: int, sin: int, norm: int, eps: int, heads: int,
    kv_heads: int, dim: int, cache: int, head_bytes: int, slots: int,
) -> None:  # fmt: skip
    """In the cache a block's keys lie transposed, [dim, BLOCK_SIZE], so that they serve as a panel."""
    half = dim // 2
    for token in range(first, last):
        token_cos = floats(cos + 4 * token * half)
        token_sin = floats(sin + 4 * token * half)
        for head in range(heads + 2 * kv_heads):
            address = qkv + 4 * dim * (token * (heads + 2 * kv_heads) + head)
            values = floats(address)
            is_value = head >= heads + kv_heads
            if not is_value:
                if norm:
                    rms_norm(values, values, floats(norm + 4 * dim * head), dim, eps)
                for i in range(half):
                    low = values[i]
                    high = values[half + i]
                    values[i] = low * token_cos[i] - high * token_sin[i]
                    values[half + i] = high * token_cos[i] + low * token_sin[i]
            if cache and head >= heads:
                block, slot = divmod(integers(slots)[token], BLOCK_SIZE)
                stored = floats(cache + (head - heads) * head_bytes + 4 * block * BLOCK_SIZE * dim)
                origin, stride = (slot * dim, 1) if is_value else (slot, BLOCK_SIZE)
                for i in range(dim):
                    stored[origin + i * stride] = values[i]


@inner
def _attend_together(
    tiles: int, count: int, dim: int, scratch: int, keys: int, values: int, table: Any, lengths: Any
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
            query_scores = floats(scores + 4 * query * SPAN)
            visible = max(0, min(reach, lengths[query] - begin))
            maximum, total = exponentiate(query_scores, visible, maxima[query])
            for i in range(visible, reach):
                query_scores[i] = 0
            rescale = exp(maxima[query] - maximum)
            maxima[query] = maximum
            totals[query] = totals[query] * rescale + total
            for i in range(query * dim, (query + 1) * dim):
                floats(mixed)[i] *= rescale
        for at in range(0, reach, BLOCK_SIZE):
            block = values + 4 * table[(begin + at) // BLOCK_SIZE] * BLOCK_SIZE * dim
            filled = min(BLOCK_SIZE, reach - at)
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
    """The heads that share a key, of neighbouring tokens of one sequence, are the rows of one matmul."""
    group = heads // kv_heads
    scale = np.float32(1 / np.sqrt(dim))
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
        _attend_together(tiles, count, dim, queries, keys, values, integers(blocks + 8 * start), query_lengths)
        for query in range(count):
            token, head = divmod(pair + query, group)
            target = floats(out + 4 * dim * (token * heads + kv_head * group + head))
            for i in range(dim):
                target[i] = floats(queries)[query * dim + i]
        pair += count
