"""Long decoding stops once nobody wants its result."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from omni.errors import Cancelled

T = TypeVar("T")
_is_cancelled: ContextVar[Callable[[], bool]] = ContextVar("is_cancelled", default=lambda: False)


@contextlib.contextmanager
def interruptible(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    token = _is_cancelled.set(is_cancelled)
    try:
        yield
    finally:
        _is_cancelled.reset(token)


def while_wanted(items: Iterable[T]) -> Iterator[T]:
    """Within a stage's `prepare`, raises Cancelled in place of the next item once the request has ended."""
    is_cancelled = _is_cancelled.get()
    for item in items:
        if is_cancelled():
            raise Cancelled("the request has ended")
        yield item
