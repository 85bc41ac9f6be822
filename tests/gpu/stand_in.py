"""A stand-in GPU for the local runtime. Within `installed()`, torch and the product see one card."""

import contextlib
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from omni.engine.kernels.base import Kernels
from omni.engine.kernels.gpu import kernels
from omni.engine.scheduling.plan import BLOCK_SIZE
from omni.models import gpu
from tests.gpu import device

TOTAL = 80 * 10**9
ONE_LAUNCH = ("matmul", "norm", "add_norm", "silu_mul", "rotate", "route", "routed_matmul", "combine", "gumbel")
ONE_LAUNCH += ("gelu_mul", "delta_rule")


class StandInKernels(kernels.TritonKernels):
    """Triton's layouts and graphs with torch's arithmetic, since Triton's interpreter takes a minute for a reply."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        reference = Kernels(device.CPU, self.dtype, 1)
        for name in ONE_LAUNCH:
            setattr(self, name, partial(device.launch, getattr(reference, name)))

    def attend(self, qkv, heads, cache, layout, scale=None, window=0):
        return device.launch(_attend, qkv, heads, cache, scale, window, *layout.tensors[1:])


def _attend(qkv, heads, cache, scale, window, lengths, batch_slots, tables):
    """As the Triton kernel does, it reads each row's length and blocks from the device. A length of 0 is padding."""
    out = qkv.new_zeros(len(qkv), heads * qkv.shape[2])
    for batch_slot in batch_slots[lengths > 0].unique():
        rows = ((batch_slots == batch_slot) & (lengths > 0)).nonzero()[:, 0]
        places = torch.arange(max(0, lengths[rows].min() - window) if window else 0, lengths[rows].max())
        keys, values = cache[:, tables[batch_slot, places // BLOCK_SIZE] * BLOCK_SIZE + places % BLOCK_SIZE].chunk(2)
        queries = qkv[rows, :heads].transpose(0, 1)
        mask = (places < lengths[rows, None]) & (places >= lengths[rows, None] - (window or 1 << 30))
        attended = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=scale, enable_gqa=True
        )
        out[rows] = attended.transpose(0, 1).flatten(1)
    return out


@contextlib.contextmanager
def installed(taken=0):
    """`taken` are the bytes that other processes hold. Threads that start meanwhile see the card."""
    stream = SimpleNamespace(wait_stream=lambda other: None)
    cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "get_device_properties": lambda index: SimpleNamespace(total_memory=TOTAL),
        "mem_get_info": lambda index: (TOTAL - taken - gpu.CONTEXT_BYTES, TOTAL),
        "current_stream": lambda: stream,
        "default_stream": lambda: None,
        "Stream": lambda: stream,
        "CUDAGraph": device.Graph,
        "graph": device.Graph.capture,
        "is_current_stream_capturing": lambda: device.this_thread.capturing is not None,
    }
    cuda |= dict.fromkeys(["stream", "device"], lambda _: contextlib.nullcontext())
    cuda |= dict.fromkeys(["memory_allocated", "max_memory_allocated", "memory_reserved"], lambda _: 0)
    idle = ["_lazy_init", "set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"]
    cuda |= dict.fromkeys(idle, lambda *_: None)

    def run(thread, plain=threading.Thread.run):
        with device.Device():
            plain(thread)

    with pytest.MonkeyPatch.context() as patch:
        for name, function in cuda.items():
            patch.setattr(torch.cuda, name, function)
        patch.setattr(gpu, "_has_driver", lambda: True)
        patch.setattr(kernels, "TritonKernels", StandInKernels)
        patch.setattr(threading.Thread, "run", run)
        yield
