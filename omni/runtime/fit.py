"""Whether a pipeline fits some GPUs, and if not, what would. `omni plan` and the start both ask here."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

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
        share = allocation.share_of(memory)
        cache = 0.0
        replies = None
        if allocation.gpu is not None:
            check_fit(spec, share, memory)
        if allocation.gpu is not None and spec.cache:
            spare = max(0, share * memory - fixed_bytes(spec))
            cache = (settings.kv_cache_mb or 0) * 2**20 or min(spare, spec.max_cache or spare)
            replies = min(settings.max_batch, math.floor(settings.max_batch * cache / spec.cache))
        placed.append(Placed(worker, allocation.gpu, share, spec.size, cache, replies))
    for gpu in {process.gpu for process in placed} - {None}:
        held = sum(process.weights + process.cache for process in placed if process.gpu == gpu)
        if held > memory:
            problem = f"the weights and kv_cache_mb on GPU {gpu} come to {held / 1e9:.1f} GB"
            raise DoesNotFit(f"{problem}, and it has {memory / 1e9:.1f} GB; lower kv_cache_mb")
    return placed


def at_once(placed: list[Placed]) -> int | None:
    """How many replies all stages have room for. None if none on a GPU has a cache."""
    by_stage: dict[str, dict[int, int]] = {}
    for process in placed:
        if process.replies is not None:
            stage, replica, _ = process.worker
            by_replica = by_stage.setdefault(stage, {})
            by_replica[replica] = min(process.replies, by_replica.get(replica, process.replies))
    return min((sum(by_replica.values()) for by_replica in by_stage.values()), default=None)


def advised(error: DoesNotFit, graph: Graph, config: Config, gpus: int, memory: int) -> ConfigError:
    ways = _ways(graph, config, gpus, memory) or ["a smaller model, or num_gpus: 0 to run a stage on the CPU"]
    return ConfigError(f"{error}. What would fit: {'; or '.join(ways)}")


def _ways(graph: Graph, config: Config, gpus: int, memory: int) -> list[str]:
    """For each quantization, the fewest ranks that fit these GPUs. Then, with none, more GPUs or larger ones."""
    resizable = (spec for spec in graph.stages.values() if spec.sizing)
    thinker = next((spec.name for spec in resizable if issubclass(spec.settings, ThinkerSettings)), "")
    current = config.settings(thinker, ThinkerSettings)
    pinned = [name for name, stage in config.stages.items() if stage.num_gpus]
    for name in pinned:
        config = _changed(config, name, {"num_gpus": None})

    def first_fit(quantize: str | None, counts: Sequence[int], sizes: Sequence[int]) -> str | None:
        options = [{"quantize": quantize, "tensor_parallel": ranks} for ranks in (1, 2, 4, 8)] if thinker else [{}]
        for count, size, changes in product(counts, sizes, options):
            try:
                replies = at_once(lay_out(graph, _changed(config, thinker, changes), count, size))
            except ConfigError:
                continue
            if replies == 0:
                continue
            words = [f"{thinker}.{key}={value}" for key, value in changes.items() if value != getattr(current, key)]
            if (count, size) != (gpus, memory):
                words.insert(0, f"{count} GPU(s) of {size / GB:.0f} GB")
            if pinned:
                words.append("no num_gpus settings")
            return " with ".join(words) + (f" ({replies} at once)" if replies else "")
        return None

    quantizations = [current.quantize, "int8", "int4"] if thinker else [current.quantize]
    ways = [first_fit(quantize, [gpus], [memory]) for quantize in dict.fromkeys(quantizations)]
    if not ways[0]:
        larger = [int(GB * card) for card in _CARDS if GB * card > memory]
        ways.append(first_fit(current.quantize, range(gpus + 1, _MAX_GPUS + 1), [memory]))
        ways.append(first_fit(current.quantize, [gpus], larger))
    return [way for way in ways if way]


def _changed(config: Config, stage: str, changes: Mapping[str, object]) -> Config:
    settings = config.stage(stage).model_copy(update=changes)
    return config.model_copy(update={"stages": config.stages | {stage: settings}})
