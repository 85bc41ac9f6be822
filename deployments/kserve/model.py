"""A pipeline as a tensor model. Both transports use it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np

import omni
from deployments.http.errors import unknown_model
from deployments.http.models import Models
from deployments.http.responses import finish_fields
from deployments.kserve.tensors import DATATYPES, Tensor, refusal
from omni.errors import quote
from omni.types.request import PLAIN_FIELDS

SERVER = {
    "name": "ray-omni",
    "version": version("ray-omni"),
    "extensions": ["binary_tensor_data", "model_configuration"],
}
VERSION = "1"
PROMPT = "input_text"  # stands in for `messages`, as one message of the user's
_NO_TENSOR = {"n", "logprobs", "top_logprobs", "tool_choice", "parallel_tool_calls"}  # would carry what these ask for
_NESTED = {"response_format", "logit_bias"}  # the protocol's parameters are scalars
_PARAMETERS = (PLAIN_FIELDS - _NO_TENSOR - _NESTED) | {"seed", "voice", "controller", "stream_step", "cache_salt"}
_BY_PORT_TYPE = {kind: datatype for datatype, kind in DATATYPES.items()} | {"audio": "FP32"}


@dataclass(frozen=True)
class TensorSpec:
    name: str
    datatype: str
    shape: list[int]
    port: omni.Port

    def metadata(self) -> dict[str, Any]:
        return {"name": self.name, "datatype": self.datatype, "shape": self.shape}

    def configuration(self) -> dict[str, Any]:
        return {"name": self.name, "data_type": f"TYPE_{self.datatype.replace('BYTES', 'STRING')}", "dims": self.shape}


def _declare(ports: Mapping[str, omni.Port]) -> dict[str, TensorSpec]:
    """Lists, dicts and untyped ports have no form in the protocol, and are left out."""
    declared = {}
    for name, port in ports.items():
        if port.type in ("text", "bytes") and port.shape is None:
            declared[name] = TensorSpec(name, "BYTES", [1], port)
        elif datatype := _BY_PORT_TYPE.get(port.type):
            declared[name] = TensorSpec(name, datatype, [-1] if port.shape is None else list(port.shape), port)
    return declared


def find_model(models: Models, name: str, model_version: str = "") -> "Model":
    if model_version not in ("", VERSION):
        raise unknown_model(f"{name}/versions/{model_version}", *models.names)
    return Model(models.named(name))


class Model:
    def __init__(self, pipeline: omni.Pipeline) -> None:
        self.pipeline = pipeline
        self.name = pipeline.config.served_name
        signature = pipeline.signature()
        self._chats = signature.inputs.get("messages", omni.Port()).type == "list"
        inputs = {PROMPT: omni.Port("text")} if self._chats else signature.inputs
        self.inputs = _declare({name: port for name, port in inputs.items() if port.type != "audio"})
        self.outputs = _declare(signature.outputs)
        if self._chats:
            self.outputs.pop("transcript", None)  # it needs a recording, and this protocol brings none

    def metadata(self) -> dict[str, Any]:
        inputs = [{**tensor.metadata(), "optional": tensor.port.optional} for tensor in self.inputs.values()]
        outputs = [tensor.metadata() for tensor in self.outputs.values()]
        return {"name": self.name, "versions": [VERSION], "platform": "ray-omni", "inputs": inputs, "outputs": outputs}

    def configuration(self) -> dict[str, Any]:
        """In Triton's form, which alone tells a gRPC client what is optional."""
        inputs = [{**tensor.configuration(), "optional": tensor.port.optional} for tensor in self.inputs.values()]
        outputs = [tensor.configuration() for tensor in self.outputs.values()]
        return {"name": self.name, "platform": "ray-omni", "max_batch_size": 0, "input": inputs, "output": outputs}

    def response(self, tensors: Sequence[Tensor], end: omni.Done | omni.Reply | None) -> dict[str, Any]:
        """Without the tensors' values, which each transport adds in its own way."""
        parameters = finish_fields(end) if end else {}
        if "warnings" in parameters:
            parameters["warnings"] = json.dumps(parameters["warnings"])  # the protocol's parameters are scalars
        outputs = [tensor.header() for tensor in tensors]
        return {"model_name": self.name, "model_version": VERSION, "parameters": parameters, "outputs": outputs}

    def request(self, tensors: Sequence[Tensor], wanted: Sequence[str], parameters: Mapping[str, Any]) -> omni.Request:
        if unknown := parameters.keys() - _PARAMETERS:
            advice = f"use {', '.join(sorted(_PARAMETERS))}"
            raise omni.InvalidRequest(f"the parameter {quote(min(unknown))} is not supported; {advice}")
        if unknown := set(wanted) - self.outputs.keys():
            raise refusal(min(unknown), f"is no output of this model; it has: {', '.join(self.outputs)}")
        if not self.outputs:
            raise omni.InvalidRequest("no output of this model has a datatype; declare one, or call it from Python")
        inputs: dict[str, Any] = {}
        for tensor in tensors:
            if tensor.name in inputs:
                raise refusal(tensor.name, "is given twice")
            inputs[tensor.name] = self._value(tensor)
        for spec in self.inputs.values():
            # With named outputs, the route decides what they need.
            if not (spec.name in inputs or spec.port.optional or (wanted and inputs)):
                raise refusal(spec.name, f"is missing; send it as {spec.datatype} {spec.shape}")
        given = {"messages": [{"role": "user", "content": inputs[PROMPT]}]} if self._chats else {"inputs": inputs}
        return omni.Request(**given, **parameters, modalities=list(wanted or self.outputs))

    def _value(self, tensor: Tensor) -> Any:
        declared = self.inputs.get(tensor.name)
        if declared is None:
            raise refusal(tensor.name, f"is no input of this model; it has: {', '.join(self.inputs)}")
        port = declared.port
        shape = tensor.values.shape
        is_string = port.shape is None and declared.datatype == "BYTES"
        fits = shape == (1,) if is_string else port.accepts(omni.Port(port.type, shape))
        if tensor.datatype != declared.datatype or not fits:
            expected = f"{declared.datatype} {declared.shape}"
            raise refusal(tensor.name, f"must be {expected}, not {tensor.datatype} {list(shape)}")
        if tensor.datatype == "BF16":
            import torch

            return torch.tensor(tensor.values).bfloat16()
        if not is_string:
            return tensor.values
        try:
            return tensor.values[0].decode() if port.type == "text" else tensor.values[0]
        except UnicodeDecodeError:
            raise refusal(tensor.name, "must be text in UTF-8") from None

    async def infer(self, request: omni.Request) -> tuple[list[Tensor], omni.Reply]:
        if "streaming" in request.inputs and self.inputs["streaming"].port.optional:
            del request.inputs["streaming"]  # it means nothing off a stream
        reply = await self.pipeline.agenerate(request)
        tensors = []
        for name in dict.fromkeys(request.modalities or ()):
            kind = self.outputs[name].port.type
            if name in reply.outputs:
                tensors.append(self._tensor(name, reply.outputs[name]))
            elif name == "audio" and reply.audio:
                tensors.append(self._tensor(name, reply.audio))
            elif kind == "text":
                tensors.append(self._tensor(name, {"text": reply.text, "transcript": reply.transcript}.get(name) or ""))
            elif kind == "audio":
                tensors.append(self._tensor(name, np.zeros(0, np.float32)))
        return tensors, reply

    def tensor_of(self, event: omni.Event) -> Tensor | None:
        if isinstance(event, omni.TensorDelta):
            return self._tensor(event.name, event.value)
        if isinstance(event, omni.AudioDelta):
            return self._tensor("audio", omni.Audio(event.samples, event.sample_rate))
        if isinstance(event, omni.TextDelta | omni.Transcript):
            return self._tensor("text" if isinstance(event, omni.TextDelta) else "transcript", event.text)
        return None

    def _tensor(self, name: str, value: Any) -> Tensor:
        datatype = self.outputs[name].datatype
        if isinstance(value, omni.Audio):
            return Tensor.of(name, datatype, value.samples, value.sample_rate)
        if isinstance(value, list):  # `join` leaves them so
            raise refusal(name, "comes in pieces that cannot be joined along their first axis; use ModelStreamInfer")
        return Tensor.of(name, datatype, value)
