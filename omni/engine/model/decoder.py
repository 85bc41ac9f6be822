"""The one transformer decoder, told in calls to `Kernels`: embeddings in, hidden states out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni.engine.cuda_graphs import Step
from omni.engine.kernels.attention import Layout
from omni.engine.kernels.base import Dimensions, Kernels
from omni.engine.model.cache import KVCache
from omni.engine.model.linear import Adapter, Linear, LowRank, Norm
from omni.engine.model.loader import Loader, fused
from omni.engine.model.lora import Update
from omni.engine.model.ranks import Ranks
from omni.engine.model.weights import Weights
from omni.engine.quantization.formats import INPUTS, OUTPUTS
from omni.engine.quantization.quantized import Kind
from omni.engine.scheduling.plan import BLOCK_SIZE
from omni.errors import ConfigError
from omni.models.sizes import context_length

# In place of the paged cache: (layer, qkv [tokens, heads + 2 * kv_heads, dim] after RoPE) -> [tokens, heads * dim]
Attention = Callable[[int, Tensor], Tensor]


class _Place(NamedTuple):
    """Of a projection, in one rank's layer."""

    site: int  # its matmul: qkv, out, gate_up or down
    offset: int  # its first column there
    length: int  # along `axis`
    axis: int = OUTPUTS  # that the ranks split


class Decoder:
    """Built from a transformers config and the weights under `prefix`. Holds no state of any request.

    The flags are what configs leave to the model's class: norms on queries and keys, multimodal RoPE whose
    axes alternate rather than follow each other, and a learned scale on each residual branch.
    With `ranks` it holds one rank's share of the heads and of each MLP, and every rank must make the same calls.
    """

    def __init__(
        self,
        config: Any,
        weights: Weights,
        kernels: Kernels,
        prefix: str = "model.",
        *,
        qk_norm: bool = False,
        interleaved: bool = False,
        scaled: bool = False,
        ranks: Ranks | None = None,
        quantization: Callable[[str], Kind | None] = lambda layer: None,
    ) -> None:
        self.kernels = kernels
        self.ranks = ranks
        self._rank, self._rank_count = (ranks.rank, ranks.count) if ranks else (0, 1)
        loader = Loader(weights, kernels, self._rank, self._rank_count, quantization)
        self.dtype = kernels.dtype
        self.device = kernels.device
        self.width: int = config.hidden_size
        self.heads: int = config.num_attention_heads // self._rank_count
        self.kv_heads: int = config.num_key_value_heads // self._rank_count
        self.head_dim: int = getattr(config, "head_dim", None) or self.width // config.num_attention_heads
        self.context_length = context_length(config.max_position_embeddings, config.rope_parameters)
        self.layers = [
            _Layer(self, config, loader, f"{prefix}layers.{i}.", _is_sparse(config, i), qk_norm, scaled)
            for i in range(config.num_hidden_layers)
        ]
        self.final_norm = Norm(weights.take(f"{prefix}norm.weight", self.dtype), config.rms_norm_eps)
        self._next_norms = [*(layer.attention_norm for layer in self.layers[1:]), self.final_norm]
        frequencies, self._rope_gain = _rope_frequencies(config, self.head_dim)
        self._frequencies = frequencies.to(self.device)
        self._axes = torch.tensor(_rope_axes(config, len(frequencies), interleaved), device=self.device)
        mlp = max((layer.mlp for layer in self.layers), key=lambda mlp: isinstance(mlp, _Experts))
        experts = (mlp.router.outputs, mlp.chosen) if isinstance(mlp, _Experts) else (0, 0)
        shape = self.width, self.heads, self.kv_heads, self.head_dim
        self.dimensions = Dimensions(*shape, qk_norm, mlp.down.inputs, *experts, tuple(sorted(loader.formats)))
        kernels.check(self.dimensions)

    @property
    def cache_width(self) -> int:
        """The keys and values of one token."""
        return len(self.layers) * 2 * self.kv_heads * self.head_dim

    @property
    def attention_parity(self) -> int:
        """The context at which a token's attention takes as many multiplications as its matmuls."""
        queries = self.heads * self.head_dim
        inner = self.dimensions.intermediate * max(1, self.dimensions.top_k)
        matmuls = self.width * (2 * queries + 2 * self.kv_heads * self.head_dim + 3 * inner)
        return matmuls // (2 * queries)

    def blocks_in(self, megabytes: float, more_width: int = 0) -> int:
        token_bytes = (self.cache_width + more_width) * self.dtype.itemsize
        return max(1, int(megabytes * 2**20) // (token_bytes * BLOCK_SIZE) - 1)

    def new_cache(self, blocks: int, state_width: int = 0) -> KVCache:
        return KVCache(blocks, len(self.layers), self.kv_heads, self.head_dim, self.dtype, self.device, state_width)

    def rotary(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """positions [tokens], or [tokens, 3] for time, height and width -> cos and sin, each [tokens, head_dim / 2]"""
        by_pair = positions.unsqueeze(1) if positions.ndim == 1 else positions.index_select(1, self._axes)
        angles = by_pair.float() * self._frequencies
        return (angles.cos() * self._rope_gain).to(self.dtype), (angles.sin() * self._rope_gain).to(self.dtype)

    def recorded(self, cache: KVCache, output_layers: Sequence[int] = ()) -> Step:
        """The same as a function of (x, cos, sin, *a layout's tensors), which can be replayed."""
        return self.kernels.record(
            lambda x, cos, sin, *layout: self(x, cos, sin, (cache, Layout(layout)), output_layers)
        )

    def recorded_with_adapters(self, cache: KVCache, output_layers: Sequence[int] = ()) -> Step:
        """As `recorded`, with the result of `Kernels.assign` after sin."""
        return self.kernels.record(
            lambda x, cos, sin, adapters, *layout: self(
                x, cos, sin, (cache, Layout(layout)), output_layers, (), adapters
            )
        )

    def shape_of(self, layer: int, projection: str) -> tuple[int, int] | None:
        """Of all ranks' q, k, v, o, gate, up or down together, if an adapter may change it. Experts have none."""
        if not (place := self._places(layer).get(projection)):
            return None
        whole = place.length * self._rank_count
        return (self.width, whole) if place.axis == INPUTS else (whole, self.width)

    def adapter(self, key: bytes, updates: Mapping[tuple[int, str], Update]) -> Adapter:
        """This rank's shards of `updates`, which are by layer and projection."""
        parts: dict[int, list[LowRank]] = {}
        for (layer, projection), update in updates.items():
            site, offset, length, axis = self._places(layer)[projection]
            shard = slice(self._rank * length, (self._rank + 1) * length)
            pair = (update.down[:, shard], update.up.T) if axis == INPUTS else (update.down, update.up[shard].T)
            down, up = (matrix.to(self.device, self.dtype).contiguous() for matrix in pair)
            if not (down.isfinite().all() and up.isfinite().all()):  # they would reach the other tokens of a batch
                raise ConfigError(f"the adapter has NaN or infinite weights in layer {layer}; train it again")
            parts.setdefault(4 * layer + site, []).append(LowRank(down, up, offset))
        return Adapter(key, parts, 4 * len(self.layers), dict(updates) if self.ranks else {})

    def _places(self, layer: int) -> dict[str, _Place]:
        queries = self.heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        mlp = self.layers[layer].mlp
        places = {"q": _Place(0, 0, queries), "k": _Place(0, queries, keys), "v": _Place(0, queries + keys, keys)}
        places["o"] = _Place(1, 0, queries, INPUTS)
        if isinstance(mlp, _GatedMLP):
            inner = mlp.down.inputs
            places |= {"gate": _Place(2, 0, inner), "up": _Place(2, inner, inner), "down": _Place(3, 0, inner, INPUTS)}
        return places

    def __call__(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        past: tuple[KVCache, Layout] | Attention,
        output_layers: Sequence[int] = (),
        deepstack: Sequence[Tensor] = (),
        adapters: Any = None,
    ) -> list[Tensor]:
        """x [tokens, width] -> the final, normed states, and then those after each count of `output_layers`.

        `deepstack[i]` [tokens, width] is added after layer i, and after its output is taken.
        `adapters` are the tokens', from `Kernels.assign`.
        """
        k = self.kernels
        outputs = {0: x}
        normed = k.norm(x, self.layers[0].attention_norm)
        for i, (layer, next_norm) in enumerate(zip(self.layers, self._next_norms, strict=True)):
            qkv = _matmul(k, normed, layer.qkv, adapters, 4 * i).view(x.shape[0], -1, self.head_dim)
            if isinstance(past, tuple):
                cache, layout = past
                k.rotate(qkv, self.heads, cos, sin, layer.qk_norm, cache.layers[i], layout)
                attended = k.attend(qkv, self.heads, cache.layers[i], layout)
            else:
                k.rotate(qkv, self.heads, cos, sin, layer.qk_norm)
                attended = past(i, qkv)
            out = self._summed(_matmul(k, attended, layer.out, adapters, 4 * i + 1))
            x, normed = k.add_norm(x, out, layer.attention_scale, layer.mlp_norm)
            out = self._summed(layer.mlp(k, normed, adapters, 4 * i + 2))
            x, normed = k.add_norm(x, out, layer.mlp_scale, next_norm)
            if i + 1 in output_layers:
                outputs[i + 1] = x
            if i < len(deepstack):
                x, normed = k.add_norm(x, deepstack[i], None, next_norm)
        return [normed, *(outputs[n] for n in output_layers)]

    def _summed(self, x: Tensor) -> Tensor:
        if self.ranks:
            self.kernels.in_place(x, self.ranks.sum)
        return x


class _Layer:
    def __init__(
        self, decoder: Decoder, config: Any, loader: Loader, prefix: str, sparse: bool, qk_norm: bool, scaled: bool
    ) -> None:
        weights = loader.weights
        dtype = decoder.dtype
        eps = config.rms_norm_eps
        attention = f"{prefix}self_attn."
        self.attention_norm = Norm(weights.take(f"{prefix}input_layernorm.weight", dtype), eps)
        self.mlp_norm = Norm(weights.take(f"{prefix}post_attention_layernorm.weight", dtype), eps)
        self.qkv = loader.linear(OUTPUTS, *(f"{attention}{name}_proj" for name in "qkv"))
        self.out = loader.linear(INPUTS, f"{attention}o_proj")
        self.qk_norm: Norm | None = None
        if qk_norm:
            query, key = (weights.take(f"{attention}{name}_norm.weight", dtype) for name in "qk")
            self.qk_norm = Norm(torch.cat([query.expand(decoder.heads, -1), key.expand(decoder.kv_heads, -1)]), eps)
        mlp = f"{prefix}mlp."
        self.mlp = _Experts(config, loader, mlp) if sparse else _GatedMLP(loader, mlp)
        self.attention_scale, self.mlp_scale = (
            weights.take(f"{prefix}{name}_layer_scale.scale", dtype) if scaled else None
            for name in ("self_attn", "mlp")
        )


class _GatedMLP:
    def __init__(self, loader: Loader, prefix: str) -> None:
        self.gate_up = loader.linear(OUTPUTS, f"{prefix}gate_proj", f"{prefix}up_proj")
        self.down = loader.linear(INPUTS, f"{prefix}down_proj")

    def __call__(self, k: Kernels, x: Tensor, adapters: Any = None, site: int = 0) -> Tensor:
        """`site` is that of its first matmul."""
        return _matmul(k, k.silu_mul(_matmul(k, x, self.gate_up, adapters, site)), self.down, adapters, site + 1)


class _Experts:
    def __init__(self, config: Any, loader: Loader, prefix: str) -> None:
        weights = loader.weights
        kernels = loader.kernels
        self.chosen: int = config.num_experts_per_tok
        self.normalised: bool = config.norm_topk_prob
        self.router = fused(weights, kernels, f"{prefix}gate")
        if self.router.outputs != config.num_experts:
            raise ConfigError(f"{prefix}gate has {self.router.outputs} experts, and config.json {config.num_experts}")
        experts = [f"{prefix}experts.{i}" for i in range(config.num_experts)]
        self.gate_up = loader.stacked(OUTPUTS, experts, "gate_proj", "up_proj")
        self.down = loader.stacked(INPUTS, experts, "down_proj")
        self.shared: _GatedMLP | None = None
        if getattr(config, "shared_expert_intermediate_size", 0):
            self.shared = _GatedMLP(loader, f"{prefix}shared_expert.")
            self.shared_gate = fused(weights, kernels, f"{prefix}shared_expert_gate")

    def __call__(self, k: Kernels, x: Tensor, adapters: Any, site: int) -> Tensor:
        """No adapter has a part here; see `Decoder.shape_of`."""
        routes = k.route(x, k.matmul(x, self.router), self.chosen, self.normalised)
        outputs = k.routed_matmul(k.silu_mul(k.routed_matmul(routes.rows, self.gate_up, routes)), self.down, routes)
        if self.shared is None:
            return k.combine(outputs, routes, None, None)
        return k.combine(outputs, routes, self.shared(k, x), k.matmul(x, self.shared_gate))


def _matmul(k: Kernels, x: Tensor, linear: Linear, adapters: Any, site: int) -> Tensor:
    out = k.matmul(x, linear)
    if adapters is not None:
        k.adapt(x, out, site, adapters)
    return out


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
