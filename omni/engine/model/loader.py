"""From a checkpoint's linear layers to a decoder's matmuls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from omni.engine.kernels.base import Kernels
from omni.engine.model.linear import Linear
from omni.engine.model.weights import Weights
from omni.engine.quantization.formats import OUTPUTS, Shard
from omni.engine.quantization.quantized import Kind, Matrix, QuantFormat, Quantized, joined
from omni.errors import ConfigError


def fused(weights: Weights, kernels: Kernels, *names: str) -> Linear:
    """The named linear layers as one matmul, their outputs side by side."""
    return Loader(weights, kernels).linear(OUTPUTS, *names)


@dataclass
class Loader:
    """Makes the matmuls of a decoder's layers: one rank's shard of each, quantized if that is asked."""

    weights: Weights
    kernels: Kernels
    rank: int = 0
    ranks: int = 1
    quantization: Callable[[str], Kind | None] = lambda layer: None  # by a linear layer's name
    formats: set[QuantFormat] = field(default_factory=set)  # of those made so far

    def linear(self, axis: int, *names: str) -> Linear:
        shard = Shard(axis, self.rank, self.ranks)
        parts = [self.weights.matrix(name, shard, self.quantization(name)) for name in names]
        weight = joined(parts, self.kernels.dtype)
        del parts
        if f"{names[0]}.bias" not in self.weights:
            return self._make(weight)
        biases = [self.weights.take(f"{name}.bias") for name in names]
        if axis == OUTPUTS:
            return self._make(weight, torch.cat([shard.of(bias) for bias in biases]))
        # The ranks' results are summed, so only one adds it.
        return self._make(weight, torch.cat(biases) if self.rank == 0 else None)

    def matrix(self, name: str) -> Matrix:
        """Whole, for `joined`."""
        return self.weights.matrix(name, quantization=self.quantization(name))

    def joined(self, parts: Sequence[Matrix]) -> Linear:
        return self._make(joined(parts, self.kernels.dtype))

    def stacked(self, axis: int, experts: Sequence[str], *names: str) -> Linear:
        weights = self.weights
        layers = [f"{expert}.{name}" for expert in experts for name in names]
        for layer in layers:  # GPTQ's writers store one for every layer
            if f"{layer}.bias" in weights and weights.take(f"{layer}.bias").any():
                raise ConfigError(f"{layer} has a bias, which the decoder's experts lack")
        quantization = self.quantization(layers[0])
        parts = (weights.matrix(layer, Shard(axis, self.rank, self.ranks), quantization) for layer in layers)
        if quantization or any(map(weights.is_quantized, layers)):
            stack = joined(list(parts), self.kernels.dtype)
        else:  # filled in place, since a layer's experts are too large to hold twice
            first = cast(Tensor, next(parts))
            merges = any(weights.is_adapted(f"{layer}.weight") for layer in layers)
            stack = first.new_empty(len(layers) * len(first), first.shape[1], dtype=torch.float32 if merges else None)
            for rows, part in zip(stack.split(len(first)), chain([first], parts), strict=True):
                rows.copy_(cast(Tensor, part))
        if isinstance(stack, Quantized):
            return self._make(stack.stacked(len(experts)))
        return self._make(stack.unflatten(0, (len(experts), -1)))

    def _make(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        linear = self.kernels.linear(weight, bias)
        if linear.quantized:
            self.formats.add(linear.quantized.format)
        return linear
