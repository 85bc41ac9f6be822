"""What clients send, read within its limits."""

import asyncio
import json
from collections.abc import AsyncGenerator
from itertools import chain
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser

import omni
from omni.errors import explain

MAX_NESTING = 64
MAX_VALUES = 1 << 20  # in one JSON text, counted by commas and brackets; parsing holds the interpreter

Json = dict[str, Any]
Model = TypeVar("Model", bound=BaseModel)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


def validated(model: type[Model], data: Any, prefix: str = "") -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise omni.InvalidRequest(*explain(error, prefix)) from None


def without_nulls(data: Any, what: str = "the request body") -> Json:
    """A JSON object without its nulls, which clients send for what they leave unset."""
    if not isinstance(data, dict):
        raise omni.InvalidRequest(f"{what} must be a JSON object")
    return {key: value for key, value in data.items() if value is not None}


def objects_in(value: Any) -> list[Json]:
    """The JSON objects of a list that has not been validated yet. Validation will report anything else."""
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


async def read_json(http: Request, max_mb: float) -> Json:
    return without_nulls(await asyncio.to_thread(parse_json, await read_body(http, max_mb)))


async def read_body(http: Request, max_mb: float, fix: str = "send less or raise limits.max_input_mb") -> bytearray:
    too_large = HTTPException(413, f"the request body is over {max_mb:g} MB; {fix}")
    declared = http.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > max_mb * 2**20:
        raise too_large
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > max_mb * 2**20:
            raise too_large
    return body


async def read_form(http: Request, body: bytearray, field: str = "file") -> FormData:
    """A form with at most one file, which belongs in `field`."""

    async def chunks() -> AsyncGenerator[bytes]:
        for start in range(0, len(body), 1 << 20):
            yield bytes(body[start : start + (1 << 20)])
            await asyncio.sleep(0)

    if not http.headers.get("content-type", "").startswith("multipart/form-data"):
        raise omni.InvalidRequest(f"send the recording as multipart/form-data, in the field `{field}`", field)
    parser = MultiPartParser(http.headers, chunks(), max_files=1, max_fields=300)
    parser.spool_max_size = len(body) + 1  # a user's recording is never spooled to disk
    try:
        return await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise omni.InvalidRequest(f"the form cannot be read: {error}") from None


def parse_json(body: bytes | bytearray, max_values: int = MAX_VALUES) -> Any:
    if body.count(b",") + body.count(b"[") > max_values:
        raise omni.InvalidRequest(f"the JSON has over {max_values} values; send less", code="invalid_json")
    too_deep = omni.InvalidRequest(f"the JSON is nested over {MAX_NESTING} deep; flatten it", code="invalid_json")
    try:
        data = json.loads(body)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise omni.InvalidRequest(f"this is not valid JSON: {error}", code="invalid_json") from None
    level = [data] if isinstance(data, dict | list) else []  # the objects and lists at one depth
    for _ in range(MAX_NESTING + 1):
        children = chain.from_iterable(parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return data
    raise too_deep
