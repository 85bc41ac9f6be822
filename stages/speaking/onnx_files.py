"""Read an ONNX model, cut a part out of it, and run that."""

from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper
from onnx.utils import Extractor

from omni import StageContext
from omni.models import hub


def read_model(path: Path, what: str) -> onnx.ModelProto:
    try:
        model = onnx.load(path, load_external_data=False)
    except DecodeError:
        raise hub.damaged(path, f"not {what}") from None
    if not model.opset_import:  # it follows the graph, so the file was cut between two fields
        raise hub.damaged(path, f"not {what}")
    return model


def extract(model: onnx.ModelProto, inputs: list[str], *outputs: str) -> onnx.ModelProto:
    """The part between these tensors. One that lies within the model is [1, channels, frames]."""
    shape = [1, None, None]
    inner = {*inputs, *outputs} - {value.name for value in [*model.graph.input, *model.graph.output]}
    del model.graph.value_info[:]
    model.graph.value_info.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in inner)
    return Extractor(model).extract_model(inputs, list(outputs))


def has_cuda(context: StageContext) -> bool:
    return bool(context.gpu_share) and "CUDAExecutionProvider" in onnxruntime.get_available_providers()


def session_of(model: onnx.ModelProto, context: StageContext, optimized: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = context.threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the stages share the cores
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    providers: list[Any] = ["CPUExecutionProvider"]
    if has_cuda(context):
        cuda = {"device_id": context.gpu_index, "cudnn_conv_algo_search": "HEURISTIC"}  # shapes keep changing
        providers.insert(0, ("CUDAExecutionProvider", cuda))
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers)
