"""One running request at the front, and how far its current attempt has got."""

import time
from collections.abc import Callable
from dataclasses import replace

from omni.graph.route import FRONT
from omni.runtime.front.events import EventBuilder
from omni.runtime.front.mailbox import Mailbox
from omni.runtime.messages import (
    Accepted,
    Address,
    Chunk,
    EdgeComplete,
    Finished,
    Job,
    Journal,
    Message,
    Tapped,
    extend_journal,
)
from omni.types.payload import Payload

WAITING = -1  # the attempt of a request that is in no stage


class ActiveRequest:
    """What the router keeps of any request. A controller's has no stages of its own."""

    def __init__(self, request_id: str, timeout: float, nested: bool = False) -> None:
        self.id = request_id
        self.timeout = timeout
        self.nested = nested  # a controller's call, which its request has made room for
        self.attempt = WAITING
        self.mailbox = Mailbox()
        self.started = time.monotonic()
        self.unfinished: set[Address] = set()
        self.on_abort: Callable[[], object] = lambda: None


class RoutedRequest(ActiveRequest):
    """A request that runs in the stages. If one of them dies, it is started again."""

    def __init__(
        self, request_id: str, timeout: float, job: Job, inputs: list[Payload], nested: bool, live: bool
    ) -> None:
        super().__init__(request_id, timeout, nested)
        self.job = job
        self.live = live
        self.speaks = "audio" in job.route.outputs.values()
        self.events = EventBuilder(request_id, job, self.mailbox)
        self.prefixes: list[int] = []  # hashes, by which it goes to a replica that has its prompt cached
        self.resumes = 0
        self.blocked_since: float | None = None  # by a stage with no replica ready
        self._inputs = inputs
        self._journal: Journal = {}

    def start(self, attempt: int, replicas: dict[str, int], watched: bool) -> list[tuple[Address, Chunk]]:
        """Begin an attempt. Returns the chunks of its input, for the stages that take them."""
        replay = {key: list(values) for key, values in self._journal.items()}
        self.job = replace(self.job, replicas=replicas, watched=watched, replay=replay)
        self.attempt = attempt
        self.attempt_started = self.last_message_at = time.monotonic()
        self.unfinished = {Address(*pair) for pair in replicas.items()}
        self._unaccepted = set(self.job.route.must_accept)
        self._complete_edges: set[tuple[str, str]] = set()
        self.events.delivered.restart()
        chunks = []
        for stage, ports in self.job.route.targets(FRONT).items():
            for offset, inputs in enumerate(self._inputs):
                payload = {port: inputs[port] for port in ports & inputs.keys()}
                is_last = offset + 1 == len(self._inputs)
                job = self.job if offset == 0 else None
                chunk = Chunk(self.id, attempt, FRONT, offset, payload, is_last, job, sent_at=time.time())
                chunks.append((Address(stage, replicas[stage]), chunk))
        return chunks

    def needs(self, address: Address) -> bool:
        """Also once that stage has finished, while its last chunks may still be on their way."""
        if self.job.replicas.get(address.stage) != address.replica:
            return False
        targets = self.job.route.targets(address.stage)
        awaiting = {target for target in targets if (address.stage, target) not in self._complete_edges}
        return any(other == address or other.stage in awaiting for other in self.unfinished)

    def receive(self, message: Message) -> None:
        self.last_message_at = time.monotonic()
        match message:
            case Chunk():
                extend_journal(self._journal, message.journal)
                self.events.add_chunk(message)
            case Tapped():
                self.events.add_tap(message)
            case EdgeComplete():
                self._complete_edges.add((message.source, message.target))
            case Accepted():
                self._unaccepted.discard(message.source)
                if not self._unaccepted:
                    self.mailbox.accept()
            case Finished():
                self.events.add_finished(message)
                self.unfinished.discard(self.job.address(message.source))
                if not self.unfinished:
                    self.events.delivered.check_caught_up()
