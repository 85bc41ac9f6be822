"""A replica's WebRTC calls, and the sideband, by which a backend joins one on any replica."""

import contextlib
import json
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from starlette.requests import HTTPConnection

import omni
from deployments.http.bodies import Json
from deployments.http.sockets import MAX_SECONDS, Channel, Sockets, race
from deployments.openai.realtime.websocket import EventSocket
from omni.errors import quote
from omni.types.caller import current_caller

if TYPE_CHECKING:
    from deployments.openai.realtime.webrtc import Call

POLL_SECONDS = 1  # shorter than a replica has to answer another
_MAX_MISSES = 3  # polls in a row that no replica answers


def unknown_call(call_id: str) -> omni.InvalidRequest:
    return omni.InvalidRequest(f"there is no call {quote(call_id)}; it may have ended", "call_id", "call_id_not_found")


class Calls:
    def __init__(self, sockets: Sockets, ask: Callable[[str, Any], Awaitable[Any]]) -> None:
        """`ask` brings a question to the `answer` of whichever replica has the call."""
        self.ask = ask
        self._sockets = sockets
        self._calls: dict[tuple[str | None, str], Call] = {}  # by caller and id

    async def create(self, http: HTTPConnection, offer: str, session: Json) -> "Call":
        from deployments.openai.realtime.webrtc import Call  # aiortc is an extra

        async with contextlib.AsyncExitStack() as undo:
            undo.enter_context(self._sockets.counted())
            call = Call(http, self._sockets, session)
            undo.push_async_callback(call.peer.close)
            await call.accept(offer)
            key = current_caller.get().name, call.id
            self._calls[key] = call
            undo.callback(self._calls.pop, key)
            call.start(undo.pop_all())
        return call

    async def answer(self, question: str, call_id: str, value: Any = None) -> Any:
        """None if the call is not here, or is another caller's."""
        if (call := self._calls.get((current_caller.get().name, call_id))) is None:
            return None
        match question:
            case "hang_up":
                call.events.hang_up()
            case "send":
                call.events.put(value)
            case "join":
                return call.events.count
            case "read":
                return await call.events.read(value, POLL_SECONDS)
        return True


class Sideband(EventSocket):
    """It sees a call's events from when it joins, and may send any."""

    idle_seconds = MAX_SECONDS

    def __init__(self, channel: Channel, http: HTTPConnection, sockets: Sockets, calls: Calls) -> None:
        super().__init__(channel, http, sockets)
        self._ask = calls.ask
        self._call_id = self.query["call_id"]

    async def run(self) -> None:
        position = await self._ask("join", (self._call_id,))
        if position is None:
            raise unknown_call(self._call_id)
        await race(self._relay_server_events(position), self._relay_client_events())

    async def _relay_server_events(self, position: int) -> None:
        misses = 0
        while misses < _MAX_MISSES:
            events = await self._ask("read", (self._call_id, position))
            misses = misses + 1 if events is None else 0
            for number, event in events or ():
                if number != position:
                    raise omni.Overloaded("the sideband fell behind, and missed events; connect again")
                await self.channel.send(event)
                position += 1

    async def _relay_client_events(self) -> None:
        while True:
            event = await self.receive()
            if not await self._ask("send", (self._call_id, json.dumps(event).encode())):
                await self.report(unknown_call(self._call_id), event)
