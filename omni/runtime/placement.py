"""Which stage goes on which GPU. Plain arithmetic, shared by both runtimes."""

import math
from dataclasses import dataclass

from omni.config import Config
from omni.graph.graph import Graph
from omni.runtime.messages import Address

_MIN_SHARE = 0.01


@dataclass(frozen=True)
class Slot:
    gpu: int | None = None  # stages with the same number share a device
    share: float = 0.0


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
        for address in group:
            share = floor + (room[gpu] - floor * len(group)) * sizes[address] / total
            slots[address] = Slot(gpu, math.floor(share * 1000 + 1e-6) / 1000)  # rounded down, so all fit
    return slots


def gpus_needed(slots: dict[Address, Slot]) -> int:
    return len({slot.gpu for slot in slots.values()} - {None})
