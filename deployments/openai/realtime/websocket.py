"""A realtime session over a WebSocket."""

from typing import Any

import omni
from deployments.http import errors
from deployments.http.bodies import Json
from deployments.http.sockets import Socket
from deployments.openai.items import new_id
from deployments.openai.realtime.session import Session


class RealtimeSocket(Socket):
    idle_seconds = 900

    async def run(self) -> None:
        self._session = Session(self.pipeline, self, self.websocket.query_params)
        await self._session.start()
        try:
            while True:
                await self.handle(self._session.handlers, await self.receive())
        finally:
            self._session.close()

    @property
    def in_turn(self) -> bool:
        return super().in_turn or self._session.user_has_turn

    async def send(self, kind: str, /, **fields: Any) -> None:
        await super().send(kind, event_id=new_id("event"), **fields)

    async def report(self, error: omni.OmniError, message: Json | None = None) -> None:
        cause = (message or {}).get("event_id")
        await self.send("error", error=errors.describe(error) | {"event_id": str(cause)[:512] if cause else cause})
