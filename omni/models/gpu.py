"""The GPUs that a process can use, and whether a stage fits its share of one."""

import logging
import os

from omni.errors import ConfigError, DoesNotFit
from omni.graph.protocol import StageContext, StageSpec

CONTEXT_BYTES = 0.6e9  # what CUDA takes for each process

log = logging.getLogger(__name__)


def _has_driver() -> bool:
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")))


def gpu_memory() -> list[int]:
    """The bytes of each GPU that this process can see."""
    if not _has_driver():
        return []  # saves importing torch to be told so
    import torch

    try:  # the count comes from the driver alone, so it finds a card that CUDA then cannot use
        return [torch.cuda.get_device_properties(i).total_memory for i in range(torch.cuda.device_count())]
    except RuntimeError as error:
        raise ConfigError(
            f"this machine has a GPU that torch, built for CUDA {torch.version.cuda}, cannot use. The driver may be "
            "too old (CUDA 13 needs 580): update it, install a torch for the CUDA that nvidia-smi shows, or set "
            f"CUDA_VISIBLE_DEVICES to nothing to run on the CPU. torch says: {str(error).splitlines()[0]}"
        ) from None


def memory_of(context: StageContext) -> int | None:
    """Of the GPU that a stage was given. Ray may be told of GPUs that are not there, so None comes with a warning."""
    if not context.gpu_share:
        return None
    if context.gpu_index < len(memory := gpu_memory()):
        return memory[context.gpu_index]
    why = "this torch is built without CUDA, or sees none" if _has_driver() else "this machine has no driver for one"
    log.warning("stage %s was given a GPU, but runs on the CPU: %s", context.name, why)
    return None


def fixed_bytes(spec: StageSpec) -> float:
    """What a stage needs before it has any cache."""
    return spec.size + spec.working + CONTEXT_BYTES


def check_fit(spec: StageSpec, share: float, memory: int) -> None:
    if spec.size and share * memory + 1 < fixed_bytes(spec):
        error = DoesNotFit(
            f"stage {spec.name} needs over {fixed_bytes(spec) / 1e9:.1f} GB of GPU memory and would get "
            f"{share * memory / 1e9:.1f} GB ({share:.2g} of a GPU)"
        )
        error.memory = memory
        raise error
