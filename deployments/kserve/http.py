"""The routes under /v2, with the extension for binary tensors."""

import asyncio
import json
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from pydantic import Field, StrictInt, ValidationError
from starlette.exceptions import HTTPException

import omni
from deployments.http.bodies import Strict, parse_json, read_body, validated
from deployments.http.errors import unknown_model
from deployments.http.ids import with_request_id
from deployments.http.models import Models
from deployments.kserve import tensors
from deployments.kserve.model import SERVER, Model, find_model
from deployments.kserve.tensors import Tensor, refusal
from omni.errors import explain, quote

HEADER = "Inference-Header-Content-Length"
MAX_VALUES = 1 << 23  # as JSON; larger tensors go in binary


class _Output(Strict):
    name: str
    parameters: dict[str, Any] = {}


class _Input(_Output):
    datatype: Any = None
    shape: Any = None
    data: Any = None


class _Form(Strict):
    """Checked apart from _Input, so that the error can name the tensor."""

    datatype: str
    shape: list[StrictInt]
    binary_data_size: StrictInt | None = Field(None, ge=0)


class _Body(Strict):
    id: str = Field("", max_length=1024)
    parameters: dict[str, Any] = {}
    inputs: list[_Input] = Field([], max_length=1024)
    outputs: list[_Output] = Field([], max_length=64)
    model_name: str | None = None  # KServe's SDK repeats it here


def routes(models: Models) -> APIRouter:
    router = APIRouter(prefix="/v2")

    def find(path: str) -> Model:
        name, _, model_version = path.partition("/versions/")
        return find_model(models, name, model_version)

    @router.get("")
    async def server() -> Response:
        return JSONResponse(SERVER)

    @router.get("/health/live")
    async def live() -> Response:
        return JSONResponse({"live": True})

    @router.get("/health/ready")
    async def ready() -> Response:
        return _readiness(models.healthy)

    @router.get("/models/{path:path}")
    async def describe(path: str) -> Response:
        name, _, last = path.rpartition("/")
        if last not in ("ready", "config"):
            return JSONResponse(find(path).metadata())
        model = find(name)
        return _readiness(model.pipeline.healthy) if last == "ready" else JSONResponse(model.configuration())

    @router.post("/models/{path:path}/infer")
    async def infer(path: str, http: Request) -> Response:
        model = find(path)
        if http.headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(415, "compressed bodies are not supported; turn compression off")
        data = await read_body(http, model.pipeline.config.limits.max_input_mb)
        body, request = await asyncio.to_thread(_parse, model, data, http.headers.get(HEADER))
        return await asyncio.to_thread(_answer, model, body, *await model.infer(with_request_id(request, http)))

    return router


def _readiness(ready: bool) -> Response:
    return JSONResponse({"ready": ready}, 200 if ready else 503)


def _parse(model: Model, data: bytearray, header: str | None) -> tuple[_Body, omni.Request]:
    if header is not None and not (header.isdecimal() and len(header) < 12 and int(header) <= len(data)):
        raise omni.InvalidRequest(f"{HEADER} must be the length of the body's JSON part, not {quote(header)}")
    at = len(data) if header is None else int(header)
    body = validated(_Body, parse_json(data[:at], MAX_VALUES))
    if body.model_name not in (None, "", model.name):
        raise unknown_model(body.model_name, model.name)
    given = []
    for entry in body.inputs:
        try:
            form = _Form.model_validate(entry.parameters | {"datatype": entry.datatype, "shape": entry.shape})
        except ValidationError as error:
            raise refusal(entry.name, f"is malformed: {explain(error)[0]}") from None
        values = entry.data
        if form.binary_data_size is not None:
            values = bytes(data[at : at + form.binary_data_size])
            at += form.binary_data_size
        if not isinstance(values, list | bytes) or at > len(data):
            raise refusal(entry.name, "lacks its values; give a list as data, or as many bytes as binary_data_size")
        given.append(tensors.read(entry.name, form.datatype, form.shape, values))
    if at < len(data):
        raise omni.InvalidRequest(f"{len(data) - at} bytes of the body belong to no tensor; check binary_data_size")
    for output in body.outputs:
        tensors.refuse_parameters(output.name, output.parameters.keys() - {"binary_data"})
    parameters = {key: value for key, value in body.parameters.items() if key != "binary_data_output"}
    return body, model.request(given, [output.name for output in body.outputs], parameters)


def _answer(model: Model, body: _Body, outputs: list[Tensor], reply: omni.Reply) -> Response:
    asked = {output.name: output.parameters for output in body.outputs}
    response = model.response(outputs, reply)
    if body.id:
        response["id"] = body.id
    raw = []
    for tensor, entry in zip(outputs, response["outputs"], strict=True):
        if asked.get(tensor.name, {}).get("binary_data", body.parameters.get("binary_data_output")):
            raw.append(tensor.raw())
            entry.setdefault("parameters", {})["binary_data_size"] = len(raw[-1])
        else:
            entry["data"] = tensor.listed()
    text = json.dumps(response).encode()
    if not raw:
        return Response(text, media_type="application/json")
    return Response(b"".join([text, *raw]), headers={HEADER: str(len(text))}, media_type="application/octet-stream")
