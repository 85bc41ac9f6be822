"""Whether a pipeline fits some GPUs, and if not, what would. `omni plan` and the start both ask here."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from omni.config import Config
from omni.errors import ConfigError, DoesNotFit
from omni.graph.graph import Graph
from omni.models.gpu import check_fit, fixed_bytes
from omni.models.settings import EngineSettings, ThinkerSettings
from omni.runtime import placement

GB = 0.99 * 2**30  # what a card has for each gigabyte in its name: 85e9 bytes on one of "80 GB"
_CARDS = (12, 16, 24, 32, 40, 48, 80, 96, 141, 192)
_MAX_GPUS = 8


class Placed(NamedTuple):
    """One process. Sizes are in bytes."""

    worker: placement.WorkerId
    gpu: int | None
    share: float
    weights: int
    cache: float
    replies: int | None  # of the default length that it has room for at once, if it has a cache


def lay_out(graph: Graph, config: Config, gpus: int, memory: int) -> list[Placed]:
    """On that many GPUs of `memory` bytes each. Raises DoesNotFit, with no advice."""
    allocations = placement.plan(graph, config, gpus)
    placed = []
    if (needed := placement.gpus_needed(allocations)) > gpus:
        raise DoesNotFit(f"the stages' num_gpus and tensor_parallel settings need {needed} GPU(s), not {gpus}")
    for worker, spec in placement.parts(graph, config).items():
        allocation = allocations[worker]
        settings = config.settings(worker.stage, EngineSettings)
        cache = 0.0
        replies = None
        if allocation.gpu is not None:
            check_fit(spec, allocation.share_of(memory), memory)
        if allocation.gpu is not None and spec.cache:
            spare = max(0, allocation.share_of(memory) * memory - fixed_bytes(spec))
            cache = (settings.kv_cache_mb or 0) * 2**20 or min(spare, spec.max_cache or spare)
            replies = min(settings.max_batch, math.floor(settings.max_batch * cache / spec.cache))
        placed.append(Placed(worker, allocation.gpu, allocation.share_of(memory), spec.size, cache, replies))
    for gpu in {each.gpu for each in placed} - {None}:
        if (held := sum(each.weights + each.cache for each in placed if each.gpu == gpu)) > memory:
            problem = f"the weights and kv_cache_mb on GPU {gpu} come to {held / 1e9:.1f} GB"
            raise DoesNotFit(f"{problem}, and it has {memory / 1e9:.1f} GB; lower kv_cache_mb")
    return placed


def at_once(placed: list[Placed]) -> int | None:
    """How many replies all stages have room for. None if none on a GPU has a cache."""
    replicas: dict[str, dict[int, int]] = {}
    for (stage, replica, _), *_, replies in placed:
        if replies is not None:
            own = replicas.setdefault(stage, {})
            own[replica] = min(replies, own.get(replica, replies))
    return min((sum(own.values()) for own in replicas.values()), default=None)


def advised(error: DoesNotFit, graph: Graph, config: Config, gpus: int, memory: int) -> ConfigError:
    ways = list(_ways(graph, config, gpus, memory)) or ["a smaller model, or num_gpus: 0 to run a stage on the CPU"]
    return ConfigError(f"{error}. What would fit: {'; or '.join(ways)}")


def _ways(graph: Graph, config: Config, gpus: int, memory: int) -> Iterator[str]:
    """For each quantization, the fewest ranks that fit these GPUs. Then, with none, more GPUs or larger ones."""
    name = next(
        (name for name, spec in graph.stages.items() if issubclass(spec.settings, ThinkerSettings) and spec.sizing),
        None,
    )
    stated = any(stage.num_gpus for stage in config.stages.values())
    free = {
        key: stage.model_copy(update={"num_gpus": None}) if stage.num_gpus else stage
        for key, stage in config.stages.items()
    }
    config, own = config.model_copy(update={"stages": free}), config.settings(name or "", ThinkerSettings)

    def first(quantization: str | None, counts: range, sizes: list[int]) -> str | None:
        for count, size, ranks in product(counts, sizes, (1, 2, 4, 8) if name else (1,)):
            changes: dict[str, Any] = {"quantize": quantization, "tensor_parallel": ranks}
            stages = free | ({name: config.stage(name).model_copy(update=changes)} if name else {})
            try:
                replies = at_once(lay_out(graph, config.model_copy(update={"stages": stages}), count, size))
            except ConfigError:
                continue
            if replies != 0:
                words = [f"{count} GPU(s) of {size / GB:.0f} GB"] * ((count, size) != (gpus, memory))
                words += [
                    f"{name}.{key}={value}" for key, value in changes.items() if name and value != getattr(own, key)
                ]
                words += ["no num_gpus settings"] * stated
                return " with ".join(words) + (f" ({replies} at once)" if replies else "")
        return None

    quantizations = [own.quantize, *(each for each in ("int8", "int4") if name and each != own.quantize)]
    ways = [first(quantization, range(gpus, gpus + 1), [memory]) for quantization in quantizations]
    if not ways[0]:
        ways.append(first(own.quantize, range(gpus + 1, _MAX_GPUS + 1), [memory]))
        ways.append(
            first(own.quantize, range(gpus, gpus + 1), [int(GB * card) for card in _CARDS if GB * card > memory])
        )
    yield from filter(None, ways)
