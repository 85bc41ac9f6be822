"""What numba cannot say in Python: pointers and atomics. And what this processor's vectors are like."""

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
HAS_TABLES = "+avx512f" in _FEATURES  # one instruction looks up a vector of nibbles
HAS_VNNI = "+avx512vnni" in _FEATURES or "+avxvnni" in _FEATURES  # one instruction adds four products of bytes
MULTIPLIES_BYTES = ("+avx512bw" if LANES == 16 else "+avx2") in _FEATURES and WIDENS_FLOAT16
INTEGER_ROWS = 6 if LANES == 16 else 4  # in a tile of such products, which needs more registers for a row
# A core of AMD's reads fastest from one place, far ahead; one of Intel's from several places at once.
READS_ONE_STREAM = "+sse4a" in _FEATURES
ARGUMENTS = 18  # at most, in an instruction

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
BYTES = I8.as_pointer()
VECTOR = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(I32, LANES)


def lowered(returns: Any, *takes: Any) -> Callable[[Callable[..., Any]], Any]:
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


def call_named(b: Any, name: str, returns: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(returns, [each.type for each in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), arguments)


@lowered(types.CPointer(types.float32))
def floats(b: Any, address: Any) -> Any:
    return b.inttoptr(address, ir.FloatType().as_pointer())


@lowered(types.CPointer(types.int64))
def integers(b: Any, address: Any) -> Any:
    return b.inttoptr(address, I64.as_pointer())


@lowered(types.void)
def call(b: Any, function: Any, *arguments: Any) -> None:
    """Call by address. By name, numba would optimise the callee again inside each caller, for minutes in all."""
    b.call(b.inttoptr(function, ir.FunctionType(ir.VoidType(), [I64] * len(arguments)).as_pointer()), arguments)


@lowered(types.void)
def call_with(b: Any, function: Any, fields: Any, *first: Any) -> None:
    """`call` with `first` and then ARGUMENTS integers from `fields`. A C function ignores any that it lacks."""
    more = b.load(b.inttoptr(fields, ir.ArrayType(I64, ARGUMENTS).as_pointer()))
    arguments = [*first, *cgutils.unpack_tuple(b, more)]
    b.call(b.inttoptr(function, ir.FunctionType(ir.VoidType(), [I64] * len(arguments)).as_pointer()), arguments)


@lowered(types.float32, types.int32)
def from_bits(b: Any, bits: Any) -> Any:
    return b.bitcast(bits, ir.FloatType())


@lowered(types.int32, types.float32)
def to_bits(b: Any, value: Any) -> Any:
    return b.bitcast(value, I32)


@lowered(types.int64)
def fetch_and_increment(b: Any, address: Any) -> Any:
    return b.atomic_rmw("add", b.inttoptr(address, I64.as_pointer()), I64(1), "acq_rel")


@lowered(types.int64)
def load_acquire(b: Any, address: Any) -> Any:
    return b.load_atomic(b.inttoptr(address, I64.as_pointer()), "acquire", 8)


@lowered(types.void, types.int32)
def pause(b: Any, microseconds: Any) -> None:
    """With 0, the processor's hint that this is a spin."""
    with b.if_else(b.icmp_signed(">", microseconds, I32(0))) as (sleep, spin):
        with sleep:
            call_named(b, "usleep", I32, microseconds)
        with spin:
            if _X86:
                call_named(b, "llvm.x86.sse2.pause", ir.VoidType())
            elif _ARM:
                call_named(b, "llvm.aarch64.isb", ir.VoidType(), I32(15))
