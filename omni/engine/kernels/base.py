"""What a set of kernels does. It knows nothing of the model that calls it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni.engine.cuda_graphs import Step
from omni.engine.model.cache import KVCache
from omni.engine.model.linear import Adapter, Linear, Norm
from omni.engine.quantization.quantized import Matrix, QuantFormat
from omni.engine.scheduling.plan import Paging
from omni.engine.transfer import Transfer

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MIX = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


def gumbel_noise(seeds: Tensor, count: int, stream: int) -> Tensor:
    """seeds [draws, 1] -> [draws, count] of float32 noise. Each 64 bits of SplitMix64 make two values."""
    first = (stream << 32) + 1
    z = seeds.add(torch.arange(first, first + (count + 1) // 2, device=seeds.device), alpha=_GOLDEN)
    for shift, factor in zip((30, 27), _MIX, strict=True):
        z ^= (z >> shift).bitwise_and_((1 << 64 - shift) - 1)  # the mask makes the shift a logical one
        z *= factor
    signed = z.view(torch.int32)[:, :count].bitwise_right_shift_(9)  # 23 bits, which a float32 holds exactly
    uniform = signed.float().add_((1 << 22) + 0.5).mul_(2**-23)
    return uniform.log_().neg_().log_().neg_()


class Layout(NamedTuple):
    """A step's `Paging`, in the form that one set of kernels reads."""

    tensors: tuple[Tensor, ...]
    contexts: tuple[Any, ...] = ()  # what is not a tensor; a step that has any cannot be replayed

    @property
    def slots(self) -> Tensor:
        """[rows], with any rows of padding that the set wants at the step's end."""
        return self.tensors[0]


class Routes(NamedTuple):
    """The (row, expert) pairs of a mixture of experts. All but `shares` are in the set's own form."""

    rows: Tensor  # the input of the first matmul: as a rule [pairs, width], in order of expert
    runs: Tensor  # which pairs belong to which expert
    places: Tensor  # where each pair is
    shares: Tensor  # [rows, chosen]


class Dimensions(NamedTuple):
    """Of a decoder."""

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool
    inner: int  # of an MLP, or of one expert
    experts: int = 0
    chosen: int = 0
    formats: tuple[QuantFormat, ...] = ()  # of its quantized weights


class Kernels(ABC):
    """Activations are [rows, width] in `dtype`. No kernel reads a value on the host, so that a step can be replayed."""

    name: str
    bucketed = False  # whether decode steps are padded to a few shapes, as CUDA graphs need
    reads_tables = False  # whether attention reads `KVCache.tables`, so that a step's shapes depend on its rows alone

    def __init__(self, device: torch.device, dtype: torch.dtype, threads: int) -> None:
        self.device = device
        self.dtype = dtype
        self.threads = threads
        self.fallbacks: dict[str, str] = {}  # the kernels that were replaced by torch's, and why

    def check(self, dimensions: Dimensions) -> None:  # noqa: B027
        """Called by each decoder, before its first step."""

    def use_threads(self, count: int) -> None:
        """For the kernels that follow, on this thread. torch gets what they leave, for the small operators between."""
        if count != torch.get_num_threads():
            torch.set_num_threads(count)

    def record(self, step: Step) -> Step:
        """The same function, perhaps faster. It must do nothing but call kernels and take views of their results.

        Its inputs and outputs have one entry for each row, but for a layout's last tensor.
        """
        return step

    def in_place(self, x: Tensor, change: Callable[[Tensor], object]) -> None:
        """Call what is no kernel, such as a sum over ranks, also in each replay of a recorded step."""
        change(x)

    @abstractmethod
    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        """From `weight` [outputs, inputs] or [experts, outputs, inputs], as a checkpoint stores it."""

    @abstractmethod
    def matmul(self, x: Tensor, linear: Linear) -> Tensor: ...

    def assign(self, adapters: Sequence[Adapter | None], transfer: Transfer) -> Any:
        """Each row's adapter, as `adapt` reads it: one tensor, or by adapter a mask [rows, 1] of the other rows."""
        used = filter(None, dict.fromkeys(adapters))
        return {each: transfer.add(np.array([[row is not each] for row in adapters])) for each in used}

    def adapt(self, x: Tensor, out: Tensor, site: int, assigned: Any) -> None:
        """Add to `out`, the matmul of x at that site, what each row's adapter changes."""
        for adapter, others in assigned.items():
            for part in adapter.parts.get(site, ()):
                narrow = (x @ part.down.T).masked_fill_(others, 0)
                out.narrow(1, part.offset, part.up.shape[1]).addmm_(narrow, part.up)

    def gumbel(self, seeds: Tensor, count: int, stream: int) -> Tensor:
        return gumbel_noise(seeds, count, stream)

    @abstractmethod
    def route(self, x: Tensor, logits: Tensor, chosen: int, normalised: bool) -> Routes:
        """Give each row to its `chosen` likeliest experts. `logits` [rows, experts] may be overwritten."""

    @abstractmethod
    def routed_matmul(self, x: Tensor, linear: Linear, routes: Routes) -> Tensor:
        """x is `routes.rows` or, like the result, has a row for each pair."""

    @abstractmethod
    def combine(self, made: Tensor, routes: Routes, shared: Tensor | None, gate: Tensor | None) -> Tensor:
        """Each row's sum of its experts' results by their shares, and of `shared` times the sigmoid of `gate`."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def add(self, x: Tensor, delta: Tensor, scale: Tensor | None = None) -> Tensor:
        """x + delta * scale, as a new tensor."""

    def add_norm(self, x: Tensor, delta: Tensor, scale: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        """The sum, and its norm."""
        x = self.add(x, delta, scale)
        return x, self.norm(x, norm)

    @abstractmethod
    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """[rows, 2 * width] -> silu(the first half) * the second"""

    @abstractmethod
    def lay_out(self, cache: KVCache, paging: Paging, transfer: Transfer | None = None) -> Layout:
        """With a step's `transfer`, the layout may be good for that step only."""

    @abstractmethod
    def rotate(
        self, qkv: Tensor, heads: int, cos: Tensor, sin: Tensor, norm: Norm | None, cache: Tensor | None = None,
        layout: Layout | None = None,
    ) -> None:  # fmt: skip
        """Norm and turn the queries and keys in place, and write keys and values to one layer's `cache`.

        qkv [rows, heads + 2 * kv_heads, dim]; cos and sin [rows, dim / 2]; norm.weight [heads + kv_heads, dim].
        """

    @abstractmethod
    def attend(self, qkv: Tensor, heads: int, cache: Tensor, layout: Layout) -> Tensor:
        """Causal attention of qkv's queries to the cache -> [rows, heads * dim]"""
