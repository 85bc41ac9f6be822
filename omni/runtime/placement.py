"""Which stage goes on which GPU. Plain arithmetic, shared by both runtimes."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from omni.config import Config
from omni.graph.graph import Graph
from omni.graph.protocol import StageContext, StageSpec
from omni.models.gpu import check_fit, fixed_bytes, memory_of
from omni.runtime.messages import Address

_MIN_SHARE = 0.01


class Need(NamedTuple):
    """In bytes."""

    fixed: float
    cache: float


@dataclass(frozen=True)
class Slot:
    gpu: int | None = None  # stages with the same number share a device
    share: float = 0.0  # what Ray is asked for, before anybody knows how large the GPU is
    # If placement chose the share: what this stage needs, and what all need that split `pool` of this GPU.
    need: Need | None = None
    total: Need | None = None
    pool: float = 0.0

    def share_of(self, memory: int) -> float:
        """Each stage gets its fixed needs, and the rest goes by need of cache. A lack is shared by size."""
        if self.need is None or self.total is None:
            return self.share
        rest = self.pool * memory - self.total.fixed
        by_cache = rest > 0 and self.total.cache
        part = self.need.cache / self.total.cache if by_cache else self.need.fixed / self.total.fixed
        return (self.need.fixed + rest * part) / memory


def fitted(spec: StageSpec, context: StageContext, slot: Slot) -> StageContext:
    """On the stage's own node, and before anything is downloaded: its true share, which it must fit."""
    if (memory := memory_of(context)) is None or not spec.size:
        return context
    check_fit(spec, share := slot.share_of(memory), memory)
    return replace(context, gpu_share=share)


def addresses(graph: Graph, config: Config) -> list[Address]:
    return [Address(name, i) for name in graph.stages for i in range(config.stage(name).replicas)]


def plan(graph: Graph, config: Config, gpus: int) -> dict[Address, Slot]:
    """Stages with `num_gpus` get just that. The other model stages spread over the GPUs that are left,
    largest first onto the emptiest, and split each by size. Only `num_gpus` can ask for more than `gpus`.
    """
    slots = dict.fromkeys(addresses(graph, config), Slot())
    asked = {address: config.stage(address.stage).num_gpus for address in slots}
    room: list[float] = []  # the unclaimed part of each GPU
    for address, share in sorted(((a, s) for a, s in asked.items() if s), key=lambda item: -item[1]):
        gpu = next((i for i, free in enumerate(room) if free >= share - 1e-9), len(room))
        room[gpu : gpu + 1] = [(room[gpu] if gpu < len(room) else 1.0) - share]
        slots[address] = Slot(gpu, share)

    sizes = {a: graph.stages[a.stage].size for a in slots if asked[a] is None and graph.stages[a.stage].size}
    if not (gpus and sizes):
        return slots
    spare = range(len(room), gpus)
    room += [1.0] * len(spare)
    usable = spare or [gpu for gpu, free in enumerate(room) if free >= _MIN_SHARE * len(sizes)]
    if not usable:
        usable, room = [len(room)], [*room, 1.0]  # one more than there is, which the runtime reports
    groups: dict[int, list[Address]] = {gpu: [] for gpu in usable}
    for address in sorted(sizes, key=lambda address: -sizes[address]):
        groups[min(groups, key=lambda gpu: sum(sizes[a] for a in groups[gpu]) / room[gpu])].append(address)
    for gpu, group in groups.items():
        total = sum(sizes[address] for address in group)
        floor = min(_MIN_SHARE, room[gpu] / len(group)) if group else 0
        needs = {address: _need(graph, config, address.stage) for address in group}
        together = Need(sum(need.fixed for need in needs.values()), sum(need.cache for need in needs.values()))
        for address in group:
            share = floor + (room[gpu] - floor * len(group)) * sizes[address] / total
            share = math.floor(share * 1000 + 1e-6) / 1000  # rounded down, so all fit
            slots[address] = Slot(gpu, share, needs[address], together, room[gpu])
    return slots


def _need(graph: Graph, config: Config, name: str) -> Need:
    spec, stated = graph.stages[name], config.stage(name).kv_cache_mb
    return Need(fixed_bytes(spec) + stated * 2**20, 0) if stated else Need(fixed_bytes(spec), spec.cache)


def gpus_needed(slots: dict[Address, Slot]) -> int:
    return len({slot.gpu for slot in slots.values()} - {None})
