"""How written text is said: English forms as words, pauses for its layout, and voices for other scripts."""

from stages.lite.spoken.english import normalize

__all__ = ["normalize"]
