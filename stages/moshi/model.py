"""Moshi's temporal and depth transformers: a row of 17 tokens in, a text token and 8 codes out."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.engine import Kernels, Norm, Rings, StreamingLayer, Weights, streaming_transformer, with_rotated_halves
from stages.moshi.checkpoint import CODEBOOKS, PREFILL_CHUNK, Checkpoint
from stages.moshi.settings import MAX_TOP_K

_EPS = 1e-8
_STEPS = range(CODEBOOKS)  # of the depth transformer. PersonaPlex has 8 more, which guess the caller's codes


class Moshi:
    """Call `attach` once it is known how many calls there is room for."""

    def __init__(self, checkpoint: Checkpoint, weights: Weights, kernels: Kernels) -> None:
        self._checkpoint = checkpoint
        self._weights = weights
        self._kernels = kernels
        tables = [weights.take(f"{name}.weight") for name in ("text_emb", *(f"emb.{i}" for i in range(2 * CODEBOOKS)))]
        self._table = torch.cat(tables)
        self._offsets = torch.tensor([0, *map(len, tables[:-1])]).cumsum(0).to(kernels.device)
        del tables
        self._layers = [self._temporal_layer(f"transformer.layers.{i}") for i in range(checkpoint.num_layers)]
        self._final_norm = self._norm("out_norm")
        self._text_head = kernels.linear(weights.take("text_linear.weight"))

        self._to_depth = kernels.linear(torch.cat([weights.take(f"depformer_in.{step}.weight") for step in _STEPS]))
        names = ("depformer_text_emb", *(f"depformer_emb.{step}" for step in _STEPS[:-1]))
        self._depth_tables = [weights.take(f"{name}.weight") for name in names]
        self._depth_layers = [
            self._depth_layer(f"depformer.layers.{i}") for i in range(checkpoint.depformer_num_layers)
        ]
        self._heads = [kernels.linear(weights.take(f"linears.{step}.weight")) for step in _STEPS]
        self._depth_layouts: dict[int, list[list[Tensor]]] = {}  # by the size of the batch, for each step

    def _norm(self, name: str) -> Norm:
        return Norm(self._weights.take(f"{name}.alpha", self._kernels.dtype).flatten(), _EPS)

    def _attention(self, layer: str, width: int, steps: int) -> list[tuple[Tensor, Tensor]]:
        """Each step's fused input and its output projection. The released files have all steps in one tensor."""
        take = self._weights.take
        name = f"{layer}.self_attn"
        if f"{name}.in_projs.0.weight" in self._weights:
            return [(take(f"{name}.in_projs.{i}.weight"), take(f"{name}.out_projs.{i}.weight")) for i in range(steps)]
        stacked = take(f"{name}.in_proj_weight").split(3 * width), take(f"{name}.out_proj.weight").split(width)
        return [(qkv.clone(), out.clone()) for qkv, out in zip(*stacked, strict=True)][:steps]

    def _layer(self, norms: Sequence[Norm], qkv: Tensor, out: Tensor, gating: str) -> StreamingLayer:
        up, down = (self._weights.take(f"{gating}.linear_{side}.weight") for side in ("in", "out"))
        linear = self._kernels.linear
        return StreamingLayer(norms, linear(qkv), linear(out), linear(up), linear(down))

    def _temporal_layer(self, name: str) -> StreamingLayer:
        ((qkv, out),) = self._attention(name, self._checkpoint.dim, 1)
        norms = [self._norm(f"{name}.norm{number}") for number in (1, 2)]
        return self._layer(norms, with_rotated_halves(qkv, self._checkpoint.num_heads), out, f"{name}.gating")

    def _depth_layer(self, name: str) -> list[StreamingLayer]:
        """One for each step. They share only their norms."""
        norms = [self._norm(f"{name}.norm{number}") for number in (1, 2)]
        attention = self._attention(name, self._checkpoint.depformer_dim, CODEBOOKS)
        return [self._layer(norms, *pair, f"{name}.gating.{step}") for step, pair in enumerate(attention)]

    def attach(self, slots: int) -> None:
        c = self._checkpoint
        temporal = (c.num_layers, c.num_heads, c.dim // c.num_heads, c.window, c.max_period)
        self.rings = Rings(self._kernels, *temporal, slots, max_rows=max(slots, PREFILL_CHUNK), run=PREFILL_CHUNK)
        self.temporal = streaming_transformer(self._layers, self.rings)
        depth = (c.depformer_num_layers, c.depformer_num_heads, c.depformer_dim // c.depformer_num_heads, CODEBOOKS)
        # A frame's steps use these afresh, so a slot here is a row of the batch, which may be padded to twice as many.
        self._depth_rings = Rings(self._kernels, *depth, None, 2 * slots, max_rows=2 * slots)
        by_step = zip(*self._depth_layers, strict=True)
        self._depth = [streaming_transformer(layers, self._depth_rings) for layers in by_step]

    def embed(self, rows: Tensor) -> Tensor:
        """[rows, 17] -> [rows, width]"""
        return F.embedding(rows + self._offsets, self._table).float().sum(1).to(self._kernels.dtype)

    def __call__(self, rows: Tensor, seeds: Tensor, sampling: Tensor, *layout: Tensor) -> list[Tensor]:
        """-> [[calls, 9]]. `sampling` [calls, 2, 2] has the temperature and the top-k, of the text and of the codes."""
        k = self._kernels
        calls = len(rows)
        if calls not in self._depth_layouts:
            by_step = ([(row, step) for row in range(calls)] for step in _STEPS)
            self._depth_layouts[calls] = [self._depth_rings.lay_out(places) for places in by_step]
        text_noise, *code_noise = k.gumbel(seeds, (1 + CODEBOOKS) * MAX_TOP_K, stream=0).chunk(1 + CODEBOOKS, 1)
        hidden = k.norm(self.temporal(self.embed(rows), *layout), self._final_norm)
        tokens = [_sample(k.matmul(hidden, self._text_head), sampling[:, 0], text_noise)]
        for step, projected in enumerate(k.matmul(hidden, self._to_depth).chunk(CODEBOOKS, 1)):
            x = projected + self._depth_tables[step].index_select(0, tokens[-1]).to(projected.dtype)
            x = self._depth[step](x, *self._depth_layouts[calls][step])
            tokens.append(_sample(k.matmul(x, self._heads[step]), sampling[:, 1], code_noise[step]))
        return [torch.stack(tokens, 1)]


def _sample(logits: Tensor, sampling: Tensor, noise: Tensor) -> Tensor:
    """With Gumbel noise, the highest score is a sample. A temperature of 0 leaves the likeliest."""
    temperature, top_k = sampling.split(1, 1)
    best, tokens = logits.float().topk(min(MAX_TOP_K, logits.shape[1]))
    ranks = torch.arange(best.shape[1], device=best.device)
    scores = best.addcmul_(noise[:, : len(ranks)], temperature).masked_fill_(ranks >= top_k, -torch.inf)
    return tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0]
