"""The one transformer decoder, told in calls to `Kernels`: embeddings in, hidden states out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from omni.engine.cuda_graphs import Step
from omni.engine.kernels.attention import Layout
from omni.engine.kernels.base import Dimensions, Kernels
from omni.engine.model.cache import KVCache, StateCache
from omni.engine.model.layers import (
    Experts,
    GatedMLP,
    Layer,
    LinearAttention,
    SelfAttention,
    adapted_matmul,
    layer_types,
    read_norm,
)
from omni.engine.model.linear import Adapter, LowRank, Norm
from omni.engine.model.loader import Loader
from omni.engine.model.lora import Update
from omni.engine.model.ranks import Ranks
from omni.engine.model.rope import Rope
from omni.engine.model.weights import Weights
from omni.engine.quantization.formats import INPUTS, OUTPUTS
from omni.engine.quantization.quantized import Kind
from omni.engine.scheduling.local import LocalBlocks, StateBlocks, WindowBlocks
from omni.engine.scheduling.plan import BLOCK_SIZE, Paging
from omni.engine.transfer import Transfer
from omni.errors import ConfigError
from omni.models.architectures import FULL, SLIDING, architecture_of
from omni.models.sizes import context_length

# In place of the paged cache: (layer, qkv [tokens, heads + 2 * kv_heads, dim] after RoPE) -> [tokens, heads * dim]
Attention = Callable[[int, Tensor], Tensor]


class Past(NamedTuple):
    """The cache, and where a step lies in it."""

    cache: KVCache
    layout: Layout
    local: Layout = Layout(())  # in `cache.local`


class _Place(NamedTuple):
    """Of a projection, in one rank's layer."""

    site: int  # its matmul: qkv, out, gate_up or down
    offset: int  # its first column there
    length: int  # along `axis`
    axis: int = OUTPUTS  # that the ranks split


class Decoder:
    """Built from a transformers config and the weights under `prefix`. Holds no state of any request.

    A language model's `Architecture` follows from its config. The flags are the same for speech models: norms on
    queries and keys, multimodal RoPE whose axes alternate, and a learned scale on each residual branch.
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
        architecture = architecture_of(getattr(config, "model_type", None))
        architecture = replace(architecture, qk_norm=architecture.qk_norm or qk_norm)
        kinds = layer_types(config, architecture)[: config.num_hidden_layers]
        self.layers = [
            Layer(config, architecture, loader, f"{prefix}layers.{i}.", i, kind, scaled) for i, kind in enumerate(kinds)
        ]
        self._slots = [kinds[:i].count(kind) for i, kind in enumerate(kinds)]  # each layer's in its cache
        self._full_layers = kinds.count(FULL)
        self.window: int = config.sliding_window if SLIDING in kinds else 0
        self._rule = next((each.mixer.rule for each in self.layers if isinstance(each.mixer, LinearAttention)), None)
        self.final_norm = read_norm(loader, f"{prefix}norm", config.rms_norm_eps, architecture)

        self.embedding_scale: float = self.width**0.5 if architecture.scaled_embeddings else 1
        scalar = getattr(config, "query_pre_attn_scalar", None) if architecture.post_norms else None
        self._attention_scale: float = (scalar or self.head_dim) ** -0.5
        if architecture.multipliers:
            self.embedding_scale = config.embedding_multiplier
            self._attention_scale = config.attention_multiplier
            self.final_norm.weight.div_(config.logits_scaling)
        self._next_norms = [*(layer.attention_norm for layer in self.layers[1:]), self.final_norm]
        self.rope = Rope(config, self.head_dim, interleaved, self.device)
        stated = getattr(config, "layer_types", None) or kinds
        self._pairs = [self.rope.pairs(stated[i]) if _has_rope(config, i) else range(0) for i in range(len(kinds))]

        mlp = max((layer.mlp for layer in self.layers), key=lambda mlp: isinstance(mlp, Experts))
        experts = (mlp.router.outputs, mlp.chosen) if isinstance(mlp, Experts) else (0, 0)
        shape = (self.width, self.heads, self.kv_heads, self.head_dim, architecture.qk_norm, mlp.down.inputs)
        rule = self._rule
        delta_rule = (rule.key_heads, rule.key_dim, rule.heads, rule.value_dim, rule.taps) if rule else ()
        self.dimensions = Dimensions(*shape, *experts, tuple(sorted(loader.formats)), self.window, delta_rule)
        kernels.check(self.dimensions)

    @property
    def is_recurrent(self) -> bool:
        return self._rule is not None

    @property
    def cache_width(self) -> int:
        """The keys and values of one token, if no layer let go of any."""
        return len(self.layers) * 2 * self.kv_heads * self.head_dim

    @property
    def attention_parity(self) -> int:
        """The context at which a token's attention takes as many multiplications as its matmuls."""
        queries = self.heads * self.head_dim
        inner = self.dimensions.intermediate * max(1, self.dimensions.top_k)
        matmuls = self.width * (2 * queries + 2 * self.kv_heads * self.head_dim + 3 * inner)
        return matmuls // (2 * queries)

    def local_blocks(self, count: int) -> LocalBlocks | None:
        if self.window:
            return WindowBlocks(count, BLOCK_SIZE, self.window)
        return StateBlocks(count, BLOCK_SIZE) if self.is_recurrent else None

    def blocks_in(self, megabytes: float, more_width: int = 0, sequences: int = 1, chunk: int = 0) -> tuple[int, int]:
        """For full attention, and for the layers with a window or a state.

        Those get half of the memory, unless that many `sequences` need less, or one needs more.
        """
        memory = int(megabytes * 2**20)
        layer_bytes = 2 * self.kv_heads * self.head_dim * BLOCK_SIZE * self.dtype.itemsize
        block_bytes = self._full_layers * layer_bytes + more_width * BLOCK_SIZE * self.dtype.itemsize
        if not (local := self.local_blocks(0)):
            return max(1, memory // block_bytes - 1), 0
        local_bytes = (len(self.layers) - self._full_layers) * (
            4 * self._rule.state_width if self._rule else layer_bytes
        )
        if not block_bytes:
            return sequences * -(-self.context_length // BLOCK_SIZE), max(1, memory // local_bytes - 1)
        one = local.peak(self.context_length, max(chunk, BLOCK_SIZE)) + 1  # and one to keep for the prefix cache
        count = max(one, min(sequences * one, memory // 2 // local_bytes))
        if self.window:
            count = max(1, min(count, memory // (block_bytes + local_bytes) - 1))
        return max(1, (memory - (count + 1) * local_bytes) // block_bytes - 1), count

    def new_cache(self, blocks: int, state_width: int = 0, local_blocks: int = 0) -> KVCache:
        """Without a count of `local_blocks`, there are as many as of the others."""
        shape = (self.kv_heads, self.head_dim, self.dtype, self.device)
        cache = KVCache(blocks, self._full_layers, *shape, state_width)
        others = len(self.layers) - self._full_layers
        if self._rule:
            cache.local = StateCache(local_blocks or 1, others, self._rule.state_width, self.device)
        elif others:
            cache.local = KVCache(local_blocks or blocks, others, *shape)
        return cache

    def lay_out(self, cache: KVCache, paging: Paging, transfer: Transfer) -> Past:
        layout = self.kernels.lay_out(cache, paging, transfer)
        local = Layout(())
        if isinstance(cache.local, KVCache):
            local = self.kernels.lay_out(cache.local, paging.windowed(), transfer, self.window)
        elif cache.local:
            local = Layout(tuple(map(transfer.add, paging.recurrent(len(layout.slots), cache.local.spare_block))))
        return Past(cache, layout, local)

    def rotary(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = self.rope(positions)
        return cos.to(self.dtype), sin.to(self.dtype)

    def recorded(self, cache: KVCache, output_layers: Sequence[int] = ()) -> Step:
        """The same as a function of (x, cos, sin, *the layouts' tensors), which can be replayed."""
        return self.kernels.record(lambda x, cos, sin, *rest: self(x, cos, sin, self._past(cache, rest), output_layers))

    def recorded_with_adapters(self, cache: KVCache, output_layers: Sequence[int] = ()) -> Step:
        """As `recorded`, with the result of `Kernels.assign` after sin."""
        return self.kernels.record(
            lambda x, cos, sin, adapters, *rest: self(x, cos, sin, self._past(cache, rest), output_layers, (), adapters)
        )

    def _past(self, cache: KVCache, tensors: tuple[Tensor, ...]) -> Past:
        count = len(tensors) // 2 if self.window else len(tensors) - 3 * self.is_recurrent
        return Past(cache, Layout(tensors[:count]), Layout(tensors[count:]))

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
        mixer = self.layers[layer].mixer
        mlp = self.layers[layer].mlp
        places = {}
        if isinstance(mixer, SelfAttention):
            places = {"k": _Place(0, queries, keys), "v": _Place(0, queries + keys, keys)}
            places["o"] = _Place(1, 0, queries, INPUTS)
            if not mixer.gate:
                places |= {"q": _Place(0, 0, queries), "qkv": _Place(0, 0, queries + 2 * keys)}
        if isinstance(mlp, GatedMLP):
            inner = mlp.down.inputs
            places |= {"gate": _Place(2, 0, inner), "up": _Place(2, inner, inner), "gate_up": _Place(2, 0, 2 * inner)}
            places["down"] = _Place(3, 0, inner, INPUTS)
        return places

    def __call__(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        past: Past | Attention,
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
            out = self._mix(i, normed, cos, sin, past, adapters)
            x, normed = k.add_norm(x, self._branch(out, layer.post_norms[0]), layer.scales[0], layer.mlp_norm)
            out = layer.mlp(k, normed, adapters, 4 * i + 2)
            x, normed = k.add_norm(x, self._branch(out, layer.post_norms[1]), layer.scales[1], next_norm)
            if i + 1 in output_layers:
                outputs[i + 1] = x
            if i < len(deepstack):
                x, normed = k.add_norm(x, deepstack[i], None, next_norm)
        return [normed, *(outputs[n] for n in output_layers)]

    def _mix(self, index: int, x: Tensor, cos: Tensor, sin: Tensor, past: Past | Attention, adapters: Any) -> Tensor:
        """A layer's attention, with its projections."""
        k = self.kernels
        mixer = self.layers[index].mixer
        if isinstance(past, Past):
            is_full = self.layers[index].kind == FULL
            cache = past.cache if is_full else past.cache.local
            assert cache is not None
            stored = cache.layers[self._slots[index]]
            layout = past.layout if is_full else past.local
        if isinstance(mixer, LinearAttention):
            return mixer(k, x, stored, layout.tensors)
        qkv = adapted_matmul(k, x, mixer.qkv, adapters, 4 * index).view(len(x), -1, self.head_dim)
        if isinstance(past, Past):
            k.rotate(qkv, self.heads, cos, sin, mixer.qk_norm, stored, layout, self._pairs[index])
            attended = k.attend(qkv, self.heads, stored, layout, self._attention_scale, 0 if is_full else self.window)
        else:
            k.rotate(qkv, self.heads, cos, sin, mixer.qk_norm)
            attended = past(index, qkv)
        if mixer.gate:
            attended = k.sigmoid_mul(k.matmul(x, mixer.gate), attended)
        return adapted_matmul(k, attended, mixer.out, adapters, 4 * index + 1)

    def _branch(self, x: Tensor, norm: Norm | None) -> Tensor:
        """What a layer's half adds to the residual stream."""
        return self.kernels.norm(self._summed(x), norm) if norm else self._summed(x)

    def _summed(self, x: Tensor) -> Tensor:
        if self.ranks:
            self.kernels.in_place(x, self.ranks.sum)
        return x


def _has_rope(config: Any, layer: int) -> bool:
    kind = getattr(config, "model_type", None)
    if kind == "smollm3":
        return bool(config.no_rope_layers[layer])
    return kind != "granitemoehybrid" or config.position_embedding_type == "rope"
