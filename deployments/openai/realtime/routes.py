"""The routes under /realtime: the socket, client secrets, and WebRTC calls."""

import time
from functools import partial
from typing import Literal

from fastapi import APIRouter, Request, WebSocket
from fastapi.responses import JSONResponse, Response
from pydantic import Field
from starlette.background import BackgroundTask
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException

import omni
from deployments.http.bodies import Json, Strict, parse_json, read_body, read_form, validated, without_nulls
from deployments.http.guard import credential_of
from deployments.http.sockets import Sockets
from deployments.openai.items import new_id
from deployments.openai.realtime.calls import Calls, Sideband, unknown_call
from deployments.openai.realtime.settings import first_settings
from deployments.openai.realtime.websocket import RealtimeSocket

MAX_MB = 1  # of a body


class _Expiry(Strict):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(600, ge=10, le=7200)


class _SecretBody(Strict):
    expires_after: _Expiry = _Expiry()
    session: Json = {}


def realtime_routes(sockets: Sockets, calls: Calls) -> APIRouter:
    router = APIRouter(prefix="/realtime")
    new_session = sockets.route(RealtimeSocket)
    sideband = sockets.route(partial(Sideband, calls=calls))

    @router.websocket("")
    async def socket(websocket: WebSocket) -> None:
        await (sideband if "call_id" in websocket.query_params else new_session)(websocket)

    @router.post("/client_secrets")
    async def client_secret(http: Request) -> Response:
        data = await read_body(http, MAX_MB, "send long settings by session.update")
        body = validated(_SecretBody, without_nulls(parse_json(data or b"{}")))
        pipeline, settings = first_settings(sockets.models, {}, body.session)
        expires_at = int(time.time()) + body.expires_after.seconds
        secret = sockets.callers.issue_secret(credential_of(http), expires_at, body.session)
        session = settings.session_body(new_id("sess"), pipeline)
        return JSONResponse({"value": secret, "expires_at": expires_at, "session": session})

    @router.post("/calls")
    async def create_call(http: Request) -> Response:
        if not sockets.models.config.server.webrtc:
            raise HTTPException(403, "WebRTC is off; set server.webrtc, or use the socket at /v1/realtime")
        offer, session = await _read_offer(http)
        call = await calls.create(http, offer, (credential_of(http).session or {}) | session)
        # The request lasts as long as the call, so Serve counts it for autoscaling, and waits for it when it drains.
        headers = {"Location": f"{http.url.path}/{call.id}"}
        return Response(call.answer, 201, headers, "application/sdp", BackgroundTask(call.wait))

    @router.post("/calls/{call_id}/hangup")
    async def hang_up(call_id: str) -> Response:
        if not await calls.ask("hang_up", (call_id,)):
            raise HTTPException(404, str(unknown_call(call_id)))
        return Response()

    return router


async def _read_offer(http: Request) -> tuple[str, Json]:
    """With the session's settings, if a form has them."""
    body = await read_body(http, MAX_MB, "send the SDP offer, and long settings by session.update")
    if not http.headers.get("content-type", "").startswith("multipart/form-data"):
        return body.decode(errors="replace"), {}
    form = await read_form(http, body, "sdp")
    parts = {name: await part.read() if isinstance(part, UploadFile) else part.encode() for name, part in form.items()}
    if parts.keys() - {"session"} != {"sdp"}:
        raise omni.InvalidRequest("the form has the offer as `sdp`, and may have a `session`", "sdp")
    return parts["sdp"].decode(errors="replace"), without_nulls(parse_json(parts.get("session", b"{}")), "session")
