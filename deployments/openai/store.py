"""Recent texts that a later request may name: a spoken reply by its `audio.id`, or a response by its id."""

import threading
import time

from cachetools import TTLCache

from omni.types.caller import current_caller

SECONDS = 3600
MAX_REPLIES = 4096
MAX_CHARACTERS = 1 << 24


class TextStore:
    """A caller finds only its own."""

    def __init__(self) -> None:
        self._cache: TTLCache[tuple[str | None, str], str] = TTLCache(MAX_CHARACTERS, SECONDS, getsizeof=len)
        self._lock = threading.Lock()
        self._sweeper = threading.Thread(target=self._sweep, daemon=True)

    def put(self, name: str, text: str) -> int:
        """Returns when it expires."""
        with self._lock:
            if len(self._cache) >= MAX_REPLIES:
                self._cache.popitem()
            if len(text) <= MAX_CHARACTERS:
                self._cache[current_caller.get().name, name] = text
            if not self._sweeper.is_alive():
                self._sweeper.start()
        return int(time.time() + SECONDS)

    def get(self, name: str) -> str | None:
        with self._lock:
            return self._cache.get((current_caller.get().name, name))

    def _sweep(self) -> None:
        """The cache lets go of old texts only when it is used, and an idle server must forget too."""
        while True:
            time.sleep(min(1, SECONDS))
            with self._lock:
                self._cache.expire()
