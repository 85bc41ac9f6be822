"""The server's routes and sockets. Nothing here needs Ray."""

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
from deployments.http.bodies import Json, read_json
from deployments.http.fetch import fetch_clip, fetch_media
from deployments.http.guard import Guard
from deployments.http.ids import RequestIds
from deployments.http.models import chats, is_duplex
from deployments.kserve import http as kserve
from deployments.moshi import MoshiSocket
from deployments.openai import audio, transcriptions, voices
from deployments.openai.chat import ChatHandler
from deployments.openai.live.socket import LiveSocket
from deployments.openai.realtime.routes import realtime_routes
from deployments.openai.responses.route import respond
from deployments.openai.schema import audio_ids
from deployments.vllm_omni.chat import VllmChatHandler
from deployments.vllm_omni.speech import SpeechStream
from deployments.vllm_omni.video import VideoChat
from omni.types.request import MEDIA_INPUTS


def create_app(served: omni.Pipeline | Fleet) -> FastAPI:
    fleet = served if isinstance(served, Fleet) else Fleet([served])
    server = fleet.models.config.server
    app = FastAPI(openapi_url=None)  # FastAPI's own pages would load scripts from other hosts
    app.add_exception_handler(omni.OmniError, errors.handle)
    app.add_exception_handler(HTTPException, errors.handle)
    app.add_middleware(Guard, models=fleet.models, callers=fleet.callers)
    if server.origins:  # outside the guard, since a browser's preflight carries no key
        exposed = ["x-should-retry", "retry-after", "x-omni-warnings", "x-finish-reason", "location"]
        app.add_middleware(
            CORSMiddleware,
            allow_origins=server.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=exposed,
        )
    app.add_middleware(RequestIds)
    for prefix, dialect in [("/v1", server.dialect), ("/vllm-omni/v1", "vllm-omni")]:
        app.include_router(_v1_routes(fleet, dialect), prefix=prefix)
    app.include_router(kserve.routes(fleet.models))
    app.add_api_websocket_route("/api/chat", fleet.sockets.route(MoshiSocket))
    app.add_api_route("/", playground.page)

    @app.get("/health")
    async def health() -> Response:
        healthy = fleet.models.healthy
        reason = {"reason": "user_config was refused; /stats says why"} if fleet.config_error else {}
        reason |= {"reason": fleet.delay} if fleet.delay else {}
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


def _v1_routes(fleet: Fleet, dialect: str) -> APIRouter:
    router = APIRouter()
    models = fleet.models
    created = int(time.time())
    chat_handler = ChatHandler if dialect == "openai" else VllmChatHandler
    router.include_router(audio.routes(models, "mp3" if dialect == "openai" else "wav"))
    router.include_router(voices.routes(models))
    router.include_router(transcriptions.routes(models))
    router.include_router(realtime_routes(fleet.sockets, fleet.calls))
    router.add_api_websocket_route("/live/sessions", fleet.sockets.route(LiveSocket))
    router.add_api_websocket_route("/video/chat/stream", fleet.sockets.route(VideoChat))
    router.add_api_websocket_route("/audio/speech/stream", fleet.sockets.route(SpeechStream))

    @router.post("/chat/completions")
    async def chat_completions(http: Request) -> Response:
        data = await read_json(http, models.config.limits.max_input_mb)
        pipeline = models.choose(data.get("model"), chats)
        await fetch_media(data.get("messages"), pipeline.config)
        await fetch_clip(data, pipeline.config)
        transcripts = await fleet.recall(audio_ids(data.get("messages")))
        handler = await asyncio.to_thread(chat_handler, data, pipeline, fleet.transcripts, transcripts)
        return await handler.respond(http)

    @router.post("/responses")
    async def responses(http: Request) -> Response:
        data = await read_json(http, models.config.limits.max_input_mb)
        return await respond(data, http, models.choose(data.get("model"), chats), fleet.histories, fleet.history)

    @router.get("/models")
    async def list_models() -> Response:
        cards = [_card(each, name, created) for each in models for name in (each.config.served_name, *each.adapters)]
        return JSONResponse({"object": "list", "data": cards})

    @router.get("/models/{model:path}")
    async def describe_model(model: str) -> Response:
        pipeline = models.choose(model, chats)
        return JSONResponse(
            _card(pipeline, model if model in pipeline.adapters else pipeline.config.served_name, created)
        )

    return router


def _card(pipeline: omni.Pipeline, name: str, created: int) -> Json:
    ports = {"audio": "audio"} if is_duplex(pipeline.graph) else {"text": "messages"} | MEDIA_INPUTS
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "ray-omni",
        "input_modalities": [kind for kind, port in ports.items() if port in pipeline.graph.inputs],
        "output_modalities": voice.output_modalities(pipeline),
    }
