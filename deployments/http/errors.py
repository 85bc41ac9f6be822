"""Errors in OpenAI's shape."""

import json

from fastapi import Response
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

import omni
from deployments.http.bodies import Json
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


def unknown_model(asked: str, *served: str) -> omni.InvalidRequest:
    problem = f"unknown model {quote(asked)}; this server has {', '.join(map(repr, served))}"
    return omni.InvalidRequest(problem, "model", "model_not_found")


def status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    if getattr(error, "code", None) == "model_not_found":
        return 404
    return next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 500)


def describe(error: Exception) -> Json:
    """The value of `error` in a body or an event."""
    status = status_of(error)
    fields = {"message": str(error), "type": "invalid_request_error", "param": None, "code": None}
    if isinstance(error, omni.InvalidRequest):
        fields |= {"param": error.param or None, "code": error.code}
    elif isinstance(error, HTTPException):
        fields["message"] = error.detail
    if status == 429 or status >= 500:
        fields["type"] = "rate_limit_error" if status == 429 else "server_error"
    return fields


async def handle(request: HTTPConnection, error: Exception) -> Response:
    described = describe(error)
    body = {"error": described, "request_id": id_of(request)}
    if route_path(request.scope).startswith("/v2"):  # KServe's shape
        body = {"error": described["message"]}
    headers = getattr(error, "headers", None)
    if isinstance(error, omni.OmniError):  # OpenAI's clients send any request again after a 5xx, unless told not to
        headers = {"Retry-After": str(error.retry_after)} if error.retryable else {"x-should-retry": "false"}
    return Response(json.dumps(body), status_of(error), headers, "application/json")
