"""Replayed CUDA graphs, which spare the host a launch for each kernel."""

import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from omni.engine.transfer import as_bytes
from omni.models.gpu import CAPTURING

Step = Callable[..., Sequence[Tensor]]
Replay = Callable[[], Sequence[Tensor]]

log = logging.getLogger(__name__)


class Graphed:
    """Calls `step`; on CUDA through one graph for each set of shapes, captured when first met.

    `step` takes and returns tensors, reads no value on the host, and may be run twice to the same effect.
    A capture stalls the stage, so its owner meets all usual shapes at the start, and then turns `capturing` off.
    """

    def __init__(self, step: Step, device: torch.device, resident: Sequence[Tensor] = ()) -> None:
        """`resident` are inputs that are the same tensor in every call, and so need no copy."""
        self.enabled = device.type == "cuda"
        self.capturing = True
        self.failed: set[Hashable] = set()  # these shapes run eagerly
        self._step = step
        self._device = device
        self._resident = resident
        self._pool: tuple[int, int] | None = None  # shared, since one graph runs at a time and outputs are copied
        self._stream: Any = None  # one for all captures, or the pool's memory is not reused between them
        self._graphs: dict[Hashable, tuple[list[Tensor], Replay]] = {}

    @property
    def complete(self) -> bool:
        return self.enabled and not self.failed

    def share_memory(self, other: "Graphed") -> None:
        """Capture on its stream and in its pool. The two must never run at the same time."""
        self._pool = other._pool
        self._stream = other._stream

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if not self.enabled:
            return self._step(*inputs)
        key = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        if self.capturing and key not in self._graphs and key not in self.failed:
            buffers = [self._buffer(tensor) for tensor in inputs]
            try:
                self._graphs[key] = buffers, self._capture(buffers)
            except Exception as error:
                if not self.failed:
                    log.warning("cannot capture a CUDA graph, so this step runs eagerly and slower: %s", error)
                self.failed.add(key)
        if key not in self._graphs:
            return self._step(*inputs)
        buffers, replay = self._graphs[key]
        copied = [i for i, tensor in enumerate(inputs) if tensor is not buffers[i]]
        # One kernel copies them all, as long as they have one dtype.
        torch._foreach_copy_([as_bytes(buffers[i]) for i in copied], [as_bytes(inputs[i]) for i in copied])
        return [tensor.clone() for tensor in replay()]

    def _buffer(self, tensor: Tensor) -> Tensor:
        if any(tensor is resident for resident in self._resident):
            return tensor
        return tensor.clone(memory_format=torch.contiguous_format)

    def _capture(self, buffers: list[Tensor]) -> Replay:
        with torch.cuda.device(self._device):
            graph = torch.cuda.CUDAGraph()
            stream = self._stream = self._stream or torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._step(*buffers)  # libraries set themselves up on first use, which cannot be captured
            torch.cuda.current_stream().wait_stream(stream)
            # In the local runtime, other stages' threads use the GPU meanwhile.
            with CAPTURING, torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):  # type: ignore[arg-type]
                outputs = self._step(*buffers)
        self._pool = graph.pool()

        def replay() -> Sequence[Tensor]:
            graph.replay()
            return outputs

        return replay
