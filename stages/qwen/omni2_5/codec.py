"""Qwen2.5-Omni's codec: a flow from noise to a spectrogram, then a vocoder.

Through the solver's 36 evaluations a frame depends on 8.6 s of later codes, so no early speech can be exact.
Windows with a little context come close, since the noise is tied to the position.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as modeling

from omni import InvalidRequest, Payload, StageContext, Task
from omni.engine import buckets, set_up_torch, to_device
from stages.qwen.codec import CodecState, QwenCodec
from stages.qwen.omni.checkpoint import OmniCheckpoint
from stages.qwen.omni2_5.flow import Flow
from stages.qwen.omni2_5.voices import Token2WavSampling, speakers

WINDOWS = (1, 2, 4, 8, 16)  # blocks of the flow's attention, 0.24 s each; the last repeats
BEHIND = 2
AHEAD = 1  # blocks of context: what one evaluation sees
FADE = 480  # samples over which one window gives way to the next
STEP_FRAMES = 2048  # of spectrogram in one batch, to bound a step


@dataclass(frozen=True)
class _Carried:
    mel: Tensor  # [bins, frames]: the end of what has been spoken, as the vocoder's context
    overhang: Tensor  # the last window's sound past its end


class Qwen25Codec(QwenCodec):
    groups = 1

    def __init__(self, context: StageContext, checkpoint: OmniCheckpoint) -> None:
        super().__init__(context)
        config = checkpoint.config()
        self.device = set_up_torch(context)[0]
        weights = checkpoint.weights(self.device)
        model = weights.module(lambda: modeling.Qwen2_5OmniToken2WavModel._from_config(config), "", torch.float32)
        weights.check_all_used()
        self.vocoder = model.code2wav_bigvgan_model
        self.bins = model.code2wav_dit_model.mel_dim
        self.codes = config.dit_config.num_embeds + 1
        self.repeats: int = config.dit_config.repeats  # spectrogram frames for each code
        self.block: int = config.dit_config.block_size // self.repeats  # in codes
        self.max_codes: int = config.dit_config.max_position_embeddings // self.repeats
        self.reach, self.hop = _geometry(config.bigvgan_config)
        with torch.inference_mode():
            self.flow = Flow(model.code2wav_dit_model, voices := speakers(checkpoint), self.device)
            if self.flow.graphed.enabled:
                self.flow.capture(self._usual_shapes())
            codes = torch.zeros(1, self.block, dtype=torch.long, device=self.device)
            self.vocoder(self.flow.solve(codes, self._noise(0, range(self.block))[None], list(voices)[:1], False))

    def _usual_shapes(self) -> list[tuple[int, int]]:
        """(batch, codes read) of the streamed windows, largest first. A reply's last is padded to one of them."""
        done = accumulate(WINDOWS, initial=0)
        lengths = {
            (min(before, BEHIND) + size + AHEAD) * self.block for before, size in zip(done, WINDOWS, strict=False)
        }
        most = {length: min(self.max_batch, self._most(length)) for length in lengths}
        return sorted(((batch, n) for n in lengths for batch in buckets(most[n])), key=math.prod, reverse=True)

    def _most(self, length: int) -> int:
        """Windows in a batch."""
        padded = min((each for each in self.flow.lengths if each >= length), default=length)
        return max(1, STEP_FRAMES // (padded * self.repeats))

    def stats(self) -> dict[str, Any]:
        return super().stats() | {"cuda_graphs": self.flow.graphed.complete}

    def open(self, task: Task) -> None:
        task.state = CodecState(Token2WavSampling(**task.sampling))

    def receive(self, task: Task, payload: Payload) -> None:
        super().receive(task, payload)
        if task.state.settings.wait_for_all and len(task.state.frames) > self.max_codes:
            raise InvalidRequest(f"wait_for_all takes at most {self.max_codes} codes", "sampling.codec.wait_for_all")

    def _window(self, state: CodecState) -> tuple[range, range]:
        """The codes to speak and the codes to read, were there enough."""
        size = self.block * WINDOWS[min(state.windows, len(WINDOWS) - 1)]
        stop = self.max_codes + 1 if state.settings.wait_for_all else state.done + size
        return range(state.done, stop), range(max(0, state.done - BEHIND * self.block), stop + AHEAD * self.block)

    def shape(self, task: Task) -> Hashable | None:
        if len(task.state.frames) < self._window(task.state)[1].stop and not task.input_ended:
            return None
        return self._length(task), task.state.settings.wait_for_all  # a batch has one mask

    def _length(self, task: Task) -> int:
        read = self._window(task.state)[1]
        return min(len(task.state.frames), read.stop) - read.start

    def schedule(self, tasks: Sequence[Task]) -> list[Task]:
        batch = super().schedule(tasks)
        return batch and batch[: self._most(self._length(batch[0]))]

    def decode(self, batch: Sequence[Task]) -> list[tuple[int, Tensor, Any]]:
        spans = [
            [range(span.start, min(span.stop, len(task.state.frames))) for span in self._window(task.state)]
            for task in batch
        ]
        pairs = list(zip(batch, spans, strict=True))
        codes = torch.tensor([task.state.frames[read.start : read.stop] for task, (_, read) in pairs])[..., 0]
        noise = torch.stack([self._noise(task.seed, read) for task, (_, read) in pairs])
        voices = [str(task.voice) for task in batch]
        exact = batch[0].state.settings.wait_for_all
        made = self.flow.solve(to_device(codes, self.device), noise, voices, exact)
        mels = []  # what has been spoken, as context; the new codes'; and those read ahead, which are made anew later
        for (task, (speak, read)), mel in zip(pairs, made, strict=True):
            new = mel[:, (speak.start - read.start) * self.repeats :]
            mels.append(torch.cat([task.state.carried.mel, new], 1) if task.state.carried else new)
        sounds = self._vocode(mels)
        return [
            (speak.stop, *self._join(task.state.carried, mel, sound, len(speak)))
            for (task, (speak, _)), mel, sound in zip(pairs, mels, sounds, strict=True)
        ]

    def _noise(self, seed: int, codes: range) -> Tensor:
        """[frames, bins]. Any prefix of a CPU draw is the same, and is what the reference draws after this seed."""
        noise = torch.randn(codes.stop * self.repeats, self.bins, generator=torch.Generator().manual_seed(seed))
        return to_device(noise[codes.start * self.repeats :], self.device)

    def _vocode(self, mels: Sequence[Tensor]) -> list[Tensor]:
        """Those of one length go together. Each call ends with a wait for the device."""
        sounds: dict[int, Tensor] = {}
        for _, alike in groupby(sorted((mel.shape[1], i) for i, mel in enumerate(mels)), lambda pair: pair[0]):
            group = [i for _, i in alike]
            sounds |= zip(group, self.vocoder(torch.stack([mels[i] for i in group])).view(len(group), -1), strict=True)
        return [sounds[i] for i in range(len(mels))]

    def _join(self, carried: _Carried | None, mel: Tensor, sound: Tensor, codes: int) -> tuple[Tensor, _Carried]:
        start = carried.mel.shape[1] if carried else 0
        stop = start + codes * self.repeats
        spoken = sound[start * self.hop : stop * self.hop].clone()
        if carried:
            fade = len(carried.overhang)
            spoken[:fade] = carried.overhang.lerp(spoken[:fade], torch.arange(fade) / fade)
        overhang = sound[stop * self.hop :][:FADE].clone()
        return spoken, _Carried(mel[:, max(0, stop - self.reach) : stop].clone(), overhang)


def _geometry(config: Any) -> tuple[int, int]:
    """The vocoder's (frames of context to either side, samples per frame)."""
    # Each convolution of a residual block follows an activation that is filtered over 6 steps.
    blocks = zip(config.resblock_kernel_sizes, config.resblock_dilation_sizes, strict=True)
    widest = max(sum((kernel - 1) * (dilation + 1) / 2 + 12 for dilation in dilations) for kernel, dilations in blocks)
    reach = 3.0
    rate = 1
    for stride, kernel in zip(config.upsample_rates, config.upsample_kernel_sizes, strict=True):
        rate *= stride
        reach += (kernel / 2 + widest) / rate
    return math.ceil(reach), rate
