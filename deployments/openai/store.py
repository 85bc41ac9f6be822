"""Recent texts that a later request may name: a spoken reply by its `audio.id`, or a response by its id."""

import threading
import time
from collections import OrderedDict

SECONDS = 3600
MAX_REPLIES = 4096
MAX_CHARACTERS = 1 << 24


class TextStore:
    """The oldest go first."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, tuple[float, str]] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None  # for the oldest, so that an idle server forgets too

    def put(self, name: str, text: str) -> int:
        """Returns when it expires."""
        expiry = time.time() + SECONDS
        with self._lock:
            self._kept[name] = (expiry, text)
            self._characters += len(text)
            self._trim()
        return int(expiry)

    def get(self, name: str) -> str | None:
        expiry, text = self._kept.get(name, (0, ""))
        return text if time.time() < expiry else None

    def _trim(self) -> None:
        while self._kept:
            left = next(iter(self._kept.values()))[0] - time.time()
            if left > 0 and len(self._kept) <= MAX_REPLIES and self._characters <= MAX_CHARACTERS:
                break
            self._characters -= len(self._kept.popitem(last=False)[1][1])
        if self._kept and not self._timer:
            self._timer = threading.Timer(left, self._expire)
            self._timer.daemon = True
            self._timer.start()

    def _expire(self) -> None:
        with self._lock:
            self._timer = None
            self._trim()
