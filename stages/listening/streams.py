"""How many streams of open audio a listener keeps up with."""

from collections import deque

import numpy as np

from omni import Overloaded, Task

_LIVE_SHARE = 0.8  # of its time that open audio may take, if all of it is speech
_REMEMBERED_PASSES = 40


class OpenStreams:
    def __init__(self, interval: float, first_pass_seconds: float) -> None:
        """Each stream takes a pass every `interval` seconds."""
        self.pass_seconds = deque([first_pass_seconds] * 4, _REMEMBERED_PASSES)  # of the last passes over speech
        self._interval = interval
        self._count = 0

    @property
    def _most(self) -> int:
        return max(1, int(_LIVE_SHARE * self._interval / np.mean(self.pass_seconds)))

    def admit(self, task: Task) -> None:
        if task.open and not task.restored and self._count >= self._most:
            problem = f"the listener keeps up with {self._count} streams of open audio, and has that many"
            raise Overloaded(f"{problem}; try again later, or add listener.replicas")
        self._count += bool(task.open)

    def release(self, task: Task) -> None:
        self._count -= bool(task.open)

    def stats(self) -> dict[str, int]:
        return {"streams": self._count, "max_streams": self._most}
