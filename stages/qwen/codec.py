"""What the codecs do around their models: collect frames, and batch requests whose next windows match."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch

from omni import InvalidRequest, Payload, Speech, Stage, StageContext, Task, changed_tasks, ready_tasks
from omni.models import BatchSettings

SAMPLE_RATE = 24_000  # the configs do not state it
MAX_FRAMES = 1 << 17
LOOKAHEAD = 32  # how far past a batch's worth a step looks for first windows, and for windows that match


@dataclass
class CodecState:
    settings: Any
    frames: list[list[int]] = field(default_factory=list)
    text_ends: list[list[int]] = field(default_factory=list)  # by frame: [judged spoken, read]
    done: int = 0  # frames
    reference_frames: int = 0  # the first frames, which only set the model's state
    windows: int = 0  # of those that are heard
    carried: Any = None  # the model's state


class QwenCodec(Stage):
    groups: int
    codes: int
    device: torch.device

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self.max_batch = context.settings(BatchSettings).max_batch

    def shape(self, task: Task) -> Hashable | None:
        """What a request's next window must share with its batch, or None while it lacks frames."""
        raise NotImplementedError

    def decode(self, batch: Sequence[Task]) -> list[tuple[int, torch.Tensor, Any]]:
        """For each task: the frames done after this window, its samples, and the state to carry. Changes nothing."""
        raise NotImplementedError

    def receive(self, task: Task, payload: Payload) -> None:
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

    def ready(self, task: Task) -> bool:
        return task.outcome is None and self.shape(task) is not None

    def schedule(self, tasks: Sequence[Task]) -> list[Task]:
        for task in changed_tasks(tasks):
            if task.input_ended and task.state.done == len(task.state.frames):
                task.finish()
        first = islice(ready_tasks(tasks, self.ready), self.max_batch + LOOKAHEAD)
        shapes = {task: self.shape(task) for task in first if not task.can_wait}
        # A request's first window goes first; it has only one, so none starves.
        opening = {task for task in shapes if task.state.done == task.state.reference_frames}
        lead = min(shapes, key=lambda task: (-task.priority, task not in opening), default=None)
        return [task for task in shapes if lead and shapes[task] == shapes[lead]][: self.max_batch]

    @torch.inference_mode()
    def step(self, batch: Sequence[Task]) -> None:
        results = self.decode(batch)
        for task, (done, samples, _) in zip(batch, results, strict=True):
            if done <= task.state.reference_frames:
                continue
            last = task.input_ended and done == len(task.state.frames)
            text_end = task.state.text_ends[done - 1][last]
            task.emit(audio=Speech(samples.float().cpu().numpy(), SAMPLE_RATE, text_end))
        for task, (done, _, carried) in zip(batch, results, strict=True):
            task.state.done = done
            task.state.carried = carried
            task.state.windows += done > task.state.reference_frames

    def stats(self) -> dict[str, Any]:
        return {"device": str(self.device)}
