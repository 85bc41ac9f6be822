"""A streamed HTTP response that stops its request when the client goes, and the forms that replies are sent in."""

import base64
import json
from collections.abc import AsyncIterator, Sequence
from itertools import chain
from typing import Any

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

import omni
from deployments.http.bodies import Json


class EventResponse(StreamingResponse):
    def __init__(self, events: omni.Stream, body: AsyncIterator[Any], media_type: str = "text/event-stream") -> None:
        super().__init__(body, headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, media_type=media_type)
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:  # here and not in the generator, which a dropped connection may never start or resume
            self._events.close()


def sse(body: Json, named: bool = False) -> str:
    return (f"event: {body['type']}\n" if named else "") + f"data: {json.dumps(body)}\n\n"


def warnings_field(*groups: Sequence[str]) -> Json:
    warnings = list(chain(*groups))
    return {"warnings": warnings} if warnings else {}


def warnings_header(*groups: Sequence[str]) -> dict[str, str]:
    """For a body that is not JSON."""
    warnings = list(chain(*groups))
    return {"X-Omni-Warnings": json.dumps(warnings)} if warnings else {}


def finish_fields(end: omni.Done | omni.Reply, warnings: Sequence[str] = ()) -> Json:
    """For a protocol's last event. `warnings` are those from before the request ran."""
    return {"finish_reason": end.finish_reason} | warnings_field(warnings, end.warnings)


def token_usage(usage: omni.Usage) -> Json:
    """As every API but chat names it."""
    tokens = {"input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens}
    return tokens | {"total_tokens": usage.total_tokens}


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
