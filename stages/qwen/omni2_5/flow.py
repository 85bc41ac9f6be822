"""The flow of Qwen2.5-Omni's codec, from noise to a spectrogram."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.engine import Graphed, bucket

_SOLVER_POINTS = 10
_GUIDANCE = 0.5  # the reference's
_FAR = 1 << 20  # blocks between real frames and padding, so that neither attends to the other


class Flow:
    def __init__(self, model: Any, speakers: Mapping[str, dict[str, Tensor]], device: torch.device) -> None:
        self._model = model
        self._device = device
        self._voices = {name: self._condition(speaker) for name, speaker in speakers.items()}
        self.graphed = Graphed(self._velocity, device)
        self._lengths: list[int] = []  # in codes, that have graphs

    def _condition(self, speaker: dict[str, Tensor]) -> Tensor:
        """[2, features]: the speaker, and none, for guidance. The reference works this out 36 times a call."""
        vector, mel = (speaker[name].to(self._device, torch.float32) for name in ("cond", "ref_mel"))
        encoded = self._model.input_embed.spk_encoder(torch.cat([mel, torch.zeros_like(mel)]))
        return torch.cat([encoded, torch.cat([vector, torch.zeros_like(vector)])], 1)

    def capture(self, shapes: Iterable[tuple[int, int]]) -> None:
        """A graph for each (batch, codes). They keep the TF32 that is on meanwhile, and eager calls stay exact."""
        allowed = torch.backends.cuda.matmul.allow_tf32
        torch.backends.cuda.matmul.allow_tf32 = True
        try:
            for batch, length in shapes:
                codes = torch.zeros(batch, length, dtype=torch.long, device=self._device)
                x = torch.zeros(batch, length * self._model.config.repeats, self._model.mel_dim, device=self._device)
                self.graphed(x.new_zeros(()), x, *self._conditions(codes, [next(iter(self._voices))] * batch, x, 0))
                self._lengths.append(length)
        finally:
            torch.backends.cuda.matmul.allow_tf32 = allowed
            self.graphed.capturing = False

    def graphed_length(self, codes: int) -> int | None:
        """The shortest that has a graph and holds this many."""
        return min((length for length in self._lengths if length >= codes), default=None)

    def solve(self, codes: Tensor, noise: Tensor, voices: Sequence[str], exact: bool) -> Tensor:
        """codes [batch, codes], noise [batch, frames, bins] -> the spectrogram [batch, bins, frames]."""
        batch, length = codes.shape
        frames = noise.shape[1]
        x = noise
        padded = None if exact else self.graphed_length(length)
        if padded:
            spare = bucket(batch) - batch
            codes = F.pad(codes, (0, padded - length, 0, spare))
            voices = [*voices, *[voices[0]] * spare]
            x = F.pad(x, (0, 0, 0, padded * frames // length - frames, 0, spare))
        conditions = self._conditions(codes, voices, x, frames)
        evaluate = self.graphed if padded else self._velocity

        def velocity(time: Tensor, x: Tensor) -> Tensor:
            return evaluate(time, x, *conditions)[0]

        even = torch.linspace(0, 1, _SOLVER_POINTS, device=self._device)
        for start, stop in pairwise(1 - torch.cos(torch.pi / 2 * even)):  # Runge-Kutta's 3/8 rule
            step = stop - start
            k1 = velocity(start, x)
            k2 = velocity(start + step / 3, x + step * k1 / 3)
            k3 = velocity(start + step * 2 / 3, x + step * (k2 - k1 / 3))
            k4 = velocity(stop, x + step * (k1 - k2 + k3))
            x = x + (k1 + 3 * (k2 + k3) + k4) * step / 8
        return x[:batch, :frames].mT

    def _conditions(self, codes: Tensor, voices: Sequence[str], x: Tensor, real: int) -> list[Tensor]:
        """What stays the same over a solve. The frames from `real` on are padding."""
        model = self._model
        frames = x.shape[1]
        voice = torch.stack([self._voices[name] for name in voices], 1).flatten(0, 1)[:, None].expand(-1, frames, -1)
        encoded, vector = voice.split([model.config.enc_dim, model.config.enc_emb_dim], 2)
        fixed = torch.cat([encoded, model.text_embed(torch.cat([codes, torch.zeros_like(codes)])), vector], 2)
        positions = torch.arange(frames, device=self._device)
        blocks = (positions // model.block_size + _FAR * (positions >= real)).float()
        return [fixed, *model.rotary_emb(x, positions[None]), (blocks - blocks[:, None])[None, None]]

    def _velocity(
        self, time: Tensor, x: Tensor, fixed: Tensor, cos: Tensor, sin: Tensor, distance: Tensor
    ) -> list[Tensor]:
        model = self._model
        hidden = model.input_embed.proj(torch.cat([x.repeat(2, 1, 1), fixed], 2))
        time_embeds = model.time_embed(time[None])
        for layer in model.transformer_blocks:
            hidden = layer(hidden, time_embeds, position_embeddings=(cos, sin), block_diff=distance)
        guided, free = model.proj_out(model.norm_out(hidden, time_embeds)).chunk(2)
        return [guided + (guided - free) * _GUIDANCE]
