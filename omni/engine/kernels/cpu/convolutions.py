"""A network of 1-D convolutions, such as a vocoder, of which any stretch of the output can be computed alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from omni.engine.kernels.cpu.compiler import Compiled
from omni.engine.kernels.cpu.intrinsics import PANEL, TILE_ROWS
from omni.engine.kernels.cpu.threads import Threads, float_bits

Floats = NDArray[np.float32]

_TASK_MULTIPLIES = 4_000_000  # multiplications in a task, about 0.1 ms
_MOST_ROWS = 32 * TILE_ROWS


@dataclass
class Convolution:
    """Tensors are known by number: 0 is the network's input, and n the output of its nth convolution."""

    source: int
    weight: Floats  # [outputs, inputs, kernel]
    bias: Floats
    padding: int  # before the start; the output is always `stride` times as long as the input
    dilation: int = 1
    stride: int = 1  # above 1 it is a transposed convolution, whose kernel is a multiple of this
    gains: tuple[float, float] = (1, 1)  # of the source's positive and negative values, as in a leaky ReLU
    addends: list[int] = field(default_factory=list)  # up to two tensors, added to a result of stride 1
    gated: bool = False  # in place of `gains`: the source has twice the inputs, and goes through WaveNet's gate


class _Packed:
    """Any convolution as one of stride 1, whose row r holds `stride` output steps from r * stride - shift on."""

    def __init__(self, layer: Convolution) -> None:
        self.layer = layer
        stride = layer.stride
        self.outputs, self.channels, kernel = layer.weight.shape
        self.kernel = kernel // stride
        self.columns = stride * self.outputs
        self.offset: int = 1 - self.kernel if stride > 1 else -layer.padding  # of row 0's first input
        self.shift = layer.padding if stride > 1 else 0
        self.halo = (self.kernel - 1) * layer.dilation
        phases = layer.weight.reshape(self.outputs, self.channels, self.kernel, stride)
        if stride > 1:
            phases = phases[:, :, ::-1]
        matrix: Floats = phases.transpose(2, 1, 3, 0).reshape(-1, self.columns)  # [kernel * inputs, columns]
        if self.columns > 1:
            matrix = np.pad(matrix, [(0, 0), (0, -self.columns % PANEL)]).reshape(len(matrix), -1, PANEL).swapaxes(0, 1)
        self.weight = _aligned(matrix.size).reshape(matrix.shape)
        self.weight[:] = matrix
        self.bias = np.pad(np.tile(layer.bias, stride), (0, PANEL)).astype(np.float32)
        self.per_task = min(_MOST_ROWS, max(2, _TASK_MULTIPLIES // matrix.size // TILE_ROWS) * TILE_ROWS)
        gains = map(float_bits, layer.gains)
        addresses = (self.weight.ctypes.data, self.bias.ctypes.data)
        # Those of `ops.convolve` that are the same in every call.
        self.arguments = (self.channels, *gains, *addresses, self.kernel, layer.dilation, self.columns)

    def rows(self, steps: range) -> range:
        stride = self.layer.stride
        return range((steps.start + self.shift) // stride, -(-(steps.stop + self.shift) // stride))


class Convolutions:
    """Each layer computes only the steps that the stretch depends on, so context costs little beyond the first few."""

    def __init__(self, compiled: Compiled, layers: Sequence[Convolution], threads: int) -> None:
        self._threads = Threads(compiled, threads)
        self._layers = [_Packed(layer) for layer in layers]
        self._rates = [1]  # each tensor's steps for one of the input's
        self._last_use: dict[int, int] = {}
        for number, layer in enumerate(layers, 1):
            self._rates.append(self._rates[layer.source] * layer.stride)
            self._last_use |= dict.fromkeys([layer.source, *layer.addends], number)
        floats = max((packed.per_task + packed.halo) * packed.channels for packed in self._layers)
        self._scratch = _aligned(threads * (floats + -floats % 16)).reshape(threads, -1)
        self._spare: list[Floats] = []

    def __call__(self, x: Floats, steps: range, threads: int) -> Floats:
        """x [length, channels] -> the last layer's `steps`, [steps, outputs]"""
        if x.shape[1:] != (self._layers[0].channels,) or not 0 <= steps.start < steps.stop <= len(x) * self._rates[-1]:
            raise ValueError(f"cannot compute {steps} from an input of shape {x.shape}")
        x = np.ascontiguousarray(x, np.float32)
        wanted = self._needs(len(x), steps)
        # Buffers are kept from call to call, since fresh memory costs a page fault for every thousand values.
        size = max(len(packed.rows(wanted[number])) * packed.columns for number, packed in enumerate(self._layers, 1))
        self._spare = [buffer for buffer in self._spare if len(buffer) >= size]
        # Where each tensor's step 0 would lie, had it been computed.
        origins = {0: x.ctypes.data}
        buffers = {}
        instructions = []
        tiles = self._threads.addresses["tiles"]
        scratch = (self._scratch.ctypes.data, self._scratch[0].nbytes)
        for number, packed in enumerate(self._layers, 1):
            layer = packed.layer
            rows = packed.rows(wanted[number])
            line = 4 * packed.outputs
            out = buffers[number] = self._spare.pop() if self._spare else _aligned(size)
            origins[number] = out.ctypes.data - (rows.start * layer.stride - packed.shift) * line
            source = (origins[layer.source], len(x) * self._rates[layer.source], rows.start + packed.offset)
            addends = [origins[tensor] + rows.start * line for tensor in layer.addends] + [0] * (2 - len(layer.addends))
            arguments = [tiles, *source, *packed.arguments, out.ctypes.data, *addends, *scratch, layer.gated]
            instructions.append(self._threads.instruction("convolve", len(rows), packed.per_task, 1, arguments))
            self._spare += [buffers.pop(tensor) for tensor in list(buffers) if self._last_use.get(tensor) == number]
        self._threads.run(np.array(instructions, np.int64), 1, threads)
        self._spare += buffers.values()
        start = (steps.start - rows.start * layer.stride + packed.shift) * packed.outputs
        return out[start : start + len(steps) * packed.outputs].reshape(len(steps), -1).copy()

    def _needs(self, length: int, steps: range) -> dict[int, range]:
        wanted = {len(self._layers): steps}
        for number, packed in reversed(list(enumerate(self._layers, 1))):
            rows = packed.rows(wanted[number])
            read = range(rows.start + packed.offset, rows.stop + packed.offset + packed.halo)
            needs = [(packed.layer.source, read)] + [(addend, rows) for addend in packed.layer.addends]
            for tensor, more in needs:
                before = wanted.get(tensor, more)
                end = length * self._rates[tensor]
                wanted[tensor] = range(max(0, min(before.start, more.start)), min(end, max(before.stop, more.stop)))
        return wanted


def _aligned(size: int) -> Floats:
    memory = np.empty(size + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][:size]
