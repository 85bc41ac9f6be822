"""Whisper's network on the engine's matmuls. Its logits equal transformers'."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omni import ConfigError, quote
from omni.engine import Kernels, Weights, fused

_MARGIN = 50
_STRIDE = 5
_TAIL = 8  # frames of padding: kept after the sound, for each kept further on, kept at the end

Function = Callable[[Tensor], Tensor]
# Not transformers' table, whose import takes a second.
_ACTIVATIONS: dict[str, Function] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
}


@dataclass
class Hearing:
    """One encoded sound, and the transcript so far."""

    model: "Whisper"
    heard: Tensor  # [frames, width]
    bias: Tensor | None  # [1, frames]
    cache: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    attention: Tensor = field(init=False)  # [alignment heads, frames], behind the latest logits

    def __call__(self, tokens: Sequence[int]) -> Tensor:
        """Append tokens to the transcript, and give the next logits."""
        before = self.cache[0][0].shape[2] if self.cache else 0
        mask = torch.ones(len(tokens), before + len(tokens), dtype=torch.bool, device=self.heard.device).tril_(before)
        places = range(before, before + len(tokens))
        logits, self.attention = self.model.decode(self.heard, self.bias, self.cache, tokens, places, mask, 1)
        return logits[0]

    def openings(self, token: int, spans: Sequence[tuple[int, int]]) -> Tensor:
        """[spans, vocabulary]: the logits after a first token that attends only to that span of frames."""
        bias = self.heard.new_full((len(spans), len(self.heard)), -torch.inf)
        for row, (start, stop) in zip(bias, spans, strict=True):
            row[start:stop] = 0
        count = len(spans)
        alone = torch.eye(len(spans), dtype=torch.bool, device=bias.device)
        return self.model.decode(self.heard, bias, [], [token] * count, [0] * count, alone, count)[0]


class Whisper:
    def __init__(self, config: Any, weights: Weights, kernels: Kernels, aligned: Sequence[Sequence[int]]) -> None:
        """`aligned` has (layer, head) for each head of cross-attention that follows the words through the sound."""

        def take(name: str) -> Tensor:
            return weights.take(f"model.{name}", kernels.dtype)

        if config.activation_function not in _ACTIVATIONS:
            found = quote(config.activation_function)
            raise ConfigError(f"the listener has the activation {found}; choose one with {', '.join(_ACTIVATIONS)}")
        self._kernels = kernels
        self._threads = kernels.threads
        activation = _ACTIVATIONS[config.activation_function]
        self._convolutions = [(take(f"encoder.conv{n}.weight"), take(f"encoder.conv{n}.bias"), n) for n in (1, 2)]
        self._frames = take("encoder.embed_positions.weight")
        self._places = take("decoder.embed_positions.weight")
        self._encoder = [
            _Layer(weights, kernels, f"model.encoder.layers.{i}.", config.encoder_attention_heads, activation)
            for i in range(config.encoder_layers)
        ]
        self._decoder = [
            _DecoderLayer(weights, kernels, f"model.decoder.layers.{i}.", config.decoder_attention_heads, activation)
            for i in range(config.decoder_layers)
        ]
        self._aligned = [[head for layer, head in aligned if layer == i] for i in range(config.decoder_layers)]
        self._encoder_norm = _norm(weights, kernels, "model.encoder.layer_norm")
        self._decoder_norm = _norm(weights, kernels, "model.decoder.layer_norm")
        table = weights.take("model.decoder.embed_tokens.weight")
        head = weights.take("proj_out.weight") if "proj_out.weight" in weights else table
        self._head = partial(kernels.matmul, linear=kernels.linear(head))
        exact = all(torch.equal(rows.half().to(table.dtype), rows) for rows in table.split(1024))
        self._table = table.half() if exact else table

    def hear(self, mel: Tensor, sound: int | None = None) -> Hearing:
        """Encode mel [bins, 3000].

        Told how many of the 1,500 frames hold `sound`, it thins out the padding: one frame stands for several, with
        their weight in attention. That moves the logits a quarter as far as cutting the padding off does.
        """
        torch.set_num_threads(self._threads)  # for the attention
        x = mel.to(self._frames)
        frames = len(self._frames)
        start = frames if sound is None else sound + _MARGIN
        stop = frames - _TAIL
        if start < stop:  # the padding is constant, and so is what the convolutions make of it
            x = torch.cat([x[:, : 2 * start], x[:, 2 * stop :]], 1)
        for weight, offset, stride in self._convolutions:
            x = F.gelu(F.conv1d(x, weight, offset, stride, padding=1))
        x = x.T
        places = self._frames
        bias = None  # [frames, width], and [1, frames]
        if start < stop:
            thinned = range(start + _STRIDE // 2, stop, _STRIDE)
            x = torch.cat([x[:start], x[start - 1].expand(len(thinned), -1), x[start:]])
            places = places[[*range(start), *thinned, *range(stop, frames)]]
            bias = x.new_zeros(1, len(x))
            bias[0, start : start + len(thinned)] = math.log((stop - start) / len(thinned))
        x = places + x
        for layer in self._encoder:
            query, key, value = layer.project(x)
            x = layer.feed(layer.attend(x, query, key, value, bias))
        return Hearing(self, self._encoder_norm(x), bias)

    def decode(
        self, heard: Tensor, bias: Tensor | None, cache: list[tuple[Tensor, Tensor]], tokens: Sequence[int],
        places: Sequence[int], mask: Tensor, last: int,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """The logits of the `last` rows, and the very last row's attention in the aligned heads. Extends `cache`."""
        self._kernels.use_threads(self._threads)
        past = list(cache)
        looks = []
        x = self._table[list(tokens)].to(heard.dtype) + self._places[list(places)]
        cache.clear()
        for i, layer in enumerate(self._decoder):
            query, key, value = layer.project(x)
            if past:
                key = torch.cat([past[i][0], key], 2)
                value = torch.cat([past[i][1], value], 2)
            cache.append((key, value))
            x, attention = layer.listen(layer.attend(x, query, key, value, mask), heard, bias)
            looks += [attention[head, -1] for head in self._aligned[i]]
            x = layer.feed(x)
        return self._head(self._decoder_norm(x[-last:])).float(), torch.stack(looks)


class _Layer:
    def __init__(self, weights: Weights, kernels: Kernels, prefix: str, heads: int, activation: Function) -> None:
        self._heads = heads
        self._activation = activation
        self._attention_norm = _norm(weights, kernels, f"{prefix}self_attn_layer_norm")
        names = [f"{prefix}self_attn.{name}_proj" for name in "qkv"]
        query, value = (weights.take(f"{name}.bias") for name in names[::2])  # the keys have none
        weight = torch.cat([weights.take(f"{name}.weight") for name in names])
        self._qkv = partial(kernels.matmul, linear=kernels.linear(weight, torch.cat([query, 0 * query, value])))
        self._out = _matmul(weights, kernels, f"{prefix}self_attn.out_proj")
        self._feed_norm = _norm(weights, kernels, f"{prefix}final_layer_norm")
        self._up, self._down = (_matmul(weights, kernels, f"{prefix}fc{n}") for n in (1, 2))

    def project(self, x: Tensor) -> Sequence[Tensor]:
        """Queries, keys and values, each [1, heads, rows, dim]."""
        return self._qkv(self._attention_norm(x)).view(1, len(x), 3, self._heads, -1).transpose(1, 3).unbind(2)

    def attend(self, x: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._out(F.scaled_dot_product_attention(query, key, value, mask)[0].transpose(0, 1).flatten(1)).add_(x)

    def feed(self, x: Tensor) -> Tensor:
        return self._down(self._activation(self._up(self._feed_norm(x)))).add_(x)


class _DecoderLayer(_Layer):
    def __init__(self, weights: Weights, kernels: Kernels, prefix: str, heads: int, activation: Function) -> None:
        super().__init__(weights, kernels, prefix, heads, activation)
        prefix += "encoder_attn"
        self._cross_norm = _norm(weights, kernels, f"{prefix}_layer_norm")
        self._cross_query, self._cross_out = (
            _matmul(weights, kernels, f"{prefix}.{name}_proj") for name in ("q", "out")
        )
        self._keys, self._values = (  # each [heads, dim, width]
            weights.take(f"{prefix}.{name}_proj.weight", kernels.dtype).unflatten(0, (heads, -1)) for name in "kv"
        )
        self._value_bias = weights.take(f"{prefix}.v_proj.bias", kernels.dtype)

    def listen(self, x: Tensor, heard: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Attend to the sound. Its projections are applied to the few queries and results, not to its 1,500 frames."""
        query = self._cross_query(self._cross_norm(x)).view(len(x), self._heads, -1).transpose(0, 1)
        scores = (query * query.shape[2] ** -0.5) @ self._keys @ heard.T  # [heads, rows, frames]
        attention = (scores if bias is None else scores + bias).softmax(-1)
        out = attention @ heard @ self._values.mT
        return self._cross_out(out.transpose(0, 1).flatten(1) + self._value_bias).add_(x), attention


def _norm(weights: Weights, kernels: Kernels, name: str) -> Function:
    weight = weights.take(f"{name}.weight", kernels.dtype)
    bias = weights.take(f"{name}.bias", kernels.dtype)
    return lambda x: F.layer_norm(x, weight.shape, weight, bias)


def _matmul(weights: Weights, kernels: Kernels, name: str) -> Function:
    return partial(kernels.matmul, linear=fused(weights, kernels, name))
