"""One id for an HTTP request: in Serve's log, in ours, in errors, and in the response's X-Request-ID."""

import re
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import omni
from omni.types.request import ID_PATTERN


class RequestIds:
    """Serve's proxy takes the client's id or makes one, and sends it back. Without one that is usable, we do so."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        name = given if re.fullmatch(ID_PATTERN, given) else uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["X-Request-ID"] = name
            await send(message)

        return await self._app({**scope, "omni.id": name}, receive, send if name == given else send_with_id)


def id_of(http: HTTPConnection) -> str | None:
    return http.scope.get("omni.id")


def with_request_id(request: omni.Request, http: HTTPConnection) -> omni.Request:
    return request.model_copy(update={"id": id_of(http)})
