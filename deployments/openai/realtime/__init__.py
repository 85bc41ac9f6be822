"""/v1/realtime: a voice call, in OpenAI's events.

A `Session` handles the client's events. It joins a `TurnDetector`, which cuts the input audio into turns, to a
`Conversation`, which holds the items, and starts each `RealtimeResponse`. They reach the client through a `Transport`,
which is a WebSocket or a WebRTC call.
"""

import asyncio
from collections.abc import Coroutine
from contextlib import AbstractContextManager
from typing import Any, Protocol


class Transport(Protocol):
    async def send(self, kind: str, /, **fields: Any) -> None:
        """Send a server event."""

    def spawn(self, work: Coroutine[Any, Any, Any], /) -> asyncio.Task[Any]:
        """Run a task that is cancelled when the client goes."""

    def extra_request(self) -> AbstractContextManager[None]:
        """Count a response beside the conversation's own against the caller's limit, or raise Overloaded."""
