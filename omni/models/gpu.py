"""The GPUs that a process can use, and whether a stage fits its share of one."""

import gc
import os
import sys
import threading
from typing import NamedTuple

from omni.errors import ConfigError, DoesNotFit
from omni.graph.protocol import StageSpec

CONTEXT_BYTES = 0.6e9  # what CUDA takes for each process
HEADROOM = 0.05  # the part of a GPU's memory that no stage is given, since their needs are estimates
CAPTURING = threading.Lock()  # while a CUDA graph is captured, a process can capture no other nor synchronise


class Memory(NamedTuple):
    """Of one GPU, in bytes."""

    total: int
    free: float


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


def measure(stage: str, index: int = 0) -> Memory:
    """Of the GPU that a stage was given. Ray hands out any that it was told of, so torch has the last word."""
    if index < len(gpu_memory()):
        import torch

        gc.collect()  # an earlier pipeline of this process may have left its weights and graphs
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(index)
        return Memory(total, min(total, free + CONTEXT_BYTES))  # the stages' needs count this process's context
    if _has_driver():
        why = "its torch is built without CUDA, or sees no device"
        fix = "install a torch for CUDA"
    else:
        why = "its machine has no driver for one"
        fix = "install the driver (in Docker, add --gpus all)"
    raise ConfigError(
        f"stage {stage} was given a GPU, but {why}; {fix}, or run on the CPU with num_gpus: 0 for each stage"
    )


def check_alive(device: str) -> None:
    """Call it after a failure. An illegal access or a device assert makes every later call in the process fail."""
    torch = sys.modules.get("torch")
    if not (device.startswith("cuda") and torch and torch.cuda.is_initialized()):
        return
    try:
        with CAPTURING:
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        raise RuntimeError(f"CUDA cannot go on in this process: {str(error).splitlines()[0]}") from error


def fixed_bytes(spec: StageSpec) -> float:
    """What a stage needs before it has any cache."""
    return spec.size + spec.working + CONTEXT_BYTES


def check_fit(spec: StageSpec, share: float, memory: int, taken: float = 0) -> None:
    """`memory` is without the bytes that others have `taken`."""
    if spec.size and share * memory + 1 < fixed_bytes(spec):
        others = f", since other processes hold {taken / 1e9:.1f} GB of that GPU" if taken >= 0.5e9 else ""
        error = DoesNotFit(
            f"stage {spec.name} needs over {fixed_bytes(spec) / 1e9:.1f} GB of GPU memory and would get "
            f"{share * memory / 1e9:.1f} GB ({share:.2g} of a GPU){others}"
        )
        error.memory = memory
        raise error
