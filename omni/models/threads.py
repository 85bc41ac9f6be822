"""How the stages' thread pools share a machine's cores."""

import os

from omni.config import StageConfig
from omni.graph.protocol import StageContext

MAX_DEFAULT_THREADS = 8  # a decode step is bound by memory, so more threads only add waiting

# The stages' pools overlap, so an idle pool must sleep: pools that spin slow each other fivefold.
# A short spin still bridges the gaps between the operators of one step, where a wake-up costs more.
# OpenMP reads these when torch is first imported.
_PASSIVE = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}


def wait_passively() -> None:
    if not os.environ.keys() & _PASSIVE.keys():
        os.environ.update(_PASSIVE)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def core_count() -> int:
    """Those that this process may use, by its affinity and its container's quota."""
    from joblib import cpu_count

    return int(cpu_count())


def thread_count(config: StageConfig, part: float) -> int:
    return config.threads or min(max(1, int(core_count() * part / config.tensor_parallel)), MAX_DEFAULT_THREADS)


def is_crowded(context: StageContext) -> bool:
    """Whether four such stages, a usual pipeline, would have to share cores."""
    return context.device == "cpu" and 4 * context.threads > core_count()
