"""Attention over the paged cache, in plain torch. A faster kernel replaces `paged_attention` and nothing else."""

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.engine.cache import BLOCK_SIZE, Context, KVCache, Layout, Pages


def paged_attention(stored: KVCache, layout: Layout, layer: int, query: Tensor, key_value: Tensor) -> Tensor:
    """Store this step's keys and values, then attend.

    query [rows, heads, dim]; key_value [rows, 2 * kv_heads, dim]. Returns [rows, heads * dim].
    """
    cache = stored.layers[layer]  # [2 * kv_heads, slots, dim]
    cache.index_copy_(1, layout.slots, key_value.transpose(0, 1))
    parts = [_attend_pages(query[: layout.pages.rows], cache, layout.pages)] if layout.pages else []
    parts += [_attend_context(query, cache, layer, context) for context in layout.contexts]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _gather(cache: Tensor, blocks: Tensor) -> Tensor:
    return cache.unflatten(1, (-1, BLOCK_SIZE)).index_select(1, blocks)  # [2 * kv_heads, blocks, slots, dim]


def _attend_context(query: Tensor, cache: Tensor, layer: int, context: Context) -> Tensor:
    if context.rows.stop - context.rows.start < query.shape[0]:
        query = query[context.rows]
    if context.blocks is None:
        keys, values = context.views[layer]
    else:
        keys, values = (
            _gather(cache, context.blocks).flatten(1, 2).narrow(1, 0, context.length).unsqueeze(0).chunk(2, 1)
        )
    if context.mask is None:  # the heads that share a key pass as its rows, so that it is read once
        grouped = query.view(1, keys.shape[1], -1, keys.shape[3])
        return F.scaled_dot_product_attention(grouped, keys, values).reshape(1, -1)
    if context.folded:  # the same for several rows
        group = query.shape[1] // keys.shape[1]
        grouped = query.transpose(0, 1).reshape(1, keys.shape[1], -1, keys.shape[3])
        out = F.scaled_dot_product_attention(grouped, keys, values, context.mask.repeat(group, 1))
        return out.reshape(query.shape[1], len(query), -1).transpose(0, 1).flatten(1)
    out = F.scaled_dot_product_attention(query.transpose(0, 1)[None], keys, values, context.mask, enable_gqa=True)
    return out[0].transpose(0, 1).flatten(1)


def _attend_pages(query: Tensor, cache: Tensor, pages: Pages) -> Tensor:
    """Score each page against its owner's query, then take one softmax over all of an owner's pages."""
    rows, _, dim = query.shape
    owner = pages.owner
    keys, values = _gather(cache, pages.blocks).chunk(2)
    grouped = query.view(rows, len(keys), -1, dim).transpose(0, 1)  # [kv_heads, rows, group, dim]
    # In float32: Qwen2's keys reach the hundreds, where a 16-bit score is off by more than the softmax can bear.
    scores = torch.add(pages.bias, grouped.float().index_select(1, owner) @ keys.float().mT, alpha=dim**-0.5)
    page_top = scores.amax(-1, keepdim=True)  # [kv_heads, pages, group, 1]
    top = page_top.new_full((*grouped.shape[:3], 1), -torch.inf)
    top.scatter_reduce_(1, owner.view(1, -1, 1, 1).expand_as(page_top), page_top, "amax")
    weights = scores.sub_(top.index_select(1, owner)).exp_()  # [kv_heads, pages, group, slots]
    # The last column sums the weights, so one pass gathers both numerator and denominator.
    paged = torch.cat([weights.to(values.dtype) @ values, weights.sum(-1, keepdim=True)], -1)
    sums = paged.new_zeros((*grouped.shape[:3], dim + 1)).index_add_(1, owner, paged)
    return (sums[..., :dim] / sums[..., dim:]).transpose(0, 1).reshape(rows, -1).to(query.dtype)
