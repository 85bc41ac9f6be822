"""Qwen2.5-Omni's codec: a flow from noise to a spectrogram, then a vocoder.

Through the solver's 36 evaluations a frame depends on 8.6 s of later codes, so no early speech can be exact.
Windows with a little context come close, since the noise is tied to the position.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as modeling

from omni import InvalidRequest, Payload, StageContext
from omni.engine import buckets, set_up_torch, to_device
from stages.qwen.codec import CodecState, CodecTask, DecodedChunk, QwenCodec
from stages.qwen.omni.checkpoint import OmniCheckpoint
from stages.qwen.omni2_5.flow import Flow
from stages.qwen.omni2_5.settings import Token2WavSampling, speakers

WINDOWS = (1, 2, 4, 8, 16)  # blocks of the flow's attention, 0.24 s each; the last repeats
# Blocks of context: what one evaluation sees.
BEHIND = 2
AHEAD = 1
FADE = 480  # samples over which one window gives way to the next
STEP_FRAMES = 2048  # of spectrogram in one batch, to bound a step


@dataclass(frozen=True)
class _VocoderCache:
    mel: Tensor  # [bins, frames]: the end of what has been spoken, as the vocoder's context
    overhang: Tensor  # the last window's audio past its end


_Task = CodecTask[_VocoderCache]


class Qwen25Codec(QwenCodec[_VocoderCache]):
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
        voices = speakers(checkpoint)
        with torch.inference_mode():
            self.flow = Flow(model.code2wav_dit_model, voices, self.device)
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
        most = {length: min(self.max_batch, self._max_windows(length)) for length in lengths}
        return sorted(((batch, n) for n in lengths for batch in buckets(most[n])), key=math.prod, reverse=True)

    def _max_windows(self, length: int) -> int:
        """Windows in a batch."""
        padded = self.flow.graphed_length(length) or length
        return max(1, STEP_FRAMES // (padded * self.repeats))

    def stats(self) -> dict[str, Any]:
        return super().stats() | {"cuda_graphs": self.flow.graphed.complete}

    def open(self, task: _Task) -> None:
        wait_for_all = Token2WavSampling(**task.sampling).wait_for_all
        sizes = [self.max_codes + 1] if wait_for_all else [self.block * blocks for blocks in WINDOWS]
        task.state = CodecState(sizes, wait_for_all)

    def receive(self, task: _Task, payload: Payload) -> None:
        super().receive(task, payload)
        if task.state.wait_for_all and len(task.state.frames) > self.max_codes:
            raise InvalidRequest(f"wait_for_all takes at most {self.max_codes} codes", "sampling.codec.wait_for_all")

    def _window(self, state: CodecState[_VocoderCache]) -> range:
        """The codes that the flow reads for the next chunk, as far as they have come."""
        stop = state.decoded + state.next_chunk + AHEAD * self.block
        return range(max(0, state.decoded - BEHIND * self.block), min(stop, len(state.frames)))

    def shape(self, task: _Task) -> Hashable | None:
        state = task.state
        if len(state.frames) < state.decoded + state.next_chunk + AHEAD * self.block and not task.input_ended:
            return None
        return len(self._window(state)), state.wait_for_all  # a batch has one mask

    def schedule(self, tasks: Sequence[_Task]) -> list[_Task]:
        batch = super().schedule(tasks)
        return batch[: self._max_windows(len(self._window(batch[0].state)))] if batch else []

    def decode(self, batch: Sequence[_Task]) -> list[DecodedChunk[_VocoderCache]]:
        states = [task.state for task in batch]
        windows = {task: self._window(task.state) for task in batch}
        codes = torch.tensor([task.state.frames[span.start : span.stop] for task, span in windows.items()])[..., 0]
        noise = torch.stack([self._noise(task.seed, span) for task, span in windows.items()])
        voices = [str(task.voice) for task in batch]
        solved = self.flow.solve(to_device(codes, self.device), noise, voices, states[0].wait_for_all)
        mels = []  # what has been spoken, as context; the new codes'; and those read ahead, which are made anew later
        for state, span, mel in zip(states, windows.values(), solved, strict=True):
            new = mel[:, (state.decoded - span.start) * self.repeats :]
            mels.append(torch.cat([state.cache.mel, new], 1) if state.cache else new)
        return list(map(self._crossfade, states, mels, self._vocode(mels)))

    def _noise(self, seed: int, codes: range) -> Tensor:
        """[frames, bins]. Any prefix of a CPU draw is the same, and is what the reference draws after this seed."""
        noise = torch.randn(codes.stop * self.repeats, self.bins, generator=torch.Generator().manual_seed(seed))
        return to_device(noise[codes.start * self.repeats :], self.device)

    def _vocode(self, mels: Sequence[Tensor]) -> list[Tensor]:
        """Those of one length go together. Each call ends with a wait for the device."""
        by_length = defaultdict(list)
        for index, mel in enumerate(mels):
            by_length[mel.shape[1]].append(index)
        audio: dict[int, Tensor] = {}
        for group in by_length.values():
            audio |= zip(group, self.vocoder(torch.stack([mels[i] for i in group])).view(len(group), -1), strict=True)
        return [audio[index] for index in range(len(mels))]

    def _crossfade(self, state: CodecState[_VocoderCache], mel: Tensor, audio: Tensor) -> DecodedChunk[_VocoderCache]:
        codes = min(state.next_chunk, len(state.frames) - state.decoded)
        start = state.cache.mel.shape[1] if state.cache else 0
        stop = start + codes * self.repeats
        samples = audio[start * self.hop : stop * self.hop].clone()
        if state.cache:
            fade = len(state.cache.overhang)
            samples[:fade] = state.cache.overhang.lerp(samples[:fade], torch.arange(fade) / fade)
        overhang = audio[stop * self.hop :][:FADE].clone()
        context = mel[:, max(0, stop - self.reach) : stop].clone()
        return DecodedChunk(state.decoded + codes, samples, _VocoderCache(context, overhang))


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
