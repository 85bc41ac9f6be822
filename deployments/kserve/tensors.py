"""The protocol's tensors, to arrays and back."""

import math
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import omni
from omni.errors import quote
from omni.types.payload import is_tensor

DATATYPES = {  # -> the type of a Port
    "BOOL": "bool",
    **{f"{kind}{bits}": f"{kind.lower()}{bits}" for kind in ("UINT", "INT") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "BYTES": "bytes",
}
MAX_DIMENSIONS = 32
MAX_STRINGS = 1 << 20  # in one BYTES tensor
_PYTHON_TYPES: dict[str, set[type]] = {"b": {bool}, "u": {int}, "i": {int}, "f": {int, float}, "O": {str, bytes}}


@dataclass(frozen=True)
class Tensor:
    name: str
    datatype: str
    values: NDArray[Any]  # NumPy has no bfloat16, so BF16 is held as float32, which is exact
    sample_rate: int | None = None

    @classmethod
    def of(cls, name: str, datatype: str, value: Any, sample_rate: int | None = None) -> "Tensor":
        if isinstance(value, str | bytes):
            value = np.array([value.encode() if isinstance(value, str) else value], object)
        elif is_tensor(value):
            value = (value.float() if datatype == "BF16" else value).detach().numpy()
        return cls(name, datatype, np.asarray(value), sample_rate)

    def header(self) -> dict[str, Any]:
        header = {"name": self.name, "datatype": self.datatype, "shape": self.values.shape}
        return header | {"parameters": {"sample_rate": self.sample_rate}} if self.sample_rate else header

    def raw(self) -> bytes:
        if self.datatype == "BYTES":
            return b"".join(struct.pack("<I", len(item)) + item for item in self.values.flat)
        if self.datatype == "BF16":
            return (self.values.view(np.uint32) >> 16).astype("<u2").tobytes()
        return self.values.tobytes()

    def listed(self) -> list[Any]:
        if self.datatype != "BYTES":
            return self.values.ravel().tolist()
        try:
            return [item.decode() for item in self.values.flat]
        except UnicodeDecodeError:
            raise refusal(self.name, "is not UTF-8, so JSON cannot carry it; ask for it with binary_data") from None


def refusal(name: str, problem: str) -> omni.InvalidRequest:
    return omni.InvalidRequest(f"tensor {quote(name)} {problem}", name)


def refuse_parameters(name: str, unsupported: Collection[str]) -> None:
    if unsupported:
        raise refusal(name, f"has the parameter {quote(min(unsupported))}, which is not supported; remove it")


def read(name: str, datatype: str, shape: Sequence[int], data: bytes | list[Any]) -> Tensor:
    """`data` is the raw form, or a list of values, flat or nested."""
    if datatype not in DATATYPES:
        raise refusal(name, f"has the unknown datatype {quote(datatype)}; use one of {', '.join(DATATYPES)}")
    if len(shape) > MAX_DIMENSIONS or not all(0 <= n < 1 << 31 for n in shape):
        raise refusal(name, f"has the shape {quote(list(shape))}; give up to {MAX_DIMENSIONS} lengths, none negative")
    dtype = np.dtype({"BYTES": "object", "BF16": "float32"}.get(datatype, DATATYPES[datatype]))
    try:
        values = _from_raw(data, datatype, dtype) if isinstance(data, bytes) else _from_list(data, dtype)
        if values.size == math.prod(shape):
            return Tensor(name, datatype, values.reshape(shape))
    except (ValueError, OverflowError, FloatingPointError, struct.error) as error:
        raise refusal(name, f"does not hold {datatype} values of the shape {list(shape)}: {error}") from None
    raise refusal(name, f"has {values.size} values, but its shape {list(shape)} takes {math.prod(shape)}")


def _from_raw(data: bytes, datatype: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    if datatype == "BF16":
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(dtype)
    if datatype == "BOOL":
        return np.frombuffer(data, np.uint8) != 0
    if datatype != "BYTES":
        return np.frombuffer(data, dtype)
    items: list[bytes] = []
    at = 0
    while at < len(data) and len(items) <= MAX_STRINGS:
        start = at + 4
        at = start + struct.unpack_from("<I", data, at)[0]
        items.append(data[start:at])
    if at > len(data):
        raise ValueError("the last string is cut off")
    return _from_list(items, dtype)


def _from_list(data: list[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    while data and all(type(item) is list for item in data):
        data = [value for item in data for value in item]
    if wrong := set(map(type, data)) - _PYTHON_TYPES[dtype.kind]:  # NumPy would turn 1.5 into 1, and "2" into 2
        raise ValueError(f"one is a {wrong.pop().__name__}")
    if dtype.kind == "O":
        if len(data) > MAX_STRINGS:
            raise ValueError(f"it has over {MAX_STRINGS} strings")
        data = [item.encode() if isinstance(item, str) else item for item in data]
    with np.errstate(over="raise"):
        return np.array(data, dtype)
