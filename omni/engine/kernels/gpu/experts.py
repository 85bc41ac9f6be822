"""A mixture of experts. A pair is one token's choice of one expert, and its number is token * top_k + choice."""

import triton
import triton.language as tl

from omni.engine.kernels.gpu.quantized import dequant


@triton.jit
def pick(
    logits, ids, top_weights,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Grid: tokens. Of equal experts the first is taken. Even NaN gives valid ids, since they become addresses."""
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, TILE)
    scores = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, float("-inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores))
    left = tl.where(experts < EXPERTS, tl.where(weights >= 0, weights, 0), -1)
    choice = tl.full([TILE], -1, tl.int32)
    for rank in tl.static_range(TOP_K):
        best = experts == tl.argmax(left, 0)
        choice = tl.where(best, rank, choice)
        left = tl.where(best, -1, left)
    total = tl.sum(tl.where(choice >= 0, weights, 0)) if RENORMALIZE else tl.sum(weights)
    tl.store(ids + token * TOP_K + choice, experts, choice >= 0)
    tl.store(top_weights + token * TOP_K + choice, weights / total, choice >= 0)


@triton.jit(do_not_specialize=["pairs"])
def sort(ids, order, ends, pairs, TILE: tl.constexpr):
    """Grid: experts. `order` gets the pairs by expert, and `ends` where each expert's run in it ends."""
    expert = tl.program_id(0)
    end = 0
    for start in range(0, pairs, TILE):
        pair = start + tl.arange(0, TILE)
        end += tl.sum((tl.load(ids + pair, pair < pairs, expert) < expert).to(tl.int32))
    for start in range(0, pairs, TILE):
        pair = start + tl.arange(0, TILE)
        matches = (tl.load(ids + pair, pair < pairs, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(matches, 0) - 1, pair, matches > 0)
        end += tl.sum(matches)
    tl.store(ends + expert, end)


@triton.jit
def routed_matmul(
    x, weight, scales, zeros, out, order, ends,
    KIND: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    EXPERTS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, PAIRS_PER_TOKEN: tl.constexpr,
    EXPERT_TILE: tl.constexpr, PAIR_TILE: tl.constexpr, INPUT_TILE: tl.constexpr, OUTPUT_TILE: tl.constexpr,
):  # fmt: skip
    """Grid: the most tiles of pairs that any routing makes x tiles of outputs. Each pair writes its own row.

    With `ends` None nothing was sorted: `order` holds the ids, and each pair is a tile.
    With `scales`, `weight` holds codes.
    """
    tile = tl.program_id(0)
    within = tl.arange(0, PAIR_TILE)
    if ends is not None:
        experts = tl.arange(0, EXPERT_TILE)
        stops = tl.load(ends + experts, experts < EXPERTS, 0)
        starts = tl.load(ends + experts - 1, (experts > 0) & (experts < EXPERTS), 0)
        tiles = tl.cdiv(stops - starts, PAIR_TILE)
        earlier = tl.cumsum(tiles, 0) - tiles
        matches = (earlier <= tile) & (tile < earlier + tiles)
        expert = tl.sum(tl.where(matches, experts, 0))
        first = tl.sum(tl.where(matches, starts + (tile - earlier) * PAIR_TILE, 0))
        stop = tl.sum(tl.where(matches, stops, 0))
        if stop == 0:  # a spare tile
            return
        live = first + within < stop
        pair = tl.load(order + first + within, live, 0).to(tl.int64)
    else:
        expert = tl.load(order + tile)
        live = within == 0
        pair = (tile + within * 0).to(tl.int64)

    outputs = tl.program_id(1) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    inputs = tl.arange(0, INPUT_TILE)
    rows = x + (pair // PAIRS_PER_TOKEN)[:, None] * INPUTS + inputs[None, :]
    columns = expert.to(tl.int64) * OUTPUTS + outputs
    real = outputs < OUTPUTS
    summed = tl.zeros([PAIR_TILE, OUTPUT_TILE], tl.float32)
    for start in range(0, INPUTS, INPUT_TILE):
        inside = start + inputs < INPUTS
        left = tl.load(rows + start, live[:, None] & inside[None, :], 0)
        if scales is None:
            right = tl.load(
                weight + columns[None, :] * INPUTS + (start + inputs)[:, None], inside[:, None] & real[None, :], 0
            )
        else:
            right = dequant(
                weight, scales, zeros, columns, real, start, KIND, INPUTS, GROUP, RUN, INPUT_TILE, OUTPUT_TILE
            )
        summed = tl.dot(left, right.to(left.dtype), summed, input_precision="ieee")
    tl.store(out + pair[:, None] * OUTPUTS + outputs[None, :], summed, live[:, None] & real[None, :])


@triton.jit
def combine(routed, top_weights, shared, gate, out, WIDTH: tl.constexpr, TOP_K: tl.constexpr, TILE: tl.constexpr):
    """Grid: tokens x tiles of columns. See `Kernels.combine`."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    summed = tl.zeros([TILE], tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        output = tl.load(routed + pair * WIDTH + columns, inside, 0).to(tl.float32)
        summed += output * tl.load(top_weights + pair).to(tl.float32)
    if shared is not None:
        gain = tl.sigmoid(tl.load(gate + token).to(tl.float32))
        summed += tl.load(shared + token * WIDTH + columns, inside, 0).to(tl.float32) * gain
    tl.store(out + token * WIDTH + columns, summed, inside)
