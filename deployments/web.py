"""The HTTP routes of a pipeline. Nothing here needs Ray."""

import asyncio
import time

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

import omni
from deployments.bodies import parse_json, read_body
from deployments.guard import Guard
from deployments.kserve import http as kserve
from deployments.kserve.model import Model
from deployments.openai import chat, errors
from deployments.openai.schema import parse_chat


def create_app(pipeline: omni.Pipeline) -> FastAPI:
    app = FastAPI(openapi_url=None)  # FastAPI's own pages would load scripts from other hosts
    app.add_exception_handler(omni.OmniError, errors.handle)
    app.add_exception_handler(HTTPException, errors.handle)
    app.add_middleware(Guard, config=pipeline.config.server)
    app.include_router(kserve.routes(Model(pipeline)))
    name = pipeline.config.served_name
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "ray-omni"}

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        body = await read_body(http, pipeline.config.limits.max_input_mb)
        call = await asyncio.to_thread(lambda: parse_chat(parse_json(body), name, list(pipeline.graph.stages)))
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
