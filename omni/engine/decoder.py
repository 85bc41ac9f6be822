"""The one transformer decoder: embeddings in, hidden states out, over the paged cache.

On a CPU, half of a decode step is the cost of calling operators, so the code below calls few.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from omni.engine.attention import paged_attention
from omni.engine.cache import KVCache, Layout
from omni.engine.layers import Function, fused, gated_mlp, rms_norm
from omni.engine.weights import Weights

Attention = Callable[[Tensor, Tensor, Tensor, Layout], Tensor]


class Decoder:
    """Built from a transformers config and the weights under `prefix`. Holds no state of any request."""

    def __init__(self, config: Any, weights: Weights, dtype: torch.dtype, prefix: str = "model.") -> None:
        self.dtype = dtype
        self.device = weights.device
        self.width: int = config.hidden_size
        self.heads: int = config.num_attention_heads
        self.kv_heads: int = config.num_key_value_heads
        self.head_dim: int = getattr(config, "head_dim", None) or self.width // self.heads
        self.attention: Attention = paged_attention
        self.layers = [_Layer(self, config, weights, f"{prefix}layers.{i}.") for i in range(config.num_hidden_layers)]
        self.final_norm = rms_norm(weights.take(f"{prefix}norm.weight"), config.rms_norm_eps, dtype)
        frequencies, self._rope_gain = _rope_frequencies(config, self.head_dim)
        self._frequencies = frequencies.to(self.device)

    def new_cache(self, megabytes: float) -> KVCache:
        return KVCache(megabytes, len(self.layers), self.kv_heads, self.head_dim, self.dtype, self.device)

    def __call__(
        self, x: Tensor, positions: Tensor, cache: KVCache, layout: Layout, taps: Collection[int] = ()
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """x [rows, width]; positions [rows].

        Returns the final, normed hidden states, and for each n in `taps` the states after n layers.
        Nothing here reads a tensor's values on the host, so a CUDA graph can capture it.
        """
        angles = positions[:, None, None, None].float() * self._frequencies  # [rows, 1, 1, head_dim / 2]
        cos, sin = ((wave * self._rope_gain).to(self.dtype) for wave in (angles.cos(), angles.sin()))
        sin = torch.cat([-sin, sin], 2)
        tapped = {0: x} if 0 in taps else {}
        for done, (layer, stored) in enumerate(zip(self.layers, cache.layers, strict=True), 1):
            x = layer.out(self._attend(layer, layer.attention_norm(x), cos, sin, stored, layout)).add_(x)
            x = layer.mlp(layer.mlp_norm(x)).add_(x)
            if done in taps:
                tapped[done] = x
        return self.final_norm(x), tapped

    def _attend(self, layer: "_Layer", x: Tensor, cos: Tensor, sin: Tensor, stored: Tensor, layout: Layout) -> Tensor:
        rows, turned = x.shape[0], self.heads + self.kv_heads
        qkv = layer.qkv(x).view(rows, -1, self.head_dim)  # [rows, heads + 2 * kv_heads, head_dim]
        query_key = qkv.narrow(1, 0, turned)
        if layer.qk_norm is not None:
            query_key.copy_(layer.qk_norm(query_key))
        halves = query_key.view(rows, turned, 2, -1)
        swapped = halves.flip(2)
        halves.mul_(cos).addcmul_(swapped, sin)
        query, key_value = qkv.split_with_sizes((self.heads, 2 * self.kv_heads), 1)
        return self.attention(query, key_value, stored, layout)


class _Layer:
    def __init__(self, decoder: Decoder, config: Any, weights: Weights, prefix: str) -> None:
        dtype, eps, attention = decoder.dtype, config.rms_norm_eps, f"{prefix}self_attn."
        self.attention_norm = rms_norm(weights.take(f"{prefix}input_layernorm.weight"), eps, dtype)
        self.mlp_norm = rms_norm(weights.take(f"{prefix}post_attention_layernorm.weight"), eps, dtype)
        self.qkv = fused(weights, dtype, *(f"{attention}{name}_proj" for name in "qkv"))
        self.out = fused(weights, dtype, f"{attention}o_proj")
        self.qk_norm: Function | None = None
        if config.model_type.startswith("qwen3"):
            query, key = (weights.take(f"{attention}{name}_norm.weight") for name in "qk")
            by_head = torch.cat([query.expand(decoder.heads, -1), key.expand(decoder.kv_heads, -1)])
            self.qk_norm = rms_norm(by_head, eps, dtype)
        self.mlp = gated_mlp(weights, dtype, f"{prefix}mlp.")


def _rope_frequencies(config: Any, head_dim: int) -> tuple[Tensor, float]:
    rope = config.rope_parameters
    if rope.get("rope_type", "default") == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return frequencies, gain
