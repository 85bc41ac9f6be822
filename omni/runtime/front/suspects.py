"""Finding the request that kills a stage, by bisection.

A replay does the same work in the same order, so a culprit kills again after about as long as it did last time.
A suspect that lives well past that time is cleared. New requests run beside the suspects, except in the last test.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from omni.runtime.front.active import WAITING, RoutedRequest

SUSPECT_AT = 2
CULPRIT_AT = 3  # deaths of one stage
MARGIN = 1.5
MARGIN_SECONDS = 0.5  # since a replay may be slower


@dataclass
class _History:
    """Of a request that has been in a stage when it died."""

    deaths: Counter[str] = field(default_factory=Counter)  # by stage, since the request was last cleared
    last_stage: str = ""
    last_seconds: float = 0  # how long the attempt had run when that stage died
    times_cleared: int = 0  # since a culprit was last found


class Suspects:
    """Groups of requests, of which only the first may run. One queue serves all stages, so none waits on another."""

    def __init__(self) -> None:
        self.resumes: Counter[RoutedRequest] = Counter()  # since a culprit was last found
        self._groups: list[list[RoutedRequest]] = []
        self._histories: defaultdict[RoutedRequest, _History] = defaultdict(_History)

    @property
    def under_test(self) -> list[RoutedRequest]:
        return self._groups[0] if self._groups else []

    def must_wait(self, active: RoutedRequest) -> bool:
        return active in self._histories and any(active in group for group in self._groups[1:])

    def isolated_in(self, stage: str) -> RoutedRequest | None:
        """The last suspect, if it must have a replica of this stage to itself to show whether it is the cause."""
        if len(self.under_test) != 1:
            return None
        (suspect,) = self.under_test
        history = self._histories[suspect]
        return suspect if history.last_stage == stage and history.deaths[stage] >= CULPRIT_AT else None

    def died(self, stage: str, inside: Sequence[RoutedRequest]) -> RoutedRequest | None:
        """Returns the culprit, if this death shows it."""
        for active in inside:
            history = self._histories[active]
            history.deaths[stage] += 1
            history.last_stage = stage
            history.last_seconds = time.monotonic() - active.attempt_started
        deaths = {active: self._histories[active].deaths[stage] for active in inside}
        if len(inside) == 1 and deaths[inside[0]] >= CULPRIT_AT:
            self._explain_by(inside[0])
            return inside[0]
        tested = [active for active in inside if active in self.under_test]
        new = [active for active in inside if deaths[active] >= SUSPECT_AT and active not in tested]
        if tested:
            self._groups[:1] = _halves(tested)
        if new:
            self._groups += [new] if self._groups else _halves(new)
        return None

    def _explain_by(self, culprit: RoutedRequest) -> None:
        """The other suspects run together again, with only their last death held against them."""
        others = [active for group in self._groups for active in group if active is not culprit]
        self._groups = [others]
        self.resumes.clear()
        for active in others:
            history = self._histories[active]
            history.deaths = Counter([history.last_stage])
        for history in self._histories.values():
            history.times_cleared = 0

    def review(self, running: Collection[RoutedRequest]) -> None:
        """Forget the requests that have ended, and clear the suspects that have passed their test."""
        for active in {*self._histories, *self.resumes}.difference(running):
            self._histories.pop(active, None)
            del self.resumes[active]
        while self._groups:
            self._groups[0] = [active for active in self._groups[0] if active in running and not self._clear(active)]
            if self._groups[0]:
                return
            del self._groups[0]

    def _clear(self, active: RoutedRequest) -> bool:
        """Clear it if it has left the stage, or has lasted long enough there. Returns whether it has."""
        if active.attempt == WAITING:
            return False
        history = self._histories[active]
        inside = any(address.stage == history.last_stage for address in active.unfinished)
        margin = MARGIN_SECONDS * 4 ** min(history.times_cleared, 3)  # it may have been cleared too soon before
        if inside and time.monotonic() - active.attempt_started <= MARGIN * history.last_seconds + margin:
            return False
        history.deaths.clear()
        history.times_cleared += 1
        return True


def _halves(group: list[RoutedRequest]) -> list[list[RoutedRequest]]:
    middle = (len(group) + 1) // 2
    return [half for half in (group[:middle], group[middle:]) if half]
