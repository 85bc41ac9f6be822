"""Who may use the server. It stands before every route and socket."""

import contextlib
import ipaddress
import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

import omni
from deployments.http import errors
from deployments.http.callers import SECRET_PREFIX, Callers, Credential, bearer_token
from deployments.http.models import Models
from omni.errors import quote
from omni.runtime.ray.internals import route_path
from omni.types.caller import Caller, current_caller

OPEN_PATHS = re.compile(r"/?|/health(/live)?|/v2/health/(live|ready)|/v2/models/.+/ready")
KEY_PROTOCOL = "openai-insecure-api-key."  # a browser's WebSocket can set no header, so OpenAI's clients use this
SPARE_REQUESTS = 64  # past `limits.max_requests`, whose bodies may be read while others end
_CALL_PATHS = re.compile(r"(/vllm-omni)?/v1/realtime(/calls)?")  # all that a client secret opens
_REALTIME_PATHS = re.compile(r"(/vllm-omni)?/v1/realtime/calls(/.*)?")  # a call counts as a socket


def credential_of(http: HTTPConnection) -> Credential:
    credential: Credential = http.scope["omni.credential"]
    return credential


class Guard:
    def __init__(self, app: ASGIApp, models: Models, callers: Callers) -> None:
        self._app = app
        self._models = models
        self._callers = callers
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        http = HTTPConnection(scope)
        path = route_path(scope)
        with contextlib.ExitStack() as undo:
            try:
                self._check_origin(http)
                method = scope.get("method")
                is_open = method != "POST" and OPEN_PATHS.fullmatch(path)
                credential = Credential(None) if is_open else self._identify(http, path)
                undo.callback(current_caller.reset, current_caller.set(Caller(credential.caller, path)))
                if method == "POST" and not _REALTIME_PATHS.fullmatch(path):
                    undo.enter_context(self._counted())
            except (HTTPException, omni.Overloaded) as refusal:
                response = await errors.handle(http, refusal)
                if scope["type"] == "websocket":
                    return await WebSocket(scope, receive, send).send_denial_response(response)
                return await response(scope, receive, send)
            return await self._app({**scope, "omni.credential": credential}, receive, send)

    def _identify(self, http: HTTPConnection, path: str) -> Credential:
        protocols = [name for name in http.scope.get("subprotocols", ()) if name.startswith(KEY_PROTOCOL)]
        key = (
            protocols[0].removeprefix(KEY_PROTOCOL)
            if protocols
            else bearer_token(http.headers.get("authorization", ""))
        )
        credential = self._callers.identify(key)
        if credential is None and key.startswith(SECRET_PREFIX):
            raise _unauthorized(
                "the client secret is wrong or has expired; ask /v1/realtime/client_secrets for another"
            )
        if credential is None:
            raise _unauthorized("the API key is missing or wrong; send it as `Authorization: Bearer KEY`")
        if credential.session is not None and (not _CALL_PATHS.fullmatch(path) or "call_id" in http.query_params):
            raise _unauthorized("a client secret only opens a call; send the API key")
        return credential

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        """Before the body is read, so that a flood takes no memory."""
        if self._requests >= sum(each.config.limits.max_requests for each in self._models) + SPARE_REQUESTS:
            raise omni.Overloaded(f"{self._requests} requests are open; try again shortly or raise limits.max_requests")
        with self._callers.counted("requests"):
            self._requests += 1
            try:
                yield
            finally:
                self._requests -= 1

    def _check_origin(self, http: HTTPConnection) -> None:
        origin = http.headers.get("origin")
        if origin is not None and not self._trusts(origin, http.headers.get("host", "")):
            raise HTTPException(403, f"pages from {quote(origin)} may not use this server; add that to server.origins")

    def _trusts(self, origin: str, host: str) -> bool:
        server = self._models.config.server
        if origin in server.origins or "*" in server.origins:
            return True
        with contextlib.suppress(ValueError):
            if (page := urlsplit(origin)).netloc == host != "":
                # Our own page. But any site can point its name at this machine, so a name needs the key as well.
                if not (server.has_keys or page.hostname == "localhost"):
                    ipaddress.ip_address(page.hostname or "")
                return True
        return False


def _unauthorized(problem: str) -> HTTPException:
    return HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})
