"""Attention over the paged cache, in plain torch. A faster kernel replaces `paged_attention` and nothing else."""

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.engine.cache import Layout, Prefill


def paged_attention(query: Tensor, key_value: Tensor, cache: Tensor, layout: Layout) -> Tensor:
    """Store this step's keys and values, then attend.

    query [rows, heads, dim]; key_value [rows, 2 * kv_heads, dim]; cache [2 * kv_heads, blocks, slots, dim].
    Returns [rows, heads, dim].
    """
    cache[:, layout.write_block, layout.write_slot] = key_value.transpose(0, 1)
    if not layout.prefills:
        return _attend_singles(query, cache, layout)
    parts = [_attend_singles(query[: layout.singles], cache, layout)] if layout.singles else []
    return torch.cat(parts + [_attend_prefill(query[piece.rows], cache, piece) for piece in layout.prefills])


def _attend_singles(query: Tensor, cache: Tensor, layout: Layout) -> Tensor:
    """Score each page against its owner's query, then take one softmax over all of an owner's pages."""
    rows, heads, dim = query.shape
    owner = layout.owner
    keys, values = cache.index_select(1, layout.pages).chunk(2)  # each [kv_heads, pages, slots, dim]
    grouped = query.view(rows, len(keys), -1, dim).transpose(0, 1)  # [kv_heads, rows, group, dim]
    scores = torch.add(layout.bias, grouped.index_select(1, owner) @ keys.mT, alpha=dim**-0.5)  # float32
    page_top = scores.amax(-1, keepdim=True)  # [kv_heads, pages, group, 1]
    top = page_top.new_full((*grouped.shape[:3], 1), -torch.inf)
    top.scatter_reduce_(1, owner.view(1, -1, 1, 1).expand_as(page_top), page_top, "amax")
    weights = scores.sub_(top.index_select(1, owner)).exp_()  # [kv_heads, pages, group, slots]
    # The last column sums the weights, so one pass gathers both numerator and denominator.
    paged = torch.cat([weights.to(values.dtype) @ values, weights.sum(-1, keepdim=True)], -1)
    sums = paged.new_zeros((*grouped.shape[:3], dim + 1)).index_add_(1, owner, paged)
    return (sums[..., :dim] / sums[..., dim:]).transpose(0, 1).reshape(rows, heads, dim).to(query.dtype)


def _attend_prefill(query: Tensor, cache: Tensor, piece: Prefill) -> Tensor:
    keys, values = (
        cache.index_select(1, piece.pages).flatten(1, 2)[None].chunk(2, 1)
    )  # [1, kv_heads, context, dim]
    out = F.scaled_dot_product_attention(
        query.transpose(0, 1)[None], keys, values, piece.mask, enable_gqa=True
    )
    return out[0].transpose(0, 1)
