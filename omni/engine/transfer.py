"""Copies between the host and a GPU. Each costs about as much as a small kernel, and one to the host is a wait."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGN = 16  # Triton compiles a kernel anew for an address that is not a multiple


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """The host does not wait for it."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_host(*tensors: Tensor) -> list[Tensor]:
    """In one copy. List them by falling element size, so that each is aligned."""
    if tensors[0].is_cpu:
        return list(tensors)
    data = torch.cat([as_bytes(tensor) for tensor in tensors]).cpu()
    spans = zip(tensors, accumulate(tensor.nbytes for tensor in tensors), strict=True)
    return [data[end - like.nbytes : end].view(like.dtype).view(like.shape) for like, end in spans]


class Transfer:
    """Takes arrays to the device in one copy, at the end of its `with` block. Their tensors are empty until then."""

    def __init__(self, device: torch.device, capacity: int = 1 << 20) -> None:
        """What does not fit in `capacity` bytes goes by a copy of its own."""
        self._device = device
        self._data = None if device.type == "cpu" else torch.empty(capacity, dtype=torch.uint8, device=device)
        self._parts: list[tuple[int, NDArray[np.uint8]]] = []
        self._size = 0
        self._later: list[Callable[[], object]] = []

    def add(self, values: NDArray[Any] | Tensor) -> Tensor:
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.ascontiguousarray(values))
        if self._data is None or not tensor.is_cpu or self._size + tensor.nbytes > len(self._data):
            return to_device(tensor, self._device)
        start = self._size
        self._size += -(-tensor.nbytes // _ALIGN) * _ALIGN
        if tensor.nbytes:
            self._parts.append((start, as_bytes(tensor).numpy()))
        return self._data[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)

    def then(self, call: Callable[[], object]) -> None:
        """Called once the copy is under way, and not at all if the block raises."""
        self._later.append(call)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            return
        if self._data is not None and self._size:
            staged = torch.empty(self._size, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
            array = staged.numpy()
            for start, part in self._parts:
                array[start : start + len(part)] = part
            self._data[: self._size].copy_(staged, non_blocking=True)
        for call in self._later:
            call()


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat view, or a copy if `tensor` is not contiguous."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
