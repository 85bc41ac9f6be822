"""Long decoding stops once nobody wants its result."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from omni.errors import Cancelled

T = TypeVar("T")
_unwanted: ContextVar[Callable[[], bool]] = ContextVar("unwanted", default=lambda: False)


@contextlib.contextmanager
def interruptible(unwanted: Callable[[], bool]) -> Iterator[None]:
    token = _unwanted.set(unwanted)
    try:
        yield
    finally:
        _unwanted.reset(token)


def while_wanted(items: Iterable[T]) -> Iterator[T]:
    """Within a stage's `prepare`, raises Cancelled in place of the next item once the request has ended."""
    unwanted = _unwanted.get()
    for item in items:
        if unwanted():
            raise Cancelled("the request has ended")
        yield item
