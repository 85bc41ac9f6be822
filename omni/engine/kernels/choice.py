"""Which device, dtype and kernels a stage runs on."""

import logging

import torch

from omni.engine import memory
from omni.engine.kernels.base import Kernels
from omni.engine.kernels.cpu import compiler
from omni.errors import ConfigError
from omni.graph.protocol import StageContext
from omni.models.gpu import check_alive

log = logging.getLogger(__name__)


def set_up_torch(context: StageContext) -> tuple[torch.device, torch.dtype]:
    """Call it first, on the stage's thread: it also gives that thread its share of the cores, and its GPU."""
    device = torch.device(context.device)
    torch.set_num_threads(context.threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # cuDNN's attention plans each new shape for half a second, and every prompt has a new shape.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if torch.cuda.current_stream() == torch.cuda.default_stream():  # or stages in one process wait for each other
            torch.cuda.set_stream(torch.cuda.Stream())
        memory.note_start(device)
    return device, getattr(torch, context.config.dtype or ("float32" if device.type == "cpu" else "bfloat16"))


def choose_kernels(context: StageContext) -> Kernels:
    """Sets up torch too. Compiled kernels are ready when it returns."""
    device, dtype = set_up_torch(context)
    wanted = context.config.kernels
    numba_fits = device.type == "cpu" and dtype == torch.float32
    if wanted == "numba" and not numba_fits:
        raise ConfigError(
            f"the numba kernels compute in float32 on a CPU, and this stage has {dtype} on {device}; "
            f"set {context.name}.kernels to auto, or leave out its dtype and set its num_gpus to 0"
        )
    kernels = Kernels(device, dtype, context.threads)
    if wanted == "triton" or (wanted == "auto" and device.type != "cpu"):
        triton = _load_triton(context, device, dtype)
        if isinstance(triton, Kernels):
            return triton
        if wanted == "triton":
            raise ConfigError(f"{triton}, or leave out {context.name}.kernels")
        log.warning("stage %s uses torch's kernels, which are slower: %s", context.name, triton)
        kernels.fallbacks["all"] = triton
    elif wanted != "torch" and numba_fits and not isinstance(compiled := compiler.load_compiled(), str):
        from omni.engine.kernels.cpu.kernels import NumbaKernels

        return NumbaKernels(compiled, context.threads)
    return kernels


def _load_triton(context: StageContext, device: torch.device, dtype: torch.dtype) -> Kernels | str:
    """The kernels, or why Triton cannot run here."""
    try:
        from omni.engine.kernels.gpu.kernels import INTERPRETED, TritonKernels
    except ImportError as error:
        return f"Triton cannot be imported ({error}); install it"
    if device.type == "cpu" and not INTERPRETED:
        raise ConfigError(
            f"the Triton kernels need a GPU, or TRITON_INTERPRET=1 on a CPU; set {context.name}.kernels to auto"
        )
    kernels = TritonKernels(device, dtype, context.threads)
    try:
        kernels.silu_mul(torch.zeros(1, 2, dtype=dtype, device=device))  # any first launch builds Triton's C modules
    except Exception as error:
        check_alive(str(device))
        return (
            f"Triton cannot build its kernels ({type(error).__name__}: {str(error)[-300:]}). It needs a C compiler "
            "and Python.h at run time; on Debian and Ubuntu, install gcc, libc6-dev and python3-dev"
        )
    return kernels
