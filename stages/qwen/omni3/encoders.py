"""Qwen3-Omni's audio and vision encoders."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling
from transformers.vision_utils import get_vision_interpolation_indices_and_weights

from omni.engine import to_device
from stages.qwen.omni.audio_encoder import ChunkedAudioEncoder
from stages.qwen.omni.vision_encoder import Grid, VisionEncoder, attend, rotated


class Qwen3AudioEncoder(ChunkedAudioEncoder):
    tower_type = modeling.Qwen3OmniMoeAudioEncoder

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
