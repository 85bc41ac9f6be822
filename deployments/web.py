"""The HTTP routes of a pipeline. Nothing here needs Ray."""

import asyncio
import json
import time
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

import omni
from deployments.openai import chat, errors
from deployments.openai.schema import parse_chat


def create_app(pipeline: omni.Pipeline) -> FastAPI:
    app = FastAPI(openapi_url=None)  # FastAPI's own pages would load scripts from other hosts
    app.add_exception_handler(omni.OmniError, errors.handle)
    app.add_exception_handler(HTTPException, errors.handle)
    name = pipeline.config.served_name
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "ray-omni"}

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        body = await _read_body(http, pipeline.config.limits.max_input_mb)
        call = await asyncio.to_thread(lambda: parse_chat(_parse_json(body), name, list(pipeline.graph.stages)))
        return await chat.complete(pipeline, call)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> Response:
        if model != name:
            raise errors.unknown_model(model, name)
        return JSONResponse(card)

    @app.get("/health")
    async def health() -> Response:
        healthy = pipeline.healthy
        return JSONResponse({"status": "healthy" if healthy else "unhealthy"}, 200 if healthy else 503)

    @app.get("/health/live")
    async def live() -> Response:
        return JSONResponse({"status": "alive"})

    @app.get("/stats")
    async def stats() -> Response:
        return JSONResponse(pipeline.stats())

    return app


async def _read_body(http: Request, max_mb: float) -> bytearray:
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


def _parse_json(body: bytearray) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise omni.InvalidRequest(f"the request body is not valid JSON: {error}", code="invalid_json") from None
