"""The stage. One event loop reads all replies, and wakes the step loop for each piece."""

import asyncio
import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from cachetools import FIFOCache

from omni import OmniError, Payload, Stage, StageContext, StageDied, StageError, Task
from stages.endpoint.body import request_body
from stages.endpoint.client import Endpoint
from stages.endpoint.completion import RemoteCompletion
from stages.endpoint.settings import EndpointSettings

# Replies are kept after their end, for as long as these allow, since a later stage may still die while it speaks them.
MAX_KEPT = 4096
MAX_PIECES = 1 << 17


@dataclass
class _Call:
    completion: RemoteCompletion
    wake: Callable[[], object]
    reading: Future[None] = field(init=False)
    attempts: int = 0  # the tasks that have read it


@dataclass
class _State:
    body: dict[str, Any]
    call: _Call = field(init=False)
    sent: int = 0


class _KeptCalls(FIFOCache[str, _Call]):
    """By request id. One that is evicted is read no further."""

    @staticmethod
    def getsizeof(call: _Call) -> int:
        """The floor bounds their number, and the ceiling lets the longest be kept, alone."""
        return min(max(len(call.completion.pieces), MAX_PIECES // MAX_KEPT), MAX_PIECES)

    def popitem(self) -> tuple[str, _Call]:
        request_id, call = super().popitem()
        call.reading.cancel()
        return request_id, call


class EndpointThinker(Stage[_State]):
    max_batch = 64
    accepts_on_emit = True  # so that the endpoint's 400 or 429 is ours

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        settings = context.settings(EndpointSettings)
        self._model = settings.model
        self._endpoint = Endpoint(settings.url, settings.api_key_env, context.config.step_timeout)
        self._kept = _KeptCalls(MAX_PIECES)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_run, args=(self._loop, self._endpoint), name="omni-endpoint", daemon=True).start()
        weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop).atexit = False

    def prepare(self, task: Task[_State], inputs: Payload) -> Payload:
        task.state = _State(request_body(task, inputs, self._model, self.context.limits))
        return {}

    def open(self, task: Task[_State]) -> None:
        """The journal holds the completion's id, so a request that has had a part of one never gets another."""
        call = self._kept.pop(task.id, None)
        if not task.replay.get(0):
            if call:  # the caller has had nothing of it, and may even be another with the same id
                call.reading.cancel()
            split_reasoning = task.sampling.get("spoken") or task.sampling.get("reasoning") is not None
            call = _Call(RemoteCompletion(bool(split_reasoning)), task.wake)
            call.reading = asyncio.run_coroutine_threadsafe(_read(self._endpoint, task.state.body, call), self._loop)
        elif not call or task.replay[0] != [call.completion.id]:
            raise StageDied("the thinker was lost in mid-reply, and its endpoint cannot go on from there; ask again")
        call.wake = task.wake
        call.attempts += 1
        task.state.call = call
        task.state.body = {}
        task.journal[0] = [call.completion.id]

    def ready(self, task: Task[_State]) -> bool:
        completion = task.state.call.completion
        return completion.ended or len(completion.pieces) > task.state.sent

    def step(self, batch: Sequence[Task[_State]]) -> None:
        for task in batch:
            completion = task.state.call.completion
            ended = completion.ended  # read first, or the last piece could be missed
            pieces = completion.pieces[task.state.sent :]
            task.state.sent += len(pieces)
            for piece in pieces:
                task.emit(**piece)
            if ended and completion.error:
                task.fail(completion.error)
            elif ended:
                for warning in completion.warnings:
                    task.warn(warning)
                task.finish(reason=completion.reason, **completion.usage)  # type: ignore[arg-type]

    def drop(self, task: Task[_State]) -> None:
        call = task.state.call
        if task.resumes:
            self._kept[task.id] = call
            abandon = _cancel_unless_resumed(call, call.attempts, self.context.limits.recovery_timeout)
            asyncio.run_coroutine_threadsafe(abandon, self._loop)
        elif task.feeds and task.finished:  # it finished, and a later stage still works on it
            self._kept[task.id] = call
        else:
            call.reading.cancel()


async def _cancel_unless_resumed(call: _Call, attempts: int, timeout: float) -> None:
    """A reply is read on while a stage is down, but its request may be cancelled meanwhile and never come back."""
    await asyncio.sleep(timeout)
    if call.attempts == attempts:
        call.reading.cancel()


async def _read(endpoint: Endpoint, body: dict[str, Any], call: _Call) -> None:
    completion = call.completion
    try:
        async with contextlib.aclosing(endpoint.chunks(body, completion.warnings.append)) as chunks:
            async for chunk in chunks:
                completion.add_chunk(chunk)
                call.wake()
        completion.finish(body)
    except OmniError as error:
        completion.error = error
    except asyncio.CancelledError:
        completion.error = StageDied("the endpoint's reply was given up while a stage was down; ask again")
        raise
    except Exception as error:
        kind = type(error).__name__
        completion.error = StageError(f"the endpoint's reply is no chat completion ({kind}); check its URL")
    finally:
        completion.ended = True
        call.wake()


def _run(loop: asyncio.AbstractEventLoop, endpoint: Endpoint) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
        runner.run(endpoint.close())
