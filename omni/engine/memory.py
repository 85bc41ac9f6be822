"""How much of a stage's share of a GPU is left for its KV cache, found by trying its largest steps."""

import threading
from collections.abc import Callable, Sequence

import torch

from omni.errors import ConfigError
from omni.graph.protocol import StageContext
from omni.models.gpu import CONTEXT_BYTES
from omni.models.settings import EngineSettings

GRAPH_BYTES = 0.25e9  # they are captured over the real cache, so they cannot be measured before it is sized
SLACK = 1.1  # on the profile run's peak, for the allocator's fragments

_stage = threading.local()  # each stage loads on a thread of its own, also where several share a process


def is_measured(device: torch.device) -> bool:
    return device.type == "cuda"


def note_start(device: torch.device) -> None:
    """Call it before any weight is loaded."""
    torch.cuda.empty_cache()
    vars(_stage).setdefault("before", torch.cuda.memory_reserved(device))


def cache_mb(context: StageContext, device: torch.device, profile_runs: Sequence[Callable[[], object]]) -> float:
    """A stated `kv_cache_mb` is kept. The profile runs are made anyway, since they also compile and warm up."""
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved(device)  # with the allocator's gaps and the encoders' graphs
    loaded = torch.cuda.memory_allocated(device)
    share = context.gpu_share
    torch.cuda.reset_peak_memory_stats(device)
    advice = f"raise {context.name}.num_gpus, or lower limits.max_pixels or its prefill_chunk"
    try:
        for profile_run in profile_runs:
            profile_run()
    except torch.OutOfMemoryError:
        raise ConfigError(f"the largest input allowed does not fit in the GPU's memory; {advice}") from None
    working = SLACK * (torch.cuda.max_memory_allocated(device) - loaded) + GRAPH_BYTES
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    weights = reserved - getattr(_stage, "before", 0)
    spare = min(share * total - CONTEXT_BYTES - weights, free) - working  # Ray does not know of all who hold memory
    stated = context.settings(EngineSettings).kv_cache_mb
    if spare <= 0 and not stated:
        held = f"{weights / 1e9:.1f} GB of weights and {working / 1e9:.1f} GB for the largest input allowed"
        raise ConfigError(f"{held} leave no room for a KV cache in {share:g} of the GPU; {advice}")
    return stated or spare / 2**20
