"""Read a Piper voice's flow and vocoder out of its ONNX graph, as convolutions for the compiled kernels."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from omni.engine import Convolution

_COUPLING = ["pre", *(f"enc.{kind}_layers.{layer}" for layer in range(4) for kind in ("in", "res_skip")), "post"]


class _Value(NamedTuple):
    """A convolution's result, with its positive and its negative values scaled."""

    tensor: int
    gains: tuple[float, float] = (1, 1)


def read_flow(graph: onnx.GraphProto) -> tuple[str, list[Convolution]] | None:
    """The tensor that enters VITS's flow, and the flow's layers. None if it is not the usual one for one speaker."""
    weights = {weight.name: weight for weight in graph.initializer}
    nodes = [node for node in graph.node if node.op_type == "Conv" and node.input[-1].startswith("flow.")]
    names = [node.input[-1].split(".", 3)[-1].removesuffix(".bias") for node in nodes]
    if names != _COUPLING * 4 or not all(node.input[1] in weights for node in nodes):
        return None
    arrays = [[numpy_helper.to_array(weights[name]) for name in node.input[1:]] for node in nodes]
    layers = list[Convolution]()
    channels = np.arange(2 * arrays[0][0].shape[1])
    for start in range(0, len(arrays), len(_COUPLING)):
        channels = channels[::-1]  # the flip before each coupling; after all four they are back in order
        _add_coupling(layers, arrays[start : start + len(_COUPLING)], *np.split(channels, 2))
    producers = {name: node for node in graph.node for name in node.output}
    split = producers[nodes[0].input[0]]
    flip = producers[split.input[0]]
    return (flip.input[0], layers) if (flip.op_type, split.op_type) == ("Slice", "Split") else None


def _add_coupling(
    layers: list[Convolution], arrays: list[list[np.ndarray]], read: np.ndarray, changed: np.ndarray
) -> None:
    """z[changed] -= post(wavenet(pre(z[read]))), where z is the last layer's result."""

    def add(source: int, weight: np.ndarray, bias: np.ndarray, *addends: int, gated: bool = False) -> int:
        layers.append(Convolution(source, weight, bias, weight.shape[2] // 2, addends=list(addends), gated=gated))
        return len(layers)

    z = len(layers)
    (pre, pre_bias), *wavenet, (post, post_bias) = arrays
    identity = np.eye(len(read) + len(changed), dtype=np.float32)
    width = len(pre)
    hidden = add(z, (pre[..., 0] @ identity[read])[..., None], pre_bias)
    skips = list[int]()
    for (inner, inner_bias), (outer, outer_bias) in zip(wavenet[::2], wavenet[1::2], strict=True):
        gates = add(hidden, inner, inner_bias)
        if len(outer) > width:  # all but the last have a residual half
            hidden = add(gates, outer[:width], outer_bias[:width], hidden, gated=True)
        skips = [add(gates, outer[-width:], outer_bias[-width:], *skips, gated=True)]
    add(skips[0], -(identity[changed].T @ post[..., 0])[..., None], -post_bias @ identity[changed], z)


def read_vocoder(graph: onnx.GraphProto, start: str) -> list[Convolution] | None:
    """The layers from the tensor `start` up to the final tanh. None if it has any other kind, as for many speakers."""
    constants = {weight.name: weight for weight in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    uses = Counter(name for node in graph.node for name in node.input)
    values = {start: _Value(0)}
    layers = list[Convolution]()
    for node in graph.node:
        if not any(name in values for name in node.input):
            continue
        if node.input[0] not in values or not all(name in values or name in constants for name in node.input):
            return None
        value = values[node.input[0]]
        kind = node.op_type
        given = [numpy_helper.to_array(constants[name]) for name in node.input if name in constants]
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if kind in ("Conv", "ConvTranspose") and (layer := _convolution(kind, value, attributes, *given)):
            layers.append(layer)
            value = _Value(len(layers))
        elif kind == "LeakyRelu" and attributes.get("alpha", 0) > 0:
            value = value._replace(gains=(value.gains[0], value.gains[1] * attributes["alpha"]))
        elif kind == "Div" and given and given[0].size == 1 and (divisor := given[0].item()) > 0:
            value = value._replace(gains=(value.gains[0] / divisor, value.gains[1] / divisor))
        elif kind == "Add" and not given:  # the later one takes in the other, if nothing else reads it
            earlier, later = sorted(node.input, key=values.__getitem__)
            value = values[later]
            plain = values[earlier].gains == values[later].gains == (1, 1)
            if not (plain and uses[later] == 1 and layers[value.tensor - 1].stride == 1):
                return None
            layers[value.tensor - 1].addends.append(values[earlier].tensor)
        elif kind == "Tanh" and value == _Value(len(layers)):
            return layers if all(len(layer.addends) <= 2 for layer in layers) else None
        else:
            return None
        values[node.output[0]] = value
    return None


def _convolution(
    kind: str, source: _Value, attributes: dict[str, list[int]], weight: np.ndarray, bias: np.ndarray | None = None
) -> Convolution | None:
    (stride,) = attributes.get("strides", [1])
    (dilation,) = attributes.get("dilations", [1])
    pads = attributes.get("pads", [0, 0])
    kernel = weight.shape[2]
    transposed = kind == "ConvTranspose"
    weight = weight.swapaxes(0, 1) if transposed else weight
    keeps_length = sum(pads) == (kernel - 1) * dilation + 1 - stride and not any(attributes.get("output_padding", ()))
    regular = (stride > 1 and dilation == 1 and kernel % stride == 0) if transposed else stride == 1
    if not (keeps_length and regular and attributes.get("group", 1) == 1):
        return None
    bias = np.zeros(len(weight), np.float32) if bias is None else bias
    return Convolution(source.tensor, weight, bias, pads[0], dilation, stride, source.gains)
