"""Mimi's two halves, for one frame of each stream in a batch. Activations are [streams, steps, channels]."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.engine import Kernels, Rings, StreamingLayer, streaming_transformer
from stages.mimi.checkpoint import Checkpoint
from stages.mimi.weights import MimiWeights

TOKENS = 2  # that the transformer has for each frame
ZEROS = 0  # the row of a convolution's state that a stream's first frame reads
SPARE = 1  # that padding writes
_QUANTIZERS = [f"quantizer.{kind}_residual_vector_quantizer" for kind in ("semantic", "acoustic")]
_LEAST_USAGE = 1e-5


def state_rows(slot: int, position: int) -> tuple[int, int]:
    """The one to read, and the one to write. They take turns, so that a step may be run twice."""
    first = 2 + 2 * slot
    return first + (position - 1) % 2 if position else ZEROS, first + position % 2


class Carried(NamedTuple):
    """Each stream's rows in the convolutions' states."""

    read: Tensor
    write: Tensor


Layer = Callable[[Tensor, Carried], Tensor]


class _Convolution:
    """A causal one, as a matmul. It keeps each stream's last inputs."""

    def __init__(
        self, kernels: Kernels, slots: int, weight: Tensor, bias: Tensor | None, stride: int = 1, phases: int = 1
    ) -> None:
        """weight [phases * outputs, inputs, kernel]. Each `stride` steps of input make `phases` steps of output."""
        _, inputs, self._size = weight.shape
        self._kernels = kernels
        self._stride = stride
        self._outputs = len(weight) // phases
        self._linear = kernels.linear(weight.mT.flatten(1), bias)
        self._last = weight.new_zeros(2 + 2 * slots, self._size - stride, inputs)
        self.replicates = False  # whether a stream's first step stands in for those before it, and not zeros

    @classmethod
    def transposed(cls, kernels: Kernels, slots: int, weight: Tensor, bias: Tensor | None) -> "_Convolution":
        """weight [inputs, outputs, 2 * stride]. An input's steps take its first half, and the next one's the second."""
        stride = weight.shape[2] // 2
        regular = weight.unflatten(2, (2, stride)).flip(2).permute(3, 1, 0, 2).flatten(0, 1)
        return cls(kernels, slots, regular, None if bias is None else bias.repeat(stride), phases=stride)

    def __call__(self, x: Tensor, carried: Carried) -> Tensor:
        if kept := self._last.shape[1]:
            before = self._last.index_select(0, carried.read)
            if self.replicates:
                before = torch.where((carried.read == ZEROS)[:, None, None], x[:, :1], before)
            x = torch.cat([before, x], 1)
            self._last.index_copy_(0, carried.write, x[:, -kept:])
        windows = x.unfold(1, self._size, self._stride).mT.reshape(-1, self._linear.inputs)
        return self._kernels.matmul(windows, self._linear).view(len(x), -1, self._outputs)


def _seanet(kernels: Kernels, slots: int, weights: MimiWeights, half: str) -> list[Layer]:
    """A convolution, then residual blocks and strided convolutions in turn, and a last one, with ELU between."""

    def plain(name: str) -> _Convolution:
        return _Convolution(kernels, slots, weights[f"{name}.conv.weight"], weights[f"{name}.conv.bias"])

    def block(name: str) -> Layer:
        wide, narrow = plain(f"{name}.block.1"), plain(f"{name}.block.3")
        return lambda x, carried: narrow(F.elu(wide(F.elu(x), carried)), carried).add_(x)

    def strided(name: str) -> _Convolution:
        weight, bias = weights[f"{name}.conv.weight"], weights[f"{name}.conv.bias"]
        if half == "decoder":
            return _Convolution.transposed(kernels, slots, weight, bias)
        return _Convolution(kernels, slots, weight, bias, stride=weight.shape[2] // 2)

    def after_elu(convolution: _Convolution) -> Layer:
        return lambda x, carried: convolution(F.elu(x), carried)

    first, *middle, last = (f"{half}.layers.{number}" for number in weights.numbers(f"{half}.layers."))
    layers = [after_elu(strided(name)) if f"{name}.conv.weight" in weights else block(name) for name in middle]
    return [plain(first), *layers, after_elu(plain(last))]


def _transformer_layer(kernels: Kernels, weights: MimiWeights, name: str) -> StreamingLayer:
    norms = (f"{name}.{kind}_layernorm" for kind in ("input", "post_attention"))
    out, up, down = (weights[f"{name}.{part}.weight"] for part in ("self_attn.o_proj", "mlp.fc1", "mlp.fc2"))
    return StreamingLayer(
        norms=[(weights[f"{norm}.weight"], weights[f"{norm}.bias"]) for norm in norms],
        qkv=kernels.linear(weights.qkv(f"{name}.self_attn")),
        out=kernels.linear(out),
        up=kernels.linear(up),
        down=kernels.linear(down),
        scales=[weights[f"{name}.{part}_layer_scale.scale"] for part in ("self_attn", "mlp")],
    )


def _codebooks(weights: MimiWeights, quantizer: str) -> Tensor:
    """[codebooks, codes, width]"""
    names = [f"{quantizer}.layers.{number}.codebook" for number in weights.numbers(f"{quantizer}.layers.")]
    sums = torch.stack([weights[f"{name}.embed_sum"] for name in names])
    return sums / torch.stack([weights[f"{name}.cluster_usage"] for name in names]).clamp(min=_LEAST_USAGE)[..., None]


class Half:
    def __init__(self, kernels: Kernels, checkpoint: Checkpoint, weights: MimiWeights, half: str, slots: int) -> None:
        self._kernels = kernels
        self._seanet = _seanet(kernels, slots, weights, half)
        prefix = f"{half}_transformer.layers."
        layers = [_transformer_layer(kernels, weights, f"{prefix}{number}") for number in weights.numbers(prefix)]
        heads = (checkpoint.heads, layers[0].out.inputs // checkpoint.heads)
        attention = (len(layers), *heads, checkpoint.window, checkpoint.theta)
        self.rings = Rings(kernels, *attention, slots, max_rows=TOKENS * slots, run=TOKENS)
        self._transformer = streaming_transformer(layers, self.rings)
        self._tables = [_codebooks(weights, quantizer) for quantizer in _QUANTIZERS]
        self.codebooks = sum(map(len, self._tables))
        self.codes: int = self._tables[0].shape[1]

    def _convolve(self, x: Tensor, carried: Carried) -> Tensor:
        for layer in self._seanet:
            x = layer(x, carried)
        return x

    def _transform(self, x: Tensor, layout: Sequence[Tensor]) -> Tensor:
        return self._transformer(x.flatten(0, 1), *layout).view(x.shape)


class Encoder(Half):
    def __init__(self, kernels: Kernels, checkpoint: Checkpoint, slots: int) -> None:
        weights = MimiWeights(checkpoint, kernels.device)
        super().__init__(kernels, checkpoint, weights, "encoder", slots)
        self._downsample = _Convolution(kernels, slots, weights["downsample.conv.weight"], None, stride=TOKENS)
        self._downsample.replicates = True
        self._projections = [kernels.linear(weights[f"{name}.input_proj.weight"][..., 0]) for name in _QUANTIZERS]
        # The nearest code has the highest x . code - |code|^2 / 2.
        self._scorers = [[kernels.linear(each, each.square().sum(1) / -2) for each in table] for table in self._tables]

    def __call__(self, samples: Tensor, carried: Carried, layout: Sequence[Tensor], codebooks: int) -> Tensor:
        """[streams, FRAME] -> [streams, codebooks]"""
        x = self._downsample(self._transform(self._convolve(samples[..., None], carried), layout), carried)[:, 0]
        codes: list[Tensor] = []
        for projection, scorers, tables in zip(self._projections, self._scorers, self._tables, strict=True):
            residual = self._kernels.matmul(x, projection)
            for scorer, table in zip(scorers[: codebooks - len(codes)], tables, strict=False):
                codes.append(self._kernels.matmul(residual, scorer).argmax(1))
                residual = residual - table.index_select(0, codes[-1])
        return torch.stack(codes, 1)


class Decoder(Half):
    def __init__(self, kernels: Kernels, checkpoint: Checkpoint, slots: int) -> None:
        weights = MimiWeights(checkpoint, kernels.device)
        super().__init__(kernels, checkpoint, weights, "decoder", slots)
        depthwise = weights["upsample.conv.weight"][:, 0]
        self._upsample = _Convolution.transposed(kernels, slots, torch.diag_embed(depthwise.T).permute(1, 2, 0), None)
        self._projection = kernels.linear(
            torch.cat([weights[f"{n}.output_proj.weight"][..., 0] for n in _QUANTIZERS], 1)
        )
        self._table = F.pad(
            torch.cat(self._tables), (0, 0, 0, 1)
        )  # a last code of zeros, for a codebook that is unused
        self._numbers = torch.arange(self.codebooks, device=kernels.device)
        del self._tables

    def __call__(self, codes: Tensor, carried: Carried, layout: Sequence[Tensor]) -> Tensor:
        """[streams, all codebooks] -> [streams, FRAME]"""
        vectors = self._table[self._numbers, codes]
        x = self._kernels.matmul(torch.cat([vectors[:, 0], vectors[:, 1:].sum(1)], 1), self._projection)
        return self._convolve(self._transform(self._upsample(x[:, None], carried), layout), carried)[..., 0]
