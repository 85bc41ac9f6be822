"""Sending in the order that a lock decided, without holding that lock."""

import threading
from collections import deque
from collections.abc import Callable, Iterable

from omni.runtime.messages import Address, Message


class OutboxLock:
    """A reentrant lock. What is posted under it is sent, in order, once its outermost block has ended.

    One thread sends at a time. Another that posts meanwhile leaves its messages to that one, and does not wait.
    """

    def __init__(self, send: Callable[[Address, Message], None]) -> None:
        self._send = send
        self._lock = threading.RLock()
        self._depth = 0
        self._outbox: deque[tuple[Address, Message]] = deque()
        self._sending = threading.Lock()

    def post(self, messages: Iterable[tuple[Address, Message]]) -> None:
        self._outbox.extend(messages)

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        outermost = not self._depth
        self._lock.release()
        # The outbox is looked at after each release, for what was posted by a thread that found `_sending` taken.
        while outermost and self._outbox and self._sending.acquire(blocking=False):
            try:
                if self._outbox:
                    self._send(*self._outbox.popleft())
            finally:
                self._sending.release()
