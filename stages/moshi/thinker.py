"""Moshi as a stage: for each frame of the caller's codes, a frame of its own, and perhaps a piece of text."""

import codecs
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from sentencepiece import SentencePieceProcessor
from torch import Tensor

from omni import Completion, ConfigError, InvalidRequest, Payload, StageContext, Task
from omni.engine import FrameStage, FrameState, Graphed, Transfer, Weights, cache_mb, choose_kernels, to_device
from stages import mimi
from stages.moshi import persona
from stages.moshi.checkpoint import CODEBOOKS, DELAYS, PREFILL_CHUNK, Checkpoint
from stages.moshi.model import Moshi
from stages.moshi.settings import MoshiSettings, PersonaSampling

_CPU_CACHE_MB = 4096
_AUDIO_TEMPERATURE = 0.8
_STEPS_PER_CHUNK = 4  # of a prompt, which costs about a step. Admission leaves a fifth of the time free
_OWN = 1 + CODEBOOKS  # tokens of a row that the model chooses; the rest are the caller's codes
_DELAYS = np.array(DELAYS)
_OWN_DELAYED, _HEARD_DELAYED = np.split(_DELAYS > 0, [_OWN])
_NO_TEXT = (0, persona.PAD)


@dataclass(eq=False)
class _Call(FrameState):
    sampling: list[list[float]] = field(default_factory=lambda: [[1, 1], [1, 1]])  # as `Moshi` takes it
    seed: int = 0  # of the next step
    chosen: np.ndarray = field(default_factory=lambda: np.zeros(_OWN, np.int64))  # in the last step
    heard: np.ndarray = field(default_factory=lambda: np.zeros(CODEBOOKS, np.int64))  # the last frame
    prompt: deque[Tensor] = field(default_factory=deque)  # chunks still to be read: [rows, width], or [rows, 17] tokens
    first_output: int = 1  # the position whose step completes the first frame
    text: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace"))


class MoshiThinker(FrameStage[_Call]):
    """All codebooks but the first lag by a frame. So a step's row, and the frame that it completes, mix two steps."""

    frame_seconds = mimi.FRAME_SECONDS
    accepts_on_emit = True

    def __init__(self, context: StageContext, checkpoint: Checkpoint, system_prompt: str | None) -> None:
        kernels = choose_kernels(context)
        self._checkpoint = checkpoint
        self._system_prompt = system_prompt
        self._steps_since_chunk = 0
        self._initial = np.array([checkpoint.text_card, *[checkpoint.card] * 2 * CODEBOOKS])
        self._tokenizer = SentencePieceProcessor(str(checkpoint.file(checkpoint.tokenizer_name)))
        self._voices = {name: persona.Voice.read(name, data) for name, data in checkpoint.voices().items()}
        self.model = Moshi(checkpoint, Weights(checkpoint.fetch(), kernels.device), kernels)

        settings = context.settings(MoshiSettings)
        on_gpu = kernels.device.type == "cuda"
        megabytes = cache_mb(context, kernels.device, []) if on_gpu else settings.kv_cache_mb or _CPU_CACHE_MB
        needed = checkpoint.ring_bytes(str(kernels.dtype).removeprefix("torch.")) / 2**20
        if megabytes < needed:
            problem = f"a call needs {needed:.0f} MB of KV cache, and there are {megabytes:.0f}"
            raise ConfigError(f"{problem}; raise {context.name}.kv_cache_mb, or use a larger GPU")
        super().__init__(context, kernels, min(settings.max_batch, int(megabytes // needed)))
        self.model.attach(self.max_batch)
        self.graphed = Graphed(self.model, kernels.device, self.model.rings.resident)
        self.warm_up()

    def begin(self, task: Task[_Call]) -> _Call:
        sampling = PersonaSampling(**task.sampling)
        audio_temperature = sampling.audio_temperature
        if audio_temperature is None:
            audio_temperature = _AUDIO_TEMPERATURE if sampling.temperature else 0
        call = _Call(sampling=[[sampling.temperature, sampling.top_k], [audio_temperature, sampling.audio_top_k]])
        call.seed = task.seed_at(0)
        if self._checkpoint.has_prompt:
            role = self._system_prompt if sampling.instructions is None else sampling.instructions
            self._add_prompt(call, self._voices[str(task.voice)], role or "")
        return call

    def _add_prompt(self, call: _Call, voice: persona.Voice, role: str) -> None:
        """Its last row is an ordinary step, since the first text token and code are chosen after it."""
        rows = persona.prompt_rows(voice, role, self._tokenizer)
        call.first_output = len(voice.embeddings) + len(rows)
        if call.first_output > self._checkpoint.window:
            problem = f"the voice and the instructions take {call.first_output} frames"
            raise InvalidRequest(
                f"{problem}, and the context has {self._checkpoint.window}; shorten them", "instructions"
            )
        for part in (voice.embeddings, torch.from_numpy(rows[:-1])):
            call.prompt.extend(part.split(PREFILL_CHUNK))
        call.chosen, call.heard = np.split(rows[-1], [_OWN])
        call.frames.append(call.heard)

    def blank(self, slot: int) -> _Call:
        return _Call(deque([np.zeros(CODEBOOKS, np.int64)]), self._checkpoint.window, slot)

    def frames_of(self, task: Task[_Call], payload: Payload) -> Iterable[np.ndarray]:
        codes = np.asarray(payload.get("codes", np.zeros((0, CODEBOOKS), np.int64)))
        if codes.shape[1] != CODEBOOKS or ((codes < 0) | (codes >= self._checkpoint.card)).any():
            raise InvalidRequest(f"codes must be [frames, {CODEBOOKS}], and below {self._checkpoint.card}", "inputs")
        return codes

    @torch.inference_mode()
    def step(self, batch: Sequence[Task[_Call]]) -> None:
        """Prompts are read a chunk at a time, while no call's frame waits, and otherwise every few steps."""
        reading = [task for task in batch if task.state.prompt]
        stepping = [task for task in batch if not task.state.prompt]
        calls_wait = any(task.request_is_open for task in stepping)
        if reading and (not calls_wait or self._steps_since_chunk >= _STEPS_PER_CHUNK):
            self._read_prompt(reading[0].state)
            self._steps_since_chunk = 0
        else:
            super().step(stepping)
            self._steps_since_chunk += 1

    def _read_prompt(self, call: _Call) -> None:
        self.kernels.use_threads(self.context.threads)
        chunk = to_device(call.prompt[0], self.kernels.device)
        x = chunk.to(self.kernels.dtype) if chunk.is_floating_point() else self.model.embed(chunk)
        with Transfer(x.device) as transfer:
            layout = self.model.rings.lay_out([(call.slot or 0, call.position + i) for i in range(len(x))], transfer)
        self.model.temporal(F.pad(x, (0, 0, 0, len(layout[0]) - len(x))), *layout)
        call.position += len(x)
        call.prompt.popleft()

    def compute(self, states: Sequence[_Call]) -> np.ndarray:
        arrays = [
            self.padded([self._row(call) for call in states]),
            self.padded([[call.seed] for call in states]),
            self.padded([call.sampling for call in states], 1).astype(np.float32),
        ]
        places = [(call.slot or 0, call.position) for call in states]
        with Transfer(self.kernels.device) as transfer:
            inputs = [*map(transfer.add, arrays), *self.model.rings.lay_out(places, transfer)]
        return self.graphed(*inputs)[0].cpu().numpy()

    def _row(self, call: _Call) -> np.ndarray:
        row = np.concatenate([call.chosen, np.where(_HEARD_DELAYED, call.heard, call.frames[0])])
        return np.where(call.position <= _DELAYS, self._initial, row)

    def commit(self, task: Task[_Call], result: np.ndarray) -> None:
        call = task.state
        if call.position < call.first_output:  # the delayed codes are those of a prompt's last frame
            result = np.where(_OWN_DELAYED, call.chosen, result)
        else:
            frame = np.where(_OWN_DELAYED, result, call.chosen)
            task.emit(codes=frame[None, 1:])
            if (token := int(frame[0])) not in _NO_TEXT:
                task.emit(text=Completion(call.text.decode(self._bytes_of(token)), (token,)))
        call.chosen = result
        call.heard = call.frames[0]
        call.seed = task.seed_at(call.position + 1)

    def _bytes_of(self, token: int) -> bytes:
        piece = self._tokenizer.id_to_piece(token)
        if self._tokenizer.is_byte(token):
            return bytes.fromhex(piece[3:5])
        return b"" if self._tokenizer.is_control(token) else piece.replace("▁", " ").encode()

    def end(self, task: Task[_Call]) -> None:
        call = task.state
        prompt = call.first_output if self._checkpoint.has_prompt else 0
        task.finish(prompt_tokens=prompt, completion_tokens=max(0, call.position - call.first_output))
