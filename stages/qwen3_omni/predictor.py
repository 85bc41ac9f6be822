"""The small decoder that predicts a frame's codes after the first."""

from typing import Any

import torch
from torch import Tensor

from omni.engine import BLOCK_SIZE, Decoder, Kernels, Layout, Paging, Weights, bucket, fused, to_device

_TOP_K, _TOP_P = 50, 0.8  # fixed in the reference, at temperature 1


class CodePredictor:
    """All of a frame's later codes in one call with fixed shapes, so that one CUDA graph holds the whole loop."""

    def __init__(self, config: Any, weights: Weights, kernels: Kernels, max_batch: int) -> None:
        groups = range(config.num_code_groups - 1)
        self.decoder = Decoder(config, weights, kernels, "code_predictor.model.", qk_norm=True)
        self.heads = [fused(weights, kernels, f"code_predictor.lm_head.{i}") for i in groups]
        self.tables = torch.stack(
            [weights.take(f"code_predictor.model.codec_embedding.{i}.weight", kernels.dtype) for i in groups]
        )
        self._groups = torch.arange(len(groups), device=weights.device)
        self._blocks = -(-config.num_code_groups // BLOCK_SIZE)  # that a frame takes
        self._cache = self.decoder.new_cache(bucket(max_batch) * self._blocks)
        self._replay = self.decoder.recorded(self._cache)
        self._steps: dict[int, list[tuple[Tensor, Tensor, Layout]]] = {}

    def embed(self, codes: Tensor) -> Tensor:
        """[rows, groups - 1] -> the sum of their embeddings, [rows, width]"""
        return self.tables[self._groups, codes].sum(1)

    def __call__(self, hidden: Tensor, first: Tensor, noise: Tensor) -> list[Tensor]:
        """The talker's state and the first code's embedding, each [batch, width] -> [[batch, groups - 1]].

        noise [batch, groups - 1, codes] is Gumbel noise, or zero for a greedy request.
        """
        kernels, batch = self.decoder.kernels, hidden.shape[0]
        if batch not in self._steps:
            self._steps[batch] = [self._lay_out(batch, group) for group in range(len(self.heads))]
        if kernels.bucketed and not kernels.reads_tables:  # its pages are read whole
            self._cache.data[:, :, : batch * self._blocks * BLOCK_SIZE].zero_()
        x, codes = torch.cat([hidden, first]), []
        for (cos, sin, layout), head, table, own in zip(
            self._steps[batch], self.heads, self.tables, noise.unbind(1), strict=True
        ):
            if layout.contexts:
                (states,) = self.decoder(x, cos, sin, (self._cache, layout))
            else:
                (states,) = self._replay(x, cos, sin, *layout.tensors)
            scores, ids = kernels.product(states[-batch:], head).float().topk(min(_TOP_K, own.shape[1]))
            shares = scores.softmax(1)
            scores = scores.masked_fill_(shares.cumsum(1).sub_(shares) >= _TOP_P, -torch.inf)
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
