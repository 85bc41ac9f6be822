"""Kernel calls as a list of instructions, so that a whole step runs with no Python between its layers."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from omni.engine.kernels.cpu.threads import Threads

_BY_TOKEN = 3  # inputs that surely have a row for each token: x, cos and sin


class Program:
    """Recorded for `capacity` tokens, and run for any number up to that, as a CUDA graph is but with no padding.

    The inputs' addresses are written into it at each run. Any other tensor that it names must outlive it.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.recorded: list[list[int]] = []
        self._pauses: list[tuple[int, Tensor, Callable[[Tensor], object]]] = []
        self._buffers: list[Tensor] = []
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Instructions run in order, so memory that the recording has let go of serves a later one."""
        size = math.prod(shape) * dtype.itemsize
        if not self._free[size]:
            self._buffers.append(torch.empty(size, dtype=torch.uint8))
            self._free[size].append(self._buffers[-1])
        buffer = self._free[size].pop()
        array = buffer.numpy()  # it lives as long as any view of the result
        weakref.finalize(array, self._free[size].append, buffer).atexit = False
        return torch.from_numpy(array).view(dtype).view(*shape)

    def pause(self, x: Tensor, change: Callable[[Tensor], object]) -> None:
        """Each run stops here to call `change` on x."""
        # Holding x itself would keep its buffer from being reused.
        buffer = next(buffer for buffer in self._buffers if buffer.data_ptr() == x.data_ptr())
        self._pauses.append((len(self.recorded), buffer.view(x.dtype).view(x.shape), change))

    def finish(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self._instructions = np.array(self.recorded, np.int64)
        self._kinds = [(tensor.dtype, tensor.shape[1:]) for tensor in inputs]
        self._places = [np.flatnonzero(self._instructions == tensor.data_ptr()) for tensor in inputs]
        numbers = {id(tensor): number for number, tensor in enumerate(inputs)}
        self._outputs = [numbers.get(id(output), output) for output in outputs]  # an input is known by its number
        self._free = defaultdict(list)

    def run(self, threads: Threads, count: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        tokens = len(inputs[0])
        fields = self._instructions.reshape(-1)
        kinds = [(tensor.dtype, tensor.shape[1:]) for tensor in inputs]
        if kinds != self._kinds or any(len(tensor) != tokens for tensor in inputs[:_BY_TOKEN]):
            raise ValueError(f"the step was recorded for inputs of {self._kinds}, not {[t.shape for t in inputs]}")
        for places, tensor in zip(self._places, inputs, strict=True):
            fields[places] = tensor.data_ptr()
        start = 0
        for stop, x, change in self._pauses:
            threads.run(self._instructions[start:stop], tokens, count)
            change(x[:tokens])
            start = stop
        threads.run(self._instructions[start:], tokens, count)
        return [inputs[output] if isinstance(output, int) else output[:tokens].clone() for output in self._outputs]
