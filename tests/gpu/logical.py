"""For the workers of a test cluster whose GPUs are only logical: each has 80 GB, and its stages compute on the CPU."""

from pathlib import Path

from omni import StageContext
from omni.models import gpu

# Set while the cluster starts, so that each of its workers calls `install`.
ENVIRONMENT = {
    "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": f"{__name__}.install",
    "PYTHONPATH": str(Path(__file__).parents[2]),
}


def install():
    gpu.measure = lambda stage: gpu.Memory(80 * 10**9, 80 * 10**9)
    StageContext.device = "cpu"
