"""Which stage goes on which GPU. Plain arithmetic, shared by both runtimes."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from omni.config import Config, StageConfig
from omni.graph.graph import Graph
from omni.graph.protocol import Size, StageContext, StageSpec
from omni.models.gpu import HEADROOM, Memory, check_fit, fixed_bytes
from omni.models.settings import EngineSettings
from omni.runtime.messages import Address

_MIN_SHARE = 0.01
_LATER_RANK_WORKING = 500_000_000  # bytes; it has no encoder and no head


class WorkerId(NamedTuple):
    """One process of a replica. There are several only with `tensor_parallel`."""

    stage: str
    replica: int = 0
    rank: int = 0


class Need(NamedTuple):
    """In bytes."""

    fixed: float
    cache: float


@dataclass(frozen=True)
class Allocation:
    gpu: int | None = None  # stages with the same number share a device
    share: float = 0.0  # what Ray is asked for, before anybody knows how large the GPU is
    # If placement chose the share: what this stage needs, and what all need that split `pool` of this GPU.
    need: Need | None = None
    total: Need | None = None
    pool: float = 0.0
    # Once the GPU has been measured:
    memory: Memory | None = None
    reserved: float = 0.0  # the shares of all this pipeline's stages there
    neighbours: frozenset[Address] = frozenset()

    def share_of(self, memory: int) -> float:
        """Each stage gets its fixed needs, and the rest goes by need of cache. A lack is shared by size."""
        if self.need is None or self.total is None:
            return self.share * (1 - HEADROOM)
        rest = self.pool * (1 - HEADROOM) * memory - self.total.fixed
        by_cache = rest > 0 and self.total.cache
        part = self.need.cache / self.total.cache if by_cache else self.need.fixed / self.total.fixed
        return (self.need.fixed + rest * part) / memory


def part_of(spec: StageSpec, settings: StageConfig, rank: int = 0) -> StageSpec:
    """The spec with what one rank holds under these settings. The first has all that is not divided."""
    size = spec.sizing(spec.name, settings) if spec.sizing else Size(spec.size, 0)
    ranks = settings.tensor_parallel
    spec = replace(spec, cache=spec.cache // ranks, max_cache=spec.max_cache // ranks)
    if rank and spec.sizing:
        return replace(spec, size=size.divided // ranks, working=_LATER_RANK_WORKING)
    return replace(spec, size=size.total - size.divided + size.divided // ranks)


def measured(
    allocations: dict[WorkerId, Allocation], measure: Callable[[dict[int, list[WorkerId]]], list[Memory]]
) -> dict[WorkerId, Allocation]:
    """With what each GPU has free before any stage loads. `measure` is told which workers are on each."""
    groups: dict[int, list[WorkerId]] = {}
    for worker, allocation in allocations.items():
        if allocation.gpu is not None:
            groups.setdefault(allocation.gpu, []).append(worker)
    result = dict(allocations)
    for group, memory in zip(groups.values(), measure(groups), strict=True):
        reserved = sum(allocations[worker].share for worker in group)
        for worker in group:
            neighbours = frozenset(Address(other.stage, other.replica) for other in group if other != worker)
            result[worker] = replace(allocations[worker], memory=memory, reserved=reserved, neighbours=neighbours)
    return result


def fitted(spec: StageSpec, context: StageContext, allocation: Allocation, rank: int = 0) -> StageContext:
    """Before anything is downloaded: a stage's true share, which it must fit."""
    context = replace(context, gpu_share=allocation.share, neighbours=allocation.neighbours)
    if allocation.memory is None or not spec.size:
        return context
    # What others hold within the part that this pipeline did not reserve costs it nothing.
    total, free = allocation.memory
    memory = int(min(total, free / allocation.reserved))
    share = allocation.share_of(memory)
    check_fit(part_of(spec, context.config, rank), share, memory, total - free if memory < total else 0)
    return replace(context, gpu_share=share * memory / total)


def addresses(graph: Graph, config: Config) -> list[Address]:
    return [Address(name, i) for name in graph.stages for i in range(config.stage(name).replicas)]


def parts(graph: Graph, config: Config) -> dict[WorkerId, StageSpec]:
    return {
        WorkerId(*address, rank): part_of(graph.stages[address.stage], config.stage(address.stage), rank)
        for address in addresses(graph, config)
        for rank in range(config.stage(address.stage).tensor_parallel)
    }


def plan(graph: Graph, config: Config, gpus: int) -> dict[WorkerId, Allocation]:
    """Stages with `num_gpus` get just that. The other model stages spread over the GPUs that are left,
    largest first onto the emptiest, and split each by size. No two ranks of a replica share a GPU.
    Only that rule and `num_gpus` can ask for more than `gpus`.
    """
    specs = parts(graph, config)
    allocations = dict.fromkeys(specs, Allocation())
    asked = {worker: config.stage(worker.stage).num_gpus for worker in specs}
    unreserved: list[float] = []  # that part of each GPU

    def without_siblings(worker: WorkerId, among: Iterable[int]) -> list[int]:
        taken = {allocation.gpu for other, allocation in allocations.items() if other[:2] == worker[:2]}
        return [gpu for gpu in among if gpu not in taken]

    def new_gpu() -> int:
        unreserved.append(1.0)
        return len(unreserved) - 1

    stated = {worker: share for worker, share in asked.items() if share}
    for worker, share in sorted(stated.items(), key=lambda item: -item[1]):
        fitting = [gpu for gpu in without_siblings(worker, range(len(unreserved))) if unreserved[gpu] >= share - 1e-9]
        gpu = fitting[0] if fitting else new_gpu()
        unreserved[gpu] -= share
        allocations[worker] = Allocation(gpu, share)

    sizes = {worker: spec.size for worker, spec in specs.items() if asked[worker] is None and spec.size}
    if not (gpus and sizes):
        return allocations
    groups: dict[int, list[WorkerId]] = {new_gpu(): [] for _ in range(len(unreserved), gpus)}
    used = [gpu for gpu, free in enumerate(unreserved) if free >= _MIN_SHARE * len(sizes) and gpu not in groups]
    if not groups:
        groups = {gpu: [] for gpu in used}
    for worker in sorted(sizes, key=lambda worker: -sizes[worker]):
        # A new GPU here is one more than there are, which the runtime reports.
        usable = without_siblings(worker, groups) or without_siblings(worker, used) or [new_gpu()]
        gpu = min(usable, key=lambda gpu: sum(sizes[other] for other in groups.get(gpu, ())) / unreserved[gpu])
        groups.setdefault(gpu, []).append(worker)
        allocations[worker] = Allocation(gpu)
    for gpu, group in groups.items():
        total = sum(sizes[worker] for worker in group)
        floor = min(_MIN_SHARE, unreserved[gpu] / len(group)) if group else 0
        needs = {worker: _need(specs[worker], config.stage(worker.stage)) for worker in group}
        together = Need(sum(need.fixed for need in needs.values()), sum(need.cache for need in needs.values()))
        for worker in group:
            share = floor + (unreserved[gpu] - floor * len(group)) * sizes[worker] / total
            share = math.floor(share * 1000 + 1e-6) / 1000  # rounded down, so all fit
            allocations[worker] = Allocation(gpu, share, needs[worker], together, unreserved[gpu])
    return allocations


def _need(spec: StageSpec, settings: StageConfig) -> Need:
    stated = settings.read(EngineSettings, spec.name).kv_cache_mb
    return Need(fixed_bytes(spec) + stated * 2**20, 0) if stated else Need(fixed_bytes(spec), spec.cache)


def gpus_needed(allocations: dict[WorkerId, Allocation]) -> int:
    return len({allocation.gpu for allocation in allocations.values()} - {None})
