"""Kokoro's latents to sound, a phrase at a time: its norms span the phrase, so no part can come sooner."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from omni import InvalidRequest, Payload, Speech, Stage, StageContext, Task
from omni.engine import set_up_torch, to_device
from stages.kokoro.files import Files
from stages.kokoro.generator import HARMONIC_STEPS, RATE, Generator
from stages.speaking.onnx_files import read_model
from stages.speaking.pauses import silence

MAX_FRAMES = 80 * 150  # 150 s, which the longest phrase stays under at the lowest speed
_SILENT = 0.01  # of the peak; the noise at a phrase's end lies just below
_MARGIN = RATE // 25  # samples of silence that stay at each end
_CHUNK = RATE // 2


@dataclass
class _State:
    work: Iterator[None] | None = None  # on the phrase at the head of the inbox
    text_end: int = 0


class KokoroCodec(Stage[_State]):
    """A step is one block of the generator, so that a long phrase does not hold up another request's first."""

    def __init__(self, context: StageContext, files: Files) -> None:
        super().__init__(context)
        self._device, _ = set_up_torch(context)
        self.generator = Generator(read_model(files.onnx(), "Kokoro").graph, self._device)
        shapes = [(8, 512), (8 * HARMONIC_STEPS + 1, 22), (128,)]
        with torch.inference_mode():
            list(self.generator(*(torch.zeros(shape, device=self._device) for shape in shapes)))

    def open(self, task: Task[_State]) -> None:
        task.state = _State()

    @torch.inference_mode()
    def step(self, batch: Sequence[Task[_State]]) -> None:
        (task,) = batch
        if not task.inbox:
            task.finish()
            return
        state = task.state
        state.work = state.work or self._speak(task, task.inbox[0])
        try:
            next(state.work)
        except StopIteration:
            state.work = None
            task.inbox.popleft()

    def _speak(self, task: Task[_State], chunk: Payload) -> Iterator[None]:
        frames = len(chunk["latents"])
        if not 0 < frames <= MAX_FRAMES or len(chunk["harmonics"]) != frames * HARMONIC_STEPS + 1:
            problem = f"latents take 1 to {MAX_FRAMES} frames, and harmonics {HARMONIC_STEPS} for each and one more"
            raise InvalidRequest(problem, "inputs")
        before, after = (silence(chunk, name, RATE) for name in ("pause", "pause_after"))
        inputs = (torch.tensor(np.asarray(chunk[name])) for name in ("latents", "harmonics", "style"))
        sound = yield from self.generator(*(to_device(tensor, self._device) for tensor in inputs))
        samples = trimmed(sound.cpu().numpy())
        state = task.state
        if len(before):
            task.emit(audio=Speech(before, RATE, state.text_end))
        for start in range(0, len(samples), _CHUNK):
            spoken = (start + _CHUNK) / len(samples) * frames
            state.text_end = max([state.text_end, *(end for frame, end in chunk.get("marks", ()) if frame <= spoken)])
            task.emit(audio=Speech(samples[start : start + _CHUNK], RATE, state.text_end))
        if len(after):
            task.emit(audio=Speech(after, RATE, state.text_end))

    def drop(self, task: Task[_State]) -> None:
        task.state.work = None  # a cycle, which would keep its activations until the collector runs


def trimmed(samples: NDArray[np.float32]) -> NDArray[np.float32]:
    """The model puts about 0.3 s of silence before a phrase, and 0.5 s after it."""
    (sounding,) = np.nonzero(np.abs(samples) > _SILENT * np.abs(samples).max())
    return samples[max(0, sounding[0] - _MARGIN) : sounding[-1] + _MARGIN] if len(sounding) else samples[:_MARGIN]
