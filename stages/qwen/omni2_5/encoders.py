"""Qwen2.5-Omni's audio and vision encoders."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as modeling

from omni.engine import to_device
from stages.qwen.omni.audio_encoder import AudioEncoder, within
from stages.qwen.omni.media import AudioWindow
from stages.qwen.omni.vision_encoder import Grid, VisionEncoder, attend, rotated


class Qwen25AudioEncoder(AudioEncoder):
    tower_type = modeling.Qwen2_5OmniAudioEncoder

    def __init__(self, tower: Any) -> None:
        self.window_frames = 2 * tower.n_window
        super().__init__(tower)

    def tokens(self, frames: int) -> int:
        return (frames + 1) // 2 // 2

    def lengths(self, window: AudioWindow) -> tuple[int, int]:
        return len(window.frames), (len(window.frames) + 1) // 2

    def convolve(self, mel: Tensor, frames: Tensor) -> Tensor:
        x = F.gelu(self.tower.conv1(mel)) * within(frames, mel.shape[2])[:, None]
        return self.with_positions(F.gelu(self.tower.conv2(x)).mT)

    def project(self, x: Tensor) -> Tensor:
        pooled = (x[:, 0::2] + x[:, 1::2]) / 2
        return self.tower.proj(self.tower.ln_post(pooled))


class _Windows(NamedTuple):
    """The squares within which most layers attend. Those at the picture's edges are padded to the others' size."""

    patches: Tensor  # [windows, size]; padding repeats patch 0
    mask: Tensor  # [windows, 1, 1, size], False for padding
    indices: Tensor  # [patches]: where part is among the windows' flattened rows


class Qwen25VisionEncoder(VisionEncoder):
    tower_type = modeling.Qwen2_5OmniVisionEncoder

    def __call__(self, patches: Tensor, grid: Grid) -> Tensor:
        tower = self.tower
        x = self.embed(patches)
        cos, sin = self.rotary(x, grid)
        windows = self._windows(grid, x.device)
        for number, block in enumerate(tower.blocks):
            local = None if number in tower.fullatt_block_indexes else windows
            x += block.attn.proj(_attention(block.attn, block.norm1(x), cos, sin, local))
            x += block.mlp(block.norm2(x))
        return tower.merger(x)[None]

    def _windows(self, grid: Grid, device: torch.device) -> _Windows:
        merge = self.tower.spatial_merge_size
        side = self.tower.window_size // self.tower.patch_size // merge  # in cells, whose patches lie together
        down = grid[0] // merge
        across = grid[1] // merge
        cells = torch.arange(grid[0] * grid[1]).view(down, across, merge**2)
        cells = F.pad(cells, (0, 0, 0, -across % side, 0, -down % side), value=-1)
        patches = cells.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2).flatten(2).flatten(0, 1)
        real = patches >= 0
        indices = patches.flatten().argsort()[-grid[0] * grid[1] :]  # the padding sorts first
        return _Windows(*(to_device(part, device) for part in (patches.clamp(min=0), real[:, None, None], indices)))


def _attention(attention: Any, x: Tensor, cos: Tensor, sin: Tensor, windows: _Windows | None) -> Tensor:
    projections = attention.q, attention.k, attention.v
    query, key, value = (linear(x).unflatten(1, (attention.num_heads, -1)) for linear in projections)
    query = rotated(query, cos, sin)
    key = rotated(key, cos, sin)
    if windows is None:
        return attend(query[None], key[None], value[None])
    query, key, value = (part[windows.patches] for part in (query, key, value))
    return attend(query, key, value, windows.mask)[windows.indices]
