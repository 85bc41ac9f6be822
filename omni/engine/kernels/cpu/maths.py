"""Arithmetic that several kernels share, and how all of them are compiled."""

from typing import Any

import numba
import numpy as np

from omni.engine.kernels.cpu.intrinsics import from_bits, to_bits

OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}
_INNER = OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inner: Any = numba.njit(**_INNER)
# Its sums may be regrouped, so that they use vectors. Infinities and NaNs keep their meaning.
summing: Any = numba.njit(**_INNER | {"fastmath": {"reassoc", "contract", "nsz"}})
ZERO = np.float32(0)
ONE = np.float32(1)


@inner
def exp(x: Any) -> Any:
    """Within two units in the last place from -87 to 88, and constant beyond. The C library's takes no vectors."""
    x = np.float32(-87) if x < -87 else x
    x = np.float32(88) if x > 88 else x
    n = np.floor(x * np.float32(1.4426950408889634) + np.float32(0.5))
    r = x - n * np.float32(0.693359375) + n * np.float32(2.1219444005469057e-4)  # ln 2 in two parts
    series = np.float32(1 / 5040)
    for factor in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * r + np.float32(factor)
    return series * from_bits((np.int32(n) + 127) << 23)


@inner
def log(x: Any) -> Any:
    """Of a positive, normal number, by the series of 2 artanh((m - 1) / (m + 1)) for its mantissa m."""
    exponent = np.int32(to_bits(x) - 0x3F3504F3) >> 23  # so that m is between the roots of 1/2 and of 2
    mantissa = from_bits(to_bits(x) - (exponent << 23))
    ratio = (mantissa - ONE) / (mantissa + ONE)
    series = np.float32(2 / 9)
    for factor in (2 / 7, 2 / 5, 2 / 3, 2.0):
        series = series * (ratio * ratio) + np.float32(factor)
    return series * ratio + np.float32(np.int32(exponent)) * np.float32(0.6931471805599453)


@inner
def _ordered(bits: Any) -> Any:
    """A float's bits as an integer of the same rank, or back. LLVM takes vectors for a maximum of integers alone."""
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@summing
def exponentiate(scores: Any, count: int, top: Any) -> tuple[Any, Any]:
    """scores = exp(scores - their new maximum). Returns that maximum and their sum."""
    highest = _ordered(to_bits(top))
    for i in range(count):
        highest = max(highest, _ordered(to_bits(scores[i])))
    top = from_bits(_ordered(highest))
    total = ZERO
    for i in range(count):
        scores[i] = exp(scores[i] - top)
        total += scores[i]
    return top, total


@summing
def rms_norm(source: Any, target: Any, gain: Any, width: int, eps: int) -> None:
    total = ZERO
    for i in range(width):
        total += source[i] * source[i]
    scale = ONE / np.sqrt(total / np.float32(width) + from_bits(eps))
    for i in range(width):
        target[i] = gain[i] * (source[i] * scale)


@summing
def dot(one: Any, other: Any, count: int) -> Any:
    total = ZERO
    for i in range(count):
        total += one[i] * other[i]
    return total
