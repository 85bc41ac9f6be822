"""Matmuls with quantized weights, which are dequantized tile by tile in registers. See `Quantized` for their layout."""

import triton
import triton.language as tl

INT4, INT8, FP8 = (tl.constexpr(kind) for kind in range(3))


@triton.jit
def dequant(
    codes, scales, zeros, outputs, live, start,
    KIND: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    INPUT_TILE: tl.constexpr, OUTPUT_TILE: tl.constexpr,
):  # fmt: skip
    """float32 [INPUT_TILE, OUTPUT_TILE] from input `start` on. RUN divides both GROUP and INPUT_TILE."""
    if KIND == INT4:
        at = start // 2 + tl.arange(0, INPUT_TILE // 2)[None, :]
        pairs = tl.load(codes + outputs[:, None] * (INPUTS // 2) + at, live[:, None] & (at < INPUTS // 2), 0)
        values = tl.reshape(tl.join(pairs & 15, pairs >> 4), [OUTPUT_TILE, INPUT_TILE]).to(tl.float32)
    else:
        at = start + tl.arange(0, INPUT_TILE)[None, :]
        bits = tl.load(codes + outputs[:, None] * INPUTS + at, live[:, None] & (at < INPUTS), 0)
        if KIND == FP8:  # moved into a float16, which is then 256 times too small; cards before sm_89 have no float8
            wide = bits.to(tl.uint16)
            half = ((wide & 127) << 7) | ((wide & 128) << 8)
            values = half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
        else:
            values = bits.to(tl.float32)
    firsts = start + RUN * tl.arange(0, INPUT_TILE // RUN)[None, :]
    groups = outputs[:, None] * (INPUTS // GROUP) + firsts // GROUP
    inside = live[:, None] & (firsts < INPUTS)
    runs = tl.reshape(values, [OUTPUT_TILE, INPUT_TILE // RUN, RUN])
    if zeros is not None:
        runs -= tl.load(zeros + groups, inside, 0).to(tl.float32)[:, :, None]
    elif KIND != FP8:
        runs -= 8 if KIND == INT4 else 128
    runs *= tl.load(scales + groups, inside, 0).to(tl.float32)[:, :, None]
    return tl.trans(tl.reshape(runs, [OUTPUT_TILE, INPUT_TILE]))


@triton.jit(do_not_specialize=["rows"])
def matmul(
    x, codes, scales, zeros, bias, out, rows,
    KIND: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    SPAN: tl.constexpr, ROW_TILE: tl.constexpr, INPUT_TILE: tl.constexpr, OUTPUT_TILE: tl.constexpr,
):  # fmt: skip
    """Grid: tiles of rows x tiles of outputs x spans of inputs. `out` is [spans, rows, outputs], yet to be summed."""
    row = (tl.program_id(0) * ROW_TILE + tl.arange(0, ROW_TILE)).to(tl.int64)
    outputs = (tl.program_id(1) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)).to(tl.int64)
    span = tl.program_id(2)
    live = outputs < OUTPUTS
    summed = tl.zeros([ROW_TILE, OUTPUT_TILE], tl.float32)
    for offset in range(0, SPAN, INPUT_TILE):
        start = span * SPAN + offset
        inputs = start + tl.arange(0, INPUT_TILE)[None, :]
        left = tl.load(x + row[:, None] * INPUTS + inputs, (row < rows)[:, None] & (inputs < INPUTS), 0)
        right = dequant(codes, scales, zeros, outputs, live, start, KIND, INPUTS, GROUP, RUN, INPUT_TILE, OUTPUT_TILE)
        summed = tl.dot(left, right.to(left.dtype), summed, input_precision="ieee")
    if bias is not None:
        summed += tl.load(bias + outputs, live & (span == 0), 0).to(tl.float32)[None, :]
    places = (span * rows + row)[:, None] * OUTPUTS + outputs[None, :]
    tl.store(out + places, summed, (row < rows)[:, None] & live[None, :])
