"""What may pass between stages, and how it travels bit for bit.

A tensor travels as a NumPy view of its bytes. Ray writes such a buffer straight into the message
(up to 100 KiB) or the object store (above), where pickling the tensor would copy it twice.
This module loads torch only when it meets a tensor, so stages without torch never pay for it.
"""

import io
import sys
from collections.abc import Iterable
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni.errors import quote
from omni.types.values import Audio, Completion, PartialTranscription, Speech, Transcription

Payload = dict[str, Any]

MAX_DEPTH = 32
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, Completion, Transcription, PartialTranscription})
_COPY_BELOW = 100 * 1024  # bytes; smaller buffers lie inside the message, not always aligned


@dataclass(frozen=True)
class _Dense:
    dtype: str
    shape: tuple[int, ...]
    requires_grad: bool
    data: NDArray[np.uint8]


@dataclass(frozen=True)
class _Saved:
    """A sparse or quantized tensor, which is more than one run of bytes."""

    data: bytes


def is_tensor(value: object) -> bool:
    kind = getattr(sys.modules.get("torch"), "Tensor", None)  # another thread may be half-way through the import
    return kind is not None and isinstance(value, kind)


def pack(value: Any, key: str = "", depth: int = 0) -> Any:
    """Make `value` ready to send. The result shares memory with it. Raises TypeError naming the key."""
    if type(value) in _PLAIN:
        return value
    if depth > MAX_DEPTH:
        raise TypeError(f"{quote(key)} is nested more than {MAX_DEPTH} deep; flatten it")
    if isinstance(value, dict):
        for name in value:
            if not isinstance(name, str):
                raise TypeError(f"{quote(key)} has the key {quote(name)}; keys must be strings")
        return {name: pack(item, f"{key}.{name}" if key else name, depth + 1) for name, item in value.items()}
    if type(value) in (Audio, Speech):
        return replace(value, samples=pack(value.samples, key, depth + 1))
    if type(value) in (list, tuple):
        return type(value)(pack(item, f"{key}[{i}]", depth + 1) for i, item in enumerate(value))
    if (type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
        return np.asarray(value, order="C") if isinstance(value, np.ndarray) else value
    if type(value) is np.ndarray and value.dtype == object and all(isinstance(item, bytes) for item in value.flat):
        return value
    if is_tensor(value) and not (value.is_meta or value.is_nested):
        return _pack_tensor(value)
    raise TypeError(
        f"{quote(key)} holds an unsupported {type(value).__name__}; payloads carry tensors and arrays "
        "of numbers or byte strings, lists, scalars, None, strings, bytes, omni.Audio and dicts of these"
    )


def _pack_tensor(tensor: Any) -> _Dense | _Saved:
    import torch

    if tensor.is_quantized or tensor.layout != torch.strided:
        file = io.BytesIO()
        torch.save(tensor.cpu(), file)
        return _Saved(file.getvalue())
    plain = tensor.detach().resolve_conj().resolve_neg()
    if plain.element_size() == 1:
        plain = plain.view(torch.uint8)  # the sub-byte dtypes have no copy kernel of their own
    elif plain.element_size() == 2:
        plain = plain.view(torch.int16)
    flat = plain.cpu().contiguous().as_strided((plain.numel(),), (1,))  # a lone element may have any stride
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _Dense(dtype, tuple(tensor.shape), tensor.requires_grad, flat.view(torch.uint8).numpy())


def unpack(value: Any) -> Any:
    """Undo `pack` on the receiving side. Tensors arrive on the CPU, contiguous and writable."""
    if isinstance(value, dict):
        return {name: unpack(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(unpack(item) for item in value)
    if isinstance(value, np.ndarray):
        return _writable(value)
    if isinstance(value, Audio):
        return replace(value, samples=unpack(value.samples))
    if not isinstance(value, _Dense | _Saved):
        return value
    import torch

    if isinstance(value, _Saved):
        return torch.load(io.BytesIO(value.data), weights_only=True)
    dtype = getattr(torch, value.dtype)
    if value.data.size:
        tensor = torch.from_numpy(_writable(value.data)).view(dtype).reshape(value.shape)
    else:
        tensor = torch.empty(value.shape, dtype=dtype)
    return tensor.requires_grad_(value.requires_grad)


class _Alias:
    """Presents a read-only array's memory as writable, and keeps that memory alive."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}


def _writable(array: NDArray[Any]) -> NDArray[Any]:
    if array.nbytes < _COPY_BELOW or array.dtype == object:
        return array.copy()
    # Ray marks shared memory read-only, but each message has one reader, so nobody else sees a write.
    return array if array.flags.writeable else np.asarray(_Alias(array))


def size(packed: Any) -> int:
    """Roughly how many bytes a packed value holds."""
    if isinstance(packed, _Dense | _Saved):
        return size(packed.data)
    if isinstance(packed, np.ndarray):
        return packed.nbytes + (sum(map(len, packed.flat)) if packed.dtype == object else 0)
    if isinstance(packed, Audio):
        return size(packed.samples)
    if is_dataclass(packed):
        return size(vars(packed))
    if isinstance(packed, dict):
        return sum(map(size, packed.values()))
    if isinstance(packed, list | tuple):
        return sum(map(size, packed))
    return len(packed) if isinstance(packed, str | bytes) else 8


def join(payloads: Iterable[Payload]) -> Payload:
    """A stream of payloads as one.

    Text, bytes and lists are concatenated, arrays and tensors along their first axis, and audio of one rate in time.
    Several values of any other kind become a list.
    """
    pieces: dict[str, list[Any]] = {}
    for payload in payloads:
        for name, value in payload.items():
            pieces.setdefault(name, []).append(value)
    return {name: _concatenate(values) for name, values in pieces.items()}


def _concatenate(values: list[Any]) -> Any:
    first = values[0]
    if len(values) == 1:
        return first
    if any(type(value) is not type(first) for value in values):
        return values
    if isinstance(first, str | bytes):
        return first[:0].join(values)
    if isinstance(first, Audio) and all(value.sample_rate == first.sample_rate for value in values):
        return replace(values[-1], samples=np.concatenate([value.samples for value in values]))
    if isinstance(first, list):
        return [item for value in values for item in value]
    if getattr(first, "ndim", 0) and all(v.ndim and v.shape[1:] == first.shape[1:] for v in values):
        return sys.modules["torch"].cat(values) if is_tensor(first) else np.concatenate(values)
    return values
