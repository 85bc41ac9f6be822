"""Qwen3-Omni's audio and vision encoders."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling
from transformers.vision_utils import get_vision_interpolation_indices_and_weights

from omni.engine import to_device
from stages.qwen.omni.audio_encoder import AudioEncoder, within
from stages.qwen.omni.media import AudioWindow
from stages.qwen.omni.vision_encoder import Grid, VisionEncoder, attend, rotated


class Qwen3AudioEncoder(AudioEncoder):
    """The convolutions take chunks of a second, and a window holds eight."""

    tower_type = modeling.Qwen3OmniMoeAudioEncoder

    def __init__(self, tower: Any) -> None:
        self._chunk_frames: int = 2 * tower.n_window
        self.window_frames = tower.n_window_infer // self._chunk_frames * self._chunk_frames
        super().__init__(tower)

    def tokens(self, frames: int) -> int:
        return int(modeling._get_feat_extract_output_lengths(frames, self.tower.n_window))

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

    def project(self, x: Tensor) -> Tensor:
        tower = self.tower
        return tower.proj2(tower.act(tower.proj1(tower.ln_post(x))))


class Qwen3VisionEncoder(VisionEncoder):
    tower_type = modeling.Qwen3OmniMoeVisionEncoder

    def __call__(self, patches: Tensor, grid: Grid) -> Tensor:
        tower = self.tower
        x = self.embed(patches)
        x += self._positions(grid, x.device).to(x.dtype)
        cos, sin = self.rotary(x, grid)
        mergers = dict(zip(tower.deepstack_visual_indexes, tower.merger_list, strict=True))
        deepstack = []
        for number, block in enumerate(tower.blocks):
            x += block.attn.proj(_attention(block.attn, block.norm1(x), cos, sin))
            x += block.mlp(block.norm2(x))
            if number in mergers:
                deepstack.append(mergers[number](x))
        return torch.stack([tower.merger(x), *deepstack])

    def _positions(self, grid: Grid, device: torch.device) -> Tensor:
        """The learned square of positions, stretched over this grid: [patches, width]"""
        tower = self.tower
        corners, weights = get_vision_interpolation_indices_and_weights(
            torch.tensor([[1, *grid]]),
            num_grid_per_side=tower.num_grid_per_side,
            mode=tower.interpolation_mode,
            align_corners=tower.interpolation_align_corners,
            spatial_merge_size=tower.spatial_merge_size,
        )
        table = tower.pos_embed.weight.float()
        return F.embedding_bag(
            to_device(corners, device), table, mode="sum", per_sample_weights=to_device(weights, device)
        )


def _attention(attention: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    query, key, value = attention.qkv(x).unflatten(1, (3, attention.num_heads, -1)).unbind(1)
    return attend(rotated(query, cos, sin)[None], rotated(key, cos, sin)[None], value[None])
