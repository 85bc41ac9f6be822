"""Finding the request that kills a stage, by halving.

A replay does the same work in the same order, so a culprit kills again after about as long as it did last time.
A suspect that lives well past that time is cleared. New requests run beside the suspects, except for the last trial.
"""

import time
from collections import Counter, deque
from collections.abc import Collection, Sequence

from omni.runtime.front.active import RoutedRequest

SUSPECT_AT = 2
CULPRIT_AT = 3  # deaths of one stage
MARGIN = 1.5
MARGIN_SECONDS = 0.5  # since a replay may be slower


class Suspects:
    """Groups of requests, of which only the first may run. One line serves all stages, so no two wait on each other."""

    def __init__(self) -> None:
        self._groups: deque[list[RoutedRequest]] = deque()

    def must_wait(self, active: RoutedRequest) -> bool:
        return bool(active.deaths) and any(active in group for group in list(self._groups)[1:])

    def alone_in(self, active: RoutedRequest) -> str | None:
        """The stage in which it must be the only request, to show whether it is the cause."""
        last = active.deaths[active.died_in] >= CULPRIT_AT and self._groups and self._groups[0] == [active]
        return active.died_in if last else None

    def died(self, stage: str, inside: Sequence[RoutedRequest]) -> RoutedRequest | None:
        """Returns the culprit, if this death shows it."""
        for active in inside:
            active.deaths[stage] += 1
            active.died_in, active.lasted = stage, time.monotonic() - active.attempt_started
        if len(inside) == 1 and inside[0].deaths[stage] >= CULPRIT_AT:
            rest = [active for group in self._groups for active in group if active is not inside[0]]
            for active in rest:
                active.deaths = Counter([active.died_in])  # the others are explained
            self._groups = deque([rest] if rest else [])
            return inside[0]
        tried = [active for active in inside if self._groups and active in self._groups[0]]
        new = [active for active in inside if active.deaths[stage] >= SUSPECT_AT and active not in tried]
        if tried:
            self._groups.popleft()
            self._groups.extendleft(reversed(_halves(tried)))
        if new:
            self._groups += [new] if self._groups else _halves(new)
        return None

    def review(self, running: Collection[RoutedRequest]) -> None:
        """Clear those on trial that have ended, have left the stage, or have lasted long enough."""
        while self._groups:
            for active in self._groups[0]:
                active.on_trial = active in running and not _has_passed(active)
                if not active.on_trial:
                    active.deaths.clear()
                    active.cleared += 1
            self._groups[0] = [active for active in self._groups[0] if active.deaths]
            if self._groups[0]:
                return
            self._groups.popleft()


def _has_passed(active: RoutedRequest) -> bool:
    if active.attempt < 0:
        return False
    inside = any(address.stage == active.died_in for address in active.unfinished)
    trial = MARGIN * active.lasted + MARGIN_SECONDS * 4 ** min(active.cleared, 3)  # it may have been cleared too soon
    return not inside or time.monotonic() - active.attempt_started > trial


def _halves(group: list[RoutedRequest]) -> list[list[RoutedRequest]]:
    middle = (len(group) + 1) // 2
    return [half for half in (group[:middle], group[middle:]) if half]
