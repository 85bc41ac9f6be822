"""The actors of a replica's ranks after the first. Steps reach them through torch.distributed, not through Ray."""

import os
import threading
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError

from omni.errors import ConfigError, DoesNotFit
from omni.runtime.ray import cluster
from omni.runtime.ray.actor import SILENT_SECONDS, LoadArgs
from omni.runtime.worker.faults import describe


@ray.remote(concurrency_groups={"poll": 1}, enable_task_events=False)  # type: ignore[call-overload]
class RankActor:
    def __init__(self, name: str, rank: int) -> None:
        self._name = name
        self._rank = rank

    def __repr__(self) -> str:
        return f"{cluster.STAGE_PREFIX}{self._name}, rank {self._rank}"

    def follow(self, start: LoadArgs) -> ConfigError | None:
        """Returns only with what went wrong."""
        try:
            _, context = start.enter(self._name, self._rank)
            from omni.engine.model.follower import follow

            follow(context, self._rank)
        except Exception as error:
            if isinstance(error, DoesNotFit):
                return error
            return ConfigError(f"rank {self._rank} of stage {self._name} failed: {describe(error)}")
        return None

    @ray.method(concurrency_group="poll")
    def pid(self) -> int:
        """Also the heartbeat."""
        return os.getpid()


class Follower:
    """Watches one, and calls `on_loss` once it has failed, died or fallen silent."""

    def __init__(
        self, name: str, rank: int, options: dict[str, Any], start: LoadArgs, on_loss: Callable[[], object]
    ) -> None:
        self.actor = RankActor.options(num_cpus=0, **options).remote(name, rank)  # type: ignore[attr-defined]
        self.loss: Exception | None = None
        self.dismissed = False
        self.loaded = False  # until then it may be silent, within limits.start_timeout
        self._rank, self._on_loss, self._ended = rank, on_loss, self.actor.follow.remote(start)
        self.thread = threading.Thread(target=self._watch, name="omni-watch-rank", daemon=True)
        self.thread.start()

    def _watch(self) -> None:
        beat = self.actor.pid.remote()
        silent = 0
        try:
            while not (self.dismissed or self.loss):
                if ray.wait([self._ended], timeout=1)[0]:
                    self.loss = ray.get(self._ended)
                elif not self.dismissed and ray.wait([beat], timeout=0)[0]:
                    beat = self.actor.pid.remote()
                    silent = 0
                elif self.loaded and (silent := silent + 1) >= SILENT_SECONDS:
                    self.loss = ConfigError(f"rank {self._rank} sent no heartbeat for {SILENT_SECONDS} s")
        except RayError as error:
            self.loss = ConfigError(f"the process of rank {self._rank} ended ({type(error).__name__})")
        if not self.dismissed:
            self._on_loss()
