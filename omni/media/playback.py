"""When a player runs out of sound."""

from dataclasses import dataclass

BUFFER_SECONDS = 0.2  # of the player that gaps are counted for


@dataclass
class Player:
    """It waits for its buffer at the start, and again whenever it has run dry."""

    buffer: float = BUFFER_SECONDS
    dry_at: float | None = None

    def add(self, now: float, seconds: float) -> float:
        """Queue sound that has just come. Returns the gap before it, or 0."""
        start = now + self.buffer if self.dry_at is None or now > self.dry_at else self.dry_at
        gap = 0 if self.dry_at is None else start - self.dry_at
        self.dry_at = start + seconds
        return gap

    def in_hand(self, now: float) -> float:
        return 0 if self.dry_at is None else max(0, self.dry_at - now)
