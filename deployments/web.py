"""The routes and sockets of a pipeline. Nothing here needs Ray."""

import asyncio
import time

from fastapi import APIRouter, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

import omni
from deployments import playground, voice
from deployments.fleet import Fleet
from deployments.http import errors
from deployments.http.bodies import read_json
from deployments.http.fetch import fetch_clip, fetch_media
from deployments.http.guard import Guard
from deployments.http.ids import RequestIds
from deployments.http.sockets import Sockets
from deployments.kserve import http as kserve
from deployments.kserve.model import Model
from deployments.openai import audio, transcriptions, voices
from deployments.openai.chat import ChatHandler
from deployments.openai.realtime.websocket import RealtimeSocket
from deployments.openai.responses.route import respond
from deployments.openai.schema import audio_ids
from deployments.vllm_omni.chat import VllmChatHandler
from deployments.vllm_omni.speech import SpeechStream
from deployments.vllm_omni.video import VideoChat
from omni.types.request import MEDIA_INPUTS


def create_app(pipeline: omni.Pipeline, fleet: Fleet | None = None) -> FastAPI:
    server = pipeline.config.server
    fleet = fleet or Fleet(pipeline)
    sockets = Sockets(pipeline, lambda: fleet.leaving)
    app = FastAPI(openapi_url=None)  # FastAPI's own pages would load scripts from other hosts
    app.add_exception_handler(omni.OmniError, errors.handle)
    app.add_exception_handler(HTTPException, errors.handle)
    app.add_middleware(Guard, config=server)
    if server.origins:  # outside the guard, since a browser's preflight carries no key
        exposed = ["x-should-retry", "retry-after", "x-omni-warnings", "x-finish-reason"]
        app.add_middleware(
            CORSMiddleware,
            allow_origins=server.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=exposed,
        )
    app.add_middleware(RequestIds)
    for prefix, dialect in [("/v1", server.dialect), ("/vllm-omni/v1", "vllm-omni")]:
        app.include_router(_v1_routes(pipeline, dialect, fleet, sockets), prefix=prefix)
    app.include_router(kserve.routes(Model(pipeline)))
    app.add_api_route("/", playground.page)

    @app.get("/health")
    async def health() -> Response:
        healthy = pipeline.healthy
        reason = {"reason": fleet.delay} if fleet.delay else {}
        return JSONResponse({"status": "healthy" if healthy else "unhealthy"} | reason, 200 if healthy else 503)

    @app.get("/health/live")
    async def live() -> Response:
        return JSONResponse({"status": "alive"})

    @app.get("/stats")
    async def stats() -> Response:
        return JSONResponse(await fleet.stats())

    @app.delete("/requests/{name:path}")
    async def cancel(name: str) -> Response:
        cancelled = await fleet.cancel(name)
        return JSONResponse({"cancelled": cancelled}, 200 if cancelled else 404)

    return app


def _v1_routes(pipeline: omni.Pipeline, dialect: str, fleet: Fleet, sockets: Sockets) -> APIRouter:
    router = APIRouter()
    name = pipeline.config.served_name
    graph = pipeline.graph
    chat_handler = ChatHandler if dialect == "openai" else VllmChatHandler
    router.include_router(audio.routes(pipeline, "mp3" if dialect == "openai" else "wav"))
    router.include_router(voices.routes(pipeline))
    router.include_router(transcriptions.routes(pipeline))
    router.add_api_websocket_route("/realtime", sockets.route(RealtimeSocket))
    router.add_api_websocket_route("/video/chat/stream", sockets.route(VideoChat))
    router.add_api_websocket_route("/audio/speech/stream", sockets.route(SpeechStream))
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "ray-omni"}
    card["input_modalities"] = [
        kind for kind, port in ({"text": "messages"} | MEDIA_INPUTS).items() if port in graph.inputs
    ]
    card["output_modalities"] = voice.output_modalities(pipeline)

    @router.post("/chat/completions")
    async def chat_completions(http: Request) -> Response:
        data = await read_json(http, pipeline.config.limits.max_input_mb)
        await fetch_media(data.get("messages"), pipeline.config)
        await fetch_clip(data, pipeline.config)
        transcripts = await fleet.recall(audio_ids(data.get("messages")))
        handler = await asyncio.to_thread(chat_handler, data, pipeline, fleet.transcripts, transcripts)
        return await handler.respond(http)

    @router.post("/responses")
    async def responses(http: Request) -> Response:
        data = await read_json(http, pipeline.config.limits.max_input_mb)
        return await respond(data, http, pipeline, fleet.histories, fleet.history)

    @router.get("/models")
    async def models() -> Response:
        adapters = [card | {"id": adapter} for adapter in pipeline.adapters]
        return JSONResponse({"object": "list", "data": [card, *adapters]})

    @router.get("/models/{model:path}")
    async def model(model: str) -> Response:
        if model in pipeline.adapters:
            return JSONResponse(card | {"id": model})
        voice.check_model(pipeline, model)
        return JSONResponse(card)

    return router
