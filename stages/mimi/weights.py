"""Mimi's weights, by transformers' names, from a file in either layout."""

import re

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from omni import ConfigError
from omni.engine import with_rotated_halves
from omni.models import hub
from stages.mimi.checkpoint import Checkpoint

_FROM_KYUTAI = {
    r"coder\.model\.": "coder.layers.",
    r"(\.conv(tr)?)+\.": ".conv.",
    r"\.transformer\.": ".",
    r"in_proj_weight|in_projs\.0\.weight|in_proj\.weight": "adjacent_qkv",
    r"\.out_proj(s\.0)?": ".o_proj",
    r"norm1": "input_layernorm",
    r"norm2": "post_attention_layernorm",
    r"linear(\d)": r"mlp.fc\1",
    r"layer_scale_1": "self_attn_layer_scale",
    r"layer_scale_2": "mlp_layer_scale",
    r"rvq_first": "semantic_residual_vector_quantizer",
    r"rvq_rest": "acoustic_residual_vector_quantizer",
    r"\.vq\.": ".",
    r"_codebook": "codebook",
    r"embedding_sum": "embed_sum",
}


class MimiWeights:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._path = checkpoint.fetch()
        self._heads = checkpoint.heads
        self._device = device
        try:
            self._tensors = {_renamed(name): tensor for name, tensor in load_file(self._path).items()}
        except SafetensorError as error:
            raise hub.damaged(self._path, error) from None

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise ConfigError(f"{self._path} is not Mimi: it lacks the weight {name}")
        return self._tensors[name].to(self._device, torch.float32, copy=True)

    def numbers(self, prefix: str) -> list[int]:
        """Of the layers whose names go on from `prefix`."""
        rests = (name.removeprefix(prefix) for name in self._tensors if name.startswith(prefix))
        return sorted({int(rest.partition(".")[0]) for rest in rests})

    def qkv(self, attention: str) -> Tensor:
        if f"{attention}.adjacent_qkv" in self:
            return with_rotated_halves(self[f"{attention}.adjacent_qkv"], self._heads)
        return torch.cat([self[f"{attention}.{part}_proj.weight"] for part in "qkv"])


def _renamed(name: str) -> str:
    for pattern, replacement in _FROM_KYUTAI.items():
        name = re.sub(pattern, replacement, name)
    return name
