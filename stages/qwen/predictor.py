"""The small decoder that predicts a frame's codes after the first."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.engine import (
    BLOCK_SIZE,
    Decoder,
    Graphed,
    Kernels,
    Layout,
    Paging,
    Prediction,
    Weights,
    bucket,
    buckets,
    fused,
    to_device,
)

_TOP_K = 50
_TOP_P = 0.8  # fixed in Qwen3-Omni's reference, at temperature 1
_NARROWING = "code_predictor.small_to_mtp_projection"  # where the talker is the wider


def projection(weights: Weights, kernels: Kernels, name: str) -> Callable[[Tensor], Tensor]:
    inner, outer = (fused(weights, kernels, f"{name}_projection.linear_fc{i}") for i in (1, 2))
    return lambda x: kernels.matmul(F.silu(kernels.matmul(x, inner)), outer)


class CodePredictor:
    """All of a frame's later codes in one call with fixed shapes, so that one CUDA graph holds the whole loop."""

    def __init__(
        self, config: Any, weights: Weights, kernels: Kernels, max_batch: int, top_k: int | None = None
    ) -> None:
        """With a `top_k`, each call brings its rows' own temperature and top-p."""
        groups = range(config.num_code_groups - 1)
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
        self._cache = self.decoder.new_cache(bucket(max_batch) * self._blocks)
        self._replay = self.decoder.recorded(self._cache)
        self._steps: dict[int, list[tuple[Tensor, Tensor, Layout]]] = {}
        self.graphed = Graphed(self, weights.device)

    @torch.inference_mode()
    def warm_up(self, max_batch: int) -> None:
        groups, codes, width = self.tables.shape
        for rows in buckets(max_batch if self.graphed.enabled else 1):
            blank = self.tables.new_zeros(rows, width)
            noise = torch.zeros(rows, groups, codes, device=self.tables.device)
            self.graphed(blank, blank, noise, *[noise.new_ones(rows, 2)] * self._tunable)

    def complete(self, prediction: Prediction, table: Tensor, limits: Sequence[Sequence[float]] = ()) -> Tensor:
        """Whole frames [rows, groups]. `table` embeds a first code."""
        first = prediction.tokens
        count = len(first)
        spare = bucket(count) - count if self.decoder.kernels.bucketed else 0
        noise = prediction.noise(self.tables.shape[:2])
        hidden = prediction.hidden
        embedded = table[first]
        if spare:
            hidden, embedded = (F.pad(each, (0, 0, 0, spare)) for each in (hidden, embedded))
            noise = F.pad(noise, (0, 0, 0, 0, 0, spare))
        own = [to_device(torch.tensor([*limits, *[(1.0, 1.0)] * spare]), first.device)] if self._tunable else []
        (rest,) = self.graphed(hidden, embedded, noise, *own)
        return torch.cat([first[:, None], rest[:count]], 1)

    def embed(self, codes: Tensor) -> Tensor:
        """[rows, groups - 1] -> the sum of their embeddings, [rows, width]"""
        return self.tables[self._groups, codes].sum(1)

    def __call__(self, hidden: Tensor, first: Tensor, noise: Tensor, limits: Tensor | None = None) -> list[Tensor]:
        """The talker's state and the first code's embedding, each [batch, width] -> [[batch, groups - 1]].

        noise [batch, groups - 1, codes] is Gumbel noise, or zero for a greedy request.
        limits [batch, 2] is the temperature and the top-p.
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
        temperature, top_p = (None, _TOP_P) if limits is None else limits.split(1, 1)
        for (cos, sin, layout), head, table, own in zip(
            self._steps[batch], self.heads, self._inputs, noise.unbind(1), strict=True
        ):
            if layout.contexts:
                (states,) = self.decoder(x, cos, sin, (self._cache, layout))
            else:
                (states,) = self._replay(x, cos, sin, *layout.tensors)
            scores, ids = kernels.matmul(states[-batch:], head).float().topk(self._top_k)
            scores = scores if temperature is None else scores.div_(temperature)
            shares = scores.softmax(1)
            scores = scores.masked_fill_(shares.cumsum(1).sub_(shares) >= top_p, -torch.inf)
            codes.append(ids.gather(1, scores.add_(own.gather(1, ids)).argmax(1, keepdim=True)))
            x = table.index_select(0, codes[-1].view(-1))
        return [torch.cat(codes, 1)]

    def _lay_out(self, batch: int, group: int) -> tuple[Tensor, Tensor, Layout]:
        """The first step's two rows pass as two sequences that share their blocks, so all steps are decode steps."""
        tables = [list(range(row * self._blocks, (row + 1) * self._blocks)) for row in range(batch)]
        paging = Paging.of(
            [(range(at, at + 1), table) for at in ([group + 1] if group else [0, 1]) for table in tables]
        )
        cos, sin = self.decoder.rotary(to_device(torch.from_numpy(paging.lengths - 1), self.decoder.device))
        return cos, sin, self.decoder.kernels.lay_out(self._cache, paging)
