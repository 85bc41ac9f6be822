"""What the omni models' vision encoders share: transformers' weights, with one call of attention a layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.vision_utils import get_vision_position_ids

from omni.engine import to_device

Grid = tuple[int, int]  # patches down and across


class VisionEncoder:
    """Shapes stay on the host, so the device is never waited for."""

    tower_type: Any  # transformers' class

    def __init__(self, tower: Any) -> None:
        self.tower = tower

    def __call__(self, patches: Tensor, grid: Grid) -> Tensor:
        """One picture or pair of frames, [patches, values] -> [1 + deepstack layers, tokens, the thinker's width]"""
        raise NotImplementedError

    def embed(self, patches: Tensor) -> Tensor:
        """The same as transformers' Conv3d, which can take seconds on a GPU."""
        convolution = self.tower.patch_embed.proj
        return F.linear(patches.to(convolution.weight.dtype), convolution.weight.flatten(1), convolution.bias)

    def rotary(self, x: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        """cos and sin, each [patches, 1, head_dim] in float32."""
        positions = get_vision_position_ids(torch.tensor([[1, *grid]]), self.tower.spatial_merge_size)
        cos, sin = self.tower.rotary_emb(x, to_device(positions, x.device))
        return cos[:, None].float(), sin[:, None].float()


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x [patches, heads, head_dim]"""
    low, high = x.chunk(2, -1)
    return (x * cos).addcmul_(torch.cat([-high, low], -1), sin).to(x.dtype)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Each [windows, patches, heads, head_dim] -> [windows * patches, heads * head_dim]"""
    out = F.scaled_dot_product_attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), mask)
    return out.transpose(1, 2).flatten(2).flatten(0, 1)
