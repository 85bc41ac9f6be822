"""Beam search by transformers' rules, with its default `early_stopping=False`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from omni.engine.sampler import Score

_DEAD = -1e9


class Candidate(NamedTuple):
    """A token for one branch."""

    branch: int
    token: int
    score: Score | None = None
    total: float = 0.0  # of a beam: the sum that the search ranks it by


@dataclass(frozen=True)
class Beam:
    tokens: tuple[int, ...] = ()
    scores: tuple[Score | None, ...] = ()
    total: float = 0.0


class BeamSearch:
    def __init__(
        self, width: int, length_penalty: float, end_tokens: int, ends: Callable[[Sequence[int]], bool]
    ) -> None:
        self.live = [Beam(total=_DEAD if branch else 0) for branch in range(width)]  # alike at first, so one counts
        self.finished: list[Beam] = []  # best first
        self._length_penalty = length_penalty
        self._ends = ends
        self._considered = max(2, 1 + end_tokens) * width  # enough that `width` of them go on

    def candidates(self, logprobs: Tensor) -> list[Candidate]:
        """logprobs [width, vocabulary] -> the best continuations, best first."""
        totals = logprobs + torch.tensor([beam.total for beam in self.live], device=logprobs.device)[:, None]
        best, places = (each.tolist() for each in totals.flatten().topk(self._considered))
        size = logprobs.shape[1]
        return [Candidate(place // size, place % size, None, total) for place, total in zip(places, best, strict=True)]

    def advance(self, candidates: Sequence[Candidate]) -> list[int] | None:
        """For each branch, the branch whose past it now continues. None when the search is over."""
        width = len(self.live)
        continuing = []
        for rank, candidate in enumerate(candidates):
            parent = self.live[candidate.branch]
            beam = Beam((*parent.tokens, candidate.token), (*parent.scores, candidate.score), candidate.total)
            if not self._ends(beam.tokens):
                continuing.append((candidate.branch, beam))
            elif rank < width:
                self.finished.append(beam)
        self.finished = sorted(self.finished, key=self._normalized_total, reverse=True)[:width]
        if not continuing or (
            len(self.finished) == width
            and self._normalized_total(continuing[0][1]) <= self._normalized_total(self.finished[-1])
        ):
            return None
        continuing += [
            (continuing[0][0], replace(continuing[0][1], total=_DEAD))
        ] * width  # stop strings may have ended most
        self.live = [beam for _, beam in continuing[:width]]
        return [branch for branch, _ in continuing[:width]]

    def _normalized_total(self, beam: Beam) -> float:
        return float(beam.total / len(beam.tokens) ** self._length_penalty)
