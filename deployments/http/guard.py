"""Who may use the server. It stands before every route and socket."""

import contextlib
import hmac
import ipaddress
import re
from urllib.parse import urlsplit

from fastapi import Request
from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.http import errors
from omni.config import ServerConfig
from omni.errors import quote
from omni.runtime.ray.internals import route_path

OPEN_PATHS = re.compile(r"/?|/health(/live)?|/v2/health/(live|ready)|/v2/models/.+/ready")
KEY_PROTOCOL = "openai-insecure-api-key."  # a browser's WebSocket can set no header, so OpenAI's clients use this


def has_key(key: SecretStr, authorization: str) -> bool:
    scheme, _, given = authorization.partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), key.get_secret_value().encode())


def _carries_key(scope: Scope, key: SecretStr) -> bool:
    protocol = next((name for name in scope.get("subprotocols", ()) if name.startswith(KEY_PROTOCOL)), "")
    header = Headers(scope=scope).get("authorization", "")
    return has_key(key, header) or has_key(key, f"Bearer {protocol.removeprefix(KEY_PROTOCOL)}")


class Guard:
    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app = app
        self._config = config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
        if refusal is None:
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})  # before the handshake, so the client sees a 403
        else:
            await (await errors.handle(Request(scope), refusal))(scope, receive, send)

    def _refusal(self, scope: Scope) -> HTTPException | None:
        headers = Headers(scope=scope)
        key = self._config.api_key
        origin = headers.get("origin")
        if origin is not None and not self._trusts(origin, headers.get("host", "")):
            return HTTPException(403, f"pages from {quote(origin)} may not use this server; add that to server.origins")
        if key and not OPEN_PATHS.fullmatch(route_path(scope)) and not _carries_key(scope, key):
            problem = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            return HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})
        return None

    def _trusts(self, origin: str, host: str) -> bool:
        if origin in self._config.origins or "*" in self._config.origins:
            return True
        with contextlib.suppress(ValueError):
            if (page := urlsplit(origin)).netloc == host != "":
                # Our own page. But any site can point its name at this machine, so a name needs the key as well.
                if not (self._config.api_key or page.hostname == "localhost"):
                    ipaddress.ip_address(page.hostname or "")
                return True
        return False
