"""What the codecs do around their models: collect frames, and batch requests whose next chunks match."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from omni import InvalidRequest, Payload, Speech, Stage, StageContext, Task, changed_tasks, ready_tasks
from omni.models import BatchSettings

SAMPLE_RATE = 24_000  # the configs do not state it
MAX_FRAMES = 1 << 17
LOOKAHEAD = 32  # how far past a batch's worth a step looks for first chunks, and for chunks that match


Cache = TypeVar("Cache")  # what a model carries from one chunk to the next


@dataclass
class CodecState(Generic[Cache]):
    chunk_frames: Sequence[int]  # the size of each chunk; the last repeats
    wait_for_all: bool = False  # whether the one chunk is the whole reply
    frames: list[list[int]] = field(default_factory=list)
    text_ends: list[list[int]] = field(default_factory=list)  # by frame: [judged spoken, read]
    decoded: int = 0  # frames
    reference_frames: int = 0  # the first frames, which only fill the cache
    chunks_sent: int = 0
    cache: Cache | None = None

    @property
    def next_chunk(self) -> int:
        return self.chunk_frames[min(self.chunks_sent, len(self.chunk_frames) - 1)]


class DecodedChunk(NamedTuple, Generic[Cache]):
    stop: int  # the frame after its last
    samples: torch.Tensor
    cache: Cache


CodecTask = Task[CodecState[Cache]]


class QwenCodec(Stage[CodecState[Cache]]):
    groups: int
    codes: int
    device: torch.device

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self.max_batch = context.settings(BatchSettings).max_batch

    def shape(self, task: CodecTask[Cache]) -> Hashable | None:
        """What a request's next chunk must share with its batch, or None while it lacks frames."""
        raise NotImplementedError

    def decode(self, batch: Sequence[CodecTask[Cache]]) -> list[DecodedChunk[Cache]]:
        """Each task's next chunk. Changes nothing."""
        raise NotImplementedError

    def receive(self, task: CodecTask[Cache], payload: Payload) -> None:
        codes = np.asarray(payload["codes"])
        state = task.state
        valid = codes.shape[1] == self.groups and ((codes >= 0) & (codes < self.codes)).all()
        if not valid or len(state.frames) + len(codes) > MAX_FRAMES:
            shape = f"[up to {MAX_FRAMES} frames, {self.groups}]"
            raise InvalidRequest(f"codes must be {shape}, from 0 to {self.codes - 1}", "inputs")
        ends = payload.get("text_ends") or [[0, 0]] * len(codes)
        if len(ends) != len(codes) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in ends):
            raise InvalidRequest("text_ends must hold a pair for each frame of codes, or be left out", "inputs")
        state.frames += codes.tolist()
        state.text_ends += ends

    def ready(self, task: CodecTask[Cache]) -> bool:
        return task.outcome is None and self.shape(task) is not None

    def schedule(self, tasks: Sequence[CodecTask[Cache]]) -> list[CodecTask[Cache]]:
        for task in changed_tasks(tasks):
            if task.input_ended and task.state.decoded == len(task.state.frames):
                task.finish()
        first = islice(ready_tasks(tasks, self.ready), self.max_batch + LOOKAHEAD)
        shapes = {task: self.shape(task) for task in first if not task.can_wait}
        # A request's first chunk goes first; it has only one, so none starves.
        opening = {task for task in shapes if task.state.decoded == task.state.reference_frames}
        if not shapes:
            return []
        lead = min(shapes, key=lambda task: (-task.priority, task not in opening))
        return [task for task in shapes if shapes[task] == shapes[lead]][: self.max_batch]

    @torch.inference_mode()
    def step(self, batch: Sequence[CodecTask[Cache]]) -> None:
        chunks = self.decode(batch)
        for task, chunk in zip(batch, chunks, strict=True):
            if chunk.stop > task.state.reference_frames:
                spoken, read = task.state.text_ends[chunk.stop - 1]
                is_last = task.input_ended and chunk.stop == len(task.state.frames)
                task.emit(audio=Speech(chunk.samples.float().cpu().numpy(), SAMPLE_RATE, read if is_last else spoken))
        for task, chunk in zip(batch, chunks, strict=True):
            task.state.decoded = chunk.stop
            task.state.cache = chunk.cache
            if chunk.stop > task.state.reference_frames:
                task.state.chunks_sent += 1

    def stats(self) -> dict[str, Any]:
        return {"device": str(self.device)}
