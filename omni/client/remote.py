"""A running Serve deployment, behind the interface of a Pipeline."""

import asyncio
import atexit
import contextlib
import threading
import uuid
import weakref
from typing import Any

from omni.client import notebook
from omni.client.client import Client
from omni.client.stream import Stream
from omni.errors import Cancelled, ConfigError, OmniError, Overloaded, StageDied
from omni.graph.graph import Signature
from omni.runtime.front.mailbox import Mailbox
from omni.types.request import Request
from omni.types.values import Usage

CALL_SECONDS = 30


def connect(app: str = "omni", *, ray_address: str | None = None) -> Client:
    """Reach the Serve application `app`, on the cluster of this process, at `ray_address` or on this machine."""
    return _Deployment(app, ray_address)


class _Deployment(Client):
    """Handles are used on a loop of our own, since their blocking forms refuse to run inside Jupyter's."""

    def __init__(self, app: str, ray_address: str | None) -> None:
        from ray import serve
        from ray.serve.exceptions import RayServeException

        from omni.runtime.ray import cluster

        notebook.close_with_cell(self)
        self._open: dict[Mailbox, Any] = {}  # -> the future that fills it
        self._closed = True
        with contextlib.ExitStack() as undo:
            undo.enter_context(cluster.connection(ray_address or "auto"))
            try:
                self._handle = serve.get_app_handle(app)
            except RayServeException as error:
                raise ConfigError(f"no Serve application is named {app!r}; start one with `omni serve`") from error
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._loop.run_forever, name="omni-connect", daemon=True).start()
            undo.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            self._undo = undo.pop_all()
            self._closed = False
        atexit.register(self.close)
        try:
            self.config = self._call("config")
        except Exception as error:
            self.close()
            raise ConfigError(f"the application {app!r} does not answer as a ray-omni pipeline: {error!r}") from None

    def _run(self, coroutine: Any) -> Any:
        if self._closed:
            coroutine.close()
            raise Cancelled("the connection is closed; connect again")
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _submit(self, request: Request, whole: bool = False) -> Stream:
        request_id = request.id or uuid.uuid4().hex
        mailbox = Mailbox()
        request = request.model_copy(update={"id": request_id})
        future = self._open[mailbox] = self._run(self._pump(request, mailbox, whole))
        future.add_done_callback(lambda _: self._open.pop(mailbox, None))
        stream = Stream(
            request_id, mailbox, future.cancel, lambda values: self._run(self._ask("offer", request_id, values))
        )
        weakref.finalize(stream, self._loop.call_soon_threadsafe, future.cancel)
        return stream

    async def _pump(self, request: Request, mailbox: Mailbox, whole: bool) -> None:
        response: Any = None
        try:
            if whole:  # in one message, since Serve spends about a millisecond on each
                response = self._handle.events.remote(request)
                events = await response
                mailbox.accept()
                for event in events:
                    mailbox.put(event)
            else:
                response = self._handle.options(stream=True).relay.remote(request)
                async for event in response:
                    if isinstance(event, Usage):
                        mailbox.usage = event
                    else:
                        mailbox.accept() if event is None else mailbox.put(event)
            response = None
        except Exception as error:
            mailbox.fail(_translate(error))
        finally:
            if response is not None:
                response.cancel()

    def cancel(self, request_id: str) -> bool:
        return self._call("cancel", request_id)

    def signature(self) -> Signature:
        return self._call("signature")

    def stats(self) -> dict[str, Any]:
        return self._call("stats")

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._run(self._ask(method, *arguments)).result()

    async def _ask(self, method: str, *arguments: Any) -> Any:
        try:
            async with asyncio.timeout(CALL_SECONDS):
                return await getattr(self._handle, method).remote(*arguments)
        except Exception as error:
            raise _translate(error) from None

    def close(self) -> None:
        atexit.unregister(self.close)
        if not self._closed:
            for mailbox, future in list(self._open.items()):
                mailbox.fail(Cancelled("the connection was closed"))
                future.cancel()
            self._run(asyncio.sleep(0.1)).result(CALL_SECONDS)  # lets the cancellations reach Serve
            self._closed = True
            self._undo.close()


def _translate(error: Exception) -> OmniError:
    from ray.serve.exceptions import BackPressureError

    cause = getattr(error, "cause", error)  # Ray wraps what the replica raised
    if isinstance(cause, OmniError):
        return cause
    if isinstance(cause, BackPressureError):
        return Overloaded(str(cause))
    return StageDied(f"the deployment failed: {type(cause).__name__}: {cause}")
