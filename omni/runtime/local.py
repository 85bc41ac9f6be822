"""The stages on threads of this process, for debuggers and fast tests. It never imports Ray."""

import pickle
import socket
import threading
from functools import partial
from typing import Any

import psutil

from omni.config import Config, KernelSettings
from omni.engine.kernels.cpu.compiler import precompile
from omni.errors import ConfigError, DoesNotFit, OmniError, RanksLost
from omni.graph.graph import Graph
from omni.graph.protocol import StageContext
from omni.graph.route import FRONT
from omni.models.gpu import Memory, gpu_memory, measure
from omni.models.threads import thread_count, wait_passively
from omni.runtime import fit, placement
from omni.runtime.front.router import Router
from omni.runtime.messages import Address, Message
from omni.runtime.worker.host import Host

STOP_SECONDS = 10
WATCH_SECONDS = 0.2
IDLE = {"active": 0, "queued": 0, "paused": 0, "kv_blocks_used": 0}  # the figures of a replica that is gone


class LocalRuntime:
    on_this_machine = True

    def __init__(self, graph: Graph, config: Config) -> None:
        for name, stage in config.stages.items():
            if stage.tensor_parallel > 1:
                raise ConfigError(f"{name}.tensor_parallel needs a process for each rank; use the ray runtime")
        self._graph = graph
        self._config = config
        self._hosts: dict[Address, Host] = {}
        self._last_stats: dict[Address, dict[str, Any]] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self.addresses = placement.addresses(graph, config)

    def start(self, router: Router) -> None:
        self._router = router
        wait_passively()
        gpus = len(gpu_memory())
        allocations = placement.plan(self._graph, self._config, gpus)
        if (needed := placement.gpus_needed(allocations)) > gpus:
            raise ConfigError(f"the stages' num_gpus settings need {needed} GPU(s), and this machine has {gpus}")
        self._allocations = placement.measured(allocations, _measure)
        for address in self.addresses:
            self.restart(address)
        threading.Thread(target=self._watch, name="omni-watchdog", daemon=True).start()

    def restart(self, address: Address) -> None:
        spec = self._graph.stages[address.stage]
        settings = self._config.stage(address.stage)
        allocation = self._allocations[placement.WorkerId(*address)]
        threads = thread_count(settings, spec.cores)
        context = StageContext(
            address.stage, settings, threads, allocation.share, allocation.gpu or 0, limits=self._config.limits
        )
        try:
            host = Host(spec, placement.fitted(spec, context, allocation), self.send, partial(self._lose, address))
        except Exception as error:
            raise start_error(address.stage, error) from error
        with self._lock:
            if self._closed.is_set():
                host.stop(0)
            else:
                self._hosts[address] = host

    def retire(self, address: Address) -> None:
        if host := self._hosts.get(address):
            self._stop(address, host, STOP_SECONDS)

    def _watch(self) -> None:
        while not self._closed.wait(WATCH_SECONDS):
            for address, host in self._hosts.copy().items():
                if reason := host.hang_reason():
                    self._lose(address, host, reason)

    def _lose(self, address: Address, host: Host, reason: str) -> None:
        """A hung thread cannot be ended. It is left behind, and what it may yet send is stale."""
        if self._stop(address, host, 0):
            self._router.died(address, reason)

    def _stop(self, address: Address, host: Host, timeout: float) -> bool:
        """False if it had been stopped already."""
        with self._lock:
            if self._hosts.get(address) is not host:
                return False
            self._last_stats[address] = host.stats | IDLE
            del self._hosts[address]  # lets go of the weights
        host.stop(timeout)
        return True

    def send(self, address: Address, messages: list[Message]) -> None:
        messages = pickle.loads(pickle.dumps(messages, protocol=5))  # as on Ray, stages share no memory
        if address.stage == FRONT:
            self._router.receive(messages)
        elif host := self._hosts.get(address):
            host.deliver(messages)

    def stats(self, address: Address) -> dict[str, Any]:
        host = self._hosts.get(address)
        return (host.stats if host else self._last_stats[address]) | {"node": socket.gethostname()}

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        for address in self.addresses:
            self.retire(address)


def _measure(groups: dict[int, list[placement.WorkerId]]) -> list[Memory]:
    return [measure(group[0].stage, gpu) for gpu, group in groups.items()]


def start_error(stage: str, error: BaseException) -> ConfigError:
    while isinstance(error, RanksLost) and error.__cause__:
        error = error.__cause__
    if isinstance(error, DoesNotFit):
        return error
    reason = error if isinstance(error, OmniError) else f"{type(error).__name__}: {error}"
    return ConfigError(f"stage {stage} could not start: {reason}")


def prefetch(graph: Graph, config: Config) -> None:
    """For stages that will run on this machine: see that they fit, then download and compile in sight of the user."""
    wait_passively()  # before torch is imported to ask about GPUs
    memory = gpu_memory()
    parts = placement.parts(graph, config)
    compiles = False
    allocations = placement.plan(graph, config, len(memory))
    # With too few GPUs Ray may yet get more, and each runtime reports that in its own way.
    gpus = max(len(memory), placement.gpus_needed(allocations))
    try:
        if memory:
            fit.lay_out(graph, config, gpus, max(memory))
    except DoesNotFit as error:
        raise fit.advised(error, graph, config, gpus, max(memory)) from None
    for worker, spec in parts.items():
        if issubclass(spec.settings, KernelSettings) and not (memory and allocations[worker].gpu is not None):
            settings = config.stage(worker.stage)
            if settings.kernels in ("auto", "numba") and settings.dtype in (None, "float32"):
                compiles = True
    weights = sum(spec.size for worker, spec in parts.items() if not worker.replica)
    room = psutil.virtual_memory().total
    if not memory and weights > room:
        raise ConfigError(
            f"{config.served_name} has {weights / 1e9:.0f} GB of weights, and this machine has {room / 1e9:.0f} GB "
            "of memory and no GPU that torch can use; choose a smaller model or a larger machine"
        )
    for spec in graph.stages.values():
        if spec.fetch is not None:
            spec.fetch()
    if compiles:
        precompile()
