"""An encoder, and a decoder that attends to its output. The weights have the names of BART's and Whisper's."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from omni.engine.cuda_graphs import Graphed
from omni.engine.kernels.attention import Layout
from omni.engine.kernels.base import Dimensions, Kernels
from omni.engine.model.cache import BlockTables, KVCache
from omni.engine.model.loader import fused
from omni.engine.model.weights import Weights
from omni.engine.scheduling.plan import BLOCK_SIZE, Paging
from omni.engine.transfer import Transfer, to_host
from omni.errors import ConfigError, quote

STEP_TOKENS = 64  # at most, in one step of the decoder
_TRANSFER_BYTES = 1 << 14

# Beside gelu, which is a kernel. Not transformers' table, whose import takes a second.
_TANH_GELU = partial(F.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
}


class Encoder:
    def __init__(self, config: Any, weights: Weights, kernels: Kernels, prefix: str) -> None:
        self._kernels = kernels
        self._heads = config.encoder_attention_heads
        self._layers = [_Layer(config, weights, kernels, f"{prefix}layers.{i}.") for i in range(config.encoder_layers)]
        self._final_norm = _norm(weights, kernels, f"{prefix}layer_norm")

    def run(self, x: Tensor, bias: Tensor) -> Generator[None, None, Tensor]:
        """Returns the output for x [frames, width]. It pauses within each layer, so that a stage can do other work.

        `bias` [frames] is added to the attention's scores for each frame.
        """
        k = self._kernels
        for layer in self._layers:
            qkv = k.matmul(layer.attention_norm(x), layer.qkv).view(len(x), 3, self._heads, -1)
            x = k.add(x, k.matmul(k.attend_all(qkv, bias), layer.out))
            del qkv  # a paused encoding keeps only x
            yield
            x = layer.mlp(x)
            yield
        return self._final_norm(x)


class Feed(NamedTuple):
    """The tokens that one sequence brings to a step."""

    slot: int
    position: int  # of the first; 0 starts the slot's sequence anew
    tokens: Sequence[int]
    frames: range  # of the slot's encoder output, which they attend to


class CrossDecoder:
    """Decodes up to `slots` sequences together, each with its own encoder output, as one program or CUDA graph.

    Cross-attention keeps no keys or values. Their projections are applied to the few queries and results instead, as
    in multi-head latent attention, so all layers read one small copy of the encoder's output.
    """

    def __init__(
        self, config: Any, weights: Weights, kernels: Kernels, prefix: str, head: str, slots: int,
        watched: Sequence[tuple[int, int]], pick: Callable[[Tensor, Tensor], Sequence[Tensor]],
    ) -> None:  # fmt: skip
        """`watched` has the layer and head of each cross-attention whose probabilities a step returns.

        `pick` runs within the step, on each feed's logits and `options`, and makes what the step returns of them.
        """
        k = self._kernels = kernels
        self._pick = pick
        self._heads = config.decoder_attention_heads
        self._frames = config.max_source_positions
        self._layers = [_CrossLayer(config, weights, k, f"{prefix}layers.{i}.") for i in range(config.decoder_layers)]
        self._final_norm = _norm(weights, k, f"{prefix}layer_norm")
        self._positions = weights.take(f"{prefix}embed_positions.weight", k.dtype)
        table = weights.take(f"{prefix}embed_tokens.weight")
        self._head = k.linear(weights.take(head) if head in weights else table)
        fits_16_bits = table.is_cpu and all(torch.equal(rows.half().to(rows), rows) for rows in table.split(1024))
        self._table = table.half() if fits_16_bits else table
        self._watched_layers = sorted({layer for layer, _ in watched})
        columns = [self._watched_layers.index(layer) * self._heads + head for layer, head in watched]
        self._watched = torch.tensor(columns, device=k.device)

        width = config.d_model
        head_dim = width // self._heads
        k.check(Dimensions(width, self._heads, self._heads, head_dim, False, config.decoder_ffn_dim))
        self._blocks = -(-len(self._positions) // BLOCK_SIZE)  # that each slot owns
        self._cache = KVCache(slots * self._blocks, len(self._layers), self._heads, head_dim, k.dtype, k.device)
        self._cache.tables = BlockTables(slots, self._blocks, k.device)
        # One frame more, since a compiled kernel reads a little past the last.
        self._states = torch.zeros(slots * self._frames + 1, width, dtype=k.dtype, device=k.device)
        self._bias = torch.zeros(len(self._states), dtype=k.dtype, device=k.device)
        self._no_rotation = torch.eye(2, dtype=k.dtype, device=k.device)[0].view(2, 1, 1)  # a cosine and a sine
        self._no_rotation = self._no_rotation.repeat(1, STEP_TOKENS, head_dim // 2)
        self._recorded = k.record(lambda x, cos, sin, spans, *layout: self._forward(x, cos, sin, spans, Layout(layout)))
        self.graphs = Graphed(partial(self._step, ()), k.device, [self._cache.tables.data])

    def load(self, slot: int, states: Tensor, bias: Tensor) -> None:
        """Give a slot its encoder output [frames, width], and a bias on the attention to each frame."""
        start = slot * self._frames
        self._states[start : start + len(states)] = states
        self._bias[start : start + len(states)] = bias

    def step(self, feeds: Sequence[Feed], options: NDArray[np.int64]) -> list[Tensor]:
        """On the host, with a row for each feed: the results of `pick`, then the attention [watched heads, frames].

        Feeds of one token must come first. No result depends on the other feeds.
        """
        positions = [range(feed.position, feed.position + len(feed.tokens)) for feed in feeds]
        blocks = [list(range(feed.slot * self._blocks, (feed.slot + 1) * self._blocks)) for feed in feeds]
        tokens = []  # for each: itself, its position, and the start and stop of its frames
        for feed, own in zip(feeds, positions, strict=True):
            first = feed.slot * self._frames
            span = (first + feed.frames.start, first + feed.frames.stop)
            tokens += [(token, position, *span) for token, position in zip(feed.tokens, own, strict=True)]
        lasts = np.cumsum(list(map(len, positions))) - 1
        with Transfer(self._kernels.device, _TRANSFER_BYTES) as transfer:
            layout = self._kernels.lay_out(self._cache, Paging.of(list(zip(positions, blocks, strict=True))), transfer)
            count = len(layout.slots)  # with the backend's padding, which repeats what is there
            rows = count if self._kernels.bucketed else len(feeds)
            arrays = np.resize(tokens, (count, 4)), np.resize(lasts, rows), np.resize(options, (rows, options.shape[1]))
            inputs = [*map(transfer.add, arrays), *layout.tensors]
        results = self._step(layout.contexts, *inputs) if layout.contexts else self.graphs(*inputs)
        return to_host(*(result[: len(feeds)] for result in results))

    def _step(self, contexts: tuple[Any, ...], tokens: Tensor, lasts: Tensor, options: Tensor, *layout: Tensor) -> Any:
        x = F.embedding(tokens[:, 0], self._table).to(self._positions) + F.embedding(tokens[:, 1], self._positions)
        cos, sin = self._no_rotation[:, : len(x)]
        spans = tokens[:, 2:]
        if contexts:
            outputs: Sequence[Tensor] = self._forward(x, cos, sin, spans, Layout(layout, contexts))
        else:
            outputs = self._recorded(x, cos, sin, spans, *layout)
        hidden, *scores = (output.index_select(0, lasts) for output in outputs)
        attention = torch.cat(scores, 1).index_select(1, self._watched).float().softmax(-1)
        return [*self._pick(self._kernels.matmul(hidden, self._head).float(), options), attention]

    def _forward(self, x: Tensor, cos: Tensor, sin: Tensor, spans: Tensor, layout: Layout) -> list[Tensor]:
        """x [tokens, width] -> the final states, then the cross-attention's scores in each watched layer."""
        k = self._kernels
        watched = []
        for i, (layer, cache) in enumerate(zip(self._layers, self._cache.layers, strict=True)):
            qkv = k.matmul(layer.attention_norm(x), layer.qkv).view(len(x), 3 * self._heads, -1)
            k.rotate(qkv, self._heads, cos, sin, None, cache, layout)
            x = k.add(x, k.matmul(k.attend(qkv, self._heads, cache, layout), layer.out))

            queries = k.head_matmul(k.matmul(layer.cross_norm(x), layer.cross_query), layer.cross_key)
            attended, scores = k.cross_attend(queries, self._states, self._bias, spans, self._frames)
            x = k.add(x, k.matmul(k.head_matmul(attended, layer.cross_value), layer.cross_out))
            if i in self._watched_layers:
                watched.append(scores)
            x = layer.mlp(x)
        return [self._final_norm(x), *watched]


class _Layer:
    def __init__(self, config: Any, weights: Weights, kernels: Kernels, prefix: str) -> None:
        if config.activation_function not in ("gelu", *_ACTIVATIONS):
            known = ", ".join(["gelu", *_ACTIVATIONS])
            raise ConfigError(
                f"the model has the activation {quote(config.activation_function)}; choose one with {known}"
            )
        self._kernels = kernels
        self._activation = _ACTIVATIONS.get(config.activation_function)
        self.attention_norm = _norm(weights, kernels, f"{prefix}self_attn_layer_norm")
        weight = torch.cat([weights.take(f"{prefix}self_attn.{name}_proj.weight") for name in "qkv"])
        query_bias, value_bias = (weights.take(f"{prefix}self_attn.{name}_proj.bias") for name in "qv")
        self.qkv = kernels.linear(weight, torch.cat([query_bias, torch.zeros_like(query_bias), value_bias]))
        self.out = fused(weights, kernels, f"{prefix}self_attn.out_proj")
        self._mlp_norm = _norm(weights, kernels, f"{prefix}final_layer_norm")
        self._up = fused(weights, kernels, f"{prefix}fc1")
        self._down = fused(weights, kernels, f"{prefix}fc2")

    def mlp(self, x: Tensor) -> Tensor:
        k = self._kernels
        inner = k.matmul(self._mlp_norm(x), self._up)
        if activation := self._activation:
            k.in_place(inner, lambda values: values.copy_(activation(values)))
        else:
            inner = k.gelu(inner)
        return k.add(x, k.matmul(inner, self._down))


class _CrossLayer(_Layer):
    def __init__(self, config: Any, weights: Weights, kernels: Kernels, prefix: str) -> None:
        super().__init__(config, weights, kernels, prefix)
        prefix += "encoder_attn"
        by_head = (config.decoder_attention_heads, -1, config.d_model)
        self.cross_norm = _norm(weights, kernels, f"{prefix}_layer_norm")
        self.cross_query = fused(weights, kernels, f"{prefix}.q_proj")
        keys = weights.take(f"{prefix}.k_proj.weight").view(by_head)
        self.cross_key = kernels.linear((keys.float() * keys.shape[1] ** -0.5).mT)
        self.cross_value = kernels.linear(weights.take(f"{prefix}.v_proj.weight").view(by_head))
        # The attention's probabilities add up to one, so the values' bias comes through whole.
        out = weights.take(f"{prefix}.out_proj.weight")
        bias = out.float() @ weights.take(f"{prefix}.v_proj.bias").float() + weights.take(f"{prefix}.out_proj.bias")
        self.cross_out = kernels.linear(out, bias)


def _norm(weights: Weights, kernels: Kernels, name: str) -> Callable[[Tensor], Tensor]:
    weight = weights.take(f"{name}.weight", kernels.dtype)
    return partial(kernels.layer_norm, weight=weight, bias=weights.take(f"{name}.bias", kernels.dtype))
