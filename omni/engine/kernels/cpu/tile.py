"""A tile of a matmul, held in vector registers and written in LLVM's IR."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from omni.engine.kernels.cpu.intrinsics import (
    BYTES,
    HAS_TABLES,
    HAS_VNNI,
    I8,
    I16,
    I32,
    I64,
    INTEGER_ROWS,
    LANES,
    MULTIPLIES_BYTES,
    PANEL,
    READS_ONE_STREAM,
    TILE_ROWS,
    VECTOR,
    WIDENS_FLOAT16,
    WORDS,
    call_named,
    lowered,
)
from omni.models.quantization import QUANTIZE_GROUP

FLOAT32, FLOAT16, BFLOAT16, INT4, INT4_ZEROS, INT8, INT8_ZEROS, FP8 = range(8)
_AHEAD = 4096 if READS_ONE_STREAM else 512  # bytes of weights to prefetch
_AHEAD_QUANTIZED = 4096  # these are always read as one stream
# A group of quantized activations: its int8 codes, their float32 scale, and the int32 that its products start from.
INPUT_BYTES = QUANTIZE_GROUP + 8
SIGNED_INT8 = not HAS_VNNI  # pmaddubsw would saturate on unsigned weights of 8 bits

_CODES = ir.VectorType(I8, 4 * LANES)
_PAIRS = ir.VectorType(I16, 2 * LANES)

Sums = dict[tuple[int, int], Any]  # by row and half of the panel: where a vector is


def block_bytes(kind: int, group: int) -> int:
    """A quantized panel has a block for each group: float32 scales, a byte for each zero point if it has any, and a
    line of codes for each input. A byte of int4 holds two columns that lie LANES apart.
    """
    zeros = PANEL if kind in (INT4_ZEROS, INT8_ZEROS) else 0
    return 4 * PANEL + zeros + group * (LANES if kind <= INT4_ZEROS else PANEL)


def integer_block_bytes(kind: int) -> int:
    """For `integer_tile` a block has float16 scales, and then for every four inputs the four codes of each column.

    A byte of int4 holds two columns that lie LANES apart.
    """
    return 2 * PANEL + QUANTIZE_GROUP * (LANES if kind == INT4 else PANEL)


@lowered(types.void)
def tile(b: Any, kind: Any, rows: Any, *operands: Any) -> None:
    """out[:rows, :columns] = start + x @ panel, for up to TILE_ROWS rows and PANEL columns; see `_tile`."""
    kinds = (FLOAT32, BFLOAT16, FLOAT16) if WIDENS_FLOAT16 else (FLOAT32, BFLOAT16)
    _switch(b, kinds, kind, rows, _tile, operands)


@lowered(types.void)
def quantized_tile(b: Any, kind: Any, rows: Any, *operands: Any) -> None:
    _switch(b, range(INT4, FP8 + 1), kind, rows, _quantized_tile, operands)


@lowered(types.void)
def integer_tile(b: Any, kind: Any, rows: Any, *operands: Any) -> None:
    """For up to INTEGER_ROWS rows of quantized activations."""
    _switch(b, (INT4, INT8) if MULTIPLIES_BYTES else (), kind, rows, _integer_tile, operands, INTEGER_ROWS)


@lowered(types.void)
def quantize_group(b: Any, source: Any, target: Any, middle: Any) -> None:
    """Write a group of float32 activations as INPUT_BYTES, for weights whose codes are `middle` too high."""
    group = ir.VectorType(ir.FloatType(), QUANTIZE_GROUP)
    integers = ir.VectorType(I32, QUANTIZE_GROUP)
    values = b.load(b.inttoptr(source, group.as_pointer()), align=4)
    sizes = b.and_(b.bitcast(values, integers), integers([0x7FFFFFFF] * QUANTIZE_GROUP))  # so that a NaN is largest
    largest = b.bitcast(call_named(b, f"llvm.vector.reduce.smax.v{QUANTIZE_GROUP}i32", I32, sizes), ir.FloatType())
    scale = b.fadd(b.fmul(largest, ir.FloatType()(1 / 127)), ir.FloatType()(2.0**-100))
    nearest = call_named(b, f"llvm.rint.v{QUANTIZE_GROUP}f32", group, b.fdiv(values, _splat(b, scale, group)))
    codes = b.fptosi(nearest, integers)
    total = call_named(b, f"llvm.vector.reduce.add.v{QUANTIZE_GROUP}i32", I32, codes)
    fields = [b.trunc(codes, ir.VectorType(I8, QUANTIZE_GROUP)), scale, b.mul(total, b.neg(b.trunc(middle, I32)))]
    for offset, value in zip((0, QUANTIZE_GROUP, QUANTIZE_GROUP + 4), fields, strict=True):
        b.store(value, b.inttoptr(b.add(target, I64(offset)), value.type.as_pointer()), align=4)


def _switch(
    b: Any, kinds: Sequence[int], kind: Any, rows: Any, emit: Callable[..., None], operands: Any, most: int = TILE_ROWS
) -> None:
    """Emit one specialized body for each kind and number of rows, and jump to the one that is asked for."""
    end = b.append_basic_block()
    switch = b.switch(b.add(b.mul(kind, I64(TILE_ROWS)), rows), end)
    for case in kinds:
        for count in range(1, most + 1):
            block = b.append_basic_block()
            switch.add_case(case * TILE_ROWS + count, block)
            b.position_at_end(block)
            emit(b, case, count, *operands)
            b.branch(end)
    b.position_at_end(end)


def _tile(
    b: Any, kind: int, rows: int, x: Any, x_stride: Any, runs: Any, run_stride: Any, depth: Any, panel: Any,
    panel_run_stride: Any, panel_stride: Any, start: Any, start_stride: Any, out: Any, out_stride: Any, columns: Any,
) -> None:  # fmt: skip
    """Addresses and strides are in bytes. `start` may be null, for zeros.

    A row of x is `runs` stretches of `depth` floats, `run_stride` apart, and the panel has a line for each float.
    The panel and `start` are read PANEL columns wide whatever `columns` is, so that memory must exist.
    Each sum runs over x in order, whatever `rows` is. That is why a row's result does not depend on its batch.
    """
    x = b.inttoptr(x, BYTES)
    panel = b.inttoptr(panel, BYTES)
    sums = _started(b, rows, start, start_stride)
    with cgutils.for_range(b, runs) as run, cgutils.for_range(b, depth) as step:
        line = b.gep(panel, [b.add(b.mul(run.index, panel_run_stride), b.mul(step.index, panel_stride))])
        for offset in range(0, PANEL * (4 if kind == FLOAT32 else 2), 64):
            _prefetch(b, line, _AHEAD + offset)
        column = b.gep(x, [b.add(b.mul(run.index, run_stride), b.mul(step.index, I64(4)))])
        _accumulate(b, sums, column, x_stride, _widen(b, kind, line))
    _store(b, sums, out, out_stride, columns)


def _quantized_tile(
    b: Any, kind: int, rows: int, x: Any, inputs: Any, group: Any, panel: Any, start: Any, out: Any, out_stride: Any,
    columns: Any,
) -> None:  # fmt: skip
    """Each group is summed with its codes as they are and then scaled, in the same order whatever `rows` is.

    `group` is a multiple of 4, and x's rows are `inputs` long.
    """
    x = b.inttoptr(x, BYTES)
    panel = b.inttoptr(panel, BYTES)
    x_stride = b.mul(inputs, I64(4))
    header = block_bytes(kind, 0)
    line = block_bytes(kind, 1) - block_bytes(kind, 0)
    sums = _started(b, rows, start, I64(0))
    with cgutils.for_range(b, b.udiv(inputs, group)) as groups:
        block = b.gep(panel, [b.mul(groups.index, b.add(I64(header), b.mul(group, I64(line))))])
        for offset in range(0, header, 64):
            _prefetch(b, block, _AHEAD_QUANTIZED + offset)
        zeros = [_bytes(b, block, 4 * PANEL + LANES * half) for half in range(2) if header > 4 * PANEL]
        parts = _zeroed(b, rows)
        first = b.gep(x, [b.mul(b.mul(groups.index, group), I64(4))])
        with cgutils.for_range(b, b.udiv(group, I64(4))) as four:
            lines = b.gep(block, [b.add(I64(header), b.mul(four.index, I64(4 * line)))])
            for offset in range(0, 4 * line, 64):
                _prefetch(b, lines, _AHEAD_QUANTIZED + offset)
            for step in range(4):
                column = b.gep(first, [b.add(b.mul(four.index, I64(16)), I64(4 * step))])
                _accumulate(b, parts, column, x_stride, _decode(b, kind, b.gep(lines, [I64(step * line)]), zeros))
        for (row, half), total in sums.items():
            scales = b.load(_cell(b, block, I64(0), 0, half), align=4)
            b.store(_multiply_add(b, b.load(parts[row, half]), scales, b.load(total)), total)
    _store(b, sums, out, out_stride, columns)


def _integer_tile(
    b: Any, kind: int, rows: int, x: Any, groups: Any, panel: Any, start: Any, out: Any, out_stride: Any, columns: Any
) -> None:
    """A group's products are summed exactly, in integers, and then scaled."""
    x = b.inttoptr(x, BYTES)
    panel = b.inttoptr(panel, BYTES)
    sums = _started(b, rows, start, I64(0))
    with cgutils.for_range(b, groups) as group:
        block = b.gep(panel, [b.mul(group.index, I64(integer_block_bytes(kind)))])
        for offset in range(0, integer_block_bytes(kind), 64):
            _prefetch(b, block, _AHEAD_QUANTIZED + offset)
        places = (b.add(group.index, b.mul(groups, I64(row))) for row in range(rows))
        inputs = [b.gep(x, [b.mul(place, I64(INPUT_BYTES))]) for place in places]
        products = _products(b, kind, b.gep(block, [I64(2 * PANEL)]), inputs)
        weight_scales = _widen(b, FLOAT16, block)
        for (row, half), total in sums.items():
            input_scale = _splat(b, _load(b, inputs[row], QUANTIZE_GROUP, ir.FloatType()), VECTOR)
            scale = b.fmul(weight_scales[half], input_scale)
            b.store(_multiply_add(b, b.sitofp(products[row, half], VECTOR), scale, b.load(total)), total)
    _store(b, sums, out, out_stride, columns)


def _products(b: Any, kind: int, codes: Any, inputs: list[Any]) -> dict[tuple[int, int], Any]:
    """By row and half of the panel, the int32 sums of one group."""
    starts = [_splat(b, _load(b, row, QUANTIZE_GROUP + 4, I32), WORDS) for row in inputs]
    in_pairs = kind == INT4 and not HAS_VNNI  # 16 products of a nibble and a byte fit in 16 bits
    sums = {(row, half): _PAIRS(None) if in_pairs else starts[row] for row in range(len(inputs)) for half in range(2)}
    for step in range(QUANTIZE_GROUP // 4):
        if kind == INT4:
            both = _load(b, codes, 4 * LANES * step, WORDS)
            weights = [b.and_(each, _all(0x0F0F0F0F)) for each in (both, b.lshr(both, _all(4)))]
        else:
            weights = [_load(b, codes, 4 * LANES * (2 * step + half), WORDS) for half in range(2)]
        for (row, half), total in sums.items():
            four = _splat(b, _load(b, inputs[row], 4 * step, I32), WORDS)
            if HAS_VNNI:
                total = call_named(b, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, total, weights[half], four)
            elif in_pairs:
                total = b.add(total, _pair_products(b, weights[half], four))
            else:
                total = b.add(total, _add_pairs(b, _pair_products(b, *_sign_moved(b, weights[half], four))))
            sums[row, half] = total
    if in_pairs:
        return {(row, half): b.add(starts[row], _add_pairs(b, pairs)) for (row, half), pairs in sums.items()}
    return sums


def _pair_products(b: Any, unsigned: Any, signed: Any) -> Any:
    name = "llvm.x86.avx2.pmadd.ub.sw" if LANES == 8 else "llvm.x86.avx512.pmaddubs.w.512"
    return call_named(b, name, _PAIRS, b.bitcast(unsigned, _CODES), b.bitcast(signed, _CODES))


def _add_pairs(b: Any, pairs: Any) -> Any:
    name = "llvm.x86.avx2.pmadd.wd" if LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"
    return call_named(b, name, WORDS, pairs, _PAIRS([1] * 2 * LANES))


def _sign_moved(b: Any, weights: Any, inputs: Any) -> list[Any]:
    """Both, negated where the weight is negative."""
    weights = b.bitcast(weights, _CODES)
    both = [weights, b.bitcast(inputs, _CODES)]
    if LANES == 8:
        return [call_named(b, "llvm.x86.avx2.psign.b", _CODES, each, weights) for each in both]
    return [b.select(b.icmp_signed("<", weights, _CODES(None)), b.neg(each), each) for each in both]


def _widen(b: Any, kind: int, line: Any) -> list[Any]:
    """One row of a panel as two vectors of float32."""
    if kind == BFLOAT16:  # each word holds two columns that lie LANES apart, so a shift and a mask part them
        pairs = b.load(b.bitcast(line, WORDS.as_pointer()), align=4)
        return [b.bitcast(half, VECTOR) for half in (b.shl(pairs, _all(16)), b.and_(pairs, _all(-65536)))]
    stored = VECTOR if kind == FLOAT32 else ir.VectorType(ir.HalfType(), LANES)
    halves = [b.load(b.gep(b.bitcast(line, stored.as_pointer()), [I64(half)]), align=2) for half in range(2)]
    return halves if kind == FLOAT32 else [b.fpext(half, VECTOR) for half in halves]


def _decode(b: Any, kind: int, line: Any, zeros: list[Any]) -> list[Any]:
    """A line of codes less their zero points. Those of INT8 are stored signed."""
    if kind == FP8:
        return [_float8(b, _bytes(b, line, LANES * half)) for half in range(2)]
    if kind >= INT8:
        codes = [_bytes(b, line, LANES * half, signed=kind == INT8) for half in range(2)]
    else:
        pairs = _bytes(b, line, 0)
        codes = [pairs, b.lshr(pairs, _all(4))]
        if HAS_TABLES and not zeros:  # it reads the lowest four bits of each index
            table = VECTOR([float(code - 8) for code in range(16)])
            return [call_named(b, "llvm.x86.avx512.permvar.sf.512", VECTOR, table, code) for code in codes]
        codes[0] = b.and_(pairs, _all(15))
        zeros = zeros or [_all(8)] * 2
    return [b.sitofp(b.sub(code, zeros[half]) if zeros else code, VECTOR) for half, code in enumerate(codes)]


def _float8(b: Any, bits: Any) -> Any:
    """With no subnormal float32 on the way, which would be a hundred times slower."""
    size = b.and_(bits, _all(127))
    normal = b.add(b.shl(size, _all(20)), _all(120 << 23))
    small = b.bitcast(b.fmul(b.sitofp(size, VECTOR), VECTOR([2.0**-9] * LANES)), WORDS)
    sign = b.shl(b.and_(bits, _all(128)), _all(24))
    return b.bitcast(b.or_(b.select(b.icmp_signed("<", size, _all(8)), small, normal), sign), VECTOR)


def _all(value: int) -> Any:
    return WORDS([value] * LANES)


def _splat(b: Any, value: Any, vector: Any) -> Any:
    one = b.insert_element(vector(ir.Undefined), value, I32(0))
    return b.shuffle_vector(one, one, ir.VectorType(I32, vector.count)(None))


def _load(b: Any, base: Any, offset: int, kind: Any) -> Any:
    return b.load(b.bitcast(b.gep(base, [I64(offset)]), kind.as_pointer()), align=1)


def _bytes(b: Any, base: Any, offset: int, signed: bool = False) -> Any:
    return (b.sext if signed else b.zext)(_load(b, base, offset, ir.VectorType(I8, LANES)), WORDS)


def _cell(b: Any, base: Any, stride: Any, row: int, half: int) -> Any:
    return b.bitcast(b.gep(base, [b.add(b.mul(stride, I64(row)), I64(4 * LANES * half))]), VECTOR.as_pointer())


def _prefetch(b: Any, base: Any, offset: int) -> None:
    call_named(b, "llvm.prefetch.p0", ir.VoidType(), b.gep(base, [I64(offset)]), I32(0), I32(3), I32(1))


def _multiply_add(b: Any, *operands: Any) -> Any:
    return call_named(b, f"llvm.fmuladd.v{LANES}f32", VECTOR, *operands)


def _zeroed(b: Any, rows: int) -> Sums:
    sums = {(row, half): cgutils.alloca_once(b, VECTOR) for row in range(rows) for half in range(2)}
    for total in sums.values():
        b.store(VECTOR([0.0] * LANES), total)
    return sums


def _started(b: Any, rows: int, start: Any, stride: Any) -> Sums:
    sums = _zeroed(b, rows)
    start = b.inttoptr(start, BYTES)
    with b.if_then(cgutils.is_not_null(b, start)):
        for place, total in sums.items():
            b.store(b.load(_cell(b, start, stride, *place), align=4), total)
    return sums


def _accumulate(b: Any, sums: Sums, column: Any, stride: Any, weights: list[Any]) -> None:
    for row in range(len(sums) // 2):
        value = _splat(b, _load(b, b.gep(column, [b.mul(stride, I64(row))]), 0, ir.FloatType()), VECTOR)
        for half, weight in enumerate(weights):
            b.store(_multiply_add(b, value, weight, b.load(sums[row, half])), sums[row, half])


def _store(b: Any, sums: Sums, out: Any, stride: Any, columns: Any) -> None:
    out = b.inttoptr(out, BYTES)
    with b.if_else(b.icmp_signed(">=", columns, I64(PANEL)), likely=True) as (whole, partial):
        with whole:
            for place, total in sums.items():
                b.store(b.load(total), _cell(b, out, stride, *place), align=4)
        with partial:
            spill = b.bitcast(cgutils.alloca_once(b, VECTOR, len(sums)), BYTES)
            for place, total in sums.items():
                b.store(b.load(total), _cell(b, spill, I64(4 * PANEL), *place))
            with cgutils.for_range(b, I64(len(sums) // 2)) as row:
                source = b.gep(spill, [b.mul(row.index, I64(4 * PANEL))])
                cgutils.raw_memcpy(b, b.gep(out, [b.mul(row.index, stride)]), source, columns, 4)
