"""Watching the actors of a replica's ranks after the first."""

import threading
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError

from omni.errors import ConfigError
from omni.runtime.ray.actor import SILENT_SECONDS, LoadArgs


class Follower:
    """Runs one rank in `actor`, and calls `on_loss` once it has failed, died or fallen silent."""

    def __init__(self, actor: Any, args: LoadArgs, on_loss: Callable[[], object]) -> None:
        self.actor = actor
        self.loss: Exception | None = None
        self.stopped = False
        self.loaded = False  # until then it may be silent, within limits.start_timeout
        self._rank = args.rank
        self._on_loss = on_loss
        self._ended = actor.follow.remote(args)
        self.thread = threading.Thread(target=self._watch, name="omni-watch-rank", daemon=True)
        self.thread.start()

    def _watch(self) -> None:
        heartbeat = self.actor.pid.remote()
        silent = 0
        try:
            while not (self.stopped or self.loss):
                if ray.wait([self._ended], timeout=1)[0]:
                    self.loss = ray.get(self._ended)
                elif not self.stopped and ray.wait([heartbeat], timeout=0)[0]:
                    heartbeat = self.actor.pid.remote()
                    silent = 0
                elif self.loaded:
                    silent += 1
                if silent >= SILENT_SECONDS:
                    self.loss = ConfigError(f"rank {self._rank} sent no heartbeat for {SILENT_SECONDS} s")
        except RayError as error:
            self.loss = ConfigError(f"the process of rank {self._rank} ended ({type(error).__name__})")
        if not self.stopped:
            self._on_loss()
