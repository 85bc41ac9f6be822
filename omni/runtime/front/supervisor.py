"""Which replicas of the stages live, and the replacing of those that do not."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from omni.runtime.messages import Address

STEADY_SECONDS = 60  # a replica that has lived this long has its whole budget of restarts again
MAX_BACKOFF_SECONDS = 30
MAX_CULPRITS = 20  # in a row, with no request finished: then it is the stage that is broken

log = logging.getLogger(__name__)


@dataclass
class ReplicaStatus:
    state: str = "starting"  # or ready, or dead
    error: str | None = None  # why it last died or could not start
    restarts: int = 0
    given_up: bool = False
    attempts: int = 0  # restarts in a row
    ready_at: float = 0
    deaths: int = 0
    has_served: bool = False  # it has finished a request since it last died


class Supervisor:
    def __init__(
        self, addresses: Sequence[Address], limit: int, restart: Callable[[Address], None], changed: Callable[[], None]
    ) -> None:
        """`limit` is of restarts in a row. `restart` returns once the new replica is warm, or raises."""
        self.replicas = {address: ReplicaStatus() for address in addresses}
        self._max_restarts = limit
        self._restart = restart
        self._changed = changed
        self._culprits: Counter[str] = Counter()  # by stage
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def started(self) -> None:
        for status in self.replicas.values():
            if not status.deaths:
                status.state = "ready"
                status.error = None
                status.ready_at = time.monotonic()

    def mark(self, addresses: Sequence[Address], **fields: object) -> None:
        with self._lock:
            for address in addresses:
                vars(self.replicas[address]).update(fields)

    def _of(self, stage: str) -> dict[Address, ReplicaStatus]:
        return {address: status for address, status in self.replicas.items() if address.stage == stage}

    def ready(self, stage: str) -> list[Address]:
        return [address for address, status in self._of(stage).items() if status.state == "ready"]

    def restarting(self, stage: str) -> bool:
        return any(status.state != "ready" and not status.given_up for status in self._of(stage).values())

    def error(self, stage: str) -> str | None:
        return next((status.error for status in self._of(stage).values() if status.error), None)

    def lost(self, stage: str) -> bool:
        return all(status.given_up for status in self._of(stage).values())

    def finished(self, address: Address) -> None:
        with self._lock:
            self.replicas[address].has_served = True
            self._culprits[address.stage] = 0

    def replace(self, address: Address, reason: str, *, busy: bool, failed: bool) -> None:
        """`busy` if it had requests, one of which may be the cause; `failed` if one of them has been ended for it.

        Such deaths cost no restarts, since the search for a culprit bounds them.
        """
        status = self.replicas[address]
        with self._lock:
            if failed:
                self._culprits[address.stage] += 1
            if self._culprits[address.stage] >= MAX_CULPRITS:
                status.attempts = self._max_restarts
            elif busy or status.has_served or time.monotonic() - status.ready_at > STEADY_SECONDS:
                status.attempts = 0
            status.has_served = False
            status.state = "dead"
            status.error = reason
            status.given_up = status.attempts >= self._max_restarts
            status.deaths += 1
        log.warning("stage %s (replica %d) died: %s", *address, reason)
        threading.Thread(target=self._recover, args=(address, status.deaths), name="omni-restart", daemon=True).start()

    def _recover(self, address: Address, deaths: int) -> None:
        status = self.replicas[address]
        while status.attempts < self._max_restarts:
            backoff = min(2**status.attempts / 4, MAX_BACKOFF_SECONDS) if status.attempts else 0
            if self._closed.wait(backoff):
                return
            status.attempts += 1
            status.state = "starting"
            status.ready_at = float("inf")
            try:
                self._restart(address)
            except Exception as error:
                status.state = "dead"
                status.error = str(error)
                if not self._closed.is_set():
                    log.warning("stage %s (replica %d) could not be replaced: %s", *address, error)
                continue
            with self._lock:
                status.restarts += 1
                if status.deaths == deaths:  # else the new one has died already, and another thread has taken over
                    status.state = "ready"
                    status.ready_at = time.monotonic()
            break
        else:
            status.given_up = True
        self._changed()

    def close(self) -> None:
        self._closed.set()
