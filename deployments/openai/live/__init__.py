"""/v1/live/sessions: OpenAI's full-duplex socket, on which the client marks no turns.

A `LiveSocket` handles the client's events. Behind it stands a `Backend`: a duplex model, or a cascade with a realtime
session's turn-taking.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any, Literal, Protocol

import omni
from deployments.http.bodies import Json

ContextKind = Literal["instructions", "thinking", "commentary"]


class Client(Protocol):
    """What a backend may do to the socket."""

    heard_ms: int  # the session's clock: the audio that has come so far

    async def play(self, audio: omni.Audio) -> None: ...

    async def end_speech(self) -> None:
        """Send the last of what was played, which a resampler holds back."""

    async def transcript(self, side: Literal["input", "output"], text: str, start_ms: int, end_ms: int) -> None: ...

    async def report(self, error: omni.OmniError, message: Json | None = None) -> None: ...

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]: ...


class Backend(Protocol):
    """An async context manager makes one, or refuses the session."""

    @property
    def in_turn(self) -> bool:
        """Whether closing now would cut something off that will soon end."""

    async def speak(self) -> None:
        """Runs for as long as the session."""

    async def hear(self, audio: omni.Audio) -> None: ...

    async def finish(self) -> None:
        """The client is closing."""

    async def add_context(self, kind: ContextKind, text: str) -> None: ...
