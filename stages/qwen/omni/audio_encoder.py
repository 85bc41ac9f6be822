"""The omni models' audio encoder: transformers' weights, run on padded windows so that a CUDA graph can hold it."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omni.engine import Graphed, bucket, buckets, to_device
from stages.qwen.omni.media import AudioWindow

FRAMES_PER_SECOND = 100
_BATCH_FRAMES = 32 * FRAMES_PER_SECOND  # in one call on a GPU


class AudioEncoder:
    """Attention never crosses a window's border, so windows of any clips can be encoded together or apart."""

    tower_type: Any  # transformers' class
    window_frames: int

    def __init__(self, tower: Any) -> None:
        self.tower = tower
        self._weight: Tensor = tower.ln_post.weight  # for its device and dtype
        self.graphed = Graphed(self._forward, self._weight.device)
        # On a CPU one window fills the cores, and a matmul's rounding would depend on the others in its batch.
        self._max_batch = 1 if self._weight.is_cpu else max(1, _BATCH_FRAMES // self.window_frames)
        if self.graphed.enabled:
            self._capture()

    def tokens(self, frames: int) -> int:
        """Of a clip, or a window, of this many spectrogram frames."""
        raise NotImplementedError

    def lengths(self, window: AudioWindow) -> tuple[int, int]:
        """The frames that the convolutions are to see, and the steps that they make of real ones."""
        raise NotImplementedError

    def convolve(self, mel: Tensor, frames: Tensor) -> Tensor:
        """mel [windows, bins, frames] and the first of their `lengths` [windows] -> [windows, steps, width]"""
        raise NotImplementedError

    def project(self, x: Tensor) -> Tensor:
        """The last layer's [windows, steps, width] -> [windows, tokens, the thinker's width]"""
        raise NotImplementedError

    def __call__(self, windows: Sequence[AudioWindow]) -> list[Tensor]:
        """For each window, [tokens, the thinker's width]."""
        features = []
        rest = iter(windows)
        while batch := list(islice(rest, self._max_batch)):
            encoded = self._encode(batch)
            features += [encoded[at, : self.tokens(len(window.frames))] for at, window in enumerate(batch)]
        return features

    def _encode(self, batch: Sequence[AudioWindow]) -> Tensor:
        """A lone window is padded to whole seconds, and several to whole windows and to a power of two."""
        seconds = -(-len(batch[0].frames) // FRAMES_PER_SECOND)
        frames = seconds * FRAMES_PER_SECOND if len(batch) == 1 else self.window_frames
        mel, lengths = self._blank(bucket(len(batch)), frames)
        for at, window in enumerate(batch):
            mel[at, :, : len(window.frames)] = window.mel
            lengths[at] = self.lengths(window)
        return self._run(mel, lengths)

    def _blank(self, count: int, frames: int) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros((count, self.tower.num_mel_bins, frames), np.float32), np.ones((count, 2), np.int64)

    def _run(self, *arrays: np.ndarray) -> Tensor:
        return self.graphed(*(to_device(torch.from_numpy(array), self._weight.device) for array in arrays))[0]

    @torch.inference_mode()
    def _capture(self) -> None:
        """Largest first, so that the others reuse its memory."""
        for count in buckets(self._max_batch):
            self._run(*self._blank(count, self.window_frames))
        for frames in reversed(range(FRAMES_PER_SECOND, self.window_frames, FRAMES_PER_SECOND)):
            self._run(*self._blank(1, frames))
        self.graphed.capturing = False

    def _forward(self, mel: Tensor, lengths: Tensor) -> list[Tensor]:
        frames, steps = lengths.unbind(1)
        x = self.convolve(mel.to(self._weight.dtype), frames)
        padding = ~within(steps, x.shape[1])[:, None, None]  # [windows, 1, 1, steps]
        bias = x.new_zeros(padding.shape).masked_fill_(padding, -torch.inf)
        for layer in self.tower.layers:
            x = x + _attend(layer.self_attn, layer.self_attn_layer_norm(x), bias)
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
            if x.dtype == torch.float16:  # as transformers does, since this layer's sums can overflow
                largest = torch.finfo(x.dtype).max - 1000
                x = x.clamp(-largest, largest)
        return [self.project(x)]

    def with_positions(self, x: Tensor) -> Tensor:
        """x [chunks, steps, width]"""
        return x + self.tower.positional_embedding.positional_embedding[: x.shape[1]].to(x.dtype)


class ChunkedAudioEncoder(AudioEncoder):
    """Qwen3's. The convolutions take chunks of a second, and a window holds eight."""

    def __init__(self, tower: Any) -> None:
        self._chunk_frames: int = 2 * tower.n_window
        self.window_frames = tower.n_window_infer // self._chunk_frames * self._chunk_frames
        super().__init__(tower)

    def tokens(self, frames: int) -> int:
        """Each of the three convolutions halves a chunk."""
        chunks, rest = divmod(frames, self._chunk_frames)
        return chunks * math.ceil(self._chunk_frames / 8) + math.ceil(rest / 8)

    def lengths(self, window: AudioWindow) -> tuple[int, int]:
        """The reference pads a chunk to the request's longest, and that changes the chunk's last steps."""
        return min(window.audio.longest, self._chunk_frames), self.tokens(len(window.frames))

    def convolve(self, mel: Tensor, frames: Tensor) -> Tensor:
        tower = self.tower
        windows = len(mel)
        x = mel.unflatten(2, (-1, self._chunk_frames)).transpose(1, 2).flatten(0, 1)[:, None]  # [chunks, 1, bins, time]
        for convolution in (tower.conv2d1, tower.conv2d2):
            x = F.gelu(convolution(x))
            frames = (frames + 1) // 2
            x.unflatten(0, (windows, -1)).mul_(within(frames, x.shape[3])[:, None, None, None])
        x = tower.conv_out(F.gelu(tower.conv2d3(x)).permute(0, 3, 1, 2).flatten(2))
        return self.with_positions(x).unflatten(0, (windows, -1)).flatten(1, 2)


def within(lengths: Tensor, padded: int) -> Tensor:
    """lengths [windows] -> [windows, padded], True up to each length."""
    return torch.arange(padded, device=lengths.device) < lengths[:, None]


def _attend(attention: Any, x: Tensor, bias: Tensor) -> Tensor:
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    query, key, value = (linear(x).unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for linear in projections)
    return attention.out_proj(F.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2).flatten(2))
