"""What the WebSocket protocols share: JSON both ways, limits, and an end that leaves nothing running."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from typing import Any, Protocol

from fastapi import WebSocket, WebSocketDisconnect
from starlette.requests import HTTPConnection

import omni
from deployments.http.bodies import Json, parse_json
from deployments.http.callers import Callers
from deployments.http.guard import credential_of
from deployments.http.models import Models
from omni.errors import quote
from omni.types.caller import current_caller

MAX_SECONDS = 8 * 3600  # of one connection
TURN_SECONDS = 10  # for a client to end its turn, once the server is leaving
MAX_BACKLOG_MB = 512  # of messages that wait to be handled; over two hours of a call's audio
_MESSAGE_BYTES = 256  # that a waiting message costs beside its data
_POLL_SECONDS = 0.25
_THREAD_ABOVE = 1 << 16  # bytes; a larger message is parsed off the event loop

Handlers = Mapping[str, Callable[[Json], Awaitable[None]]]  # by the type of a message

log = logging.getLogger(__name__)


class Closed(Exception):
    """The client is to be sent away with this close code and message."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Channel(Protocol):
    """What carries a protocol's messages."""

    async def receive(self) -> bytes | None:
        """None once the client has gone."""

    async def send(self, data: str | bytes) -> None: ...

    async def close(self, code: int) -> None: ...


class _WebSocketChannel:
    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket

    async def receive(self) -> bytes | None:
        message = await self._websocket.receive()
        if message["type"] == "websocket.disconnect":
            return None
        return message.get("bytes") or (message.get("text") or "").encode()

    async def send(self, data: str | bytes) -> None:
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):  # `receive` will tell
            await (self._websocket.send_text(data) if isinstance(data, str) else self._websocket.send_bytes(data))

    async def close(self, code: int) -> None:
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):
            await self._websocket.close(code)


class Socket:
    """A protocol subclasses this. It handles messages in `run`, which is cancelled as soon as the client goes."""

    idle_seconds: float = 60
    max_message_bytes = 16 << 20  # as in the web server before us
    larger_messages: Mapping[str, int] = {}  # by type

    def __init__(self, channel: Channel, http: HTTPConnection, sockets: "Sockets") -> None:
        """`http` is the request that opened it."""
        self.channel = channel
        self.query = http.query_params
        self.credential = credential_of(http)
        self.models = sockets.models
        self.callers = sockets.callers
        self._leaving = sockets.leaving
        self._inbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._backlog = 0  # bytes in the inbox
        self._tasks: set[asyncio.Task[None]] = set()
        self._leaving_since: float | None = None
        self._last_tasks: set[asyncio.Task[None]] | None = None  # those that ran when the client's time was up

    async def run(self) -> None:
        raise NotImplementedError

    @property
    def in_turn(self) -> bool:
        """Whether closing now would cut something off."""
        return bool(self._tasks)

    async def report(self, error: omni.OmniError, message: Json | None = None) -> None:
        await self.send("error", message=str(error))

    async def send(self, kind: str, /, **fields: Any) -> None:
        await self.channel.send(json.dumps({"type": kind, **fields}))

    async def receive(self, seconds: float | None = None) -> Json:
        """The next message that has a type. Others are answered with an error."""
        while True:
            data = await self.receive_bytes(seconds)
            try:
                return await self._parse(data)
            except omni.InvalidRequest as error:
                await self.report(error)

    async def receive_bytes(self, seconds: float | None = None) -> bytes:
        """Time with work running is not idle."""
        seconds = seconds or self.idle_seconds
        quiet_since = time.monotonic()
        while True:
            if not self.callers.is_valid(self.credential):
                raise Closed(1008, "the key has been revoked")
            if self._must_leave():
                raise Closed(1012, "the server is restarting; connect again")
            if self._tasks:
                quiet_since = time.monotonic()
            elif time.monotonic() - quiet_since > seconds:
                raise Closed(1000, f"Idle timeout: no message for {seconds:g} s")
            try:
                async with asyncio.timeout(_POLL_SECONDS):
                    await asyncio.sleep(0)  # a backlog must not keep other tasks from running
                    data = await self._inbox.get()
            except TimeoutError:
                continue
            quiet_since = time.monotonic()
            self._backlog -= len(data) + _MESSAGE_BYTES
            if self._last_tasks is None:  # else more text or turns could keep those tasks going for ever
                return data

    async def _read(self) -> None:
        """A disconnect comes behind all that was sent, so reading runs ahead. Serve would buffer as much anyway."""
        while (data := await self.channel.receive()) is not None:
            self._backlog += len(data) + _MESSAGE_BYTES
            if self._backlog > MAX_BACKLOG_MB * 2**20:
                raise omni.Overloaded(f"over {MAX_BACKLOG_MB} MB of messages wait to be handled; send them more slowly")
            self._inbox.put_nowait(data)

    def _must_leave(self) -> bool:
        if not self._leaving():
            return False
        self._leaving_since = self._leaving_since or time.monotonic()
        if self._last_tasks is None and time.monotonic() - self._leaving_since > TURN_SECONDS:
            self._last_tasks = set(self._tasks)
        return not self.in_turn or (self._last_tasks is not None and not self._last_tasks & self._tasks)

    async def _parse(self, data: bytes) -> Json:
        self._check_size(data, max([self.max_message_bytes, *self.larger_messages.values()]))
        try:
            parsed = await asyncio.to_thread(parse_json, data) if len(data) > _THREAD_ABOVE else parse_json(data)
        except omni.InvalidRequest as error:
            raise omni.InvalidRequest(f"Invalid JSON: {error}", code=error.code) from None
        if not (isinstance(parsed, dict) and isinstance(parsed.get("type"), str)):
            raise omni.InvalidRequest("a message is a JSON object with a type", "type")
        self._check_size(data, self.larger_messages.get(parsed["type"], self.max_message_bytes))
        return parsed

    def _check_size(self, data: bytes, limit: int) -> None:
        if len(data) > limit:
            raise omni.InvalidRequest(f"Message too large: send at most {limit} bytes at a time")

    async def handle(self, handlers: Handlers, message: Json) -> None:
        """Whatever goes wrong with one message, the socket goes on."""
        try:
            if message["type"] not in handlers:
                raise omni.InvalidRequest(f"Unknown type: {quote(message['type'])[1:-1]}", "type", "invalid_value")
            await handlers[message["type"]](message)
        except omni.OmniError as error:
            await self.report(error, message)
        except Exception as error:
            log.exception("a socket's message failed")
            await self.report(omni.OmniError(f"the server failed on this message: {type(error).__name__}"), message)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def drain(self, task: asyncio.Task[None] | None) -> None:
        """Wait for a task, unless the client goes first. What it sends meanwhile is too late, and is refused."""

        async def refuse() -> None:
            while True:
                await self.receive()
                await self.report(omni.InvalidRequest("the session is ending; connect again"))

        if task and not task.done():
            await race(asyncio.wait([task]), refuse())

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a socket's task failed", exc_info=error)

    async def serve(self, refusal: omni.OmniError | None = None) -> None:
        code = 1000
        error = refusal
        try:
            if refusal:
                code = 1013
            else:
                async with asyncio.timeout(MAX_SECONDS):
                    await race(self.run(), self._read())
        except Closed as closed:
            code = closed.code
            error = omni.InvalidRequest(str(closed))
        except TimeoutError:
            error = omni.RequestTimeout(f"a connection lasts at most {MAX_SECONDS} s; connect again")
        except omni.OmniError as failure:
            code = 1008
            error = failure
        finally:
            for task in self._tasks:
                task.cancel()
        if error:
            await self.report(error)
        await self.channel.close(code)


class Sockets:
    """The open ones."""

    def __init__(self, models: Models, callers: Callers, leaving: Callable[[], bool]) -> None:
        self.models = models
        self.callers = callers
        self.leaving = leaving
        self._open = 0

    @contextlib.contextmanager
    def counted(self) -> Iterator[None]:
        """One more, or Overloaded."""
        if self._open >= self.models.config.limits.max_sockets:
            raise omni.Overloaded(f"{self._open} sockets are open; try again shortly or raise limits.max_sockets")
        with self.callers.counted("sockets"):
            self._add(1)
            try:
                yield
            finally:
                self._add(-1)

    def _add(self, change: int) -> None:
        self._open += change
        if metrics := self.models.first.metrics:
            metrics.add_open_sockets(current_caller.get().name, change)

    def route(
        self, protocol: Callable[[Channel, HTTPConnection, "Sockets"], Socket]
    ) -> Callable[[WebSocket], Awaitable[None]]:
        async def endpoint(websocket: WebSocket) -> None:
            await websocket.accept("realtime" if "realtime" in websocket.scope.get("subprotocols", ()) else None)
            socket = protocol(_WebSocketChannel(websocket), websocket, self)
            try:
                with self.counted():
                    await socket.serve()
            except omni.Overloaded as refusal:  # as an event, since a browser cannot read the status of a handshake
                await socket.serve(refusal)

        return endpoint


async def race(*coroutines: Coroutine[Any, Any, Any]) -> None:
    """End as the first of these does, and cancel the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)
    finally:
        for task in tasks:
            task.cancel()


async def stop(task: asyncio.Task[None] | None) -> None:
    """Cancel a task and see it gone, so that nothing it sends comes after what the caller sends next."""
    if task and task.cancel():
        await asyncio.wait([task])
