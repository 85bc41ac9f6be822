"""A streamed HTTP response that stops its request when the client goes, and the forms that replies are sent in."""

import base64
import json
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

import omni


class EventResponse(StreamingResponse):
    def __init__(self, events: omni.Stream, body: AsyncIterator[Any], media_type: str = "text/event-stream") -> None:
        super().__init__(body, headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, media_type=media_type)
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:  # here and not in the generator, which a dropped connection may never start or resume
            self._events.close()


def sse(body: dict[str, Any], named: bool = False) -> str:
    return (f"event: {body['type']}\n" if named else "") + f"data: {json.dumps(body)}\n\n"


def ending_fields(end: omni.Done | omni.Reply, known: Sequence[str] = ()) -> dict[str, Any]:
    """For a protocol's last event. `known` are the warnings from before the request ran."""
    warnings = [*known, *end.warnings]
    return {"finish_reason": end.finish_reason} | ({"warnings": warnings} if warnings else {})


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
