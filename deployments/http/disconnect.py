"""Ends a request whose Serve proxy has died. A living proxy cancels it when its client goes, and a dead one cannot."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send


class CancelOnProxyDisconnect:
    """Once a body has been read it goes on listening, since Serve's `receive` raises when the proxy is gone."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = asyncio.current_task()
        listening: asyncio.Future[Message] | None = None

        def on_message(message: asyncio.Future[Message]) -> None:
            if handler and not message.cancelled() and message.exception():
                handler.cancel()

        async def receive_and_listen() -> Message:
            nonlocal listening
            if listening:
                return await asyncio.shield(listening)
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                listening = asyncio.ensure_future(receive())
                listening.add_done_callback(on_message)
            return message

        try:
            await self._app(scope, receive_and_listen, send)
        finally:
            if listening:
                listening.remove_done_callback(on_message)
                listening.cancel()
