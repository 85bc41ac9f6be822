"""Who goes first in the stages, judged by what each listener has left to hear."""

from collections.abc import Iterable, Sequence

from omni.messages import Address, Priorities
from omni.protocol import CRITICAL, ORDINARY, URGENT, YIELDING
from omni.runtime.flight import StageFlight

LOW_SECONDS = 2.0  # of sound in hand; the stages need about that long to make a sentence among others
CRITICAL_SECONDS = 1.0
# Whole replies yield for this long at most, and then have a turn as the equals of the most urgent.
YIELD_SECONDS, TURN_SECONDS = 2.0, 0.5


def urgency(flight: StageFlight, now: float) -> int:
    if not flight.live:
        return ORDINARY
    if not flight.speaks:
        return ORDINARY if flight.first else URGENT
    in_hand = 0 if flight.playing_until is None else flight.playing_until - now
    return CRITICAL if in_hand < CRITICAL_SECONDS else URGENT if in_hand < LOW_SECONDS else ORDINARY


class Pacer:
    """While no request is urgent, or all are alike, there is nothing to tell and the stages take turns evenly."""

    def __init__(self) -> None:
        self._told: dict[Address, dict[int, int]] = {}
        self._urgent: dict[int, int] = {}  # by attempt
        self._at = 0.0
        self._held = False  # whether a whole reply has been yielding since `_at`
        self._owed = 0.0  # seconds that whole replies have yielded, less what they have had back
        self._their_turn = False

    def relieved(self, flight: StageFlight, now: float) -> bool:
        """Whether others are yielding to a request that no longer needs it."""
        return self._urgent.get(flight.attempt, ORDINARY) > (urgency(flight, now) if flight.unfinished else ORDINARY)

    def news(self, flights: Iterable[StageFlight], now: float) -> list[tuple[Address, Priorities]]:
        """A message for each replica in which a priority has changed."""
        running = [flight for flight in flights if flight.unfinished]
        tables: dict[Address, dict[int, int]] = {}
        for flight, priority in zip(running, self._rank(running, now), strict=True):
            for address in flight.unfinished:
                tables.setdefault(address, {})[flight.attempt] = priority
        told, self._told = self._told, tables
        return [
            (address, Priorities("", 0, table))
            for address, table in tables.items()
            if any(told.get(address, {}).get(attempt, ORDINARY) != priority for attempt, priority in table.items())
        ]

    def _rank(self, flights: Sequence[StageFlight], now: float) -> list[int]:
        elapsed, self._at = now - self._at, now
        self._owed = max(0, self._owed + elapsed * (1 if self._held else -YIELD_SECONDS / TURN_SECONDS))
        self._their_turn = self._owed > 0 if self._their_turn else self._owed >= YIELD_SECONDS
        self._urgent = {flight.attempt: level for flight in flights if (level := urgency(flight, now))}
        if len({self._urgent.get(flight.attempt) for flight in flights}) < 2:
            self._held = False
            return [ORDINARY] * len(flights)
        self._held = not (self._their_turn or all(flight.live for flight in flights))
        return [self._priority(flight, now) for flight in flights]

    def _priority(self, flight: StageFlight, now: float) -> int:
        if self._their_turn and not flight.live:
            return max(self._urgent.values())
        if flight.attempt in self._urgent:
            return self._urgent[flight.attempt]
        late = now - flight.started > flight.timeout / 2  # yielding must not cost it its deadline
        return ORDINARY if late or (flight.live and not flight.speaks) else YIELDING
