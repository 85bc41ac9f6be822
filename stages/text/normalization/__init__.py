"""How written text is said: English forms as words, pauses for its layout, and voices for other scripts."""

from stages.text.normalization.english import normalize

__all__ = ["normalize"]
