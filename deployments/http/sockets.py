"""What the WebSocket protocols share: JSON both ways, limits, and an end that leaves nothing running."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any

from fastapi import WebSocket, WebSocketDisconnect

import omni
from deployments.http.bodies import Json, parse_json
from omni.errors import quote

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


class Socket:
    """A protocol subclasses this. It handles messages in `run`, which is cancelled as soon as the client goes."""

    idle_seconds: float = 60
    max_message_bytes = 16 << 20  # as in the web server before us
    larger_messages: Mapping[str, int] = {}  # by type

    def __init__(self, websocket: WebSocket, pipeline: omni.Pipeline) -> None:
        self.websocket = websocket
        self.pipeline = pipeline
        self.leaving: Callable[[], bool] = lambda: False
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
        await self.send_raw(json.dumps({"type": kind, **fields}))

    async def send_raw(self, data: str | bytes) -> None:
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):  # `_read` will tell
            await (self.websocket.send_text(data) if isinstance(data, str) else self.websocket.send_bytes(data))

    async def receive(self, seconds: float | None = None) -> Json:
        """The next message that has a type. Others are answered with an error. Time with work running is not idle."""
        seconds = seconds or self.idle_seconds
        quiet_since = time.monotonic()
        while True:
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
            if self._last_tasks is not None:  # more text or turns could keep those tasks going for ever
                continue
            try:
                return await self._parse(data)
            except omni.InvalidRequest as error:
                await self.report(error)

    async def _read(self) -> None:
        """A disconnect comes behind all that was sent, so reading runs ahead. Serve would buffer as much anyway."""
        while (message := await self.websocket.receive())["type"] != "websocket.disconnect":
            data = message.get("bytes") or (message.get("text") or "").encode()
            self._backlog += len(data) + _MESSAGE_BYTES
            if self._backlog > MAX_BACKLOG_MB * 2**20:
                raise omni.Overloaded(f"over {MAX_BACKLOG_MB} MB of messages wait to be handled; send them more slowly")
            self._inbox.put_nowait(data)

    def _must_leave(self) -> bool:
        if not self.leaving():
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
            await _race(asyncio.wait([task]), refuse())

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a socket's task failed", exc_info=error)

    async def serve(self, refusal: omni.OmniError | None = None) -> None:
        await self.websocket.accept("realtime" if "realtime" in self.websocket.scope.get("subprotocols", ()) else None)
        code = 1000
        error = refusal
        try:
            if refusal:
                code = 1013
            else:
                async with asyncio.timeout(MAX_SECONDS):
                    await _race(self.run(), self._read())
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
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):
            await self.websocket.close(code)


class Sockets:
    """The open ones."""

    def __init__(self, pipeline: omni.Pipeline, leaving: Callable[[], bool]) -> None:
        self._pipeline = pipeline
        self._leaving = leaving
        self._open: set[Socket] = set()

    def route(self, protocol: type[Socket]) -> Callable[[WebSocket], Awaitable[None]]:
        async def endpoint(websocket: WebSocket) -> None:
            socket = protocol(websocket, self._pipeline)
            if len(self._open) >= self._pipeline.config.limits.max_sockets:
                full = f"{len(self._open)} sockets are open; try again shortly or raise limits.max_sockets"
                await socket.serve(omni.Overloaded(full))
                return
            socket.leaving = self._leaving
            self._open.add(socket)
            try:
                await socket.serve()
            finally:
                self._open.discard(socket)

        return endpoint


async def _race(*coroutines: Coroutine[Any, Any, Any]) -> None:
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
