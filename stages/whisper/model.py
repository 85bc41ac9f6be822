"""Whisper's network on the engine. With all of its padding, its logits equal transformers'."""

import math
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from omni.engine import STEP_TOKENS, CrossDecoder, Encoder, Feed, Kernels, Weights, buckets, to_device
from stages.listening.activity import FRAME, Samples

_FFT = 400
_HOP = 160
# Frames of padding: those kept after the sound, how many one stands for further on, and those kept at the end.
_MARGIN = 50
_STRIDE = 16
_TAIL = 8
MAX_BANNED = 4


class Step(NamedTuple):
    """What a sequence asks of the decoder."""

    feed: Feed
    banned: Sequence[int] = ()  # up to MAX_BANNED tokens that must not come next


class Prediction(NamedTuple):
    token: int  # the likeliest that is text or the end
    logprob: float
    controls: NDArray[np.float32]  # the log-probabilities among the control tokens, from the end token on
    attention: NDArray[np.float32]  # [alignment heads, frames]


class Whisper:
    def __init__(
        self, config: Any, generation: Any, mel_filters: NDArray[Any], weights: Weights, kernels: Kernels, slots: int,
        alignment_heads: Sequence[tuple[int, int]],
    ) -> None:  # fmt: skip
        self._kernels = kernels
        self._mel_filters = torch.from_numpy(mel_filters).float()  # [frequencies, mel bins]
        self._convolutions = []
        for name in ("model.encoder.conv1", "model.encoder.conv2"):
            weight = weights.take(f"{name}.weight").mT.flatten(1)  # [outputs, 3 frames of inputs]
            self._convolutions.append(kernels.linear(weight, weights.take(f"{name}.bias")))
        self._positions = weights.take("model.encoder.embed_positions.weight", kernels.dtype)
        self._encoder = Encoder(config, weights, kernels, "model.encoder.")
        self.decoder = CrossDecoder(
            config, weights, kernels, "model.decoder.", "proj_out.weight", slots, alignment_heads, self._pick
        )
        self._end: int = generation.eos_token_id
        suppressed = torch.zeros(self._end + 2)  # the last column is where bans that are not used go
        suppressed[[token for token in generation.suppress_tokens or () if token <= self._end] + [-1]] = -torch.inf
        self._suppressed = suppressed.to(kernels.device)

    def warm_up(self) -> None:
        """On a GPU this also captures a graph for each size of step."""
        for _ in self.encode(np.zeros(FRAME, np.float32), 0, thinned=self._kernels.device.type == "cpu"):
            pass
        for count in buckets(STEP_TOKENS if self._kernels.reads_tables else 1):
            self.step([Step(Feed(0, 0, [0] * count, range(1)))])
        self.decoder.graphs.capturing = False

    def encode(self, samples: Samples, slot: int, thinned: bool) -> Generator[None, None, int]:
        """Encode up to 30 s into a slot, with a pause after each piece of work. Returns how many frames it holds.

        With `thinned`, one frame of the padding stands for several, with their weight in attention.
        """
        frames = len(self._positions)
        start = len(samples) // FRAME + _MARGIN
        stop = frames - _TAIL
        if not thinned or start >= stop:
            start = stop = frames
        # The padding is constant, and so is what the convolutions make of it.
        x = to_device(self._log_mel(samples, 2 * (start + frames - stop)), self._kernels.device).to(self._positions)
        for stride, linear in enumerate(self._convolutions, 1):
            windows = F.pad(x, (0, 0, 1, 1)).unfold(0, 3, stride).mT.flatten(1)
            x = self._kernels.gelu(self._kernels.matmul(windows, linear))
        positions = self._positions
        bias = x.new_zeros(frames)
        if start < stop:
            kept = range(start + _STRIDE // 2, stop, _STRIDE) or range(start, start + 1)
            x = torch.cat([x[:start], x[start - 1].expand(len(kept), -1), x[start:]])
            positions = positions[[*range(start), *kept, *range(stop, frames)]]
            bias = bias[: len(x)]
            bias[start : start + len(kept)] = math.log((stop - start) / len(kept))
        self.decoder.load(slot, (yield from self._encoder.run(positions + x, bias)), bias)
        return len(x)

    def _log_mel(self, samples: Samples, count: int) -> Tensor:
        """[count, mel bins], as WhisperFeatureExtractor makes it. The padding's part is not worked out."""
        sounding = min(count, (len(samples) + _FFT) // _HOP + 1)
        padded = F.pad(torch.tensor(samples), (0, sounding * _HOP - len(samples)))
        spectrum = torch.stft(padded, _FFT, _HOP, window=torch.hann_window(_FFT), return_complex=True)[:, :-1]
        power = torch.view_as_real(spectrum.T).square().sum(-1) @ self._mel_filters
        levels = F.pad(power, (0, 0, 0, count - sounding)).clamp_(min=1e-10).log10_()
        return (levels.clamp_(min=levels.max() - 8) + 4) / 4

    def step(self, steps: Sequence[Step]) -> list[Prediction]:
        """Those of one token must come first."""
        banned = np.full((len(steps), MAX_BANNED), self._end + 1)
        for row, step in zip(banned, steps, strict=True):
            row[: len(step.banned)] = step.banned[:MAX_BANNED]
        tokens, logprobs, controls, attention = self.decoder.step([step.feed for step in steps], banned)
        return list(map(Prediction, tokens.tolist(), logprobs.tolist(), controls.numpy(), attention.numpy()))

    def _pick(self, logits: Tensor, banned: Tensor) -> Sequence[Tensor]:
        text = (logits[:, : len(self._suppressed)] + self._suppressed).scatter_(1, banned, -torch.inf)
        logprobs, tokens = text.log_softmax(1).max(1)
        return tokens, logprobs, logits[:, self._end :].log_softmax(1)
