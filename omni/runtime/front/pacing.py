"""Who goes first in the stages, judged by what each reply's player has left to play."""

from collections.abc import Iterable, Sequence

from omni.graph.protocol import CRITICAL, ORDINARY, URGENT, YIELDING
from omni.runtime.front.active import RoutedRequest
from omni.runtime.messages import Address, Priorities, Priority

LOW_SECONDS = 2.0  # of sound in hand; the stages need about that long to make a sentence among others
CRITICAL_SECONDS = 1.0
STALLED_SECONDS = 3.0  # an urgent request with no news for this long waits for something other than cores
# Requests that no player's clock makes urgent wait this long at most, and then have a turn. In each, only a few are
# the equals of the most urgent, or a crowd of them would make the players stutter.
WAIT_SECONDS = 2.0
TURN_SECONDS = 0.5
LIFTED = 2
RANKED_PER_EVENT = 32  # on average; with no more requests than this, each event has them all ranked anew


def urgency(active: RoutedRequest, now: float) -> int:
    if not active.live:
        return ORDINARY
    if not active.speaks:
        return ORDINARY if active.first else URGENT
    in_hand = active.player.in_hand(now)
    if in_hand < CRITICAL_SECONDS:
        return CRITICAL
    return URGENT if in_hand < LOW_SECONDS or active.catching_up else ORDINARY


class Pacer:
    """While no request is urgent, or all are alike, there is nothing to tell and the stages take turns evenly."""

    def __init__(self) -> None:
        self._told: dict[Address, dict[int, int]] = {}
        self._urgent: dict[int, int] = {}  # by attempt
        self._at = 0.0
        self._held = False  # whether one without a player has been waiting since `_at`
        self._owed = 0.0  # seconds that those have waited, less what they have had back
        self._their_turn = False
        self._turns = 0
        self._alike = ORDINARY  # the urgency of all, if they had the same and so were told nothing
        self._pressing = False  # whether there was an urgent request to yield to
        self._credit = 0  # how many requests the events so far have paid the ranking of

    def affords(self, count: int) -> bool:
        """Count an event, and say whether it may have `count` requests ranked. If not, the sweep will do it."""
        self._credit += RANKED_PER_EVENT
        if self._credit < count:
            return False
        self._credit = 0
        return True

    def refill(self, count: int) -> None:
        """So that only an event in a burst goes without a ranking."""
        self._credit = count

    def welcome(self, active: RoutedRequest, now: float) -> list[tuple[Address, Priority]]:
        """Place a newcomer among the others as they were last ranked."""
        level = urgency(active, now)
        if level:
            priority = level if level > self._alike else ORDINARY
        else:
            priority = YIELDING if self._pressing and self._yields(active, now) else ORDINARY
        if priority == ORDINARY:
            return []
        for address in active.unfinished:
            self._told.setdefault(address, {})[active.attempt] = priority
        return [(address, Priority(active.id, active.attempt, priority)) for address in active.unfinished]

    def relieved(self, active: RoutedRequest, now: float) -> bool:
        """Whether others are yielding to a request that no longer needs it."""
        return self._urgent.get(active.attempt, ORDINARY) > (urgency(active, now) if active.unfinished else ORDINARY)

    def news(self, requests: Iterable[RoutedRequest], now: float) -> list[tuple[Address, Priorities]]:
        """A message for each replica in which a priority has changed."""
        running = [active for active in requests if active.unfinished]
        tables: dict[Address, dict[int, int]] = {}
        for active, priority in zip(running, self._rank(running, now), strict=True):
            for address in active.unfinished:
                tables.setdefault(address, {})[active.attempt] = priority
        told = self._told
        self._told = tables
        return [
            (address, Priorities("", 0, dict(table)))  # a copy, since `welcome` may add to it before it is sent
            for address, table in tables.items()
            if any(told.get(address, {}).get(attempt, ORDINARY) != priority for attempt, priority in table.items())
        ]

    def _rank(self, requests: Sequence[RoutedRequest], now: float) -> list[int]:
        self._keep_turns(now)
        self._urgent = {active.attempt: level for active in requests if (level := urgency(active, now))}
        levels = [self._urgent.get(active.attempt, ORDINARY) for active in requests]
        urgent = (active for active in requests if active.attempt in self._urgent)
        self._pressing = any(now - active.heard_at <= STALLED_SECONDS for active in urgent)
        self._alike = ORDINARY
        if len(set(levels)) < 2:
            self._alike = max(levels, default=ORDINARY)
            return [ORDINARY] * len(requests)
        top = max(levels)
        levels = [top if active.on_trial else level for active, level in zip(requests, levels, strict=True)]
        unheard = [at for at, active in enumerate(requests) if levels[at] < top and not (active.live and active.speaks)]
        self._held = bool(unheard) and not self._their_turn
        for n in range(LIFTED if self._their_turn and unheard else 0):
            levels[unheard[(LIFTED * self._turns + n) % len(unheard)]] = top
        for at in unheard if len(unheard) <= LIFTED else ():  # so that a short one stays quick beside a long prompt
            if now - requests[at].started < TURN_SECONDS:
                levels[at] = top
        if not self._pressing:
            return levels
        return [
            level or (YIELDING if self._yields(active, now) else ORDINARY)
            for active, level in zip(requests, levels, strict=True)
        ]

    def _keep_turns(self, now: float) -> None:
        self._owed = max(0, self._owed + (now - self._at) * (1 if self._held else -WAIT_SECONDS / TURN_SECONDS))
        theirs = self._owed > 0 if self._their_turn else self._owed >= WAIT_SECONDS
        self._turns += theirs and not self._their_turn
        self._at = now
        self._held = False
        self._their_turn = theirs

    def _yields(self, active: RoutedRequest, now: float) -> bool:
        if now - active.started > active.timeout / 2:  # it must not cost a request its deadline
            return False
        return active.speaks if active.live else not self._their_turn
