"""Request bodies, read within their limits."""

import json
from typing import Any

from fastapi import Request
from starlette.exceptions import HTTPException

import omni


async def read_body(http: Request, max_mb: float) -> bytearray:
    too_large = HTTPException(413, f"the request body is over {max_mb:g} MB; send less or raise limits.max_input_mb")
    declared = http.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > max_mb * 2**20:
        raise too_large
    body = bytearray()
    async for piece in http.stream():
        body += piece
        if len(body) > max_mb * 2**20:
            raise too_large
    return body


def parse_json(body: bytearray) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise omni.InvalidRequest(f"the request body is not valid JSON: {error}", code="invalid_json") from None
