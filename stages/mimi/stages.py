"""Mimi's halves as stages. They go frame by frame, so the result does not depend on how the input was cut."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from omni import Audio, InvalidRequest, Payload, StageContext, Task
from omni.engine import FrameStage, FrameState, Graphed, Transfer, choose_kernels
from omni.media import Resampler
from omni.models import FrameSettings
from stages.mimi.checkpoint import FRAME, FRAME_SECONDS, RATE, Checkpoint, EncoderSampling
from stages.mimi.model import SPARE, TOKENS, ZEROS, Carried, Decoder, Encoder, Half, state_rows

_RATES = range(1000, 384_001)
_DEFAULT_CODEBOOKS = EncoderSampling().codebooks


@dataclass(eq=False)
class _State(FrameState):
    codebooks: int = _DEFAULT_CODEBOOKS
    resampler: Resampler = field(default_factory=lambda: Resampler(RATE))
    rest: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))  # samples that fill no frame yet

    def cut_into_frames(self, audio: Audio) -> Iterator[np.ndarray]:
        """It resamples a second at a time."""
        rate = audio.sample_rate
        for start in range(0, len(audio.samples), rate):
            samples = np.concatenate([self.rest, self.resampler.push(audio.samples[start : start + rate], rate)])
            whole, self.rest = np.split(samples, [len(samples) // FRAME * FRAME])
            yield from whole.reshape(-1, FRAME)


class _MimiStage(FrameStage[_State]):
    frame_seconds = FRAME_SECONDS
    model: Half

    def __init__(self, context: StageContext) -> None:
        """It computes in float32 on any device, as Kyutai's own does: 16 bits would choose other codes."""
        kernels = choose_kernels(replace(context, config=context.config.model_copy(update={"dtype": "float32"})))
        super().__init__(context, kernels, context.settings(FrameSettings).max_batch)

    def run(self, states: Sequence[_State], *more: np.ndarray) -> np.ndarray:
        """`graphed` gets the frames, the rows to read and to write, any `more`, and then the layout."""
        places = [(state.slot or 0, state.position) for state in states]
        read, write = zip(*(state_rows(*place) for place in places), strict=True)
        arrays = [
            self.padded([state.frames[0] for state in states]),
            self.padded(read, ZEROS),
            self.padded(write, SPARE),
        ]
        tokens = [(slot, TOKENS * position + token) for slot, position in places for token in range(TOKENS)]
        with Transfer(self.kernels.device) as transfer:
            inputs = [*map(transfer.add, [*arrays, *more]), *self.model.rings.lay_out(tokens, transfer)]
        return self.graphed(*inputs)[0].cpu().numpy()


class MimiEncoder(_MimiStage):
    model: Encoder

    def __init__(self, context: StageContext, checkpoint: Checkpoint) -> None:
        super().__init__(context)
        self.model = Encoder(self.kernels, checkpoint, self.max_batch)
        self.graphed = Graphed(self._encode, self.kernels.device, self.model.rings.resident)
        self.warm_up()

    def _encode(self, samples: Tensor, read: Tensor, write: Tensor, codebooks: Tensor, *layout: Tensor) -> list[Tensor]:
        """The count of `codebooks` comes as a length, since a graph takes only tensors."""
        return [self.model(samples, Carried(read, write), layout, len(codebooks))]

    def begin(self, task: Task[_State]) -> _State:
        codebooks = EncoderSampling(**task.sampling).codebooks
        if codebooks > self.model.codebooks:
            raise InvalidRequest(f"codebooks must be at most {self.model.codebooks}", "sampling.encoder.codebooks")
        return _State(codebooks=codebooks)

    def blank(self, slot: int) -> _State:
        return _State(deque([np.zeros(FRAME, np.float32)]), self.model.rings.window, slot)

    def frames_of(self, task: Task[_State], payload: Payload) -> Iterable[np.ndarray]:
        audio = payload["audio"]
        if audio.sample_rate not in _RATES or not np.isfinite(audio.samples).all():
            raise InvalidRequest("audio must be finite samples at 1 to 384 kHz", "audio")
        if audio.duration > self.context.limits.max_audio_seconds:
            raise InvalidRequest("the audio is too long; send it open, or raise limits.max_audio_seconds", "audio")
        return task.state.cut_into_frames(audio)

    def end(self, task: Task[_State]) -> None:
        """Silence fills up the last frame."""
        state = task.state
        samples = np.concatenate([state.rest, state.resampler.flush()])
        state.frames.extend(np.pad(samples, (0, -len(samples) % FRAME)).reshape(-1, FRAME))
        state.rest = samples[:0]
        state.resampler = Resampler(RATE)
        if not state.frames:
            task.finish()

    def compute(self, states: Sequence[_State]) -> np.ndarray:
        """A CUDA graph makes all codebooks, so that it serves any request."""
        wanted = self.model.codebooks if self.graphed.enabled else max(state.codebooks for state in states)
        return self.run(states, np.zeros(wanted, np.int64))

    def commit(self, task: Task[_State], result: np.ndarray) -> None:
        task.emit(codes=result[None, : task.state.codebooks])


class MimiCodec(_MimiStage):
    model: Decoder

    def __init__(self, context: StageContext, checkpoint: Checkpoint) -> None:
        super().__init__(context)
        self.model = Decoder(self.kernels, checkpoint, self.max_batch)
        self.graphed = Graphed(self._decode, self.kernels.device, self.model.rings.resident)
        self.warm_up()

    def _decode(self, codes: Tensor, read: Tensor, write: Tensor, *layout: Tensor) -> list[Tensor]:
        return [self.model(codes, Carried(read, write), layout)]

    def begin(self, task: Task[_State]) -> _State:
        return _State()

    def blank(self, slot: int) -> _State:
        return _State(deque([np.zeros(self.model.codebooks, np.int64)]), self.model.rings.window, slot)

    def frames_of(self, task: Task[_State], payload: Payload) -> Iterable[np.ndarray]:
        codes = np.asarray(payload.get("codes", np.zeros((0, 1), np.int64)))
        model = self.model
        if not 0 < codes.shape[1] <= model.codebooks or ((codes < 0) | (codes >= model.codes)).any():
            raise InvalidRequest(f"codes must be [frames, 1 to {model.codebooks}], and below {model.codes}", "inputs")
        absent = np.full(model.codebooks - codes.shape[1], model.codes)
        return (np.concatenate([frame, absent]) for frame in codes)

    def compute(self, states: Sequence[_State]) -> np.ndarray:
        return self.run(states)

    def commit(self, task: Task[_State], result: np.ndarray) -> None:
        task.emit(audio=Audio(result, RATE))
