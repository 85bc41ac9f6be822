"""Recent texts that a later request may name: a spoken reply by its `audio.id`, or a response by its id."""

import threading
import time
from collections import OrderedDict

SECONDS = 3600
MAX_REPLIES = 4096
MAX_CHARACTERS = 1 << 24


class Transcripts:
    """The oldest go first."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, tuple[float, str]] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()

    def put(self, name: str, text: str) -> int:
        """Returns when it expires."""
        expiry = time.time() + SECONDS
        with self._lock:
            self._kept[name] = (expiry, text)
            self._characters += len(text)
            while len(self._kept) > MAX_REPLIES or self._characters > MAX_CHARACTERS:
                self._characters -= len(self._kept.popitem(last=False)[1][1])
        return int(expiry)

    def get(self, name: str) -> str | None:
        expiry, text = self._kept.get(name, (0, ""))
        return text if time.time() < expiry else None
