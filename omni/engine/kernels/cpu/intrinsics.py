"""What numba cannot say in Python: pointers, atomics, and a matrix tile held in vector registers."""

import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
_ARM = platform.machine().lower() in ("aarch64", "arm64")
_X86 = platform.machine().lower() in ("x86_64", "amd64")


def _tiling() -> tuple[int, int]:
    """(floats in a vector, rows in a tile): two vectors of sums for each row, and the weights, fill the registers."""
    if "+avx512f" in _FEATURES:
        return 16, 12
    if "+avx2" in _FEATURES or _ARM:  # 16 registers of 8 floats, or NEON's 32 of 4 taken in pairs
        return 8, 6
    return 4, 4


LANES, TILE_ROWS = _tiling()
PANEL = 2 * LANES  # columns in a tile
WIDENS_FLOAT16 = _ARM or "+f16c" in _FEATURES  # elsewhere LLVM would call a library that may be missing
FLOAT32, FLOAT16, BFLOAT16 = range(3)
ARGUMENTS = 18  # at most, in an instruction
_AHEAD = 512  # bytes of weights to prefetch

_I32, _I64, _BYTES = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
_VECTOR, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_I32, LANES)


def _intrinsic(returns: Any, *takes: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *arguments)` callable from compiled code. By default it takes integers."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            kinds = takes or [types.int64] * len(signature.args[0])
            given = zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], kinds, strict=True)
            result = emit(builder, *(context.cast(builder, *each) for each in given))
            return context.get_dummy_value() if returns is types.void else result

        def typed(_: Any, *arguments: Any) -> Any:
            return returns(types.StarArgTuple.from_types(arguments)), generate

        return intrinsic(typed)

    return define


def _call(b: Any, name: str, returns: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(returns, [each.type for each in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), arguments)


@_intrinsic(types.CPointer(types.float32))
def floats(b: Any, address: Any) -> Any:
    return b.inttoptr(address, ir.FloatType().as_pointer())


@_intrinsic(types.CPointer(types.int64))
def integers(b: Any, address: Any) -> Any:
    return b.inttoptr(address, _I64.as_pointer())


@_intrinsic(types.void)
def call(b: Any, function: Any, *arguments: Any) -> None:
    """Call by address. By name, numba would optimise the callee again inside each caller, for minutes in all."""
    b.call(b.inttoptr(function, ir.FunctionType(ir.VoidType(), [_I64] * len(arguments)).as_pointer()), arguments)


@_intrinsic(types.void)
def call_with(b: Any, function: Any, fields: Any, *first: Any) -> None:
    """`call` with `first` and then ARGUMENTS integers from `fields`. A C function ignores any that it lacks."""
    more = b.load(b.inttoptr(fields, ir.ArrayType(_I64, ARGUMENTS).as_pointer()))
    arguments = [*first, *cgutils.unpack_tuple(b, more)]
    b.call(b.inttoptr(function, ir.FunctionType(ir.VoidType(), [_I64] * len(arguments)).as_pointer()), arguments)


@_intrinsic(types.float32, types.int32)
def from_bits(b: Any, bits: Any) -> Any:
    return b.bitcast(bits, ir.FloatType())


@_intrinsic(types.int64)
def fetch_and_increment(b: Any, address: Any) -> Any:
    return b.atomic_rmw("add", b.inttoptr(address, _I64.as_pointer()), _I64(1), "acq_rel")


@_intrinsic(types.int64)
def load_acquire(b: Any, address: Any) -> Any:
    return b.load_atomic(b.inttoptr(address, _I64.as_pointer()), "acquire", 8)


@_intrinsic(types.void, types.int32)
def pause(b: Any, microseconds: Any) -> None:
    """With 0, the processor's hint that this is a spin."""
    with b.if_else(b.icmp_signed(">", microseconds, _I32(0))) as (sleep, spin):
        with sleep:
            _call(b, "usleep", _I32, microseconds)
        with spin:
            if _X86:
                _call(b, "llvm.x86.sse2.pause", ir.VoidType())
            elif _ARM:
                _call(b, "llvm.aarch64.isb", ir.VoidType(), _I32(15))


@_intrinsic(types.void)
def tile(b: Any, kind: Any, rows: Any, *operands: Any) -> None:
    """out[:rows, :columns] = start + x @ panel, for up to TILE_ROWS rows and PANEL columns; see `_tile`."""
    kinds = [FLOAT32, BFLOAT16, *[FLOAT16] * WIDENS_FLOAT16]
    end = b.append_basic_block()
    switch = b.switch(b.add(b.mul(kind, _I64(TILE_ROWS)), rows), end)
    for each_kind in kinds:
        for count in range(1, TILE_ROWS + 1):
            switch.add_case(each_kind * TILE_ROWS + count, block := b.append_basic_block())
            b.position_at_end(block)
            _tile(b, each_kind, count, *operands)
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
    x, panel, start, out = (b.inttoptr(address, _BYTES) for address in (x, panel, start, out))

    def at(base: Any, offset: Any, kind: Any) -> Any:
        return b.bitcast(b.gep(base, [offset]), kind.as_pointer())

    def cell(base: Any, stride: Any, row: int, half: int) -> Any:
        return at(base, b.add(b.mul(stride, _I64(row)), _I64(4 * LANES * half)), _VECTOR)

    sums = {(row, half): cgutils.alloca_once(b, _VECTOR) for row in range(rows) for half in range(2)}
    for total in sums.values():
        b.store(_VECTOR([0.0] * LANES), total)
    with b.if_then(cgutils.is_not_null(b, start)):
        for place, total in sums.items():
            b.store(b.load(cell(start, start_stride, *place), align=4), total)

    with cgutils.for_range(b, runs) as run, cgutils.for_range(b, depth) as step:
        line = b.gep(panel, [b.add(b.mul(run.index, panel_run_stride), b.mul(step.index, panel_stride))])
        for offset in range(0, PANEL * (4 if kind == FLOAT32 else 2), 64):
            ahead = b.gep(line, [_I64(_AHEAD + offset)])
            _call(b, "llvm.prefetch.p0", ir.VoidType(), ahead, _I32(0), _I32(3), _I32(1))
        weights = _widen(b, kind, line)
        column = b.gep(x, [b.add(b.mul(run.index, run_stride), b.mul(step.index, _I64(4)))])
        for row in range(rows):
            value = _splat(b, b.load(at(column, b.mul(x_stride, _I64(row)), ir.FloatType())))
            for half, weight in enumerate(weights):
                total = sums[row, half]
                b.store(_call(b, f"llvm.fmuladd.v{LANES}f32", _VECTOR, value, weight, b.load(total)), total)

    with b.if_else(b.icmp_signed(">=", columns, _I64(PANEL)), likely=True) as (whole, partial):
        with whole:
            for place, total in sums.items():
                b.store(b.load(total), cell(out, out_stride, *place), align=4)
        with partial:
            spill = b.bitcast(cgutils.alloca_once(b, _VECTOR, 2 * rows), _BYTES)
            for place, total in sums.items():
                b.store(b.load(total), cell(spill, _I64(4 * PANEL), *place))
            with cgutils.for_range(b, _I64(rows)) as row_:
                source = b.gep(spill, [b.mul(row_.index, _I64(4 * PANEL))])
                cgutils.raw_memcpy(b, b.gep(out, [b.mul(row_.index, out_stride)]), source, columns, 4)


def _widen(b: Any, kind: int, line: Any) -> list[Any]:
    """One row of a panel as two vectors of float32."""
    if kind == BFLOAT16:  # each word holds two columns that lie LANES apart, so a shift and a mask part them
        pairs = b.load(b.bitcast(line, _WORDS.as_pointer()), align=4)
        halves = [b.shl(pairs, _WORDS([16] * LANES)), b.and_(pairs, _WORDS([-65536] * LANES))]
        return [b.bitcast(half, _VECTOR) for half in halves]
    stored = _VECTOR if kind == FLOAT32 else ir.VectorType(ir.HalfType(), LANES)
    halves = [b.load(b.gep(b.bitcast(line, stored.as_pointer()), [_I64(half)]), align=2) for half in range(2)]
    return halves if kind == FLOAT32 else [b.fpext(half, _VECTOR) for half in halves]


def _splat(b: Any, value: Any) -> Any:
    one = b.insert_element(_VECTOR(ir.Undefined), value, _I32(0))
    return b.shuffle_vector(one, one, _WORDS([0] * LANES))
