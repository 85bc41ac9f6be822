"""From a checkpoint's linear layers to a decoder's matmuls."""

from collections.abc import Sequence
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from omni.engine.kernels.base import Kernels
from omni.engine.model.linear import Linear
from omni.engine.model.ranks import Ranks
from omni.engine.model.weights import Weights
from omni.engine.quantization.formats import OUTPUTS, WHOLE, Shard
from omni.engine.quantization.quantized import Kind, QuantFormat, Quantized, joined
from omni.errors import ConfigError


def fused(
    weights: Weights, kernels: Kernels, *names: str, shard: Shard = WHOLE, quantization: Kind | None = None
) -> Linear:
    """The named linear layers as one matmul, their outputs side by side."""
    weight = joined([weights.matrix(name, shard, quantization) for name in names], kernels.dtype)
    bias = None
    if f"{names[0]}.bias" in weights:
        biases = [weights.take(f"{name}.bias") for name in names]
        if shard.axis == OUTPUTS or shard.rank == 0:  # the ranks' results are summed, so only one adds it
            bias = torch.cat([shard.of(each) if shard.axis == OUTPUTS else each for each in biases])
    return kernels.linear(weight, bias)


class Loader:
    """Makes the matmuls of a decoder's layers: one rank's slice of each, quantized if that is asked."""

    def __init__(self, weights: Weights, kernels: Kernels, ranks: Ranks | None, quantization: Kind | None) -> None:
        self.weights = weights
        self.kernels = kernels
        self.formats: set[QuantFormat] = set()
        self._quantization = quantization
        self._place = (ranks.rank, ranks.count) if ranks else (0, 1)

    def shard(self, axis: int) -> Shard:
        return Shard(axis, *self._place)

    def linear(self, axis: int, *names: str) -> Linear:
        return self._noted(
            fused(self.weights, self.kernels, *names, shard=self.shard(axis), quantization=self._quantization)
        )

    def stacked(self, axis: int, experts: Sequence[str], *names: str) -> Linear:
        weights = self.weights
        layers = [f"{expert}.{name}" for expert in experts for name in names]
        for layer in layers:  # GPTQ's writers store one for every layer
            if f"{layer}.bias" in weights and weights.take(f"{layer}.bias").any():
                raise ConfigError(f"{layer} has a bias, which the decoder's experts lack")
        parts = (weights.matrix(layer, self.shard(axis), self._quantization) for layer in layers)
        if self._quantization or any(map(weights.is_quantized, layers)):
            stack = joined(list(parts), self.kernels.dtype)
        else:  # filled in place, since a layer's experts are too large to hold twice
            first = cast(Tensor, next(parts))
            merges = any(weights.is_adapted(f"{layer}.weight") for layer in layers)
            stack = first.new_empty(len(layers) * len(first), first.shape[1], dtype=torch.float32 if merges else None)
            for rows, part in zip(stack.split(len(first)), chain([first], parts), strict=True):
                rows.copy_(cast(Tensor, part))
        if not isinstance(stack, Quantized):
            return self.kernels.linear(stack.unflatten(0, (len(experts), -1)))
        return self._noted(self.kernels.linear(stack.stacked(len(experts))))

    def _noted(self, linear: Linear) -> Linear:
        self.formats.update([linear.quantized.format] if linear.quantized else ())
        return linear
