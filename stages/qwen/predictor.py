"""The small decoder that predicts a frame's codes after the first."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omni import StageContext
from omni.engine import (
    BLOCK_SIZE,
    Decoder,
    Graphed,
    Kernels,
    Layout,
    Paging,
    Past,
    Prediction,
    Weights,
    bucket,
    buckets,
    fused,
    to_device,
)
from omni.models import BatchSettings

# Fixed in Qwen3-Omni's reference, at temperature 1.
_TOP_K = 50
_TOP_P = 0.8
_NARROWING = "code_predictor.small_to_mtp_projection"  # where the talker is the wider


def projection(weights: Weights, kernels: Kernels, name: str) -> Callable[[Tensor], Tensor]:
    inner, outer = (fused(weights, kernels, f"{name}_projection.linear_fc{i}") for i in (1, 2))
    return lambda x: kernels.matmul(F.silu(kernels.matmul(x, inner)), outer)


class CodePredictor:
    """All of a frame's later codes in one call with fixed shapes, so that one CUDA graph holds the whole loop."""

    def __init__(
        self, context: StageContext, config: Any, weights: Weights, kernels: Kernels, top_k: int | None = None
    ) -> None:
        """With a `top_k`, each call brings each request's temperature and top-p."""
        groups = range(config.num_code_groups - 1)
        self._max_batch = context.settings(BatchSettings).max_batch
        self.first_table = weights.take("model.codec_embedding.weight", kernels.dtype)
        self.decoder = Decoder(config, weights, kernels, "code_predictor.model.", qk_norm=True)
        self.heads = [fused(weights, kernels, f"code_predictor.lm_head.{i}") for i in groups]
        self.tables = torch.stack(
            [weights.take(f"code_predictor.model.codec_embedding.{i}.weight", kernels.dtype) for i in groups]
        )
        self._narrow = fused(weights, kernels, _NARROWING) if f"{_NARROWING}.weight" in weights else None
        self._inputs = [kernels.matmul(table, self._narrow) if self._narrow else table for table in self.tables]
        self._top_k = min(top_k or _TOP_K, config.vocab_size)
        self._tunable = bool(top_k)
        self._groups = torch.arange(len(groups), device=weights.device)
        self._blocks = -(-config.num_code_groups // BLOCK_SIZE)  # that a frame takes
        self._cache = self.decoder.new_cache(bucket(self._max_batch) * self._blocks)
        self._replay = self.decoder.recorded(self._cache)
        self._steps: dict[int, list[tuple[Tensor, Tensor, Layout]]] = {}
        self.graphed = Graphed(self, weights.device)

    @torch.inference_mode()
    def warm_up(self) -> None:
        groups, codes, width = self.tables.shape
        for batch in buckets(self._max_batch if self.graphed.enabled else 1):
            blank = self.tables.new_zeros(batch, width)
            noise = torch.zeros(batch, groups, codes, device=self.tables.device)
            sampling = [noise.new_ones(batch, 2)] if self._tunable else []
            self.graphed(blank, blank, noise, *sampling)

    def complete(self, prediction: Prediction, sampling: Sequence[tuple[float, float]] = ()) -> Tensor:
        """Whole frames [batch, groups], from the talker's first codes."""
        first = prediction.tokens
        count = len(first)
        padding = bucket(count) - count if self.decoder.kernels.bucketed else 0
        inputs = [prediction.hidden, self.first_table[first], prediction.noise(self.tables.shape[:2])]
        if padding:
            inputs = [F.pad(x, (0, 0) * (x.ndim - 1) + (0, padding)) for x in inputs]
        if self._tunable:
            inputs.append(to_device(torch.tensor([*sampling, *[(1.0, 1.0)] * padding]), first.device))
        (rest,) = self.graphed(*inputs)
        return torch.cat([first[:, None], rest[:count]], 1)

    def embed(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, groups] -> the first code's embedding, and the sum of the others', each [batch, width]"""
        return self.first_table[frames[:, 0]], self.tables[self._groups, frames[:, 1:]].sum(1)

    def __call__(self, hidden: Tensor, first: Tensor, noise: Tensor, sampling: Tensor | None = None) -> list[Tensor]:
        """The talker's state and the first code's embedding, each [batch, width] -> [[batch, groups - 1]].

        noise [batch, groups - 1, codes] is Gumbel noise, or zero for a greedy request.
        sampling [batch, 2] is the temperature and the top-p.
        """
        kernels = self.decoder.kernels
        batch = hidden.shape[0]
        if batch not in self._steps:
            self._steps[batch] = [self._lay_out(batch, group) for group in range(len(self.heads))]
        if kernels.bucketed and not kernels.reads_tables:  # its pages are read whole
            self._cache.data[:, :, : batch * self._blocks * BLOCK_SIZE].zero_()
        x = torch.cat([hidden, first])
        codes = []
        x = kernels.matmul(x, self._narrow) if self._narrow else x
        temperature, top_p = (None, _TOP_P) if sampling is None else sampling.split(1, 1)
        steps = zip(self._steps[batch], self.heads, self._inputs, noise.unbind(1), strict=True)
        for (cos, sin, layout), head, table, gumbel in steps:
            if layout.contexts:
                (states,) = self.decoder(x, cos, sin, Past(self._cache, layout))
            else:
                (states,) = self._replay(x, cos, sin, *layout.tensors)
            logits, ids = kernels.matmul(states[-batch:], head).float().topk(self._top_k)
            logits = logits if temperature is None else logits.div_(temperature)
            probabilities = logits.softmax(1)
            logits = logits.masked_fill_(probabilities.cumsum(1).sub_(probabilities) >= top_p, -torch.inf)
            codes.append(ids.gather(1, logits.add_(gumbel.gather(1, ids)).argmax(1, keepdim=True)))
            x = table.index_select(0, codes[-1].view(-1))
        return [torch.cat(codes, 1)]

    def _lay_out(self, batch: int, group: int) -> tuple[Tensor, Tensor, Layout]:
        """The first step's two tokens pass as two sequences that share their blocks, so all steps are decode steps."""
        tables = [list(range(row * self._blocks, (row + 1) * self._blocks)) for row in range(batch)]
        positions = [group + 1] if group else [0, 1]
        paging = Paging.of([(range(at, at + 1), table) for at in positions for table in tables])
        cos, sin = self.decoder.rotary(to_device(torch.from_numpy(paging.lengths - 1), self.decoder.device))
        return cos, sin, self.decoder.kernels.lay_out(self._cache, paging)
