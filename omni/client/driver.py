"""Drive a pipeline by callbacks, for a host that has a queue of its own."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Protocol, TypeVar

from omni.client.stream import Stream
from omni.config import Config
from omni.errors import InvalidRequest, OmniError, quote
from omni.runtime.watch import BACKLOG
from omni.types.events import Done, Event, StepStats
from omni.types.request import RequestLike

IDLE_SECONDS = 0.005

Id = TypeVar("Id", bound=Hashable)


class _Watchable(Protocol):
    """What it uses of an omni.Pipeline."""

    config: Config

    def stream(self, request: RequestLike, /) -> Stream: ...
    def cancel(self, request_id: str) -> bool: ...
    def watch(self, callback: Callable[[StepStats], object]) -> contextlib.AbstractContextManager[None]: ...


def drive(
    pipeline: _Watchable,
    *,
    fetch: Callable[[int], Iterable[tuple[Id, RequestLike]]],
    respond: Callable[[Id, list[Event], bool, OmniError | None], object],
    end_id: Id,
    poll_stop: Callable[[], Iterable[Id]] = tuple,
    on_stats: Callable[[StepStats], object] | None = None,
    max_active: int = 32,
) -> None:
    """Serve the host's requests until it hands over `end_id` and those before it have ended.

    `fetch(n)` gives up to n new (id, request) pairs, and must not wait. `respond(id, events, final, error)` is final
    exactly once for each. All callbacks run on this thread; if one raises, the running requests are cancelled.
    """
    active: dict[Id, Stream] = {}
    steps: deque[StepStats] = deque(maxlen=BACKLOG)
    most = max(1, min(max_active, pipeline.config.limits.max_requests))
    ending = False

    def start(name: Id, request: RequestLike) -> None:
        try:
            if name in active:
                raise InvalidRequest(f"the id {quote(name)} is in use by a running request", "id")
            active[name] = pipeline.stream(request)
        except OmniError as error:
            respond(name, [], True, error)

    def report() -> None:
        while on_stats and steps:
            on_stats(steps.popleft())

    with pipeline.watch(steps.append) if on_stats else contextlib.nullcontext():
        try:
            while active or not ending:
                for name, request in fetch(most - len(active)) if len(active) < most and not ending else ():
                    if name == end_id:
                        ending = True
                    else:
                        start(name, request)
                for name in active.keys() & set(poll_stop()):
                    pipeline.cancel(active[name].request_id)
                news = {name: _take(stream) for name, stream in active.items()}
                for name, (events, final, error) in news.items():
                    if final:
                        del active[name]
                    if events or final:
                        respond(name, events, final, error)
                report()
                if not any(events or final for events, final, _ in news.values()):
                    time.sleep(IDLE_SECONDS)
        finally:
            for stream in active.values():
                stream.close()
    report()


def _take(stream: Stream) -> tuple[list[Event], bool, OmniError | None]:
    events: list[Event] = []
    try:
        while event := stream.poll():
            events.append(event)
    except OmniError as error:
        return events, True, error
    return events, bool(events) and isinstance(events[-1], Done), None
