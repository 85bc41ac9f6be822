"""The room that a pipeline's actors have on a cluster: GPUs and resources as placement groups, and memory."""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from omni.config import Config
from omni.errors import ConfigError
from omni.graph.graph import Graph
from omni.models import gpu
from omni.models.settings import EngineSettings
from omni.runtime import placement
from omni.runtime.placement import WorkerId
from omni.runtime.ray import internals

PROCESS_BYTES = 400e6  # of a stage with a model, beside its weights and cache
_OVER_HALF = 0.51  # two such bundles cannot land on one GPU
Resources = Mapping[str, float]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OwningReplica:
    """The Serve replica that a pipeline runs in."""

    name: str  # its placement groups take it
    actor: tuple[str, str]  # its name and namespace; a handle would have each stage import Serve and the routes
    outgoing: Callable[[], Collection[str]]  # the names of the replicas that it replaces
    on_waiting: Callable[[], object]  # called when it can start only after those have stopped


class Reservation:
    def __init__(self, graph: Graph, config: Config, owner: OwningReplica | None) -> None:
        self._graph = graph
        self._config = config
        self._owner = owner
        self._groups: list[PlacementGroup] = []
        self._name = f"{owner.name if owner else ''}/{uuid.uuid4().hex}"  # a replica may have several pipelines
        self._closed = False

    def make(self) -> None:
        """Sets `allocations`, and each actor's `options`."""
        self.gpus = self._usable_gpus()
        self.allocations = placement.plan(self._graph, self._config, self.gpus)
        self.options: dict[WorkerId, dict[str, Any]] = {}
        needs: dict[WorkerId, Resources] = {}
        for worker, allocation in self.allocations.items():
            settings = self._config.stage(worker.stage)
            resources = dict(settings.resources)
            if settings.accelerator_type:
                resources[f"accelerator_type:{settings.accelerator_type}"] = 0.001
            self.options[worker] = {"resources": resources, "num_gpus": allocation.share}
            if allocation.share:
                needs[worker] = resources | {"GPU": allocation.share}
            elif resources:
                needs[worker] = resources
        if needs:
            self._reserve_resources(needs)
        others = [worker for worker in self.allocations if worker not in needs]
        self._place(others, self._node_for(others))
        self.allocations = placement.measured(self.allocations, self._measure)

    def _reserve_resources(self, needs: dict[WorkerId, Resources]) -> None:
        """One bundle per GPU keeps the workers that share it together."""
        groups: dict[object, list[WorkerId]] = {}
        for worker in needs:
            device = self.allocations[worker].gpu
            groups.setdefault(worker if device is None else device, []).append(worker)
        bundles = [_total(needs[worker] for worker in group) for group in groups.values()]
        for bundle, group in zip(bundles, groups.values(), strict=True):
            if "GPU" in bundle and any(self._config.stage(worker.stage).tensor_parallel > 1 for worker in group):
                bundle["GPU"] = max(bundle["GPU"], _OVER_HALF)
        wanted = _total(bundles)
        must_grow = not _covers(ray.cluster_resources(), wanted) and _covers(internals.autoscaler_limits(), wanted)
        limit = "start_timeout" if must_grow else "placement_timeout"
        timeout = getattr(self._config.limits, limit)
        strategy = "STRICT_PACK" if any(worker.rank for worker in needs) else "PACK"
        if not self._reserve("resources", bundles, timeout, strategy=strategy):
            raise ConfigError(_shortage(needs, timeout, limit))
        for index, group in enumerate(groups.values()):
            self._place(group, PlacementGroupSchedulingStrategy(self._groups[-1], index))

    def _measure(self, groups: dict[int, list[WorkerId]]) -> list[gpu.Memory]:
        """On each GPU's own node, in a process that then ends and so keeps none of it."""
        task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_measured)
        calls = [task.options(**self.options[first]).remote(first.stage) for first, *_ in groups.values()]
        try:
            found: list[Any] = ray.get(calls, timeout=self._config.limits.start_timeout)
        except RayError as error:
            raise ConfigError(f"the GPUs' free memory could not be read: {error}") from error
        for result in found:
            if isinstance(result, ConfigError):
                raise result
        return found

    def _place(self, workers: Iterable[WorkerId], strategy: object) -> None:
        for worker in workers:
            self.options[worker]["scheduling_strategy"] = strategy

    def _usable_gpus(self) -> int:
        """If the cluster's are all taken or yet to be started, plan for one, rather than crawl on the CPU."""
        typed = any(stage.accelerator_type for stage in self._config.stages.values())
        if not (typed or ray.cluster_resources().get("GPU") or internals.autoscaler_limits().get("GPU")):
            return 0
        free = _total([ray.available_resources(), self._outgoing()]).get("GPU", 0)
        if any(stage.tensor_parallel > 1 for stage in self._config.stages.values()):  # then all go on one node
            free = min(free, max(node.get("GPU", 0) for node in _nodes()))
        return max(1, int(free + 1e-6))

    def _outgoing(self) -> Resources:
        """What the pipelines that this one replaces will give back."""
        names = self._owner.outgoing() if self._owner else ()
        if not names:
            return {}
        groups = placement_group_table().values()
        held = [group for group in groups if group["state"] == "CREATED" and group["name"].partition("/")[0] in names]
        return _total(bundle for group in held for bundle in group["bundles"].values())

    def _reserve(self, kind: str, bundles: list[dict[str, float]], timeout: float, **options: Any) -> bool:
        """Adds a group, or says that there is no room. The wait for an outgoing pipeline ends when Serve kills that."""
        group = placement_group(bundles, name=f"{self._name}/{kind}", **options)
        self._groups.append(group)
        deadline = time.monotonic() + timeout
        while not group.wait(min(timeout, 1)):
            if self._closed:
                raise ConfigError("the pipeline is closed")
            if time.monotonic() < deadline:
                continue
            outgoing = self._outgoing()
            nodes = _nodes()
            fits = _covers(_total([ray.available_resources(), outgoing]), _total(bundles))
            each_fits_a_node = all(any(_covers(node, bundle) for node in nodes) for bundle in bundles)
            if self._owner and outgoing and fits and each_fits_a_node:
                self._owner.on_waiting()
                deadline = time.monotonic() + self._config.limits.placement_timeout
            elif not group.wait(1):  # the outgoing one may have gone just now
                remove_placement_group(self._groups.pop())
                return False
        return True

    def _node_for(self, workers: list[WorkerId]) -> object:
        """This node, or another if only that has the memory. With none, they start here all the same."""
        node = ray.get_runtime_context().get_node_id()
        parts = placement.parts(self._graph, self._config)
        needed = 0.0
        for worker in workers:
            if parts[worker].size:
                cache_mb = self._config.settings(worker.stage, EngineSettings).kv_cache_mb or 0
                needed += parts[worker].size + cache_mb * 2**20 + PROCESS_BYTES
        largest = max(resources.get("memory", 0) for resources in _nodes())
        if bundle := int(min(needed, largest)):
            near = {"strategy": "STRICT_PACK", internals.PREFERRED_NODE_OPTION: node}
            if self._reserve("memory", [{"memory": bundle}], self._config.limits.placement_timeout, **near):
                return PlacementGroupSchedulingStrategy(self._groups[-1], 0)
            log.warning("no node has %.1f GB of memory unreserved; starting on this one all the same", needed / 1e9)
        # Not soft, since Ray then puts some actors that need no resources on other nodes.
        return NodeAffinitySchedulingStrategy(node, soft=False)

    def close(self) -> None:
        self._closed = True
        if ray.is_initialized():
            for group in self._groups:
                remove_placement_group(group)


def _measured(stage: str) -> gpu.Memory | ConfigError:
    try:
        return gpu.measure(stage)
    except ConfigError as error:  # returned, since Ray would wrap it in a traceback
        return error


def _nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _covers(present: Resources, wanted: Resources) -> bool:
    return all(amount <= present.get(name, 0) + 1e-6 for name, amount in wanted.items())


def _total(needs: Iterable[Resources]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for need in needs:
        total.update(need)
    return {name: round(amount, 4) for name, amount in total.items()}


def _shortage(needs: dict[WorkerId, Resources], waited: float, limit: str) -> str:
    free = ray.available_resources()
    present = ray.cluster_resources()
    wanted = _total(needs.values())
    short = [name for name, amount in wanted.items() if amount > free.get(name, 0)]
    lines = []
    for name in short or wanted:
        users = ", ".join(f"{worker.stage} {need[name]:g}" for worker, need in needs.items() if name in need)
        lines.append(
            f"{name}: {wanted[name]:g} needed ({users}), {free.get(name, 0):g} free of {present.get(name, 0):g}"
        )
    problem = "lacks resources" if short else "has the resources, but not together on one node or device"
    return (
        f"after {waited:g} s the cluster {problem}. {'; '.join(lines)}. "
        f"Free or add them, lower the stages' num_gpus, tensor_parallel or resources, or raise limits.{limit}"
    )
