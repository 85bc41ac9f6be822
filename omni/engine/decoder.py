"""The one transformer decoder: embeddings in, hidden states out, over the paged cache."""

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.engine.attention import paged_attention
from omni.engine.cache import KVCache, Layout
from omni.engine.linear import Linear, linear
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
        self.eps: float = config.rms_norm_eps
        self.attention: Attention = paged_attention
        self.layers = [
            _Layer(self, config, weights, f"{prefix}layers.{i}.") for i in range(config.num_hidden_layers)
        ]
        self.final_norm = weights.take(f"{prefix}norm.weight").to(dtype)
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
        angles = positions[:, None, None].float() * self._frequencies  # [rows, 1, head_dim / 2]
        cos, sin = ((wave * self._rope_gain).to(self.dtype) for wave in (angles.cos(), angles.sin()))
        cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        tapped = {0: x} if 0 in taps else {}
        for done, (layer, pages) in enumerate(zip(self.layers, cache.layers, strict=True), 1):
            x = x + self._attend(layer, self._norm(x, layer.attention_norm), cos, sin, pages, layout)
            x = x + layer.mlp(self._norm(x, layer.mlp_norm))
            if done in taps:
                tapped[done] = x
        return self._norm(x, self.final_norm), tapped

    def _attend(
        self, layer: "_Layer", x: Tensor, cos: Tensor, sin: Tensor, pages: Tensor, layout: Layout
    ) -> Tensor:
        qkv = layer.qkv(x).view(len(x), -1, self.head_dim)  # [rows, heads + 2 * kv_heads, head_dim]
        query_key = qkv[:, : self.heads + self.kv_heads]
        if layer.qk_norm is not None:
            query_key.copy_(self._norm(query_key, layer.qk_norm))
        swapped = query_key.roll(self.head_dim // 2, -1)
        query_key.mul_(cos).addcmul_(swapped, sin)
        return layer.out(self.attention(qkv[:, : self.heads], qkv[:, self.heads :], pages, layout).flatten(1))

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], eps=self.eps) * weight


class _Layer:
    def __init__(self, decoder: Decoder, config: Any, weights: Weights, prefix: str) -> None:
        dtype, attention = decoder.dtype, f"{prefix}self_attn."
        self.attention_norm = weights.take(f"{prefix}input_layernorm.weight").to(dtype)
        self.mlp_norm = weights.take(f"{prefix}post_attention_layernorm.weight").to(dtype)
        self.qkv = fused(weights, dtype, *(f"{attention}{name}_proj" for name in "qkv"))
        self.out = fused(weights, dtype, f"{attention}o_proj")
        self.qk_norm: Tensor | None = None  # [heads + kv_heads, head_dim]
        if config.model_type.startswith("qwen3"):
            query, key = (weights.take(f"{attention}{name}_norm.weight").to(dtype) for name in "qk")
            self.qk_norm = torch.cat([query.expand(decoder.heads, -1), key.expand(decoder.kv_heads, -1)])
        self.mlp = _gated_mlp(weights, dtype, f"{prefix}mlp.")


def _gated_mlp(weights: Weights, dtype: torch.dtype, prefix: str) -> Linear:
    gate_up = fused(weights, dtype, f"{prefix}gate_proj", f"{prefix}up_proj")
    down = fused(weights, dtype, f"{prefix}down_proj")

    def mlp(x: Tensor) -> Tensor:
        gate, up = gate_up(x).chunk(2, -1)
        return down(F.silu(gate).mul_(up))

    return mlp


def fused(weights: Weights, dtype: torch.dtype, *names: str) -> Linear:
    """The named linear layers as one product, their outputs side by side."""
    weight = torch.cat([weights.take(f"{name}.weight") for name in names])
    bias = (
        torch.cat([weights.take(f"{name}.bias") for name in names]) if f"{names[0]}.bias" in weights else None
    )
    return linear(weight, bias, dtype)


def _rope_frequencies(config: Any, head_dim: int) -> tuple[Tensor, float]:
    rope = config.rope_parameters
    if rope.get("rope_type", "default") == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return frequencies, gain
