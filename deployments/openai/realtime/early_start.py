"""A response's request, and one that is begun before its turn has ended."""

import asyncio
from typing import Any, Self

import omni
from deployments import voice
from deployments.openai.realtime.items import Item, as_messages, oldest_turns
from deployments.openai.realtime.settings import SessionSettings

HOLD_SECONDS = 15  # a client that stops sending audio never ends its turn
_OPENING = "Begin."  # the user's turn, for a conversation that the assistant is to open


def request_for(
    pipeline: omni.Pipeline, settings: SessionSettings, items: list[Item], keep_room: bool, traced: bool
) -> dict[str, Any]:
    fields = settings.fields(pipeline)
    for stage in ("thinker", "talker") if keep_room else ():
        if voice.takes(pipeline, stage, "keep_room"):
            fields["sampling"][stage] = fields["sampling"].get(stage, {}) | {"keep_room": True}
    messages = [{"role": "system", "content": settings.instructions}] if settings.instructions else []
    messages += as_messages(items)
    if not any(message["role"] == "user" for message in messages):
        messages.append({"role": "user", "content": _OPENING})
    steered = settings.controller or pipeline.config.controller  # a controller takes no trace
    return fields | {"messages": messages, "trace": traced and not steered}


class Draft:
    """Nobody reads its events unless a response makes the very same request, so it can never be out of date."""

    def __init__(self, request: dict[str, Any], stream: omni.Stream) -> None:
        self._request = request
        self._stream: omni.Stream | None = stream
        self._expiry = asyncio.get_running_loop().call_later(HOLD_SECONDS, self.drop)

    @classmethod
    def begin(cls, pipeline: omni.Pipeline, settings: SessionSettings, items: list[Item], traced: bool) -> Self | None:
        keep_room = settings.retention is not None and bool(oldest_turns(items, settings.retention))
        request = request_for(pipeline, settings, items, keep_room, traced)
        try:
            return cls(request, pipeline.astream(**request))
        except omni.OmniError:  # the response will meet it too, and report it
            return None

    def claim(self, request: dict[str, Any]) -> omni.Stream | None:
        stream = None
        if _same(request, self._request):
            stream = self._stream
            self._stream = None
        self.drop()
        return stream

    def drop(self) -> None:
        self._expiry.cancel()
        if self._stream:
            self._stream.close()
        self._stream = None
        self._request = {}


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, omni.Audio) and isinstance(other, omni.Audio):
        return one.samples is other.samples
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other)
