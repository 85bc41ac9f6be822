"""The stages on Ray actors: reserve room, start them, and poll each."""

import contextlib
import contextvars
import logging
import os
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import GetTimeoutError, RayError

from omni.config import Config
from omni.errors import ConfigError, DoesNotFit
from omni.graph import families
from omni.graph.graph import Graph
from omni.graph.protocol import StageContext
from omni.models import hub
from omni.runtime import fit, placement
from omni.runtime.front.router import Router
from omni.runtime.local import IDLE, start_error
from omni.runtime.messages import Address, Message
from omni.runtime.ray import cluster
from omni.runtime.ray.actor import SILENT_SECONDS, LoadArgs, StageActor
from omni.runtime.ray.followers import Follower
from omni.runtime.ray.reservation import OwningReplica, Reservation

_NOT_STARTED = IDLE | {"pid": None, "node": None, "steps": 0}
# Each rank sees only its own GPU. On cards without peer access NCCL then fails, unless it keeps to its sockets.
_NO_PEER_ACCESS = "peer access is not supported"
_NCCL_OVER_SOCKETS = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}

log = logging.getLogger(__name__)


class RayRuntime:
    def __init__(self, graph: Graph, config: Config, address: str | None, owner: OwningReplica | None = None) -> None:
        self._graph = graph
        self._config = config
        self._actors: dict[Address, Any] = {}
        self._stats: dict[Address, dict[str, Any]] = {}
        self._pids: dict[Address, list[int]] = {}
        self._loading: dict[Address, Any] = {}
        self._followers: dict[Any, list[Follower]] = {}  # by the first rank's actor; all live and die with it
        self._environments: dict[Address, dict[str, str]] = {}
        self._pollers: dict[Address, threading.Thread] = {}
        self._restarting: set[threading.Thread] = set()
        self._lock = threading.Lock()
        self._reservation = Reservation(graph, config, owner)
        self._owner = owner.actor if owner else None
        self._closed = False
        self._connection = contextlib.ExitStack()
        self._connection.enter_context(cluster.connection(address))
        self.on_this_machine = sum(node["Alive"] for node in ray.nodes()) == 1
        self.addresses = placement.addresses(graph, config)

    def start(self, router: Router) -> None:
        self._router = router
        self._reservation.make()
        self._await_loading({self._load(address): address for address in self.addresses})
        self._register(self.addresses)

    def restart(self, address: Address) -> None:
        """Its bundle is still reserved, and Ray moves that to another node if its own is gone."""
        self._restarting.add(threading.current_thread())
        try:
            loaded = self._load(address)
            timeout = max(self._config.limits.placement_timeout, 60)
            if not ray.wait([self._loading[address].pid.remote()], timeout=timeout)[0]:
                raise ConfigError(f"after {timeout:g} s no node has room for stage {address.stage}; add one")
            self._await_loading({loaded: address})
            self._register([address])
        except BaseException:
            self._kill(self._loading.pop(address, None))
            raise
        finally:
            self._restarting.discard(threading.current_thread())

    def retire(self, address: Address) -> None:
        with self._lock:
            actor = self._actors.pop(address, None)
        self._kill(actor)

    def _load(self, address: Address) -> Any:
        """Start a replica's actors. Returns the first rank's call to `load`."""
        first, *others = self._load_args(address)
        with self._lock:
            if self._closed or not ray.is_initialized():
                raise ConfigError("the pipeline is closed")
            actor = self._loading[address] = self._new_actor(address, 0, address.stage, self._owner)
            self._followers[actor] = []
            for args in others:
                later = self._new_actor(address, args.rank, f"{address.stage}, rank {args.rank}")
                # With the first rank gone, whoever waits for it or polls it ends the others.
                self._followers[actor].append(Follower(later, args, partial(ray.kill, actor)))
        return actor.load.remote(first)

    def _load_args(self, address: Address) -> Iterator[LoadArgs]:
        """For each rank."""
        spec = self._graph.stages[address.stage]
        try:
            pickled = cloudpickle.dumps(spec)
        except Exception as error:
            raise start_error(address.stage, error) from error
        path = [*families.user_folders, *({os.getcwd()} & set(sys.path))]
        environment = self._environments.get(address, {})
        settings = self._config.stage(address.stage)
        shared = StageContext(address.stage, settings, 0, 0, rendezvous_id=uuid.uuid4().hex, limits=self._config.limits)
        for rank in range(settings.tensor_parallel):
            allocation = self._reservation.allocations[placement.WorkerId(*address, rank)]
            yield LoadArgs(pickled, path, dict(hub.commits), shared, spec.cores, allocation, environment, rank)

    def _new_actor(self, address: Address, rank: int, name: str, owner: Any = None) -> Any:
        options = self._reservation.options[placement.WorkerId(*address, rank)]
        return StageActor.options(num_cpus=0, **options).remote(name, owner)  # type: ignore[attr-defined]

    def _loss(self, actor: Any) -> Exception | None:
        return next((follower.loss for follower in self._followers.get(actor, ()) if follower.loss), None)

    def _register(self, addresses: list[Address]) -> None:
        """Every living stage knows the new actors before any request can be sent their way."""
        for address in addresses:
            actor = self._loading[address]
            self._stats[address] = stats = ray.get(actor.poll.remote(wait=False), timeout=60)[1]
            others = ray.get([follower.actor.pid.remote() for follower in self._followers[actor]], timeout=60)
            self._pids[address] = [stats["pid"], *others]
            for follower in self._followers[actor]:
                follower.loaded = True
        with self._lock:  # so that each actor gets its lists in order
            self._actors |= {address: self._loading.pop(address) for address in addresses}
            calls = [actor.set_peers.remote(dict(self._actors)) for actor in self._actors.values()]
        ray.wait(calls, num_returns=len(calls), timeout=SILENT_SECONDS)
        for address in addresses:
            self._pollers[address] = threading.Thread(target=self._poll, args=(address,), name="omni-poll", daemon=True)
            self._pollers[address].start()

    def _await_loading(self, loading: dict[Any, Address]) -> None:
        timeout = self._config.limits.start_timeout
        deadline = time.monotonic() + timeout
        while loading:
            done, _ = ray.wait(list(loading), timeout=max(0, deadline - time.monotonic()))
            if not done:
                late = ", ".join(address.stage for address in loading.values())
                raise ConfigError(f"not ready after {timeout:g} s: {late}; raise limits.start_timeout")
            address = loading.pop(done[0])
            try:
                failure = ray.get(done[0])
            except RayError as error:
                failure = self._loss(self._loading[address]) or start_error(address.stage, error)
            if _NO_PEER_ACCESS in str(failure) and address not in self._environments:
                log.warning("the GPUs of stage %s lack peer access, so its ranks start again without", address.stage)
                self._environments[address] = _NCCL_OVER_SOCKETS  # which NCCL reads once in a process
                self._kill(self._loading.pop(address))
                loading[self._load(address)] = address
                continue
            if isinstance(failure, DoesNotFit):
                raise fit.advised(failure, self._graph, self._config, self._reservation.gpus, failure.memory)
            if failure is not None:
                raise failure

    def _poll(self, address: Address) -> None:
        actor = self._actors[address]
        crash = None
        try:
            while not (self._closed or crash):
                poll = actor.poll.remote()
                for _ in range(SILENT_SECONDS):  # counted and not clocked, so that our own stall is not blamed on it
                    with contextlib.suppress(GetTimeoutError):
                        messages, self._stats[address], crash = ray.get(poll, timeout=1)
                        self._router.receive(messages)
                        break
                    if self._closed:
                        return
                else:
                    crash = f"no heartbeat for {SILENT_SECONDS} s"
        except RayError as error:
            crash = str(self._loss(actor) or f"its process ended ({type(error).__name__})")
        except Exception as error:
            crash = f"its output cannot be read ({type(error).__name__}: {error})"
        if crash and not self._closed and self._actors.get(address) is actor:
            self._kill(actor)
            self._stats[address] |= IDLE
            self._router.died(address, crash)

    def _kill(self, actor: Any) -> None:
        followers = self._followers.pop(actor, [])
        for follower in followers:
            follower.stopped = True
        if actor is not None and ray.is_initialized():
            ray.kill(actor)
            for follower in followers:
                ray.kill(follower.actor)
        for follower in followers:
            follower.thread.join(2)

    def send(self, address: Address, messages: list[Message]) -> None:
        actor = self._actors.get(address)
        if actor and ray.is_initialized():  # or Ray would start a cluster of its own to make the call
            # In an empty context, or Ray counts the call as a child of the Serve request that made it,
            # and a client's disconnect cancels the very abort that it causes.
            contextvars.Context().run(actor.deliver.remote, messages)

    def stats(self, address: Address) -> dict[str, Any]:
        return self._stats.get(address, _NOT_STARTED) | {"pids": self._pids.get(address, [])}

    def close(self) -> None:
        with self._lock:
            self._closed = True
            actors = [*self._actors.values(), *self._loading.values()]
        with self._connection:
            for actor in actors:
                self._kill(actor)
            self._reservation.close()
            # A call to Ray from one of these after the connection has gone would start a new cluster.
            for thread in {*self._pollers.values(), *self._restarting} - {threading.current_thread()}:
                thread.join(2)
