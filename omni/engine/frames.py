"""The base of the stages of a duplex model. A step takes the next frame of every request that has one."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from typing_extensions import TypeVar

from omni.engine.cuda_graphs import Graphed
from omni.engine.kernels.base import Kernels
from omni.engine.scheduling.plan import bucket, buckets
from omni.errors import Overloaded
from omni.graph.protocol import Stage, StageContext, Task
from omni.models.settings import FrameSettings
from omni.types.payload import Payload

_BUSY_SHARE = 0.8  # of a frame's time, that one step of every stage may take together
_TIMINGS = 3
_QUIET_SECONDS = 0.5  # after a call's last frame, from which whole requests run freely


@dataclass(eq=False)
class FrameState:
    frames: deque[np.ndarray] = field(default_factory=deque)  # the next of its input; empty only if `unread` is
    position: int = 0  # frames that have been computed
    slot: int | None = None
    admitted: bool = False
    step_seconds: float | None = None  # of a call, until the next stage has been told
    unread: deque[Iterator[np.ndarray]] = field(default_factory=deque)  # the frames of each chunk of input

    def read_on(self) -> None:
        while self.unread and not self.frames:
            frame = next(self.unread[0], None)
            if frame is None:
                self.unread.popleft()
            else:
                self.frames.append(frame)


S = TypeVar("S", bound=FrameState, default=Any)


class FrameStage(Stage[S]):
    """Each request owns a slot, with all its state on the device. A subclass calls `warm_up` once it has loaded.

    An open request is a call. It gets its slot at once, or is refused. For that, each stage first sends the next
    `step_seconds`: how long a step takes up to there, with this call among the others. A call that begins with a
    frame of its own, as after a prompt, sends that once the frame is done, so that the caller does not speak too soon.
    Requests that came whole wait for a slot, and leave half of them to calls. While calls go on, such requests
    take turns to join their steps.
    """

    frame_seconds: float
    graphed: Graphed

    def __init__(self, context: StageContext, kernels: Kernels, slots: int) -> None:
        super().__init__(context)
        self.kernels = kernels
        self.max_batch = slots
        self._free = list(reversed(range(slots)))
        self._waiting: dict[Task[S], None] = {}  # for a slot
        self._whole: dict[Task[S], None] = {}  # those with a slot that are no calls
        self._quiet_from = 0.0
        self._step_seconds: dict[int, float] = {}  # by the size of the batch

    def begin(self, task: Task[S]) -> S:
        raise NotImplementedError

    def blank(self, slot: int) -> S:
        """A state with one frame, whose step costs as much as any."""
        raise NotImplementedError

    def frames_of(self, task: Task[S], payload: Payload) -> Iterable[np.ndarray]:
        """Check it now. The frames are taken as steps need them, so a long input need not hold up the calls."""
        raise NotImplementedError

    def compute(self, states: Sequence[S]) -> np.ndarray:
        """A result for the first frame of each. It may be run again to the same effect."""
        raise NotImplementedError

    def commit(self, task: Task[S], result: np.ndarray) -> None:
        """Record and emit."""
        raise NotImplementedError

    def end(self, task: Task[S]) -> None:
        """Its input has ended, and it has no frame left."""
        task.finish()

    def padded(self, values: Sequence[Any], filler: Any = 0) -> np.ndarray:
        """One for each row of the batch, of which a CUDA graph has a power of two."""
        array = np.array(values)
        padding = bucket(len(array)) - len(array) if self.kernels.bucketed else 0
        return np.concatenate([array, np.full((padding, *array.shape[1:]), filler, array.dtype)])

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Capture a graph for each size of batch, and time it. A CPU stops at the first that is too slow."""
        self.kernels.use_threads(self.context.threads)
        sizes = [min(size, self.max_batch) for size in buckets(self.max_batch)]
        for size in sizes if self.graphed.enabled else reversed(sizes):
            states = [self.blank(slot) for slot in range(size)]
            self._step_seconds[size] = min(self._timed(states) for _ in range(_TIMINGS))
            if not self.graphed.enabled and self._step_seconds[size] > self.frame_seconds:
                break
        self.graphed.capturing = False

    def _timed(self, states: Sequence[S]) -> float:
        started = time.perf_counter()
        self.compute(states)
        return time.perf_counter() - started

    def _seconds_for(self, requests: int) -> float:
        sizes, seconds = zip(*sorted(self._step_seconds.items()), strict=True)
        return float(np.interp(requests, sizes, seconds, right=seconds[-1] * requests / sizes[-1]))

    @property
    def _running(self) -> int:
        return self.max_batch - len(self._free)

    def open(self, task: Task[S]) -> None:
        task.state = self.begin(task)
        if task.open or not task.request_is_open:  # a call's later stages wait for `step_seconds`
            self._admit(task, 0)

    def receive(self, task: Task[S], payload: Payload) -> None:
        if not task.state.admitted:
            self._admit(task, float(payload.get("step_seconds", [0])[0]))
        task.state.unread.append(iter(self.frames_of(task, payload)))
        task.state.read_on()

    def _admit(self, task: Task[S], earlier_seconds: float) -> None:
        task.state.admitted = True
        if not task.request_is_open:
            self._waiting[task] = None
            self._hand_out_slots()
            return
        name = self.context.name
        if not self._free:
            raise Overloaded(
                f"stage {name} has room for {self._running} calls; try again later, or add {name}.replicas"
            )
        calls = self._running - len(self._whole) + 1
        seconds = earlier_seconds + self._seconds_for(calls)
        if seconds > _BUSY_SHARE * self.frame_seconds and self.context.settings(FrameSettings).real_time:
            timing = f"up to stage {name}, {1000 * self.frame_seconds:.0f} ms would take {1000 * seconds:.0f} ms"
            fix = "try again later" if calls > 1 else "use a faster device, or send the audio whole"
            raise Overloaded(f"the server could not keep up with {calls} call(s): {timing}; {fix}")
        task.state.slot = self._free.pop()
        task.state.step_seconds = seconds
        if not task.state.frames:
            self._send_step_seconds(task)

    def _send_step_seconds(self, task: Task[S]) -> None:
        if task.state.step_seconds is not None and "step_seconds" in task.declared:
            task.emit(step_seconds=np.array([task.state.step_seconds], np.float32))
        task.state.step_seconds = None

    def _hand_out_slots(self) -> None:
        while self._waiting and self._free and len(self._whole) < max(1, self.max_batch // 2):
            task = next(iter(self._waiting))
            self._whole[task] = self._waiting.pop(task)
            task.state.slot = self._free.pop()
            task.wake()

    def ready(self, task: Task[S]) -> bool:
        if not task.state.frames:
            return task.input_ended
        return task.request_is_open or (task in self._whole and time.monotonic() >= self._quiet_from)

    def schedule(self, tasks: Sequence[Task[S]]) -> list[Task[S]]:
        batch = super().schedule(tasks)
        if not (calls := [task for task in batch if task.request_is_open and task.state.frames]):
            return batch
        self._quiet_from = time.monotonic() + _QUIET_SECONDS
        ending = [task for task in batch if not task.state.frames]
        joining = [task for task in self._whole if task.state.frames][:1]
        for task in joining:
            self._whole[task] = self._whole.pop(task)  # to the back
        return calls + ending + joining

    @torch.inference_mode()
    def step(self, batch: Sequence[Task[S]]) -> None:
        self.kernels.use_threads(self.context.threads)
        running = [task for task in batch if task.state.frames]
        results = self.compute([task.state for task in running]) if running else ()
        for task in batch:
            if not task.state.frames:
                self.end(task)
        for task, result in zip(running, results, strict=False):  # the rest is padding
            self._send_step_seconds(task)
            self.commit(task, result)
            task.state.frames.popleft()
            task.state.read_on()
            task.state.position += 1

    def drop(self, task: Task[S]) -> None:
        task.state.unread.clear()  # its generators hold the state, and so the input until the collector runs
        self._waiting.pop(task, None)
        self._whole.pop(task, None)
        if task.state.slot is not None:
            self._free.append(task.state.slot)
            self._hand_out_slots()

    def stats(self) -> dict[str, Any]:
        return {
            "device": str(self.kernels.device),
            "kernels": self.kernels.name,
            "kernel_fallbacks": self.kernels.fallbacks,
            "cuda_graphs": self.graphed.complete,
            "queued": len(self._waiting),
            "streams": self._running,
            "max_streams": self.max_batch,
        }
