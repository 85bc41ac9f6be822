"""Which replicas of the stages live, and the replacing of those that do not."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from omni.messages import Address

STEADY_SECONDS = 60  # a replica that has lived this long has its whole budget of restarts again
MAX_BACKOFF_SECONDS = 30

log = logging.getLogger(__name__)


@dataclass
class Health:
    state: str = "starting"  # or ready, or dead
    error: str | None = None  # why it last died or could not start
    restarts: int = 0
    given_up: bool = False
    attempts: int = 0  # restarts in a row
    ready_at: float = 0
    deaths: int = 0


class Supervisor:
    def __init__(
        self, addresses: Sequence[Address], budget: int, restart: Callable[[Address], None], changed: Callable[[], None]
    ) -> None:
        """`restart` returns once the new replica is warm, or raises."""
        self.health = {address: Health() for address in addresses}
        self._budget = budget
        self._restart = restart
        self._changed = changed
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def started(self) -> None:
        for health in self.health.values():
            if not health.deaths:
                health.state, health.ready_at = "ready", time.monotonic()

    def ready(self, stage: str) -> list[Address]:
        return [at for at, health in self.health.items() if at.stage == stage and health.state == "ready"]

    def error(self, stage: str) -> str | None:
        return next((health.error for at, health in self.health.items() if at.stage == stage and health.error), None)

    def lost(self, stage: str) -> bool:
        return all(health.given_up for at, health in self.health.items() if at.stage == stage)

    def replace(self, address: Address, reason: str, blameless: bool) -> None:
        """`blameless` if the stage has shown that it works, which gives it its whole budget again."""
        health = self.health[address]
        with self._lock:
            if blameless or time.monotonic() - health.ready_at > STEADY_SECONDS:
                health.attempts = 0
            health.state, health.error, health.given_up = "dead", reason, health.attempts >= self._budget
            health.deaths += 1
        log.warning("stage %s (replica %d) died: %s", *address, reason)
        threading.Thread(
            target=self._revive, args=(address, health, health.deaths), name="omni-restart", daemon=True
        ).start()

    def _revive(self, address: Address, health: Health, deaths: int) -> None:
        while health.attempts < self._budget:
            if self._closed.wait(min(2**health.attempts / 4, MAX_BACKOFF_SECONDS) if health.attempts else 0):
                return
            health.attempts += 1
            health.state, health.ready_at = "starting", float("inf")
            try:
                self._restart(address)
            except Exception as error:
                health.state, health.error = "dead", str(error)
                if not self._closed.is_set():
                    log.warning("stage %s (replica %d) could not be replaced: %s", *address, error)
                continue
            with self._lock:
                health.restarts += 1
                if health.deaths == deaths:  # else the new one has died already, and another thread has taken over
                    health.state, health.ready_at = "ready", time.monotonic()
            break
        else:
            health.given_up = True
        self._changed()

    def close(self) -> None:
        self._closed.set()
