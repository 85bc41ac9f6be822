"""Errors in OpenAI's shape."""

import json
from typing import Any

from fastapi import Request, Response
from starlette.exceptions import HTTPException

import omni
from deployments.http.ids import id_of
from omni.errors import quote
from omni.runtime.ray.internals import route_path

_STATUS = {
    omni.InvalidRequest: 400,
    omni.Overloaded: 429,
    omni.StageDied: 503,
    omni.Cancelled: 503,
    omni.RequestTimeout: 504,
}


def unknown_model(asked: str, served: str) -> omni.InvalidRequest:
    return omni.InvalidRequest(f"unknown model {quote(asked)}; this server has {served!r}", "model", "model_not_found")


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the body."""
    message = str(error)
    param = None
    code = None
    status = next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 500)
    if isinstance(error, omni.InvalidRequest):
        param = error.param or None
        code = error.code
        status = 404 if code == "model_not_found" else status
    elif isinstance(error, HTTPException):
        message = error.detail
        status = error.status_code
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


async def handle(request: Request, error: Exception) -> Response:
    status, body = describe(error)
    if route_path(request.scope).startswith("/v2"):  # KServe's shape
        body = {"error": body["error"]["message"]}
    else:
        body["request_id"] = id_of(request)
    headers = getattr(error, "headers", None)
    if isinstance(error, omni.OmniError):  # OpenAI's clients send any request again after a 5xx, unless told not to
        headers = {"Retry-After": str(error.retry_after)} if error.retryable else {"x-should-retry": "false"}
    return Response(json.dumps(body), status, headers, "application/json")
