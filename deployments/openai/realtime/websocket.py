"""A realtime session over a WebSocket."""

from contextlib import AbstractContextManager
from typing import Any

import omni
from deployments.http import errors
from deployments.http.bodies import Json
from deployments.http.sockets import Handlers, Socket
from deployments.openai.items import new_id
from deployments.openai.realtime.session import Session
from deployments.openai.realtime.settings import first_settings
from omni.types.caller import current_caller


class EventSocket(Socket):
    """Its events have OpenAI's ids, and its errors OpenAI's shape."""

    idle_seconds = 900

    async def send(self, kind: str, /, **fields: Any) -> None:
        await super().send(kind, event_id=new_id("event"), **fields)

    async def report(self, error: omni.OmniError, message: Json | None = None) -> None:
        cause = (message or {}).get("event_id")
        await self.send("error", error=errors.describe(error) | {"event_id": str(cause)[:512] if cause else cause})


class RealtimeSocket(EventSocket):
    async def run(self) -> None:
        pipeline, settings = first_settings(self.models, self.query, self.credential.session or {})
        self.session = Session(pipeline, self, settings, trace=self.query.get("timeline") == "true")
        await self.converse(self.session.handlers)

    async def converse(self, handlers: Handlers) -> None:
        current_caller.set(current_caller.get()._replace(metered=False))  # its responses record their own usage
        await self.session.start()
        try:
            while True:
                await self.handle(handlers, await self.receive())
        finally:
            self.session.close()

    def extra_request(self) -> AbstractContextManager[None]:
        return self.callers.counted("requests")

    @property
    def in_turn(self) -> bool:
        return super().in_turn or self.session.user_has_turn
