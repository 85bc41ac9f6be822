"""The stages on Ray actors: reserve room, start them, and listen to each."""

import contextlib
import contextvars
import os
import sys
import threading
import time
from collections import Counter
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from omni import families
from omni.config import Config
from omni.errors import ConfigError
from omni.graph import Graph
from omni.messages import Address, Message
from omni.runtime import cluster, placement
from omni.runtime.actor import StageActor
from omni.runtime.local import start_error
from omni.runtime.router import Router

SILENT_SECONDS = 4  # a stage that sends no heartbeat for this long counts as dead until it sends one
_NOT_STARTED = {"pid": None, "node": None, "active": 0, "queued": 0, "paused": 0, "kv_blocks_used": 0, "steps": 0}


class RayRuntime:
    def __init__(self, graph: Graph, config: Config, address: str | None) -> None:
        self._graph = graph
        self._config = config
        self._actors: dict[Address, Any] = {}
        self._stats: dict[Address, dict[str, Any]] = {}
        self._listeners: list[threading.Thread] = []
        self._group: PlacementGroup | None = None
        self._closed = False
        self._connection = contextlib.ExitStack()
        self._connection.enter_context(cluster.connection(address))
        self.on_this_machine = sum(node["Alive"] for node in ray.nodes()) == 1
        self.addresses = placement.addresses(graph, config)

    def start(self, router: Router) -> None:
        slots = placement.plan(self._graph, self._config, _usable_gpus())
        for address, options in self._reserve(slots).items():
            self._actors[address] = StageActor.options(num_cpus=0, **options).remote()  # type: ignore[attr-defined]
        path = [*families.user_folders, *({os.getcwd()} & set(sys.path))]
        loading = {}
        for address, actor in self._actors.items():
            name = address.stage
            try:
                spec = cloudpickle.dumps(self._graph.stages[name])
            except Exception as error:
                raise start_error(name, error) from error
            settings, cores = self._config.stage(name), self._graph.stages[name].cores
            loading[actor.load.remote(name, spec, path, settings, cores, slots[address].share, self._actors)] = name
        self._await_loading(loading)
        for address, actor in self._actors.items():
            self._stats[address] = ray.get(actor.poll.remote(wait=False), timeout=60)[1]
            thread = threading.Thread(target=self._listen, args=(address, router), name="omni-listen", daemon=True)
            thread.start()
            self._listeners.append(thread)

    def _reserve(self, slots: dict[Address, placement.Slot]) -> dict[Address, dict[str, Any]]:
        """Each actor's options. One bundle per GPU keeps the stages that share it together."""
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        options: dict[Address, dict[str, Any]] = {}
        groups: dict[object, list[Address]] = {}
        needs: dict[Address, dict[str, float]] = {}
        for address, slot in slots.items():
            settings = self._config.stage(address.stage)
            need = dict(settings.resources)
            if settings.accelerator_type:
                need[f"accelerator_type:{settings.accelerator_type}"] = 0.001
            options[address] = {"resources": need, "num_gpus": slot.share, "scheduling_strategy": here}
            needs[address] = need | ({"GPU": slot.share} if slot.share else {})
            if needs[address]:
                groups.setdefault(address if slot.gpu is None else slot.gpu, []).append(address)
        if not groups:
            return options

        bundles = [_total([needs[address] for address in group]) for group in groups.values()]
        self._group = placement_group(bundles, strategy="PACK")
        if not self._group.wait(self._config.limits.placement_timeout):
            raise ConfigError(_shortage(needs, self._config.limits.placement_timeout))
        for index, group in enumerate(groups.values()):
            for address in group:
                options[address]["scheduling_strategy"] = PlacementGroupSchedulingStrategy(self._group, index)
        return options

    def _await_loading(self, loading: dict[Any, str]) -> None:
        timeout = self._config.limits.start_timeout
        deadline = time.monotonic() + timeout
        while loading:
            done, _ = ray.wait(list(loading), timeout=max(0, deadline - time.monotonic()))
            if not done:
                late = ", ".join(loading.values())
                raise ConfigError(f"not ready after {timeout:g} s: {late}; raise limits.start_timeout")
            name = loading.pop(done[0])
            try:
                failure = ray.get(done[0])
            except RayError as error:
                raise start_error(name, error) from error
            if failure is not None:
                raise failure

    def _listen(self, address: Address, router: Router) -> None:
        crash = None
        try:
            while not (self._closed or crash):
                poll, silent = self._actors[address].poll.remote(), 0
                while True:
                    try:
                        messages, self._stats[address], crash = ray.get(poll, timeout=1)
                        break
                    except GetTimeoutError:
                        silent += 1  # counted and not clocked, so that a stall of this process is not blamed on it
                        if silent == SILENT_SECONDS:
                            router.set_state(address, f"no heartbeat for {SILENT_SECONDS} s")
                        if self._closed:
                            return
                if silent >= SILENT_SECONDS:
                    router.set_state(address, None)
                router.receive(messages)
        except RayError as error:
            crash = f"its process ended ({type(error).__name__})"
        except Exception as error:
            crash = f"its output cannot be read ({type(error).__name__}: {error})"
        if crash:
            self._stats[address] |= {"active": 0, "queued": 0, "paused": 0, "kv_blocks_used": 0}
            router.set_state(address, crash)

    def send(self, address: Address, messages: list[Message]) -> None:
        if ray.is_initialized():  # or Ray would start a cluster of its own to make the call
            # In an empty context, or Ray counts the call as a child of the Serve request that made it,
            # and a client's disconnect cancels the very abort that it causes.
            contextvars.Context().run(self._actors[address].deliver.remote, messages)

    def stats(self, address: Address) -> dict[str, Any]:
        return self._stats.get(address, _NOT_STARTED)

    def close(self) -> None:
        self._closed = True
        with self._connection:
            if ray.is_initialized():
                for actor in self._actors.values():
                    ray.kill(actor)
                if self._group is not None:
                    remove_placement_group(self._group)
            for thread in self._listeners:
                thread.join(2)


def _usable_gpus() -> int:
    """The free GPUs. If the cluster's are all taken, plan for one and say so, rather than crawl on the CPU."""
    if not ray.cluster_resources().get("GPU"):
        return 0
    return max(1, int(ray.available_resources().get("GPU", 0) + 1e-6))


def _total(needs: list[dict[str, float]]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for need in needs:
        total.update(need)
    return {name: round(amount, 4) for name, amount in total.items()}


def _shortage(needs: dict[Address, dict[str, float]], waited: float) -> str:
    free, present = ray.available_resources(), ray.cluster_resources()
    wanted = _total(list(needs.values()))
    short = [name for name, amount in wanted.items() if amount > free.get(name, 0)]
    lines = []
    for name in short or wanted:
        users = ", ".join(f"{address.stage} {need[name]:g}" for address, need in needs.items() if name in need)
        lines.append(
            f"{name}: {wanted[name]:g} needed ({users}), {free.get(name, 0):g} free of {present.get(name, 0):g}"
        )
    problem = "lacks resources" if short else "has the resources, but not together on one node or device"
    return (
        f"after {waited:g} s the cluster {problem}. {'; '.join(lines)}. "
        "Free or add them, lower the stages' num_gpus or resources, or raise limits.placement_timeout"
    )
