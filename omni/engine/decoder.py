"""The one transformer decoder: embeddings in, hidden states out.

On a CPU, half of a decode step is the cost of calling operators, so the code below calls few.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from omni.engine.cache import KVCache
from omni.engine.layers import Function, experts, fused, gated_mlp, rms_norm
from omni.engine.weights import Weights

# (layer, query [rows, heads, dim], keys then values [rows, 2 * kv_heads, dim]) -> [rows, heads * dim]
Attention = Callable[[int, Tensor, Tensor], Tensor]


class Decoder:
    """Built from a transformers config and the weights under `prefix`. Holds no state of any request.

    The flags are what configs leave to the model's class: norms on queries and keys, multimodal RoPE whose
    axes alternate rather than follow each other, and a learned scale on each residual branch.
    """

    def __init__(
        self,
        config: Any,
        weights: Weights,
        dtype: torch.dtype,
        prefix: str = "model.",
        *,
        qk_norm: bool = False,
        interleaved: bool = False,
        scaled: bool = False,
    ) -> None:
        self.dtype = dtype
        self.device = weights.device
        self.width: int = config.hidden_size
        self.heads: int = config.num_attention_heads
        self.kv_heads: int = config.num_key_value_heads
        self.head_dim: int = getattr(config, "head_dim", None) or self.width // self.heads
        self.layers = [
            _Layer(self, config, weights, f"{prefix}layers.{i}.", _is_sparse(config, i), qk_norm, scaled)
            for i in range(config.num_hidden_layers)
        ]
        self.final_norm = rms_norm(weights.take(f"{prefix}norm.weight"), config.rms_norm_eps, dtype)
        frequencies, self._rope_gain = _rope_frequencies(config, self.head_dim)
        self._frequencies = frequencies.to(self.device)
        self._axes = torch.tensor(_rope_axes(config, len(frequencies), interleaved), device=self.device)

    def new_cache(self, megabytes: float, state_width: int = 0) -> KVCache:
        return KVCache(megabytes, len(self.layers), self.kv_heads, self.head_dim, self.dtype, self.device, state_width)

    def __call__(
        self,
        x: Tensor,
        positions: Tensor,
        attend: Attention,
        taps: Collection[int] = (),
        deepstack: Sequence[Tensor] = (),
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """x [rows, width]; positions [rows], or [rows, 3] for time, height and width.

        Returns the final, normed hidden states, and for each n in `taps` the states after n layers.
        `deepstack[i]` [rows, width] is added after layer i, and after its tap.
        Nothing here reads a tensor's values on the host, so a CUDA graph can capture it.
        """
        by_pair = positions.unsqueeze(1) if positions.ndim == 1 else positions.index_select(1, self._axes)
        angles = (by_pair.float() * self._frequencies)[:, None, None]  # [rows, 1, 1, head_dim / 2]
        cos, sin = ((wave * self._rope_gain).to(self.dtype) for wave in (angles.cos(), angles.sin()))
        sin = torch.cat([-sin, sin], 2)
        tapped = {0: x} if 0 in taps else {}
        for i, layer in enumerate(self.layers):
            x = layer.out(attend(i, *self._project(layer, layer.attention_norm(x), cos, sin))).add_(x)
            x = layer.mlp(layer.mlp_norm(x)).add_(x)
            if i + 1 in taps:
                tapped[i + 1] = x
            if i < len(deepstack):
                x = x + deepstack[i]
        return self.final_norm(x), tapped

    def _project(self, layer: "_Layer", x: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
        rows, turned = x.shape[0], self.heads + self.kv_heads
        qkv = layer.qkv(x).view(rows, -1, self.head_dim)  # [rows, heads + 2 * kv_heads, head_dim]
        query_key = qkv.narrow(1, 0, turned)
        if layer.qk_norm is not None:
            query_key.copy_(layer.qk_norm(query_key))
        halves = query_key.view(rows, turned, 2, -1)
        swapped = halves.flip(2)
        halves.mul_(cos).addcmul_(swapped, sin)
        return qkv.split_with_sizes((self.heads, 2 * self.kv_heads), 1)


class _Layer:
    def __init__(
        self, decoder: Decoder, config: Any, weights: Weights, prefix: str, sparse: bool, qk_norm: bool, scaled: bool
    ) -> None:
        dtype, eps, attention = decoder.dtype, config.rms_norm_eps, f"{prefix}self_attn."
        self.attention_norm = rms_norm(weights.take(f"{prefix}input_layernorm.weight"), eps, dtype)
        self.mlp_norm = rms_norm(weights.take(f"{prefix}post_attention_layernorm.weight"), eps, dtype)
        self.qkv = fused(weights, dtype, *(f"{attention}{name}_proj" for name in "qkv"))
        self.out = fused(weights, dtype, f"{attention}o_proj")
        self.qk_norm: Function | None = None
        if qk_norm:
            query, key = (weights.take(f"{attention}{name}_norm.weight") for name in "qk")
            by_head = torch.cat([query.expand(decoder.heads, -1), key.expand(decoder.kv_heads, -1)])
            self.qk_norm = rms_norm(by_head, eps, dtype)
        mlp = f"{prefix}mlp."
        self.mlp = experts(config, weights, dtype, mlp) if sparse else gated_mlp(weights, dtype, mlp)
        if scaled:
            self.out = _times(self.out, weights.take(f"{prefix}self_attn_layer_scale.scale", dtype))
            self.mlp = _times(self.mlp, weights.take(f"{prefix}mlp_layer_scale.scale", dtype))


def _times(function: Function, scale: Tensor) -> Function:
    return lambda x: function(x).mul_(scale)


def _is_sparse(config: Any, layer: int) -> bool:
    dense = layer in (getattr(config, "mlp_only_layers", None) or ())
    return bool(getattr(config, "num_experts", 0)) and not dense and (layer + 1) % config.decoder_sparse_step == 0


def _rope_frequencies(config: Any, head_dim: int) -> tuple[Tensor, float]:
    rope = config.rope_parameters
    if rope.get("rope_type", "default") == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return frequencies, gain


def _rope_axes(config: Any, pairs: int, interleaved: bool) -> list[int]:
    """For each frequency, the axis of the position that turns it."""
    sections = config.rope_parameters.get("mrope_section", [pairs, 0, 0])
    if interleaved:
        return [i % 3 if i < 3 * sections[i % 3] else 0 for i in range(pairs)]
    return [axis for axis, length in enumerate(sections) for _ in range(length)]
