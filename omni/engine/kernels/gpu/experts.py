"""A mixture of experts. A pair is one row's choice of one expert, and its number is row * top_k + choice."""

import triton
import triton.language as tl

from omni.engine.kernels.gpu.quantized import widened


@triton.jit
def pick(
    logits, picks, shares,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Grid: rows. Of equal experts the first is taken. Even NaN gives valid picks, since they become addresses."""
    row = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, TILE)
    scores = tl.load(logits + row * EXPERTS + experts, experts < EXPERTS, float("-inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores))
    left = tl.where(experts < EXPERTS, tl.where(weights >= 0, weights, 0), -1)
    choice = tl.full([TILE], -1, tl.int32)
    for turn in tl.static_range(TOP_K):
        best = experts == tl.argmax(left, 0)
        choice = tl.where(best, turn, choice)
        left = tl.where(best, -1, left)
    total = tl.sum(tl.where(choice >= 0, weights, 0)) if RENORMALIZE else tl.sum(weights)
    tl.store(picks + row * TOP_K + choice, experts, choice >= 0)
    tl.store(shares + row * TOP_K + choice, weights / total, choice >= 0)


@triton.jit(do_not_specialize=["pairs"])
def sort(picks, order, ends, pairs, TILE: tl.constexpr):
    """Grid: experts. `order` gets the pairs by expert, and `ends` where each expert's run in it ends."""
    expert = tl.program_id(0)
    end = 0
    for start in range(0, pairs, TILE):
        pair = start + tl.arange(0, TILE)
        end += tl.sum((tl.load(picks + pair, pair < pairs, expert) < expert).to(tl.int32))
    for start in range(0, pairs, TILE):
        pair = start + tl.arange(0, TILE)
        own = (tl.load(picks + pair, pair < pairs, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own, 0) - 1, pair, own > 0)
        end += tl.sum(own)
    tl.store(ends + expert, end)


@triton.jit
def routed_matmul(
    x, weight, scales, zeros, out, order, ends,
    KIND: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    EXPERTS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    EXPERT_TILE: tl.constexpr, PAIR_TILE: tl.constexpr, INPUT_TILE: tl.constexpr, OUTPUT_TILE: tl.constexpr,
):  # fmt: skip
    """Grid: the most tiles of pairs that any routing makes x tiles of outputs. Each pair writes its own row.

    With `ends` None nothing was sorted: `order` holds the picks, and each pair is a tile.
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
        own = (earlier <= tile) & (tile < earlier + tiles)
        expert = tl.sum(tl.where(own, experts, 0))
        first = tl.sum(tl.where(own, starts + (tile - earlier) * PAIR_TILE, 0))
        stop = tl.sum(tl.where(own, stops, 0))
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
    rows = x + (pair // PAIRS_PER_ROW)[:, None] * INPUTS + inputs[None, :]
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
            right = widened(
                weight, scales, zeros, columns, real, start, KIND, INPUTS, GROUP, RUN, INPUT_TILE, OUTPUT_TILE
            )
        summed = tl.dot(left, right.to(left.dtype), summed, input_precision="ieee")
    tl.store(out + pair[:, None] * OUTPUTS + outputs[None, :], summed, live[:, None] & real[None, :])


@triton.jit
def combine(made, shares, shared, gate, out, WIDTH: tl.constexpr, TOP_K: tl.constexpr, TILE: tl.constexpr):
    """Grid: rows x tiles of columns. See `Kernels.combine`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    summed = tl.zeros([TILE], tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = row * TOP_K + choice
        summed += tl.load(made + pair * WIDTH + columns, inside, 0).to(tl.float32) * tl.load(shares + pair).to(
            tl.float32
        )
    if shared is not None:
        opening = tl.sigmoid(tl.load(gate + row).to(tl.float32))
        summed += tl.load(shared + row * WIDTH + columns, inside, 0).to(tl.float32) * opening
    tl.store(out + row * WIDTH + columns, summed, inside)
