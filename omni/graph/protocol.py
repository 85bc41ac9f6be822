"""The stage protocol. A stage knows nothing of Ray, threads or its neighbours."""

import hashlib
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, NamedTuple, cast

from typing_extensions import TypeVar

from omni.config import Limits, S, Settings, StageConfig
from omni.errors import quote
from omni.graph import queues
from omni.graph.ports import Port
from omni.types.events import Ending
from omni.types.payload import Payload, pack
from omni.types.sampling import Sampling
from omni.types.values import Usage

CRITICAL = 2
URGENT = 1
ORDINARY = 0
YIELDING = -1
MAX_WARNINGS = 16  # of one stage about one request

State = TypeVar("State", default=Any)


@dataclass(frozen=True)
class StageContext:
    name: str
    config: StageConfig
    threads: int
    gpu_share: float  # the part of a GPU that placement gave this stage; 0 on the CPU
    gpu_index: int = 0
    size: int = 0  # bytes of weights, as the stage's spec has it
    rendezvous_id: str = ""  # with `tensor_parallel`: the name by which the ranks of one replica find each other
    neighbours: frozenset[tuple[str, int]] = frozenset()  # the other replicas on its GPU, by stage and number
    limits: Limits = field(default_factory=Limits)

    def settings(self, kind: type[S]) -> S:
        """What the config sets for this stage, as the class that its spec declares."""
        return self.config.read(kind, self.name)

    @property
    def device(self) -> str:
        return f"cuda:{self.gpu_index}" if self.gpu_share else "cpu"


@dataclass(frozen=True)
class Outcome:
    """What a task has finished with."""

    reason: str = "stop"
    usage: Usage = field(default_factory=Usage)
    endings: tuple[Ending, ...] = ()


class RestartPoint(NamedTuple):
    state: Any
    unread: int  # chunks of its input that came after it


@dataclass(eq=False)
class Task(Generic[State]):
    """One request inside one stage."""

    id: str
    stage: str
    seed: int
    voice: str | None
    sampling: dict[str, Any]  # only what the config or the request set
    wanted: frozenset[str]  # the outputs that somebody is waiting for
    declared: Mapping[str, Port]
    inbox: deque[Payload] = field(default_factory=deque)
    input_ended: bool = False
    open: frozenset[str] = frozenset()  # the inputs that the caller sends while it runs
    request_is_open: bool = field(default=False, init=False)  # whether the caller does so to any stage
    restored: Any = None  # after a stage's death, the state of its last `restart_point`
    state: State = field(default=cast(Any, None), init=False)  # the stage's own, set in `prepare` or `open`
    priority: int = ORDINARY  # kept up to date by the front, which knows what each player has left to play
    crowded: bool = False  # whether this stage's threads take cores that other stages need
    feeds: bool = False  # whether another stage works on its output meanwhile
    # If the stage that makes the reply's sound shares this one's GPU or cores: set once the first sound is out.
    first_audio: threading.Event | None = field(default=None, init=False, repr=False)
    audio_due: float = field(default=0, init=False, repr=False)  # by the monotonic clock; see `expect_audio`
    # By branch. A stage whose choices might come out differently a second time appends them to `journal` as it emits.
    # After a failure the request starts over with them in `replay`, which the stage must then follow.
    journal: defaultdict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    replay: Mapping[int, list[int]] = field(default_factory=dict)
    # What the running step has produced. The host sends it if the step succeeds, and discards it if not.
    emitted: list[Payload | RestartPoint] = field(default_factory=list)
    outcome: Outcome | BaseException | None = None
    # Tells the host that there is something to send, so that it need not look at every task after a step.
    _notify: Callable[["Task"], object] | None = field(default=None, init=False, repr=False)
    ended: bool = field(default=False, init=False)  # for a long `prepare` to look at: nobody wants its result
    seed_given: bool = field(default=False, init=False)  # by the request or the config, and not drawn
    cache_salt: bytes = field(default=b"", init=False)  # for the keys of any cache, which keeps callers apart
    warnings: list[str] = field(default_factory=list, init=False)
    resumes: bool = field(default=False, init=False)  # for `drop` to look at: another stage died, so it will be back
    _wake: Callable[[], object] = field(default_factory=lambda: lambda: None, init=False, repr=False)

    @property
    def can_wait(self) -> bool:
        """Whether a step for it alone would slow urgent work in another stage."""
        return self.crowded and self.priority == YIELDING

    @property
    def finished(self) -> bool:
        """Whether it has ended by `finish`, and not by an error or an abort."""
        return isinstance(self.outcome, Outcome)

    def emit(self, /, **values: Any) -> None:
        """Send one chunk. Its arrays and tensors must not change until the step returns."""
        for name, value in values.items():
            if name not in self.declared:
                raise TypeError(f"{quote(name)} is not a declared output; those are: {', '.join(self.declared)}")
            values[name] = self.declared[name].checked(name, value)
        self.emitted.append(pack({name: value for name, value in values.items() if name in self.wanted}))
        self._touch()

    def finish(
        self,
        *,
        reason: str = "stop",
        prompt_tokens: int = 0,
        completion_tokens: int = 0,
        cached_tokens: int = 0,
        choices: Sequence[tuple[str, float | None]] = (),
        reasoning_tokens: int = 0,
    ) -> None:
        """All but `reason` count only in the thinker. `choices` has each reply's reason and log-probability."""
        # Converted here, where a value that could not be sent fails this request alone.
        usage = Usage(int(prompt_tokens), int(completion_tokens), int(cached_tokens), int(reasoning_tokens))
        endings = tuple(Ending(str(why), None if score is None else float(score)) for why, score in choices)
        self.outcome = Outcome(str(reason), usage, endings)
        self._touch()

    def warn(self, message: str) -> None:
        """Tell the caller, at the reply's end, of something that was not done as asked."""
        if (message := str(message)[:1000]) not in self.warnings and len(self.warnings) < MAX_WARNINGS:
            self.warnings.append(message)

    def fail(self, error: BaseException) -> None:
        """End this request with an error, and leave the rest of the batch alone."""
        self.outcome = error
        self._touch()

    def restart_point(self, state: Any) -> None:
        """After a death, begin again here: with this as `restored`, and the open input not yet taken from `inbox`.

        It counts only in a request that runs in this stage alone. `state` is a value such as `emit` takes.
        """
        self.emitted.append(RestartPoint(pack(state), len(self.inbox)))
        self._touch()

    def expect_audio(self, seconds: float) -> None:
        """The reply's first sound needs no more input. For up to this long, stages that share the device make way."""
        self.audio_due = time.monotonic() + seconds

    def make_way_for_audio(self) -> None:
        """Wait while the first sound is expected, here or in a later stage."""
        if self.first_audio:
            self.first_audio.wait(self.audio_due - time.monotonic())

    def wake(self) -> None:
        """From any thread: have `ready` asked about it at once."""
        self._wake()

    def _touch(self) -> None:
        if self._notify:
            self._notify(self)

    def seed_at(self, *position: int) -> int:
        """A seed that depends on the request's seed, the stage and `position` alone, so replies replay."""
        digest = hashlib.blake2b(repr((self.seed, self.stage, position)).encode(), digest_size=8).digest()
        return int.from_bytes(digest) >> 1


class Stage(Generic[State]):
    """Load and warm up in `__init__`. All methods but `prepare` run on one thread.

    `State` is the type of `task.state`.
    """

    max_batch = 1
    accepts_on_emit = False  # whether a request may still be refused until its first `emit`, which may be empty

    def __init__(self, context: StageContext) -> None:
        self.context = context

    def prepare(self, task: Task[State], inputs: Payload) -> Payload:
        """Check and convert a request's whole input, off the step loop; raise InvalidRequest to refuse it.

        A stage that overrides this sees a request only once all of its input has come, as one payload.
        So does one that takes `clips`, or `messages` with `transcripts`. Open inputs are no part of that: they go
        to `receive` afterwards.
        """
        return inputs

    def open(self, task: Task[State]) -> None:
        """Set up `task.state`."""

    def receive(self, task: Task[State], payload: Payload) -> None:
        task.inbox.append(payload)

    def ready(self, task: Task[State]) -> bool:
        """Whether a step would get anywhere with this task.

        A no also tells a sender of open input that the stage has caught up.
        It is then asked again when the task has input, before the stage falls idle, and every 0.1 s.
        """
        return bool(task.inbox) or task.input_ended

    def schedule(self, tasks: Sequence[Task[State]]) -> list[Task[State]]:
        """Choose the next batch from `tasks`, which come by priority and then longest-waiting first.

        `tasks` is a read-only view of all open tasks, which changes between calls.
        """
        batch = list(islice(queues.ready_tasks(tasks, self.ready), self.max_batch))
        if not batch and type(self).ready is not Stage.ready:  # it may hang on another task, and there is time to ask
            batch = list(islice(queues.ready_tasks(tasks, self.ready, thorough=True), self.max_batch))
        return [] if all(task.can_wait for task in batch) else batch

    def step(self, batch: Sequence[Task[State]]) -> None:
        """Do a bounded piece of work, calling `emit` and `finish` on the tasks.

        Change a task's state only after all that can raise: a failed batch is retried task by task.
        """
        raise NotImplementedError

    def drop(self, task: Task[State]) -> None:
        """Free what the task holds. Called once for each opened task, however it ended."""

    def reconfigure(self, config: StageConfig) -> None:
        """Its settings have changed while it runs, which only `adapters` can."""

    def stats(self) -> dict[str, Any]:
        """Extra fields for /stats. `queued` and `paused` count open tasks that wait for room."""
        return {}


class Size(NamedTuple):
    """Bytes of weights."""

    total: int
    divided: int  # those of them that `tensor_parallel` divides among the ranks


@dataclass(frozen=True, kw_only=True)
class StageSpec:
    """A stage as the graph sees it. It is cheap: only `load` touches weights."""

    name: str
    load: Callable[[StageContext], Stage]
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    sampling: type[Sampling] = Sampling  # what a request may set
    settings: type[Settings] = Settings  # what the config may set, beside placement
    checks_prompt: bool = False  # it may refuse its first chunk, so the caller's acceptance waits for that too
    # An open request is a call with no end: its acceptance waits for this stage, its input is not kept, and a stage's
    # death ends it. The stages before must send this one a chunk at once.
    duplex: bool = False
    cores: float = 1.0  # the part of the machine's cores that its threads use by default
    size: int = 0  # bytes of weights; a stage with none gets no GPU unless the config asks
    fetch: Callable[[], object] | None = None  # downloads; runs first, where the user can see progress
    voices: tuple[str, ...] = ()  # if it needs `task.voice` to be one of these
    hints: Mapping[str, str] = field(default_factory=dict)  # by an input that it lacks: what to use instead
    working: int = 0  # bytes that its largest step takes on a GPU, beside its weights and cache
    cache: int = 0  # bytes of KV cache that a full batch of default replies takes
    max_cache: int = 0  # bytes that a full batch of the longest sequences takes, if that is known
    # If its settings change `size`: that from its name and settings. Raises ConfigError for those that cannot work.
    sizing: Callable[[str, StageConfig], Size] | None = None
