"""How a stage's share of a GPU divides into weights, working room and KV cache."""

import os

from omni.errors import ConfigError
from omni.graph.protocol import StageSpec

_CONTEXT_BYTES = 0.6e9  # what CUDA takes for each process
_WORKING_PART = 0.04  # of the share, for activations and captured graphs


def gpu_memory() -> list[int]:
    """The bytes of each GPU that this process can see."""
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd"))):
        return []  # saves importing torch to be told so
    import torch

    return [torch.cuda.get_device_properties(i).total_memory for i in range(torch.cuda.device_count())]


def spare_bytes(weights: int, share: float, memory: int) -> float:
    return share * memory * (1 - _WORKING_PART) - _CONTEXT_BYTES - weights


def check_fit(spec: StageSpec, share: float, memory: int) -> None:
    if spec.size and spare_bytes(spec.size, share, memory) <= 0:
        needed = (spec.size + _CONTEXT_BYTES) / (1 - _WORKING_PART)
        raise ConfigError(
            f"stage {spec.name} needs over {needed / 1e9:.1f} GB of GPU memory and would get {share * memory / 1e9:.1f}"
            f" GB ({share:g} of a GPU); raise {spec.name}.num_gpus, use a larger GPU, or set it to 0 for the CPU"
        )
