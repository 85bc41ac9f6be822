"""Attention over the paged cache. The query heads of one KV head form a tile, so its keys are read once."""

import triton
import triton.language as tl

from omni.engine.scheduling import plan

BLOCK = tl.constexpr(plan.BLOCK_SIZE)
NOTHING = tl.constexpr(-1e30)  # the greatest score before any key; -inf would give NaN when subtracted from itself


@triton.jit(do_not_specialize=["head_slots", "table_width"])
def attend(
    qkv, cache, lengths, batch_slots, tables, runs, out, tops, totals, head_slots, table_width, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, DIM_TILE: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    """Grid: runs of tokens x KV heads x splits of the context.

    `runs` [runs, 2] holds the first and the count of one sequence's tokens; with None each token is a run. With `tops`,
    `out` [tokens, heads, splits, dim] gets sums that `merge` has yet to divide. A token of length 0 is padding.
    """
    kv_head = tl.program_id(1).to(tl.int64)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    if runs is not None:
        first = tl.load(runs + 2 * tl.program_id(0))
        count = tl.load(runs + 2 * tl.program_id(0) + 1)
    else:
        first = tl.program_id(0).to(tl.int64)
        count = 1
    GROUP: tl.constexpr = HEADS // KV_HEADS
    queries = tl.arange(0, QUERIES)
    columns = tl.arange(0, DIM_TILE)[None, :]
    live = queries < count * GROUP
    token = first + queries // GROUP
    head = kv_head * GROUP + queries % GROUP
    wanted = live[:, None] & (columns < DIM)
    query = tl.load(qkv + (token * (HEADS + 2 * KV_HEADS) + head)[:, None] * DIM + columns, wanted, 0)
    visible = tl.load(lengths + token, live, 0).to(tl.int32)
    length = tl.load(lengths + first + count - 1).to(tl.int32)
    table = tables + tl.load(batch_slots + first) * table_width

    top = tl.full([QUERIES], NOTHING, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    summed = tl.zeros([QUERIES, DIM_TILE], tl.float32)
    earliest = tl.maximum(length - count + 1 - WINDOW, 0).to(tl.int32) if WINDOW else 0
    per_split = tl.cdiv(tl.cdiv(length - earliest, KEYS), splits) * KEYS
    for start in range(earliest + split * per_split, tl.minimum(length, earliest + (split + 1) * per_split), KEYS):
        places = start + tl.arange(0, KEYS)
        slots = tl.load(table + places // BLOCK, places < length, 0).to(tl.int64) * BLOCK + places % BLOCK
        at = cache + (kv_head * head_slots + slots)[:, None] * DIM + columns
        filled = (places < length)[:, None] & (columns < DIM)  # the other slots may hold NaN
        scores = tl.dot(query, tl.trans(tl.load(at, filled, 0)), input_precision="ieee") * scale
        scores = tl.where(places[None, :] < visible[:, None], scores, float("-inf"))
        if WINDOW:
            scores = tl.where(places[None, :] >= visible[:, None] - WINDOW, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        rescale = tl.exp(top - higher)
        values = tl.load(at + head_slots.to(tl.int64) * KV_HEADS * DIM, filled, 0)
        summed = tl.dot(weights.to(values.dtype), values, summed * rescale[:, None], input_precision="ieee")
        top = higher
        total = total * rescale + tl.sum(weights, 1)

    place = (token * HEADS + head) * splits + split
    if tops is not None:
        tl.store(tops + place, top, live)
        tl.store(totals + place, total, live)
    else:
        summed = summed / tl.maximum(total, 1e-30)[:, None]
    tl.store(out + place[:, None] * DIM + columns, summed, wanted)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts, tops, totals, out, splits,
    HEADS: tl.constexpr, DIM: tl.constexpr, SPLIT_TILE: tl.constexpr, DIM_TILE: tl.constexpr,
):  # fmt: skip
    """Grid: tokens x heads. One softmax over all splits, summed in a fixed order."""
    place = tl.program_id(0).to(tl.int64) * HEADS + tl.program_id(1)
    split = tl.arange(0, SPLIT_TILE)
    columns = tl.arange(0, DIM_TILE)
    at = place * splits + split
    used = split < splits
    top = tl.load(tops + at, used, NOTHING)
    weights = tl.exp(top - tl.max(top))
    total = tl.sum(weights * tl.load(totals + at, used, 0))
    summed = tl.load(parts + at[:, None] * DIM + columns[None, :], used[:, None] & (columns < DIM)[None, :], 0)
    tl.store(
        out + place * DIM + columns, tl.sum(summed * weights[:, None], 0) / tl.maximum(total, 1e-30), columns < DIM
    )
