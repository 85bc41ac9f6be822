"""Kernel calls as a list of instructions, so that a whole step runs with no Python between its layers."""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni.engine.kernels.cpu.compiler import Compiled
from omni.engine.kernels.cpu.ops import FIELDS

Argument = Tensor | int | None


class Threads:
    """The caller and its helpers, which sleep between programs. Each stage has its own."""

    def __init__(self, compiled: Compiled, count: int) -> None:
        self.count = count
        self._run = compiled.run
        self._helpers = ThreadPoolExecutor(max(1, count - 1), "omni-kernels")

    def run(self, instructions: NDArray[np.int64], rows: int, threads: int) -> None:
        # New for each run, since a helper may wake long after its run has ended. It then finds every task taken.
        counters = np.zeros((len(instructions), 2), np.int64)
        arguments = (instructions.ctypes.data, len(instructions), rows, counters.ctypes.data)
        for thread in range(1, min(threads, self.count)):
            self._helpers.submit(self._help, arguments, thread, (instructions, counters))
        self._run(*arguments, 0)

    def _help(self, arguments: tuple[int, int, int, int], thread: int, kept_alive: object) -> None:
        self._run(*arguments, thread)


def encode(kernel: int, items: int, each: int, parts: int, arguments: Sequence[Argument]) -> list[int]:
    fields = [kernel, items, each, parts]
    for value in arguments:
        if isinstance(value, Tensor) and not value.is_contiguous():
            raise ValueError("the numba kernels take contiguous tensors")
        fields.append(value.data_ptr() if isinstance(value, Tensor) else value or 0)
    return fields + [0] * (FIELDS - len(fields))


class Program:
    """Recorded for `capacity` rows, and run for any number up to that, as a CUDA graph is but with no padding.

    The inputs' addresses are written into it at each run. Any other tensor that it names must outlive it.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._recorded: list[list[int]] = []
        self._buffers: list[Tensor] = []
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Instructions run in order, so memory that the recording has let go of serves a later one."""
        size = math.prod(shape) * dtype.itemsize
        if not self._free[size]:
            self._buffers.append(torch.empty(size, dtype=torch.uint8))
            self._free[size].append(self._buffers[-1])
        buffer = self._free[size].pop()
        weakref.finalize(array := buffer.numpy(), self._free[size].append, buffer).atexit = False
        return torch.from_numpy(array).view(dtype).view(*shape)

    def append(self, kernel: int, items: int, each: int, parts: int, arguments: Sequence[Argument]) -> None:
        self._recorded.append(encode(kernel, items // self.capacity, each, parts, arguments))

    def finish(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self._instructions = np.array(self._recorded, np.int64)
        self._places = [np.flatnonzero(self._instructions == tensor.data_ptr()) for tensor in inputs]
        # An output that is one of the inputs is known by its number.
        self._outputs = [next((i for i, each in enumerate(inputs) if each is output), output) for output in outputs]
        self._free = defaultdict(list)

    def run(self, threads: Threads, width: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        rows, fields = len(inputs[0]), self._instructions.reshape(-1)
        for places, tensor in zip(self._places, inputs, strict=True):
            fields[places] = tensor.data_ptr()
        threads.run(self._instructions, rows, width)
        return [inputs[output] if isinstance(output, int) else output[:rows].clone() for output in self._outputs]
