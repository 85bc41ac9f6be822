"""The service inference.GRPCInferenceService, behind Serve's gRPC proxy.

The proxy passes requests on unparsed, so nothing is read of a call that lacks the key.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any

import grpc

import omni
from deployments.http import errors
from deployments.http.guard import has_key
from deployments.kserve import tensors
from deployments.kserve.model import SERVER, VERSION, Model, ending
from deployments.kserve.tensors import Tensor, refusal
from omni.errors import quote

SERVICER = "deployments.kserve.grpc.add_to_server"  # for Serve's `grpc_servicer_functions`
MAX_AT_ONCE = 32  # requests on one stream; it is not read further until one has ended
_HEALTH = ("ServerLive", "ServerReady", "ModelReady")
_UNARY = (*_HEALTH, "ServerMetadata", "ModelMetadata", "ModelConfig", "ModelInfer")
_EMPTY_FINAL = "triton_enable_empty_final_response"
_CODES = {
    400: "INVALID_ARGUMENT",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def add_to_server(_: object, server: Any) -> None:
    handlers = {name: grpc.unary_unary_rpc_method_handler(None) for name in _UNARY}  # Serve fills them in
    handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(None)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)])


def messages() -> Any:
    try:
        from tritonclient.grpc import service_pb2
    except (ImportError, RuntimeError):
        raise omni.ConfigError("gRPC needs tritonclient; install ray-omni with the extra [grpc]") from None
    return service_pb2


def _unary(answer: Callable[[Model, Any], Awaitable[dict[str, Any]]], name: str) -> Callable[..., Awaitable[Any]]:
    async def method(self: "Service", data: bytes, grpc_context: Any) -> Any:
        if name not in _HEALTH:
            _authenticate(self._model, grpc_context)
        response = getattr(messages(), f"{name}Response")
        try:
            return response(**await answer(self._model, _parse(self._model, f"{name}Request", data)))
        except omni.OmniError as error:
            grpc_context.set_code(grpc.StatusCode[_code(error)])
            grpc_context.set_details(str(error)[:2000])
            return response()

    return method


async def _live(model: Model, _: Any) -> dict[str, Any]:
    return {"live": True}


async def _ready(model: Model, _: Any) -> dict[str, Any]:
    return {"ready": model.pipeline.healthy}


async def _model_ready(model: Model, request: Any) -> dict[str, Any]:
    return {"ready": model.pipeline.healthy and request.name == model.name and request.version in ("", VERSION)}


async def _server(model: Model, _: Any) -> dict[str, Any]:
    return SERVER


async def _metadata(model: Model, request: Any) -> dict[str, Any]:
    model.check(request.name, request.version)
    metadata = model.metadata()
    for entry in metadata["inputs"]:
        del entry["optional"]  # the message has no such field
    return metadata


async def _configuration(model: Model, request: Any) -> dict[str, Any]:
    model.check(request.name, request.version)
    return {"config": model.configuration()}


async def _infer(model: Model, call: Any) -> dict[str, Any]:
    return _response(model, call, *await model.infer(await asyncio.to_thread(_request, model, call)))


class Service:
    """Serve calls the replica's method of each call's name."""

    _model: Model

    ServerLive = _unary(_live, "ServerLive")
    ServerReady = _unary(_ready, "ServerReady")
    ModelReady = _unary(_model_ready, "ModelReady")
    ServerMetadata = _unary(_server, "ServerMetadata")
    ModelMetadata = _unary(_metadata, "ModelMetadata")
    ModelConfig = _unary(_configuration, "ModelConfig")
    ModelInfer = _unary(_infer, "ModelInfer")

    async def ModelStreamInfer(self, calls: AsyncIterator[bytes], grpc_context: Any) -> AsyncIterator[Any]:
        """Requests run together. One that fails gets an `error_message`, and the stream goes on."""
        _authenticate(self._model, grpc_context)
        answers: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue(MAX_AT_ONCE)

        async def listen() -> None:
            room = asyncio.Semaphore(MAX_AT_ONCE)
            async with asyncio.TaskGroup() as running:
                async for data in calls:
                    await room.acquire()
                    running.create_task(_stream(self._model, data, answers.put)).add_done_callback(
                        lambda _: room.release()
                    )

        async def listen_then_end() -> None:
            try:
                await listen()
            finally:
                if not listening.cancelling():
                    await answers.put(None)

        listening = asyncio.create_task(listen_then_end())
        try:
            while answer := await answers.get():
                yield messages().ModelStreamInferResponse(**answer)
            await listening
        finally:
            listening.cancel()


async def _stream(model: Model, data: bytes, send: Callable[[dict[str, Any]], Awaitable[None]]) -> None:
    call = messages().ModelInferRequest()

    def message(made: Sequence[Tensor], final: bool, **told: str) -> dict[str, Any]:
        response = _response(model, call, made, told)
        response["parameters"]["triton_final_response"] = {"bool_param": final}
        return {"infer_response": response}

    try:
        call = _parse(model, "ModelInferRequest", data)
        request = await asyncio.to_thread(_request, model, call)
        wants_final = _EMPTY_FINAL in call.parameters and call.parameters[_EMPTY_FINAL].bool_param
        async with model.pipeline.astream(request) as events, contextlib.aclosing(model.stream(events)) as made:
            async for piece in made:
                if isinstance(piece, Tensor):
                    await send(message([piece], final=False))
                elif wants_final or piece.warnings or piece.finish_reason != "stop":
                    await send(message([], final=True, **ending(piece)))
    except omni.OmniError as error:
        await send(message([], final=True) | {"error_message": f"{_code(error)}: {error}"})


def _authenticate(model: Model, context: Any) -> None:
    key = model.pipeline.config.server.api_key
    if key is None or not has_key(key, dict(context.invocation_metadata()).get("authorization", "")):
        context.set_code(grpc.StatusCode.UNAUTHENTICATED)
        context.set_details("send the metadata `authorization: Bearer KEY`" if key else "gRPC needs server.api_key")
        raise PermissionError("a gRPC call without the API key")


def _code(error: omni.OmniError) -> str:
    return _CODES.get(errors.describe(error)[0], "INTERNAL")


def _parse(model: Model, kind: str, data: bytes) -> Any:
    from google.protobuf.message import DecodeError

    if len(data) > (most := model.pipeline.config.limits.max_input_mb) * 2**20:
        raise omni.InvalidRequest(f"the message is over {most:g} MB; send less or raise limits.max_input_mb")
    try:
        return getattr(messages(), kind).FromString(data)
    except DecodeError:
        raise omni.InvalidRequest(f"the message is no {kind}") from None


def _request(model: Model, call: Any) -> omni.Request:
    model.check(call.model_name, call.model_version)
    raw = list(call.raw_input_contents)
    given = []
    if raw and len(raw) != len(call.inputs):
        raise omni.InvalidRequest(f"raw_input_contents has {len(raw)} entries for {len(call.inputs)} inputs")
    for each in [*call.inputs, *call.outputs]:
        for key in each.parameters:
            raise refusal(each.name, f"has the parameter {quote(key)}, which is not supported; remove it")
    for at, each in enumerate(call.inputs):
        values = raw[at] if raw else [value for _, field in each.contents.ListFields() for value in field]
        given.append(tensors.read(each.name, each.datatype, list(each.shape), values))
    parameters = {key: value for key, each in call.parameters.items() for _, value in each.ListFields()}
    parameters.pop(_EMPTY_FINAL, None)
    return model.request(given, [output.name for output in call.outputs], parameters)


def _response(model: Model, call: Any, made: Sequence[Tensor], parameters: Mapping[str, str]) -> dict[str, Any]:
    outputs = [
        {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.values.shape}
        | ({"parameters": {"sample_rate": {"int64_param": tensor.sample_rate}}} if tensor.sample_rate else {})
        for tensor in made
    ]
    raw = [tensor.raw() for tensor in made]
    return {
        "model_name": model.name,
        "model_version": VERSION,
        "id": call.id,
        "parameters": {name: {"string_param": value} for name, value in parameters.items()},
        "outputs": outputs,
        "raw_output_contents": raw,
    }
