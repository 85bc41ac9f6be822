"""Who goes first in the stages, judged by what each reply's player has left to play."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from omni.graph.protocol import CRITICAL, ORDINARY, URGENT, YIELDING
from omni.runtime.front.active import RoutedRequest
from omni.runtime.messages import Address, Priorities

LOW_SECONDS = 2.0  # of buffered audio; the stages need about that long to make a sentence among others
CRITICAL_SECONDS = 1.0
STALLED_SECONDS = 3.0  # an urgent request with no output for this long waits for something other than cores
# Background requests, which have no player to make them urgent, wait this long at most and then have a turn.
# In a turn only a few are boosted to the top priority, or a crowd of them would make the players stutter.
WAIT_SECONDS = 2.0
TURN_SECONDS = 0.5
BOOSTED = 2
RANKED_PER_EVENT = 32  # on average; with no more requests than this, each event has them all ranked anew

Updates = list[tuple[Address, Priorities]]


def urgency(active: RoutedRequest, now: float) -> int:
    if not active.live:
        return ORDINARY
    if not active.speaks:
        return ORDINARY if active.events.first_seconds or active.job.open else URGENT
    buffered = active.events.player.in_hand(now)
    if buffered < CRITICAL_SECONDS:
        return CRITICAL
    catching_up = active.events.delivered.left_to_replay("audio") > 0
    return URGENT if buffered < LOW_SECONDS or catching_up else ORDINARY


class Pacer:
    """While no request is urgent, or all are alike, there is nothing to send and the stages take turns evenly."""

    def __init__(self) -> None:
        self._sent: dict[int, int] = {}  # the priorities that the stages have, by attempt
        self._credit = 0  # how many requests the events so far have paid the ranking of
        # As of the last ranking:
        self._ranked_at = 0.0
        self._urgency: dict[int, int] = {}  # by attempt
        self._common_urgency = ORDINARY  # if all had the same, and so got no priority
        self._any_urgent = False  # whether there was a request to yield to
        self._background_waits = False
        self._background_turn = False
        self._background_owed = 0.0  # seconds that they have waited, less what their turns have paid back
        self._turns = 0

    def may_rank(self, count: int) -> bool:
        """Count an event, and say whether it may have `count` requests ranked. If not, the sweep will do it."""
        self._credit += RANKED_PER_EVENT
        if self._credit < count:
            return False
        self._credit = 0
        return True

    def refill(self, count: int) -> None:
        """So that only an event in a burst goes without a ranking."""
        self._credit = count

    def insert(self, active: RoutedRequest, now: float) -> Updates:
        """Place a new request among the others as they were last ranked."""
        priority = urgency(active, now)
        if priority == ORDINARY and self._yields(active, now):
            priority = YIELDING
        elif priority <= self._common_urgency:
            priority = ORDINARY
        return self._update({active: priority})

    def is_less_urgent(self, active: RoutedRequest, now: float) -> bool:
        """Whether others are yielding to a request that no longer needs it."""
        current = urgency(active, now) if active.unfinished else ORDINARY
        return current < self._urgency.get(active.attempt, ORDINARY)

    def rank(self, requests: Iterable[RoutedRequest], now: float, suspects: Collection[RoutedRequest] = ()) -> Updates:
        running = [active for active in requests if active.unfinished]
        self._sent = {active.attempt: self._sent.get(active.attempt, ORDINARY) for active in running}
        return self._update(self._priorities(running, now, suspects))

    def _update(self, priorities: dict[RoutedRequest, int]) -> Updates:
        """A message for each replica in which a priority has changed."""
        changes: defaultdict[Address, dict[tuple[str, int], int]] = defaultdict(dict)
        for active, priority in priorities.items():
            if priority != self._sent.get(active.attempt, ORDINARY):
                self._sent[active.attempt] = priority
                for address in active.unfinished:
                    changes[address][active.id, active.attempt] = priority
        return [(address, Priorities("", 0, table)) for address, table in changes.items()]

    def _priorities(
        self, requests: Sequence[RoutedRequest], now: float, suspects: Collection[RoutedRequest]
    ) -> dict[RoutedRequest, int]:
        self._update_turn(now)
        levels = {active: urgency(active, now) for active in requests}
        top = max(levels.values(), default=ORDINARY)
        self._urgency = {active.attempt: level for active, level in levels.items()}
        urgent = (active for active in requests if levels[active] > ORDINARY)
        self._any_urgent = any(now - active.last_message_at <= STALLED_SECONDS for active in urgent)
        if len(set(levels.values())) < 2:
            self._common_urgency = top
            return dict.fromkeys(requests, ORDINARY)
        self._common_urgency = ORDINARY
        for active in levels.keys() & suspects:  # if one had to yield, time alone would clear it
            levels[active] = top
        background = [active for active in requests if levels[active] < top and not (active.live and active.speaks)]
        self._background_waits = bool(background) and not self._background_turn
        for active in self._boosted(background, now):
            levels[active] = top
        for active in requests:
            if levels[active] == ORDINARY and self._yields(active, now):
                levels[active] = YIELDING
        return levels

    def _boosted(self, background: list[RoutedRequest], now: float) -> list[RoutedRequest]:
        if background and self._background_turn:
            return [background[(BOOSTED * self._turns + n) % len(background)] for n in range(BOOSTED)]
        if len(background) <= BOOSTED:  # they begin with a turn, so that a short one stays quick beside a long prompt
            return [active for active in background if now - active.started < TURN_SECONDS]
        return []

    def _update_turn(self, now: float) -> None:
        rate = 1 if self._background_waits else -WAIT_SECONDS / TURN_SECONDS
        self._background_owed = max(0, self._background_owed + rate * (now - self._ranked_at))
        self._background_waits = False
        self._ranked_at = now
        if self._background_turn:
            self._background_turn = self._background_owed > 0
        elif self._background_owed >= WAIT_SECONDS:
            self._background_turn = True
            self._turns += 1

    def _yields(self, active: RoutedRequest, now: float) -> bool:
        if not self._any_urgent or active.age(now) > active.timeout / 2:  # it must not cost a request its deadline
            return False
        return active.speaks if active.live else not self._background_turn
