"""What a host keeps of one request: how far each edge has got, and the chunks that its output becomes."""

import threading
import time
from collections import Counter, deque
from collections.abc import Collection, Iterator

from omni.graph.protocol import RestartPoint, StageSpec, Task
from omni.graph.route import FRONT
from omni.runtime.messages import FRONT_ADDRESS, Address, Checkpoint, Chunk, Job, Journal, JournalPart, Message
from omni.types.payload import Payload, unpack
from omni.types.trace import MAX_SPANS, Span
from omni.types.values import Completion, PartialTranscription, Transcription


class HostedRequest:
    def __init__(self, spec: StageSpec, chunk: Chunk, job: Job, neighbours: Collection[object], crowded: bool) -> None:
        """`chunk` is its first. `neighbours` share this stage's GPU."""
        self.task = _make_task(spec, chunk.request_id, job)
        self.task.crowded = crowded
        self.attempt = chunk.attempt
        self.job = job
        self.next_offsets = dict.fromkeys(job.route.sources(spec.name), 0)  # by source, until that has ended
        self.gathered: list[Payload] = []  # input held for `prepare`
        self.held: deque[Payload] = deque()  # open input that has come before the task was opened
        self.open_chunks = 0  # that the stage has been given
        self.heard_seconds = 0.0
        self.opened = False
        self.accepted = False
        self.turn = 0  # grows with the time of its arrival, and then of its last step
        self.queued_at = 0.0  # by the wall clock; 0 from its first step on
        self.spans: list[Span] = []
        self.upstream_journal: Journal = {}
        self._chunks_sent: Counter[str] = Counter()  # by target
        self._journal_sent: Counter[tuple[str, tuple[str, int]]] = Counter()  # lengths, by target and journal key

        # On a shared GPU or shared cores, the other stages let the first audio go first.
        others = [job.address(stage) for stage in job.route.stages if stage != spec.name]
        sharing = [address for address in others if crowded or address in neighbours]
        self.feeding = [address for address in sharing if address.stage in self.next_offsets]  # until they are told
        self.awaiting_audio: list[Address] = []  # to be told of this stage's first audio
        if job.route.outputs.get((spec.name, "audio")) == "audio":
            self.awaiting_audio = sharing
        elif any(job.route.outputs.get((other.stage, "audio")) == "audio" for other in sharing):
            self.task.first_audio = threading.Event()

    def trace(self, kind: str, start: float, end: float, size: int = 0) -> None:
        if self.job.traced and len(self.spans) < MAX_SPANS:
            self.spans.append(Span(self.task.stage, kind, start, max(start, end), size))

    @property
    def has_closed_input(self) -> bool:
        """Whether all has come that does not stay open."""
        return all(source == FRONT and self.task.open and count for source, count in self.next_offsets.items())

    def take_chunks(self) -> Iterator[tuple[Address, Message]]:
        """What the task has emitted, for each target, and the end marks if it has finished."""
        emitted = self.task.emitted
        self.task.emitted = []
        for target, ports in self.job.route.targets(self.task.stage).items():
            address = self.job.address(target)
            for values in emitted:
                if isinstance(values, RestartPoint):
                    if self.task.open and len(self.job.route.stages) == 1:
                        taken = max(0, self.open_chunks - values.unread)
                        yield FRONT_ADDRESS, Checkpoint(self.task.id, self.attempt, values.state, taken)
                    continue
                payload = {port: value for port, value in values.items() if port in ports}
                if target != FRONT:
                    payload = _as_plain_text(payload)
                if payload:
                    yield address, self._next_chunk(target, payload, end=False)
            if target != FRONT and self.task.finished:
                yield address, self._next_chunk(target, {}, end=True)

    def _next_chunk(self, target: str, payload: Payload, end: bool) -> Chunk:
        offset = self._chunks_sent[target]
        self._chunks_sent[target] += 1
        job = self.job if offset == 0 and target != FRONT else None
        journal = self._unsent_journal(target)
        return Chunk(self.task.id, self.attempt, self.task.stage, offset, payload, end, job, journal, time.time())

    def _unsent_journal(self, target: str) -> tuple[JournalPart, ...]:
        this_stage = {(self.task.stage, branch): values for branch, values in self.task.journal.items()}
        parts = []
        for key, values in (self.upstream_journal | this_stage).items():
            start = self._journal_sent[target, key]
            if start < len(values):
                parts.append((key, start, [int(value) for value in values[start:]]))
                self._journal_sent[target, key] = len(values)
        return tuple(parts)


def _make_task(spec: StageSpec, request_id: str, job: Job) -> Task:
    sampling = dict(job.sampling.get(spec.name, {}))
    stage_seed = sampling.pop("seed", None)
    seed = job.seed if stage_seed is None else stage_seed
    targets = job.route.targets(spec.name)
    wanted = frozenset().union(*targets.values())
    task = Task(request_id, spec.name, seed, job.voice, sampling, wanted, spec.outputs)
    task.seed_given = job.seed_given or stage_seed is not None
    task.open = frozenset(job.open).intersection(job.route.edges.get((FRONT, spec.name), ()))
    task.request_is_open = bool(job.open)
    task.cache_salt = job.cache_salt
    task.restored = unpack(job.restored)
    task.feeds = bool(targets.keys() - {FRONT})
    task.replay = {branch: values for (stage, branch), values in job.replay.items() if stage == spec.name}
    return task


def _as_plain_text(payload: Payload) -> Payload:
    """Tokens, tool calls and times are for the caller alone."""
    plain = {}
    for port, value in payload.items():
        if not isinstance(value, Completion | Transcription | PartialTranscription):
            plain[port] = value
        elif value.text or isinstance(value, Transcription):
            plain[port] = value.text
    return plain
