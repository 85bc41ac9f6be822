"""Attention over the paged cache, in plain torch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.engine.model.cache import KVCache
from omni.engine.scheduling.plan import BLOCK_SIZE, NewRows, Paging, bucket, slots_of


class Layout(NamedTuple):
    """A step's `Paging`, in the form that one backend reads."""

    tensors: tuple[Tensor, ...]
    contexts: tuple[Any, ...] = ()  # what is not a tensor; a step that has any cannot be replayed

    @property
    def slots(self) -> Tensor:
        """[tokens], with any padding that the backend wants at the step's end."""
        return self.tensors[0]


class _Context(NamedTuple):
    """What one sequence's tokens attend to."""

    tokens: slice  # within the step
    blocks: Tensor
    length: int
    mask: Tensor | None  # [tokens, length] True where a token may look; a single token sees everything


def lay_out(cache: KVCache, paging: Paging, bucketed: bool, window: int = 0) -> Layout:
    """The tensors are the slots and then, with `bucketed`, the pages of the decoding sequences, which come first.

    Pages are listed flat, so the work follows the sum of the contexts. A step that only decodes is padded to a power of
    two of tokens and of pages, so that a few shapes cover every decode step. A GPU needs that; on the CPU, one fused
    call for each sequence is faster.
    """
    spans = paging.spans()
    decodes = [span for span in spans if bucketed and len(span[0]) == 1]
    prefills = spans[len(decodes) :]
    if not prefills:
        decodes += [(range(1), [cache.spare_block])] * (bucket(len(decodes)) - len(decodes))
    slots = [slot for span in [*decodes, *prefills] for slot in slots_of(*span)]
    # Pages are read whole, and a masked NaN left by another request would still poison the sum.
    if bucketed and (fresh := [slot // BLOCK_SIZE for slot in slots if slot % BLOCK_SIZE == 0]):
        cache.data.unflatten(2, (-1, BLOCK_SIZE)).index_fill_(2, cache.indices(fresh), 0)
    contexts = []
    start = len(decodes)
    for tokens, blocks in prefills:
        skipped = _first_seen(tokens.start, window) // BLOCK_SIZE
        offset = tokens.start - skipped * BLOCK_SIZE  # of its first token, among the positions that it reads
        mask = None
        if len(tokens) > 1 or window:
            mask = torch.ones(len(tokens), offset + len(tokens), dtype=torch.bool, device=cache.data.device)
            mask = mask.tril_(offset).triu_(offset + 1 - window) if window else mask.tril_(offset)
        rows = slice(start, start + len(tokens))
        contexts.append(_Context(rows, cache.indices(blocks[skipped:]), offset + len(tokens), mask))
        start += len(tokens)
    pages = _pages(cache, decodes, window) if decodes else ()
    return Layout((cache.indices(slots), *pages), tuple(contexts))


def _first_seen(position: int, window: int) -> int:
    return max(0, position + 1 - window) if window else 0


def _pages(cache: KVCache, decodes: Sequence[NewRows], window: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each page's block, the token that reads it, and a bias [pages, 1, BLOCK_SIZE] of -inf for its unseen slots."""
    pages = []  # (block, owner, first slot seen, filled slots)
    for owner, (tokens, table) in enumerate(decodes):
        first = _first_seen(tokens.start, window)
        for start in range(first - first % BLOCK_SIZE, tokens.stop, BLOCK_SIZE):
            pages.append((table[start // BLOCK_SIZE], owner, first - start, tokens.stop - start))
    pages += [(cache.spare_block, 0, 0, 0)] * (bucket(len(pages)) - len(pages))
    blocks, owners, seen, filled = cache.indices(pages).T.contiguous()
    slots = torch.arange(BLOCK_SIZE, device=cache.data.device)
    unseen = (slots < seen[:, None, None]) | (slots >= filled[:, None, None])
    return blocks, owners, torch.zeros_like(unseen, dtype=torch.float32).masked_fill_(unseen, -torch.inf)


def attend(query: Tensor, cache: Tensor, layout: Layout, scale: float) -> Tensor:
    """query [tokens, heads, dim]; cache [2 * kv_heads, slots, dim]. Returns [tokens, heads * dim]."""
    decodes = layout.contexts[0].tokens.start if layout.contexts else query.shape[0]
    parts = [_attend_pages(query[:decodes], cache, scale, *layout.tensors[1:])] if decodes else []
    parts += [_attend_context(query[context.tokens], cache, scale, context) for context in layout.contexts]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _gather(cache: Tensor, blocks: Tensor) -> Tensor:
    return cache.unflatten(1, (-1, BLOCK_SIZE)).index_select(1, blocks)  # [2 * kv_heads, blocks, slots, dim]


def _attend_context(query: Tensor, cache: Tensor, scale: float, context: _Context) -> Tensor:
    """The heads that share a key pass as more queries: CUDA's fused kernels take a mask or shared keys, not both."""
    tokens, heads, dim = query.shape
    keys, values = _gather(cache, context.blocks).flatten(1, 2)[None, :, : context.length].chunk(2, 1)
    grouped = query.transpose(0, 1).reshape(1, keys.shape[1], -1, dim)
    mask = None if context.mask is None else context.mask.repeat(heads // keys.shape[1], 1)
    attended = F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
    return attended.reshape(heads, tokens, dim).transpose(0, 1).flatten(1)


def _attend_pages(query: Tensor, cache: Tensor, scale: float, blocks: Tensor, owner: Tensor, bias: Tensor) -> Tensor:
    """Score each page against its owner's query, then take one softmax over all of an owner's pages."""
    tokens, _, dim = query.shape
    keys, values = _gather(cache, blocks).chunk(2)
    grouped = query.reshape(tokens, len(keys), -1, dim).transpose(0, 1)  # [kv_heads, tokens, group, dim]
    # In float32: Qwen2's keys reach the hundreds, where a 16-bit score is off by more than the softmax can bear.
    scores = torch.add(bias, grouped.float().index_select(1, owner) @ keys.float().mT, alpha=scale)
    page_top = scores.amax(-1, keepdim=True)  # [kv_heads, pages, group, 1]
    top = page_top.new_full((*grouped.shape[:3], 1), -torch.inf)
    top.scatter_reduce_(1, owner.view(1, -1, 1, 1).expand_as(page_top), page_top, "amax")
    weights = scores.sub_(top.index_select(1, owner)).exp_()  # [kv_heads, pages, group, slots]
    # The last column sums the weights, so one pass gathers both numerator and denominator.
    paged = torch.cat([weights.to(values.dtype) @ values, weights.sum(-1, keepdim=True)], -1)
    sums = paged.new_zeros((*grouped.shape[:3], dim + 1)).index_add_(1, owner, paged)
    return (sums[..., :dim] / sums[..., dim:]).transpose(0, 1).reshape(tokens, -1).to(query.dtype)
