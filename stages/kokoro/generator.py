"""Kokoro's generator (iSTFTNet) in torch, with its weights read from the ONNX graph, where it is slower.

Activations are [1, channels, 1, steps] with their channels last in memory, which convolutions are fastest on.
"""

from collections import abc
from collections.abc import Callable
from functools import partial

import onnx
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper
from torch import Tensor

RATE = 24_000
HARMONIC_STEPS = 60  # for each frame of latents
_PREFIX = "/decoder/decoder/generator/"
_FFT = 20
_HOP = 5
_EPS = 1e-5
_GAIN = 1.5  # the export's inverse STFT does not divide by the sum of its windows
_KERNEL_SIZES = 3  # residual blocks after each upsampling


class _Nodes:
    """The generator's, by name."""

    def __init__(self, graph: onnx.GraphProto, device: torch.device) -> None:
        self._nodes = {node.name.removeprefix(_PREFIX): node for node in graph.node}
        self._weights = {weight.name: weight for weight in graph.initializer}
        self._device = device

    def weight(self, name: str) -> Tensor:
        return torch.tensor(numpy_helper.to_array(self._weights[name]), device=self._device)

    def weights(self, node: str) -> list[Tensor]:
        return [self.weight(name) for name in self._nodes[node].input[1:]]

    def convolution(self, name: str, kind: str = "Conv", divisor: Tensor | int = 1) -> Callable[[Tensor], Tensor]:
        weight, bias = self.weights(f"{name}/{kind}")
        given = {each.name: helper.get_attribute_value(each) for each in self._nodes[f"{name}/{kind}"].attribute}
        return partial(
            F.conv2d if kind == "Conv" else F.conv_transpose2d,
            weight=(weight / divisor)[:, :, None].contiguous(memory_format=torch.channels_last),
            bias=bias,
            stride=(1, given["strides"][0]),
            padding=(0, given["pads"][0]),
            dilation=(1, given["dilations"][0]),
        )


class _Unit:
    """An instance norm whose scale and shift come from the style, the Snake activation, and a convolution.

    Snake is (a * x + sin(a * x) ** 2) / a. The norm takes over the product, and the convolution the division.
    """

    def __init__(self, nodes: _Nodes, block: str, half: int, layer: int) -> None:
        self._style = nodes.weights(f"{block}/adain{half}.{layer}/fc/Gemm")
        self._alpha = nodes.weight(f"decoder.decoder.generator.{block}.alpha{half}.{layer}").flatten()
        self._convolve = nodes.convolution(f"{block}/convs{half}.{layer}", divisor=self._alpha[:, None])

    def __call__(self, x: Tensor, style: Tensor) -> Tensor:
        gain, shift = F.linear(style, *self._style).chunk(2)
        affine = ((1 + gain) * self._alpha, shift * self._alpha)
        x = F.batch_norm(x, None, None, *affine, training=True, eps=_EPS)  # over a batch of one
        wave = x.sin()
        return self._convolve(x.addcmul_(wave, wave))


class _Block:
    def __init__(self, nodes: _Nodes, name: str) -> None:
        self._layers = [(_Unit(nodes, name, 1, layer), _Unit(nodes, name, 2, layer)) for layer in range(3)]

    def __call__(self, x: Tensor, style: Tensor) -> Tensor:
        for first, second in self._layers:
            x = second(first(x, style), style).add_(x)
        return x


class Generator:
    def __init__(self, graph: onnx.GraphProto, device: torch.device) -> None:
        nodes = _Nodes(graph, device)
        self._ups = [nodes.convolution(f"ups.{i}", "ConvTranspose") for i in range(2)]
        self._sources = [(nodes.convolution(f"noise_convs.{i}"), _Block(nodes, f"noise_res.{i}")) for i in range(2)]
        self._blocks = [_Block(nodes, f"resblocks.{i}") for i in range(2 * _KERNEL_SIZES)]
        self._post = nodes.convolution("conv_post")
        self._window = torch.hann_window(_FFT, device=device)

    def __call__(self, latents: Tensor, harmonics: Tensor, style: Tensor) -> abc.Generator[None, None, Tensor]:
        """latents [frames, 512], harmonics [60 * frames + 1, 22] and style [128] -> [300 * frames] samples

        It pauses after each block.
        """
        x = latents[None, None].permute(0, 3, 1, 2)
        harmonics = harmonics[None, None].permute(0, 3, 1, 2)
        for i, (upsample, (convolve, source_block)) in enumerate(zip(self._ups, self._sources, strict=True)):
            x = upsample(F.leaky_relu(x, 0.1))
            if i == 1:
                x = torch.cat([x[..., 1:2], x], 3)  # reflected, for the STFT's one more frame
            x = source_block(convolve(harmonics), style).add_(x)
            total = torch.zeros_like(x)
            for block in self._blocks[i * _KERNEL_SIZES : (i + 1) * _KERNEL_SIZES]:
                yield
                total += block(x, style)
            x = total.div_(_KERNEL_SIZES)
        magnitude, phase = self._post(F.leaky_relu(x))[0, :, 0].chunk(2)
        return _GAIN * torch.istft(torch.polar(magnitude.exp(), phase.sin()), _FFT, _HOP, window=self._window)
