"""What one reply has used, for the log and the metrics. It holds no content."""

import time
from dataclasses import replace
from typing import Any

from omni.types.caller import current_caller
from omni.types.events import AudioDelta, Done, Event, TextDelta
from omni.types.values import Usage


class Meter:
    """It counts events as they are delivered, so a replay counts once, and a reply that is cut off counts too."""

    def __init__(self) -> None:
        self.caller = current_caller.get()
        self.usage = Usage()
        self.heard_seconds = 0.0
        self.calls: list[Meter] = []  # a controller's, which hear the sound in its place
        self._spoken_seconds = 0.0
        self._first_audio: float | None = None
        self._started = time.monotonic()

    def add(self, event: Event, so_far: Usage) -> None:
        """`so_far` is the stream's usage, which has the prompt's tokens before the end."""
        if isinstance(event, Done):
            self.usage = event.usage
        elif isinstance(event, TextDelta):
            self.usage = replace(so_far, completion_tokens=self.usage.completion_tokens + len(event.tokens))
        elif isinstance(event, AudioDelta):
            self._spoken_seconds += len(event.samples) / event.sample_rate
            self._first_audio = self._first_audio or time.monotonic() - self._started

    def _heard(self) -> float:
        return max([self.heard_seconds, *(call._heard() for call in self.calls)])

    def record(self, outcome: str) -> dict[str, Any]:
        return {
            "caller": self.caller.name,
            "route": self.caller.route,
            "prompt_tokens": self.usage.prompt_tokens,
            "cached_tokens": self.usage.cached_tokens,
            "completion_tokens": self.usage.completion_tokens,
            "heard_seconds": round(self._heard(), 3),
            "spoken_seconds": round(self._spoken_seconds, 3),
            "first_audio_seconds": self._first_audio and round(self._first_audio, 3),
            "seconds": round(time.monotonic() - self._started, 3),
            "outcome": outcome,
        }
