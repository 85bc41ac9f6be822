"""Qwen2.5-Omni's codec: a flow from noise to a spectrogram, then a vocoder.

Through the solver's 36 evaluations a frame depends on 8.6 s of later codes, so no early speech can be exact.
Windows with a little context come close, since the noise is tied to the position.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as modeling

from omni import InvalidRequest, Payload, StageContext, Task
from omni.engine import set_up_torch, to_device
from stages.qwen.checkpoint import Checkpoint
from stages.qwen.codec import Codec, Voicing
from stages.qwen2_5_omni.voices import CodecSampling, speakers

WINDOWS = (1, 2, 4, 8, 16)  # blocks of the flow's attention, 0.24 s each; the last repeats
BEHIND, AHEAD = 2, 1  # blocks of context: what one evaluation sees
FADE = 480  # samples over which one window gives way to the next
STEP_FRAMES = 2048  # of spectrogram in one batch, to bound a step
_SOLVER_POINTS, _GUIDANCE = 10, 0.5  # the reference's


@dataclass(frozen=True)
class _Carried:
    mel: Tensor  # [bins, frames]: the end of what has been spoken, as the vocoder's context
    overhang: Tensor  # the last window's sound past its end


class Qwen25Codec(Codec):
    groups = 1

    def __init__(self, context: StageContext, checkpoint: Checkpoint) -> None:
        super().__init__(context)
        config, self.device = checkpoint.config(), set_up_torch(context)[0]
        weights = checkpoint.weights(self.device)
        model = weights.module(lambda: modeling.Qwen2_5OmniToken2WavModel._from_config(config), "", torch.float32)
        weights.check_all_used()
        self.flow, self.vocoder = model.code2wav_dit_model, model.code2wav_bigvgan_model
        self.codes = config.dit_config.num_embeds + 1
        self.repeats: int = config.dit_config.repeats  # spectrogram frames for each code
        self.block: int = config.dit_config.block_size // self.repeats  # in codes
        self.max_codes: int = config.dit_config.max_position_embeddings // self.repeats
        self.reach, self.hop = _geometry(config.bigvgan_config)
        with torch.inference_mode():
            self.voices = {name: self._condition(speaker) for name, speaker in speakers(checkpoint).items()}
            codes = torch.zeros(1, self.block, dtype=torch.long, device=self.device)
            self.vocoder(self._solve(codes, self._noise(0, range(self.block))[None], list(self.voices)[:1]))

    def _condition(self, speaker: dict[str, Tensor]) -> Tensor:
        """[2, features]: the speaker, and nobody, for guidance. The reference works this out 36 times a call."""
        vector, mel = (speaker[name].to(self.device, torch.float32) for name in ("cond", "ref_mel"))
        encoded = self.flow.input_embed.spk_encoder(torch.cat([mel, torch.zeros_like(mel)]))
        return torch.cat([encoded, torch.cat([vector, torch.zeros_like(vector)])], 1)

    def open(self, task: Task) -> None:
        task.state = Voicing(CodecSampling(**task.sampling))

    def receive(self, task: Task, payload: Payload) -> None:
        super().receive(task, payload)
        if task.state.settings.wait_for_all and len(task.state.frames) > self.max_codes:
            raise InvalidRequest(f"wait_for_all takes at most {self.max_codes} codes", "sampling.codec.wait_for_all")

    def _window(self, state: Voicing) -> tuple[range, range]:
        """The codes to speak and the codes to read, were there enough."""
        size = self.block * WINDOWS[min(state.windows, len(WINDOWS) - 1)]
        stop = self.max_codes + 1 if state.settings.wait_for_all else state.done + size
        return range(state.done, stop), range(max(0, state.done - BEHIND * self.block), stop + AHEAD * self.block)

    def shape(self, task: Task) -> Hashable | None:
        read, count = self._window(task.state)[1], len(task.state.frames)
        if count < read.stop and not task.input_ended:
            return None
        return min(count, read.stop) - read.start  # the flow has no mask for padding

    def schedule(self, tasks: Sequence[Task]) -> list[Task]:
        batch = super().schedule(tasks)
        length = self.shape(batch[0]) if batch else 1
        assert isinstance(length, int)
        return batch[: max(1, STEP_FRAMES // (length * self.repeats))]

    def decode(self, batch: Sequence[Task]) -> list[tuple[int, Tensor, Any]]:
        spans = [
            [range(span.start, min(span.stop, len(task.state.frames))) for span in self._window(task.state)]
            for task in batch
        ]
        pairs = list(zip(batch, spans, strict=True))
        codes = torch.tensor([task.state.frames[read.start : read.stop] for task, (_, read) in pairs])[..., 0]
        noise = torch.stack([self._noise(task.seed, read) for task, (_, read) in pairs])
        mels = self._solve(to_device(codes, self.device), noise, [str(task.voice) for task in batch])
        return [
            (
                speak.stop,
                *self._vocode(task.state.carried, mel[:, (speak.start - read.start) * self.repeats :], len(speak)),
            )
            for (task, (speak, read)), mel in zip(pairs, mels, strict=True)
        ]

    def _noise(self, seed: int, codes: range) -> Tensor:
        """[frames, bins]. Any prefix of a CPU draw is the same, and is what the reference draws after this seed."""
        noise = torch.randn(codes.stop * self.repeats, self.flow.mel_dim, generator=torch.Generator().manual_seed(seed))
        return to_device(noise[codes.start * self.repeats :], self.device)

    def _solve(self, codes: Tensor, noise: Tensor, voices: Sequence[str]) -> Tensor:
        """codes [batch, codes], noise [batch, frames, bins] -> the spectrogram [batch, bins, frames]."""
        flow, frames = self.flow, noise.shape[1]
        voice = torch.stack([self.voices[name] for name in voices], 1).flatten(0, 1)[:, None].expand(-1, frames, -1)
        encoded, vector = voice.split([flow.config.enc_dim, flow.config.enc_emb_dim], 2)
        fixed = torch.cat([encoded, flow.text_embed(torch.cat([codes, torch.zeros_like(codes)])), vector], 2)
        places = torch.arange(frames, device=self.device)
        rotation, blocks = flow.rotary_emb(noise, places[None]), places // flow.block_size
        distance = (blocks - blocks[:, None])[None, None].float()

        def velocity(time: Tensor, x: Tensor) -> Tensor:
            hidden, moment = (
                flow.input_embed.proj(torch.cat([x.repeat(2, 1, 1), fixed], 2)),
                flow.time_embed(time[None]),
            )
            for layer in flow.transformer_blocks:
                hidden = layer(hidden, moment, position_embeddings=rotation, block_diff=distance)
            guided, free = flow.proj_out(flow.norm_out(hidden, moment)).chunk(2)
            return guided + (guided - free) * _GUIDANCE

        even = torch.linspace(0, 1, _SOLVER_POINTS, device=self.device)
        x = noise
        for start, stop in pairwise(1 - torch.cos(torch.pi / 2 * even)):  # Runge-Kutta's 3/8 rule
            step = stop - start
            k1 = velocity(start, x)
            k2 = velocity(start + step / 3, x + step * k1 / 3)
            k3 = velocity(start + step * 2 / 3, x + step * (k2 - k1 / 3))
            k4 = velocity(stop, x + step * (k1 - k2 + k3))
            x = x + (k1 + 3 * (k2 + k3) + k4) * step / 8
        return x.mT

    def _vocode(self, carried: _Carried | None, mel: Tensor, codes: int) -> tuple[Tensor, _Carried]:
        """`mel` is that of `codes` new codes, then of those read ahead, which the next window makes anew."""
        before = carried.mel if carried else mel[:, :0]
        mel = torch.cat([before, mel], 1)
        start, stop = before.shape[1], before.shape[1] + codes * self.repeats
        sound = self.vocoder(mel[None]).view(-1)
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
    reach, rate = 3.0, 1
    for stride, kernel in zip(config.upsample_rates, config.upsample_kernel_sizes, strict=True):
        rate *= stride
        reach += (kernel / 2 + widest) / rate
    return math.ceil(reach), rate
