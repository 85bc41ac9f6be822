"""Rewrite a vocoder's 1-D convolutions as 2-D ones of height 1, for which onnxruntime has faster CPU kernels."""

import onnx
from onnx import TensorProto, helper

_ELEMENTWISE = {"Add", "Div", "LeakyRelu", "Tanh"}


def convert_to_conv2d(graph: onnx.GraphProto) -> None:
    """Changes `graph` in place. Its inputs and outputs stay as they were."""
    weights = {weight.name: weight for weight in graph.initializer}
    nodes: list[onnx.NodeProto] = []
    converted: set[str] = set()  # the tensors that exist as NAME/2d [1, channels, 1, frames]
    graph.initializer.append(helper.make_tensor("height", TensorProto.INT64, [1], [2]))

    def as_2d(name: str) -> str:
        if name not in converted:
            nodes.append(helper.make_node("Unsqueeze", [name, "height"], [f"{name}/2d"]))
            converted.add(name)
        return f"{name}/2d"

    scalars = {node.output[0] for node in graph.node if node.op_type == "Constant" and not node.attribute[0].t.dims}
    for node in graph.node:
        if node.op_type in ("Conv", "ConvTranspose") and node.input[1] in weights:
            node.input[0] = as_2d(node.input[0])
            if len(dims := weights[node.input[1]].dims) == 3:  # else another node has shared it
                dims.insert(2, 1)
            for attribute in node.attribute:
                if ints := list(attribute.ints):
                    height = int("pad" not in attribute.name)
                    attribute.ints[:] = [value for width in ints for value in (height, width)]
        elif node.op_type in _ELEMENTWISE and set(node.input) - scalars <= converted:
            node.input[:] = [name if name in scalars else as_2d(name) for name in node.input]
        else:
            nodes.append(node)
            continue
        name = node.output[0]
        node.output[0] = f"{name}/2d"
        converted.add(name)
        nodes += [node, helper.make_node("Squeeze", [f"{name}/2d", "height"], [name])]
    used = {name for node in nodes for name in node.input} | {value.name for value in graph.output}
    rebuilt = onnx.GraphProto(node=[node for node in nodes if node.output[0] in used])
    del graph.node[:]
    graph.node.extend(rebuilt.node)
