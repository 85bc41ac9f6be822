"""The processes that hold one decoder between them, and how they talk. All are on one machine."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from omni.errors import RanksLost
from omni.graph.protocol import StageContext

# The runtime ends all ranks once one has died, stopped or overrun `step_timeout`. Meanwhile they wait for a request,
# or for the slowest to load, so torch's own limit must not come first.
_TIMEOUT = timedelta(days=3650)


class Ranks:
    def __init__(self, context: StageContext, rank: int, device: torch.device) -> None:
        """Returns once all have come. They meet in a file, so no store listens on a port."""
        self.rank = rank
        self.count = context.config.tensor_parallel
        loopback = socket.if_indextoname(1)
        os.environ |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": f"={loopback}"}
        path = os.path.join(tempfile.gettempdir(), f"omni-ranks-{context.rendezvous_id}")
        backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        store = dist.FileStore(path, self.count)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=self.count, timeout=_TIMEOUT, device_id=device_id
        )
        self._host_group = dist.new_group(backend="gloo", timeout=_TIMEOUT)  # on the host, also beside NCCL
        self.sum(torch.zeros(1, device=device))  # NCCL connects on first use, which a CUDA graph cannot hold
        dist.barrier(self._host_group)
        if rank == 0 and backend == "gloo":  # NCCL's watchdog goes on reading it
            os.unlink(path)

    def sum(self, x: Tensor) -> None:
        dist.all_reduce(x)

    def broadcast(self, x: Tensor) -> None:
        """The first rank's values replace the others'."""
        dist.broadcast(x, 0)

    def least(self, value: float) -> float:
        tensor = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MIN, self._host_group)
        return float(tensor)

    @contextlib.contextmanager
    def together(self, name: str, *arguments: Any) -> Iterator[None]:
        """On the first rank: have the others do `name`, while the block does the same here."""
        try:
            dist.broadcast_object_list([(name, arguments)], 0, self._host_group)
            yield
        except Exception as error:
            raise RanksLost(f"a step of all ranks failed ({type(error).__name__}: {error})") from error

    def listen(self) -> tuple[str, tuple[Any, ...]]:
        """On another rank: what to do next."""
        received: list[Any] = [None]
        dist.broadcast_object_list(received, 0, self._host_group)
        return received[0]
