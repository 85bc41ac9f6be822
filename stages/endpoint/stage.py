"""The stage. One event loop reads all replies, and wakes the step loop for each piece."""

import asyncio
import contextlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from omni import OmniError, Payload, Stage, StageContext, StageDied, StageError, Task
from stages.endpoint.body import request_body
from stages.endpoint.client import Endpoint
from stages.endpoint.completion import RemoteCompletion
from stages.endpoint.spec import EndpointSettings

# Answers are kept after their end, for as long as these allow, since a later stage may still die while it speaks them.
MAX_KEPT = 4096
MAX_PIECES = 1 << 17


@dataclass
class _Call:
    completion: RemoteCompletion
    wake: Callable[[], object]
    reading: Future[None] = field(init=False)
    readers: int = 0  # the tasks that have had it


@dataclass
class _State:
    body: dict[str, Any]
    call: _Call = field(init=False)
    sent: int = 0


class EndpointThinker(Stage):
    max_batch = 64
    accepts_on_emit = True  # so that the endpoint's 400 or 429 is ours

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        settings = context.settings(EndpointSettings)
        self._model = settings.model
        self._endpoint = Endpoint(settings.url, settings.api_key_env, context.config.step_timeout)
        self._kept: OrderedDict[str, tuple[_Call, int]] = OrderedDict()  # by request, with its pieces; oldest first
        self._pieces = 0
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_run, args=(self._loop, self._endpoint), name="omni-endpoint", daemon=True).start()
        weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop).atexit = False

    def prepare(self, task: Task, inputs: Payload) -> Payload:
        task.state = _State(request_body(task, inputs, self._model, self.context.limits))
        return {}

    def open(self, task: Task) -> None:
        """The journal holds the answer's id, so a request that has had a part of one never gets another."""
        call = self._forget(task.id)
        begun = task.replay.get(0)
        if begun and not (call and [call.completion.id] == begun):
            raise StageDied("the thinker was lost in mid-reply, and its endpoint cannot go on from there; ask again")
        if call and not begun:  # the caller has had nothing of it, and may even be another with the same id
            call.reading.cancel()
        if not (call and begun):
            apart = task.sampling.get("spoken") or task.sampling.get("reasoning") is not None
            call = _Call(RemoteCompletion(bool(apart)), task.wake)
            call.reading = asyncio.run_coroutine_threadsafe(_read(self._endpoint, task.state.body, call), self._loop)
        call.wake = task.wake
        call.readers = call.readers + 1
        task.state.call = call
        task.state.body = {}
        task.journal[0] = [call.completion.id]

    def ready(self, task: Task) -> bool:
        completion: RemoteCompletion = task.state.call.completion
        return completion.ended or len(completion.pieces) > task.state.sent

    def step(self, batch: Sequence[Task]) -> None:
        for task in batch:
            completion: RemoteCompletion = task.state.call.completion
            ended = completion.ended
            pieces = completion.pieces[task.state.sent :]  # in this order, or the last could be missed
            task.state.sent += len(pieces)
            for piece in pieces:
                task.emit(**piece)
            if ended and completion.error:
                task.fail(completion.error)
            elif ended:
                for warning in completion.warnings:
                    task.warn(warning)
                task.finish(reason=completion.reason, **completion.usage)  # type: ignore[arg-type]

    def drop(self, task: Task) -> None:
        call: _Call = task.state.call
        if task.resumes:  # it is read on meanwhile, unless the request is cancelled and never comes back
            readers = call.readers
            wait = (self.context.limits.recovery_timeout, lambda: call.readers == readers and call.reading.cancel())
            self._loop.call_soon_threadsafe(self._loop.call_later, *wait)
        elif not (task.feeds and isinstance(task.outcome, dict)):
            call.reading.cancel()
            return
        self._kept[task.id] = call, len(call.completion.pieces)
        self._pieces += len(call.completion.pieces)
        while len(self._kept) > MAX_KEPT or (self._pieces > MAX_PIECES and len(self._kept) > 1):
            if oldest := self._forget(next(iter(self._kept))):
                oldest.reading.cancel()

    def _forget(self, request_id: str) -> _Call | None:
        call, pieces = self._kept.pop(request_id, (None, 0))
        self._pieces -= pieces
        return call


async def _read(endpoint: Endpoint, body: dict[str, Any], call: _Call) -> None:
    completion = call.completion
    try:
        async with contextlib.aclosing(endpoint.chunks(body, completion.warnings.append)) as chunks:
            async for chunk in chunks:
                completion.take(chunk)
                call.wake()
        completion.finish(body)
    except OmniError as error:
        completion.error = error
    except asyncio.CancelledError:
        completion.error = StageDied("the endpoint's reply was given up while a stage was down; ask again")
        raise
    except Exception as error:
        completion.error = StageError(
            f"the endpoint's reply is no chat completion ({type(error).__name__}); check its URL"
        )
    finally:
        completion.ended = True
        call.wake()


def _run(loop: asyncio.AbstractEventLoop, endpoint: Endpoint) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
        runner.run(endpoint.close())
