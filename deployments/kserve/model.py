"""A pipeline as a tensor model. Both transports use it."""

import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np

import omni
from deployments.http.errors import unknown_model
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
_PARAMETERS = (PLAIN_FIELDS - _NO_TENSOR - _NESTED) | {"seed", "voice", "controller", "stream_step"}
_BY_PORT_TYPE = {kind: datatype for datatype, kind in DATATYPES.items()}


@dataclass(frozen=True)
class Declared:
    name: str
    datatype: str
    shape: list[int]
    port: omni.Port


def _declare(ports: Mapping[str, omni.Port]) -> dict[str, Declared]:
    """Lists, dicts and untyped ports have no form in the protocol, and are left out."""
    declared = {}
    for name, port in ports.items():
        if port.type in ("text", "bytes") and port.shape is None:
            declared[name] = Declared(name, "BYTES", [1], port)
        elif datatype := "FP32" if port.type == "audio" else _BY_PORT_TYPE.get(port.type):
            declared[name] = Declared(name, datatype, [-1] if port.shape is None else list(port.shape), port)
    return declared


def ending(end: omni.Done | omni.Reply) -> dict[str, str]:
    """A response's parameters. They are scalars, so the warnings go as JSON."""
    return {"finish_reason": end.finish_reason} | ({"warnings": json.dumps(end.warnings)} if end.warnings else {})


class Model:
    def __init__(self, pipeline: omni.Pipeline) -> None:
        self.pipeline = pipeline
        self.name = pipeline.config.served_name
        signature = pipeline.signature()
        self._chats = signature.inputs.get("messages", omni.Port()).type == "list"
        inputs = {PROMPT: omni.Port("text")} if self._chats else signature.inputs
        self.inputs = _declare({name: port for name, port in inputs.items() if port.type != "audio"})
        # A transcript needs a recording, and this protocol brings none.
        self.outputs = _declare({n: p for n, p in signature.outputs.items() if not (self._chats and n == "transcript")})

    def check(self, name: str, model_version: str = "") -> None:
        if name != self.name or model_version not in ("", VERSION):
            raise unknown_model(f"{name}/versions/{model_version}" if model_version else name, self.name)

    def metadata(self) -> dict[str, Any]:
        def entry(each: Declared) -> dict[str, Any]:
            return {"name": each.name, "datatype": each.datatype, "shape": each.shape}

        inputs = [entry(each) | {"optional": each.port.optional} for each in self.inputs.values()]
        tensors = {"inputs": inputs, "outputs": [entry(each) for each in self.outputs.values()]}
        return {"name": self.name, "versions": [VERSION], "platform": "ray-omni", **tensors}

    def configuration(self) -> dict[str, Any]:
        """In Triton's form, which alone tells a gRPC client what is optional."""

        def entry(each: Declared) -> dict[str, Any]:
            kind = "STRING" if each.datatype == "BYTES" else each.datatype
            return {"name": each.name, "data_type": f"TYPE_{kind}", "dims": each.shape}

        inputs = [entry(each) | {"optional": each.port.optional} for each in self.inputs.values()]
        tensors = {"input": inputs, "output": [entry(each) for each in self.outputs.values()]}
        return {"name": self.name, "platform": "ray-omni", "max_batch_size": 0, **tensors}

    def request(self, tensors: Sequence[Tensor], wanted: Sequence[str], parameters: Mapping[str, Any]) -> omni.Request:
        for name in parameters.keys() - _PARAMETERS:
            raise omni.InvalidRequest(
                f"the parameter {quote(name)} is not supported; use {', '.join(sorted(_PARAMETERS))}"
            )
        for name in set(wanted) - self.outputs.keys():
            raise refusal(name, f"is no output of this model; it has: {', '.join(self.outputs)}")
        if not self.outputs:
            raise omni.InvalidRequest("no output of this model has a datatype; declare one, or call it from Python")
        inputs: dict[str, Any] = {}
        for tensor in tensors:
            if tensor.name in inputs:
                raise refusal(tensor.name, "is given twice")
            inputs[tensor.name] = self._value(tensor)
        for each in self.inputs.values():
            # With named outputs, the route decides what they need.
            if not (each.name in inputs or each.port.optional or (wanted and inputs)):
                raise refusal(each.name, f"is missing; send it as {each.datatype} {each.shape}")
        given = {"messages": [{"role": "user", "content": inputs[PROMPT]}]} if self._chats else {"inputs": inputs}
        return omni.Request(**given, **parameters, modalities=list(wanted or self.outputs))

    def _value(self, tensor: Tensor) -> Any:
        declared = self.inputs.get(tensor.name)
        if declared is None:
            raise refusal(tensor.name, f"is no input of this model; it has: {', '.join(self.inputs)}")
        port = declared.port
        shape = tensor.values.shape
        plain = port.shape is None and declared.datatype == "BYTES"
        fits = shape == (1,) if plain else port.accepts(omni.Port(port.type, shape))
        if tensor.datatype != declared.datatype or not fits:
            raise refusal(
                tensor.name, f"must be {declared.datatype} {declared.shape}, not {tensor.datatype} {list(shape)}"
            )
        if tensor.datatype == "BF16":
            import torch

            return torch.tensor(tensor.values).bfloat16()
        try:
            return (
                tensor.values if not plain else tensor.values[0].decode() if port.type == "text" else tensor.values[0]
            )
        except UnicodeDecodeError:
            raise refusal(tensor.name, "must be text in UTF-8") from None

    async def infer(self, request: omni.Request) -> tuple[list[Tensor], dict[str, str]]:
        """The outputs, and the response's parameters."""
        if "streaming" in request.inputs and self.inputs["streaming"].port.optional:  # it means nothing off a stream
            request = request.model_copy(
                update={"inputs": {k: v for k, v in request.inputs.items() if k != "streaming"}}
            )
        reply = await self.pipeline.agenerate(request)
        tensors = []
        for name in dict.fromkeys(request.modalities or ()):
            declared = self.outputs[name]
            if name in reply.outputs:
                tensors.append(self._tensor(name, reply.outputs[name]))
            elif name == "audio" and reply.audio:
                tensors.append(self._tensor(name, reply.audio))
            elif declared.port.type == "text":
                tensors.append(self._tensor(name, {"text": reply.text, "transcript": reply.transcript}.get(name) or ""))
            elif declared.port.type == "audio":
                tensors.append(Tensor(name, "FP32", np.zeros(0, np.float32)))
        return tensors, ending(reply)

    async def stream(self, events: omni.Stream) -> AsyncGenerator[Tensor | omni.Done]:
        async for event in events:
            if isinstance(event, omni.TensorDelta):
                yield self._tensor(event.name, event.value)
            elif isinstance(event, omni.AudioDelta):
                yield self._tensor("audio", omni.Audio(event.samples, event.sample_rate))
            elif isinstance(event, omni.TextDelta | omni.Transcript):
                yield self._tensor("text" if isinstance(event, omni.TextDelta) else "transcript", event.text)
            elif isinstance(event, omni.Done):
                yield event

    def _tensor(self, name: str, value: Any) -> Tensor:
        datatype = self.outputs[name].datatype
        if isinstance(value, omni.Audio):
            return Tensor.of(name, datatype, value.samples, value.sample_rate)
        if isinstance(value, list):  # `join` leaves them so
            raise refusal(name, "comes in pieces that cannot be joined along their first axis; use ModelStreamInfer")
        return Tensor.of(name, datatype, value)
