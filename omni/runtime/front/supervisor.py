"""Which replicas of the stages live, and the replacing of those that do not."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from omni.errors import ConfigError
from omni.runtime.messages import Address

STEADY_SECONDS = 60  # a replica that has lived this long has its whole budget of restarts again
MAX_BACKOFF_SECONDS = 30
MAX_CULPRITS = 20  # in a row, with no request finished: then it is the stage that is broken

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
    proved: bool = False  # it has finished a request since it last died


class Supervisor:
    def __init__(
        self, addresses: Sequence[Address], budget: int, restart: Callable[[Address], None], changed: Callable[[], None]
    ) -> None:
        """`restart` returns once the new replica is warm, or raises."""
        self.health = {address: Health() for address in addresses}
        self._budget = budget
        self._restart = restart
        self._changed = changed
        self._culprits: Counter[str] = Counter()  # by stage
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def started(self) -> None:
        for health in self.health.values():
            if not health.deaths:
                health.state = "ready"
                health.error = None
                health.ready_at = time.monotonic()

    def mark(self, addresses: Sequence[Address], **fields: object) -> None:
        with self._lock:
            for address in addresses:
                vars(self.health[address]).update(fields)

    def ready(self, stage: str) -> list[Address]:
        return [at for at, health in self.health.items() if at.stage == stage and health.state == "ready"]

    def reviving(self, stage: str) -> bool:
        return any(h.state != "ready" and not h.given_up for at, h in self.health.items() if at.stage == stage)

    def error(self, stage: str) -> str | None:
        return next((health.error for at, health in self.health.items() if at.stage == stage and health.error), None)

    def lost(self, stage: str) -> bool:
        return all(health.given_up for at, health in self.health.items() if at.stage == stage)

    def finished(self, address: Address) -> None:
        with self._lock:
            self.health[address].proved = True
            self._culprits[address.stage] = 0

    def replace(self, address: Address, reason: str, *, busy: bool, failed: bool) -> None:
        """`busy` if it had requests, one of which may be the cause; `failed` if one of them has been ended for it.

        Such deaths cost no restarts, since the search for a culprit bounds them.
        """
        health = self.health[address]
        with self._lock:
            self._culprits[address.stage] += failed
            if self._culprits[address.stage] >= MAX_CULPRITS:
                health.attempts = self._budget
            elif busy or health.proved or time.monotonic() - health.ready_at > STEADY_SECONDS:
                health.attempts = 0
            health.proved = False
            health.state = "dead"
            health.error = reason
            health.given_up = health.attempts >= self._budget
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
            health.state = "starting"
            health.ready_at = float("inf")
            try:
                self._restart(address)
            except Exception as error:
                health.state = "dead"
                health.error = str(error)
                if not self._closed.is_set():
                    log.warning("stage %s (replica %d) could not be replaced: %s", *address, error)
                continue
            with self._lock:
                health.restarts += 1
                if health.deaths == deaths:  # else the new one has died already, and another thread has taken over
                    health.state = "ready"
                    health.ready_at = time.monotonic()
            break
        else:
            health.given_up = True
        self._changed()

    @contextlib.contextmanager
    def reloading(self, stage: str) -> Iterator[list[Address]]:
        """The stage's replicas count as starting within the block, and as lost if it raises."""
        addresses = [address for address in self.health if address.stage == stage]

        if self.reviving(stage):
            raise ConfigError(f"stage {stage} is restarting; try again when it is ready")
        self.mark(addresses, state="starting", given_up=False)
        try:
            yield addresses
        except BaseException as error:
            self.mark(addresses, state="dead", given_up=True, error=str(error))
            raise
        self.mark(addresses, state="ready")

    def close(self) -> None:
        self._closed.set()
