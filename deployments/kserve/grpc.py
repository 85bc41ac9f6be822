"""The service inference.GRPCInferenceService, behind Serve's gRPC proxy.

The proxy passes requests on unparsed, so nothing is read of a call that lacks the key.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import grpc

import omni
from deployments.http import errors
from deployments.http.callers import Callers, bearer_token
from deployments.http.models import Models
from deployments.kserve import tensors
from deployments.kserve.model import SERVER, VERSION, Model, find_model
from deployments.kserve.tensors import Tensor
from omni.types.caller import Caller, current_caller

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


def _unary(answer: Callable[["Service", Any], Awaitable[dict[str, Any]]]) -> Callable[..., Awaitable[Any]]:
    """For a method from a parsed request to its response's fields. Both messages are named after it."""
    name = answer.__name__

    async def method(self: "Service", data: bytes, grpc_context: Any) -> Any:
        if name not in _HEALTH:
            self._authenticate(grpc_context)
        response = getattr(messages(), f"{name}Response")
        try:
            return response(**await answer(self, _parse(self._models, f"{name}Request", data)))
        except omni.OmniError as error:
            grpc_context.set_code(grpc.StatusCode[_code(error)])
            grpc_context.set_details(str(error)[:2000])
            return response()

    return method


class Service:
    """Serve calls the replica's method of each call's name."""

    _models: Models
    _callers: Callers

    def _authenticate(self, context: Any) -> None:
        has_keys = self._models.config.server.has_keys
        credential = self._callers.identify(bearer_token(dict(context.invocation_metadata()).get("authorization", "")))
        if not has_keys or credential is None or credential.session is not None:
            context.set_code(grpc.StatusCode.UNAUTHENTICATED)
            context.set_details(
                "send the metadata `authorization: Bearer KEY`" if has_keys else "gRPC needs server.api_key"
            )
            raise PermissionError("a gRPC call without the API key")
        current_caller.set(Caller(credential.caller, "grpc"))  # each call has a task, and so a context, of its own

    @_unary
    async def ServerLive(self, call: Any) -> dict[str, Any]:
        return {"live": True}

    @_unary
    async def ServerReady(self, call: Any) -> dict[str, Any]:
        return {"ready": self._models.healthy}

    @_unary
    async def ModelReady(self, call: Any) -> dict[str, Any]:
        known = call.name in self._models.names and call.version in ("", VERSION)
        return {"ready": known and self._models.named(call.name).healthy}

    @_unary
    async def ServerMetadata(self, call: Any) -> dict[str, Any]:
        return SERVER

    @_unary
    async def ModelMetadata(self, call: Any) -> dict[str, Any]:
        model = find_model(self._models, call.name, call.version)
        # The message has no field for what is optional.
        return model.metadata() | {"inputs": [spec.metadata() for spec in model.inputs.values()]}

    @_unary
    async def ModelConfig(self, call: Any) -> dict[str, Any]:
        return {"config": find_model(self._models, call.name, call.version).configuration()}

    @_unary
    async def ModelInfer(self, call: Any) -> dict[str, Any]:
        model = find_model(self._models, call.model_name, call.model_version)
        with self._callers.counted("requests"):
            request = await asyncio.to_thread(_request, model, call)
            return _response(model, call, *await model.infer(request))

    async def ModelStreamInfer(self, calls: AsyncIterator[bytes], grpc_context: Any) -> AsyncIterator[Any]:
        """Requests run together. One that fails gets an `error_message`, and the stream goes on."""
        self._authenticate(grpc_context)
        answers: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue(MAX_AT_ONCE)

        async def listen() -> None:
            slots = asyncio.Semaphore(MAX_AT_ONCE)
            try:
                async with asyncio.TaskGroup() as running:
                    async for data in calls:
                        await slots.acquire()
                        self._authenticate(grpc_context)  # its key may have been revoked since
                        task = running.create_task(_stream(self._models, self._callers, data, answers.put))
                        task.add_done_callback(lambda _: slots.release())
            finally:
                if not listening.cancelling():
                    await answers.put(None)

        listening = asyncio.create_task(listen())
        try:
            while answer := await answers.get():
                yield messages().ModelStreamInferResponse(**answer)
            await listening
        finally:
            listening.cancel()


async def _stream(
    models: Models, callers: Callers, data: bytes, send: Callable[[dict[str, Any]], Awaitable[None]]
) -> None:
    model = Model(models.first)  # for the error, if the message names none
    call = messages().ModelInferRequest()

    def message(outputs: Sequence[Tensor], end: omni.Done | None = None) -> dict[str, Any]:
        response = _response(model, call, outputs, end)
        response["parameters"]["triton_final_response"] = {"bool_param": not outputs}
        return {"infer_response": response}

    try:
        call = _parse(models, "ModelInferRequest", data)
        model = find_model(models, call.model_name, call.model_version)
        wants_final = _EMPTY_FINAL in call.parameters and call.parameters[_EMPTY_FINAL].bool_param
        with callers.counted("requests"):
            async with model.pipeline.astream(await asyncio.to_thread(_request, model, call)) as events:
                async for event in events:
                    if tensor := model.tensor_of(event):
                        await send(message([tensor]))
                    elif isinstance(event, omni.Done) and (
                        wants_final or event.warnings or event.finish_reason != "stop"
                    ):
                        await send(message([], event))
    except omni.OmniError as error:
        await send(message([]) | {"error_message": f"{_code(error)}: {error}"})


def _code(error: omni.OmniError) -> str:
    return _CODES.get(errors.status_of(error), "INTERNAL")


def _parse(models: Models, kind: str, data: bytes) -> Any:
    from google.protobuf.message import DecodeError

    if len(data) > (most := models.config.limits.max_input_mb) * 2**20:
        raise omni.InvalidRequest(f"the message is over {most:g} MB; send less or raise limits.max_input_mb")
    try:
        return getattr(messages(), kind).FromString(data)
    except DecodeError:
        raise omni.InvalidRequest(f"the message is no {kind}") from None


def _request(model: Model, call: Any) -> omni.Request:
    raw = list(call.raw_input_contents)
    given = []
    if raw and len(raw) != len(call.inputs):
        raise omni.InvalidRequest(f"raw_input_contents has {len(raw)} entries for {len(call.inputs)} inputs")
    for entry in [*call.inputs, *call.outputs]:
        tensors.refuse_parameters(entry.name, entry.parameters)
    for at, entry in enumerate(call.inputs):
        values = raw[at] if raw else [value for _, field in entry.contents.ListFields() for value in field]
        given.append(tensors.read(entry.name, entry.datatype, list(entry.shape), values))
    parameters = {key: value for key, choice in call.parameters.items() for _, value in choice.ListFields()}
    parameters.pop(_EMPTY_FINAL, None)
    return model.request(given, [output.name for output in call.outputs], parameters)


def _response(model: Model, call: Any, outputs: Sequence[Tensor], end: omni.Done | omni.Reply | None) -> dict[str, Any]:
    response = model.response(outputs, end)
    response["parameters"] = {name: {"string_param": value} for name, value in response["parameters"].items()}
    for entry in response["outputs"]:
        entry["parameters"] = {name: {"int64_param": value} for name, value in entry.get("parameters", {}).items()}
    return response | {"id": call.id, "raw_output_contents": [tensor.raw() for tensor in outputs]}
