"""One stage in a Ray actor, or one of its later ranks, which steps reach through torch.distributed."""

import copy
import logging
import os
import sys
import threading
import time
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray import cloudpickle

from omni.errors import ConfigError, DoesNotFit, RanksLost
from omni.graph.protocol import StageContext, StageSpec
from omni.models import hub
from omni.models.threads import thread_count, wait_passively
from omni.runtime import placement
from omni.runtime.collector import starting_up
from omni.runtime.local import start_error
from omni.runtime.messages import FRONT_ADDRESS, Address, Chunk, EdgeComplete, Message, Stepped
from omni.runtime.ray import cluster
from omni.runtime.worker.faults import describe
from omni.runtime.worker.host import Host

HEARTBEAT_SECONDS = 0.8
SILENT_SECONDS = 10  # an actor that sends no heartbeat for this long counts as dead
OWNER_SILENT_SECONDS = 30
# A trip to the client costs about a third of a small model's decode step, so after a reply's
# first words, text waits this long to travel in one batch. Nothing else waits.
GATHER_SECONDS = 0.1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadArgs:
    """What an actor needs to load a stage, or one rank of it."""

    spec: bytes  # pickled, since unpickling it may import torch, which reads the thread settings once
    path: list[str]
    commits: hub.Commits
    context: StageContext  # but for its threads and its true share of a GPU, which depend on the node
    cores: float
    allocation: placement.Allocation
    environment: dict[str, str]
    rank: int

    def set_up(self) -> tuple[StageSpec, StageContext]:
        """In the actor's process."""
        cluster.restore_home()
        os.environ.update(self.environment)
        wait_passively()
        threads = thread_count(self.context.config, self.cores)
        os.environ["OMP_NUM_THREADS"] = str(threads)  # Ray sets it to 1 for an actor that reserves no cores
        sys.path += [folder for folder in self.path if folder not in sys.path]
        hub.commits.update(self.commits)
        spec = cloudpickle.loads(self.spec)
        return spec, placement.fitted(spec, replace(self.context, threads=threads), self.allocation, self.rank)


@ray.remote(concurrency_groups={"poll": 1}, enable_task_events=False)  # type: ignore[call-overload]
class StageActor:
    """Not async and not threaded, so calls from one sender keep their order. Steps run on the host's thread."""

    def __init__(self, name: str, owner: tuple[str, str] | None = None) -> None:
        """`owner` names the Serve replica that polls this stage, if one does."""
        self._name = name
        self._owner = owner
        self._unpolled = 0  # seconds
        self._outbox: deque[Message] = deque()
        self._filled = threading.Event()
        self._urgent = threading.Event()
        self._crash: str | None = None

    def __repr__(self) -> str:
        return cluster.STAGE_PREFIX + self._name

    def load(self, args: LoadArgs) -> ConfigError | None:
        try:
            with starting_up():
                self._host = Host(*args.set_up(), self._send, self._crashed)
        except (Exception, RanksLost) as error:
            return start_error(self._name, error)
        self._place = {"node": ray.get_runtime_context().get_node_id(), "gpu_ids": list(map(str, ray.get_gpu_ids()))}
        return None

    def follow(self, args: LoadArgs) -> ConfigError | None:
        """What a later rank runs in place of `load`. It returns only with what went wrong."""
        try:
            _, context = args.set_up()
            from omni.engine.model.follower import follow

            follow(context, args.rank)
        except DoesNotFit as error:
            return error
        except Exception as error:
            return ConfigError(f"rank {args.rank} of stage {args.context.name} failed: {describe(error)}")
        return None

    @ray.method(concurrency_group="poll")
    def pid(self) -> int:
        """Answers once the process runs, also during `load`. It is a later rank's heartbeat."""
        return os.getpid()

    def set_peers(self, peers: dict[Address, Any]) -> None:
        self._peers = peers
        if owner := self._owner:
            self._owner = None
            threading.Thread(target=self._watch, args=(owner,), name="omni-watch-owner", daemon=True).start()

    def _watch(self, owner: tuple[str, str]) -> None:
        """Serve would give a frozen replica all of its time to drain, with its clients unanswered and its GPUs held."""
        while self._unpolled < OWNER_SILENT_SECONDS:  # counted and not clocked, in case the whole machine sleeps
            time.sleep(1)
            self._unpolled += 1
        log.error("the Serve replica has been silent for %d s, so stage %s ends it", self._unpolled, self._name)
        ray.kill(ray.get_actor(*owner))

    def deliver(self, messages: list[Message]) -> None:
        self._host.deliver(messages)

    @ray.method(concurrency_group="poll")
    def poll(self, wait: bool = True) -> tuple[list[Message], dict[str, Any], str | None]:
        """What is waiting for the front, the statistics, and why the stage crashed if it did. Also the heartbeat."""
        self._unpolled = 0
        if wait:
            self._urgent.wait(GATHER_SECONDS)
            self._filled.wait(HEARTBEAT_SECONDS)
        self._urgent.clear()
        self._filled.clear()
        messages = [self._outbox.popleft() for _ in range(len(self._outbox))]
        return messages, self._host.stats | self._place, self._crash or self._host.hang_reason()

    def _send(self, address: Address, messages: list[Message]) -> None:
        if address == FRONT_ADDRESS:
            self._outbox += copy.deepcopy(messages)  # the stage may reuse its buffers before the next poll
            self._filled.set()
            if not (messages and all(map(_can_wait, messages))):
                self._urgent.set()
        else:
            self._peers[address].deliver.remote(messages)  # a dead peer is for the front to notice

    def _crashed(self, _: Host, reason: str) -> None:
        self._crash = reason
        self._send(FRONT_ADDRESS, [])


def _can_wait(message: Message) -> bool:
    if isinstance(message, Chunk):
        return message.offset > 0 and message.payload.keys() <= {"text"}
    return isinstance(message, Stepped | EdgeComplete)
