"""What a talker is sent, checked, since a user may have edited it on the way."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni import InvalidRequest, Payload

MAX_COUNT = 1 << 24
QWEN3_OPENING_ROWS = 9  # that its talker adds after the user's turns


def refusal(problem: str) -> InvalidRequest:
    return InvalidRequest(f"the talker's {problem}; tap thinker->talker to see what a thinker sends", "chunks")


def count(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= value <= MAX_COUNT:
        raise refusal(f"{name} must be a whole number from {least} to {MAX_COUNT}")
    return int(value)


def tensor(name: str, value: Any, shape: tuple[int | None, ...], floating: bool | None = None) -> Tensor:
    """From a tensor or a NumPy array. None stands for any length, or either kind of number."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "bif" and value.dtype.itemsize <= 8:
        value = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), copy=False))
    plain = (
        isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_quantized or value.is_complex())
    )
    fits = plain and value.ndim == len(shape) and all(n in (None, m) for n, m in zip(shape, value.shape, strict=True))
    if not (fits and floating in (None, value.is_floating_point())):
        wanted = ", ".join("any" if length is None else str(length) for length in shape)
        raise refusal(f"{name} must be a tensor or array of {'floats' if floating else 'numbers'} [{wanted}]")
    if not value.isfinite().all():
        raise refusal(f"{name} holds NaN or infinite values")
    return value.detach()


def prompt(given: Payload, length: int, opening: int, extras: int, width: int) -> Payload:
    """`length` is the plan's count of rows, of which the talker adds the last `opening` itself."""
    rows = tensor("prompt.rows", given.get("rows"), (None, width), floating=True)
    if len(rows) + opening != length:
        raise refusal(f"plan.rows must be {opening} more than the {len(rows)} of prompt.rows, not {length}")
    return {
        "rows": rows,
        "is_media": tensor("prompt.is_media", given.get("is_media"), (len(rows),)).bool(),
        "positions": tensor("prompt.positions", given.get("positions"), (length, 3)),
        "extras": tensor("prompt.extras", given.get("extras"), (extras, width), floating=True),
    }
