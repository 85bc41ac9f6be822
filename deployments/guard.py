"""Who may use the server. It stands before every route."""

import hmac

from fastapi import Request
from pydantic import SecretStr
from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.openai import errors
from omni.config import ServerConfig

OPEN_PATHS = frozenset({"/health", "/health/live", "/v2/health/live", "/v2/health/ready"})


def has_key(key: SecretStr, authorization: str) -> bool:
    scheme, _, given = authorization.partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), key.get_secret_value().encode())


class Guard:
    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app = app
        self._config = config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key = self._config.api_key
        guarded = scope["type"] == "http" and get_route_path(scope) not in OPEN_PATHS
        if guarded and key and not has_key(key, Headers(scope=scope).get("authorization", "")):
            problem = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            response = await errors.handle(Request(scope), HTTPException(401, problem, {"WWW-Authenticate": "Bearer"}))
            await response(scope, receive, send)
        else:
            await self._app(scope, receive, send)
