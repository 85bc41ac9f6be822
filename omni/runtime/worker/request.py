"""What a host keeps of one request: how far each edge has got, and the chunks that its output becomes."""

import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from omni.graph.protocol import StageSpec, Task
from omni.graph.route import FRONT
from omni.runtime.messages import Address, Chunk, Job, Journal, JournalPart
from omni.types.payload import Payload
from omni.types.trace import MAX_SPANS, Span
from omni.types.values import Completion, Transcription


@dataclass(eq=False)
class HostedRequest:
    task: Task
    attempt: int
    job: Job
    expected: dict[str, int]  # source -> its next offset; a source leaves when it ends
    sent: dict[str, int] = field(default_factory=dict)  # target -> its next offset
    gathered: list[Payload] = field(default_factory=list)  # input held for `prepare`
    opened: bool = False
    accepted: bool = False
    turn: int = 0  # grows with the time of its arrival, and then of its last step
    journal: Journal = field(default_factory=dict)  # of the stages upstream
    journal_sent: dict[tuple[str, tuple[str, int]], int] = field(default_factory=dict)  # by target and journal
    awaiting_audio: list[Address] = field(default_factory=list)  # to be told of this stage's first sound

    arrived: float = 0  # until its first step; then 0
    spans: list[Span] = field(default_factory=list)  # by the wall clock

    @classmethod
    def of(cls, spec: StageSpec, chunk: Chunk, job: Job, neighbours: frozenset[tuple[str, int]]) -> "HostedRequest":
        """`neighbours` share this stage's GPU."""
        name = spec.name
        outputs = spec.outputs
        sampling = dict(job.sampling.get(name, {}))
        seed = sampling.pop("seed", None)
        wanted = frozenset().union(*job.route.targets(name).values())
        task = Task(chunk.request_id, name, job.seed if seed is None else seed, job.voice, sampling, wanted, outputs)
        task.seed_given = job.seed_given or seed is not None
        task.feeds = bool(job.route.targets(name).keys() - {FRONT})
        task.replay = {branch: values for (stage, branch), values in job.replay.items() if stage == name}
        request = cls(task, chunk.attempt, job, dict.fromkeys(job.route.sources(name), 0))
        near = {stage: Address(stage, replica) for stage, replica in job.replicas.items() & neighbours}
        if job.route.outputs.get((name, "audio")) == "audio":
            request.awaiting_audio = list(near.values())
        elif any(job.route.outputs.get((stage, "audio")) == "audio" for stage in near):
            task.first_audio = threading.Event()
        return request

    def note_first_audio(self) -> None:
        if self.task.first_audio:
            self.task.first_audio.set()

    def note(self, kind: str, start: float, end: float, size: int = 0) -> None:
        if self.job.traced and len(self.spans) < MAX_SPANS:
            self.spans.append(Span(self.task.stage, kind, start, max(start, end), size))

    def take_chunks(self) -> Iterator[tuple[Address, Chunk]]:
        """What the task has emitted, for each target, and the end marks if it has finished."""
        task = self.task
        emitted = self.task.emitted
        task.emitted = []
        for target, ports in self.job.route.targets(task.stage).items():
            address = Address(target, self.job.replicas.get(target, 0))
            payloads = [{port: value for port, value in sent.items() if port in ports} for sent in emitted]
            if target != FRONT:
                payloads = list(map(_as_plain_text, payloads))
            pieces = [(payload, False) for payload in payloads if payload]
            if isinstance(task.outcome, dict) and target != FRONT:
                pieces.append(({}, True))
            for payload, end in pieces:
                offset = self.sent.get(target, 0)
                self.sent[target] = offset + 1
                job = self.job if offset == 0 and target != FRONT else None
                news = self._journal_news(target)
                yield address, Chunk(task.id, self.attempt, task.stage, offset, payload, end, job, news, time.time())

    def _journal_news(self, target: str) -> tuple[JournalPart, ...]:
        own = {(self.task.stage, branch): values for branch, values in self.task.journal.items()}
        news = []
        for key, values in (self.journal | own).items():
            if (start := self.journal_sent.get((target, key), 0)) < len(values):
                news.append((key, start, [int(value) for value in values[start:]]))
                self.journal_sent[target, key] = len(values)
        return tuple(news)


def _as_plain_text(payload: Payload) -> Payload:
    """Tokens, tool calls and times are for the caller alone."""
    plain = {}
    for port, value in payload.items():
        if not isinstance(value, Completion | Transcription):
            plain[port] = value
        elif value.text or isinstance(value, Transcription):
            plain[port] = value.text
    return plain
