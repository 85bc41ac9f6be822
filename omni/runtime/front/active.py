"""One running request at the front, and how far its current attempt has got."""

import copy
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import replace

from omni.graph.route import FRONT
from omni.runtime.front.events import EventBuilder
from omni.runtime.front.mailbox import Mailbox
from omni.runtime.front.open_input import OpenInput
from omni.runtime.messages import (
    Accepted,
    Address,
    CatchUp,
    CaughtUp,
    Checkpoint,
    Chunk,
    EdgeComplete,
    Finished,
    Job,
    Journal,
    Message,
    Tapped,
    extend_journal,
)
from omni.types.payload import Payload, size
from omni.types.values import Audio

WAITING = -1  # the attempt of a request that is in no stage

Messages = list[tuple[Address, Message]]


class ActiveRequest:
    """What the router keeps of any request. A controller's has no stages of its own."""

    def __init__(self, request_id: str, timeout: float, nested: bool, open_input: OpenInput) -> None:
        self.id = request_id
        self.timeout = timeout  # for all of it or, with open input, for a time in which nothing happens
        self.nested = nested  # a controller's call, which its request has made room for
        self.open_input = open_input
        self.attempt = WAITING
        self.mailbox = Mailbox()
        self.started = self.last_event_at = time.monotonic()
        self.unfinished: set[Address] = set()
        self.on_abort: Callable[[], object] = lambda: None
        self.on_input: Callable[[Payload | None], object] = lambda values: None  # None ends it

    def age(self, now: float) -> float:
        """The seconds that count towards its timeout."""
        return now - (self.last_event_at if self.open_input.ports else self.started)

    @property
    def waits_for_caller(self) -> bool:
        return not (self.open_input.ended or self.open_input.is_full)

    def send(self, values: Payload | None) -> Messages:
        """Take more of its open input, or with None the end. Returns what the stages must be sent."""
        for chunk in [None] if values is None else self.open_input.take(values):
            self.on_input(chunk)
        self.open_input.ended = values is None
        return []


class RoutedRequest(ActiveRequest):
    """A request that runs in the stages. If one of them dies, it is started again."""

    def __init__(
        self, request_id: str, timeout: float, nested: bool, open_input: OpenInput, job: Job, inputs: list[Payload],
        live: bool,
    ) -> None:  # fmt: skip
        super().__init__(request_id, timeout, nested, open_input)
        self.job = job
        self.live = live
        self.speaks = "audio" in job.route.outputs.values()
        self.events = EventBuilder(request_id, job, self.mailbox)
        self.prefixes: list[int] = []  # hashes, by which it goes to a replica that has its prompt cached
        self.resumes = 0
        self.blocked_since: float | None = None  # by a stage with no replica ready
        self._inputs = inputs  # the closed ones
        self._kept: deque[Payload] = deque()  # the open ones, since the last restart point
        self._kept_bytes = 0
        self._journal: Journal = {}

    def start(self, attempt: int, replicas: dict[str, int], watched: bool) -> Messages:
        """Begin an attempt. Returns the chunks of its input, for the stages that take them."""
        replay = {key: list(values) for key, values in self._journal.items()}
        self.job = replace(self.job, replicas=replicas, watched=watched, replay=replay)
        self.attempt = attempt
        self.attempt_started = self.last_message_at = self.last_event_at = time.monotonic()
        self.unfinished = {Address(*pair) for pair in replicas.items()}
        self._unaccepted = set(self.job.route.must_accept)
        self._complete_edges: set[tuple[str, str]] = set()
        self._offsets: Counter[str] = Counter()
        self._dropped = 0  # of this attempt's open chunks
        self._lagging: set[str] = set()  # the stages that have been asked to catch up, and have not
        self.events.delivered.restart()
        stay_open = self.job.route.open_stages(self.job.open)
        chunks: Messages = []
        for stage in self.job.route.targets(FRONT):
            for number, inputs in enumerate(self._inputs, 1):
                chunks.append(self._chunk(stage, inputs, end=number == len(self._inputs) and stage not in stay_open))
        return chunks + self._open_chunks(self._kept)

    def send(self, values: Payload | None) -> Messages:
        chunks = [] if values is None else copy.deepcopy(self.open_input.take(values, self._kept_bytes))
        self.open_input.ended = values is None
        if self.job.resumable:
            self._kept += chunks
            self._kept_bytes += size(chunks)
        sounds = [value for chunk in chunks for value in chunk.values() if isinstance(value, Audio)]
        self.mailbox.meter.heard_seconds += sum(sound.duration for sound in sounds)
        return [] if self.attempt == WAITING else self._open_chunks(chunks)

    def _open_chunks(self, chunks: Iterable[Payload]) -> Messages:
        """Then the end or, halfway to where a sender must wait, the question whether the stages have caught up."""
        route = self.job.route
        stages = route.open_stages(self.job.open)
        messages = [self._chunk(stage, values, end=False) for values in chunks for stage in stages]
        if self.open_input.ended:
            return messages + [self._chunk(stage, {}, end=True) for stage in stages]
        return messages + self._ask_to_catch_up()

    def _ask_to_catch_up(self) -> Messages:
        if self._lagging or self.open_input.behind < 0.5:
            return []
        stages = self.job.route.open_stages(self.job.open)
        self._lagging = set().union(*map(self.job.route.downstream, stages))
        for stage in self.job.replicas.keys() - {address.stage for address in self.unfinished}:
            self._lagging -= self.job.route.downstream(stage)  # nobody would notice if it died with the question
        self._asked = self.open_input.behind
        question = CatchUp(self.id, self.attempt, replace(self.job, replay={}, restored=None))
        return [(self.job.address(stage), question) for stage in stages]

    def _chunk(self, stage: str, values: Payload, end: bool) -> tuple[Address, Message]:
        offset = self._offsets[stage]
        self._offsets[stage] += 1
        payload = {port: values[port] for port in self.job.route.edges[FRONT, stage] & values.keys()}
        job = self.job if offset == 0 else None
        return self.job.address(stage), Chunk(self.id, self.attempt, FRONT, offset, payload, end, job, (), time.time())

    def needs(self, address: Address) -> bool:
        """Also once that stage has finished, while its last chunks may still be on their way."""
        if self.job.replicas.get(address.stage) != address.replica:
            return False
        targets = self.job.route.targets(address.stage)
        awaiting = {target for target in targets if (address.stage, target) not in self._complete_edges}
        return any(other == address or other.stage in awaiting for other in self.unfinished)

    def receive(self, message: Message) -> Messages:
        """Returns what the stages must be sent in answer."""
        self.last_message_at = self.last_event_at = time.monotonic()
        match message:
            case Chunk():
                extend_journal(self._journal, message.journal)
                self.events.add_chunk(message)
            case CaughtUp() if message.source in self._lagging:
                self._lagging.remove(message.source)
                if not self._lagging:
                    self.open_input.behind -= self._asked
                    return self._ask_to_catch_up()
            case Checkpoint():
                self._kept_bytes -= size([self._kept.popleft() for _ in range(message.taken - self._dropped)])
                self._dropped = message.taken
                self.job = replace(self.job, restored=message.state)
                self.events.delivered.mark_restart_point()
            case Tapped():
                self.events.add_tap(message)
            case EdgeComplete():
                self._complete_edges.add((message.source, message.target))
            case Accepted():
                meter = self.mailbox.meter
                meter.heard_seconds = max(meter.heard_seconds, message.heard_seconds)
                self._unaccepted.discard(message.source)
                if not self._unaccepted:
                    self.mailbox.accept()
            case Finished():
                self.events.add_finished(message)
                self.unfinished.discard(self.job.address(message.source))
                if not self.unfinished:
                    self.events.delivered.check_caught_up()
        return []
