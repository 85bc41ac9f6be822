"""What stages and the front of a pipeline say to each other."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from omni.config import StageConfig
from omni.errors import OmniError
from omni.graph.ports import Port
from omni.graph.protocol import Outcome
from omni.graph.route import FRONT, Route
from omni.types.events import StepStats
from omni.types.payload import Payload
from omni.types.trace import Span

Journal = dict[tuple[str, int], list[int]]  # (stage, branch) -> the tokens or codes that it has chosen
JournalPart = tuple[tuple[str, int], int, list[int]]  # whose, where it starts, and the values


def extend_journal(journal: Journal, parts: Iterable[JournalPart]) -> None:
    """A part may come by several edges, or again from a replay."""
    for key, start, values in parts:
        journal.setdefault(key, [])[start : start + len(values)] = values


class Address(NamedTuple):
    stage: str
    replica: int = 0


FRONT_ADDRESS = Address(FRONT)


@dataclass(frozen=True)
class Job:
    """All that a stage must know of a request, beside its inputs, to give the same reply again."""

    seed: int
    voice: str | None
    sampling: dict[str, dict[str, Any]]  # by stage; only what the config or the request set
    route: Route
    replicas: dict[str, int]
    watched: bool = False  # whether the front wants each step's statistics
    replay: Journal = field(default_factory=dict)  # what earlier attempts chose
    taps: frozenset[tuple[str, str]] = frozenset()  # the edges whose chunks the front gets too
    traced: bool = False
    seed_given: bool = False  # by the request, and not drawn
    open: Mapping[str, Port] = field(default_factory=dict)  # the inputs that follow the first chunk
    restored: Any = None  # packed; the state of the last restart point
    cache_salt: bytes = b""
    resumable: bool = True  # after a stage's death

    def address(self, stage: str) -> Address:
        return Address(stage, self.replicas.get(stage, 0))


@dataclass(frozen=True)
class Message:
    request_id: str
    attempt: int  # grows over a pipeline's life, so it also tells apart two uses of one id


@dataclass(frozen=True)
class Chunk(Message):
    source: str
    offset: int  # how many chunks came before it on this edge
    payload: Payload  # packed
    end: bool = False
    job: Job | None = None  # on an edge's first chunk, so no stage learns of a request before it has work
    # What was chosen, here or upstream, since this edge's last chunk. So the front has the journal of all it has sent.
    journal: tuple[JournalPart, ...] = ()
    sent_at: float = 0


@dataclass(frozen=True)
class Abort(Message):
    resumes: bool = False


@dataclass(frozen=True)
class CatchUp(Message):
    """Follows open input down the edges. Each stage answers, and passes it on, once it has done what it can."""

    job: Job


@dataclass(frozen=True)
class CaughtUp(Message):
    source: str


@dataclass(frozen=True)
class Checkpoint(Message):
    """A task's restart point, in its place among the chunks."""

    state: Any  # packed
    taken: int  # chunks of open input, in this attempt, that the state stands for


@dataclass(frozen=True)
class Accepted(Message):
    source: str
    heard_seconds: float = 0  # of its clips


@dataclass(frozen=True)
class Finished(Message):
    source: str
    outcome: Outcome
    spans: Sequence[Span] = ()
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Failed(Message):
    error: OmniError


@dataclass(frozen=True)
class Stepped(Message):
    """Names one of the requests in the step."""

    stats: StepStats


@dataclass(frozen=True)
class Tapped(Message):
    edge: str
    payload: Payload  # packed


@dataclass(frozen=True)
class EdgeComplete(Message):
    """All of an edge has arrived, so its source may die without harm."""

    source: str
    target: str


@dataclass(frozen=True)
class FirstAudio(Message):
    """From the stage that made a reply's first sound, to the others on its GPU or its cores."""


@dataclass(frozen=True)
class AudioExpected(Message):
    """From a stage that has called `Task.expect_audio`, to those before it."""

    seconds: float


@dataclass(frozen=True)
class AbortEarlier(Message):
    """To a replacement: all attempts before this one were aborted in its predecessor, though chunks may yet come."""


@dataclass(frozen=True)
class Reconfigured(Message):
    """A running stage's settings have changed."""

    config: StageConfig


@dataclass(frozen=True)
class Priorities(Message):
    """Those that have changed, of the requests that are in a replica or on their way to it."""

    changes: dict[tuple[str, int], int]  # by request id and attempt
