"""One request inside a thinker: its prompt, and the replies that grow from it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, cast

from typing_extensions import TypeVar

from omni.engine.model.linear import Adapter
from omni.engine.sampler import Score
from omni.engine.scheduling.sequence import SequenceState
from omni.engine.structured_output.constraints import Constraint
from omni.engine.text.beams import BeamSearch
from omni.engine.text.detokenizer import Detokenizer, Release
from omni.engine.text.reasoning import Reasoning, ReasoningSplitter
from omni.engine.text.tool_calls import CallSplitter, ParsedCall
from omni.types.sampling import TextSampling
from omni.types.values import Usage

Delta = Release | Reasoning | ParsedCall
FamilyState = TypeVar("FamilyState", default=Any)


@dataclass(eq=False)
class CompletionOutput:
    """One of the request's `n` replies."""

    settings: TextSampling
    max_tokens: int
    end_tokens: list[int]
    detokenizer: Detokenizer
    splitter: CallSplitter | None
    reasoning: ReasoningSplitter | None = None
    constraint: Constraint | None = None
    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)  # one for each token, or none at all
    calls: int = 0
    ending: str | None = None  # why it is over
    _released: int = 0

    def append(self, token: int, score: Score | None) -> list[Delta]:
        """Returns what may now be sent."""
        self.tokens.append(token)
        if score:
            self.scores.append(score)
        if self.constraint and self.splitter:  # a stop string must not cut a call that the grammar holds
            self.detokenizer.stop = () if self.splitter.in_call else self.settings.stop
        releases = [] if token in self.end_tokens else self.detokenizer.push(token)
        if token in self.end_tokens or self.detokenizer.stopped:
            self.ending = "stop"
        elif len(self.tokens) == self.max_tokens:
            self.ending = "length"
        if self.ending:
            releases += self.detokenizer.flush()
        deltas: list[Delta] = []
        for release in releases:
            deltas.append(replace(release, start=self._released))
            self._released += len(release.tokens)
        if self.reasoning:
            deltas = self._split(self.reasoning, deltas)
        if self.splitter:
            deltas = self._count_calls(self._split(self.splitter, deltas))
        return deltas

    def _split(self, splitter: ReasoningSplitter | CallSplitter, deltas: list[Delta]) -> list[Delta]:
        out: list[Delta] = []
        for delta in deltas:
            out += splitter.push(delta) if isinstance(delta, Release) else [delta]
        return [*out, *splitter.flush()] if self.ending else out

    def _count_calls(self, out: list[Delta]) -> list[Delta]:
        if self.settings.tool_choice == "none":
            return [each for each in out if not isinstance(each, ParsedCall)]
        places = [at for at, each in enumerate(out) if isinstance(each, ParsedCall)]
        if places and not self.settings.parallel_tool_calls:
            out = out[: places[0] + 1]
            places = places[:1]
            self.ending = self.ending or "stop"
        self.calls += len(places)
        if self.calls and self.ending == "stop":
            self.ending = "tool_calls"
        return out

    @property
    def cumulative_logprob(self) -> float | None:
        return sum(score[0][1] for score in self.scores) if self.scores else None


@dataclass(eq=False, kw_only=True)
class Generation(SequenceState, Generic[FamilyState]):
    """`FamilyState` is what a `Thinker[FamilyState]` keeps beside the tokens, such as the prompt's media."""

    prompt: list[int]
    settings: TextSampling
    max_tokens: int
    outputs: list[CompletionOutput]
    search: BeamSearch | None  # while it lasts, the branches are its beams; else they are the outputs
    forced_scores: list[Score] = field(default_factory=list)
    family: FamilyState = field(default=cast(Any, None))  # a subclass sets it after `begin`
    adapter: Adapter | None = None
    draft: list[int] = field(default_factory=list)  # guesses at the tokens after the known ones, for one step

    @property
    def ended(self) -> bool:
        return all(output.ending for output in self.outputs)

    @property
    def cached_tokens(self) -> int:
        return min(self.reused, len(self.prompt))

    @property
    def prompt_usage(self) -> Usage:
        return Usage(prompt_tokens=len(self.prompt), cached_tokens=self.cached_tokens)

    def reply(self, branch: int) -> Sequence[int]:
        if self.search:
            return self.search.live[branch].tokens
        return self.outputs[branch].tokens or self.settings.forced_tokens

    def tokens(self, span: range, branch: int = 0) -> list[int]:
        start, stop = (max(0, position - len(self.prompt)) for position in (span.start, span.stop))
        return [*self.prompt[span.start : span.stop], *[*self.reply(branch), *self.draft][start:stop]]

    def token_bytes(self, span: range) -> bytes:
        return array("q", self.tokens(span)).tobytes()
