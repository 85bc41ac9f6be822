"""Run instructions on the caller's thread and some helpers. It needs no torch."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from omni.engine.kernels.cpu.compiler import Compiled
from omni.engine.kernels.cpu.ops import FIELDS


def float_bits(value: float) -> int:
    """How a float passes as an argument."""
    return int(np.float32(value).view(np.int32))


class Threads:
    """The caller and its helpers, which sleep between programs. Each stage has its own."""

    def __init__(self, compiled: Compiled, count: int) -> None:
        self.count = count
        self.addresses: dict[str, int] = {name: kernel.address for name, kernel in compiled.kernels.items()}
        self._run = compiled.run
        self._helpers = ThreadPoolExecutor(max(1, count - 1), "omni-kernels")

    def instruction(self, kernel: str, items: int, per_task: int, parts: int, arguments: Sequence[int]) -> list[int]:
        return [self.addresses[kernel], items, per_task, parts, *arguments, *[0] * (FIELDS - 4 - len(arguments))]

    def run(self, instructions: NDArray[np.int64], rows: int, threads: int) -> None:
        # New for each run, since a helper may wake long after its run has ended. It then finds every task taken.
        counters = np.zeros((len(instructions), 2), np.int64)
        arguments = (instructions.ctypes.data, len(instructions), rows, counters.ctypes.data)
        with contextlib.suppress(RuntimeError):  # no thread is to be had; a job left queued must find its run done
            for thread in range(1, min(threads, self.count)):
                self._helpers.submit(self._help, arguments, thread, (instructions, counters))
        self._run(*arguments, 0)

    def _help(self, arguments: tuple[int, int, int, int], thread: int, kept_alive: object) -> None:
        self._run(*arguments, thread)
