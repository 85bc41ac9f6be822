"""Sampling that stays on a GPU: the same work for any number of rows, and no value read on the host.

The host enqueues it while the decoder's graph still runs, so it needs no graph of its own.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni.engine.kernels.base import Kernels
from omni.engine.scheduling.plan import Draws
from omni.engine.transfer import Transfer

_IN_PROMPT = 1 << 30  # in a token's count, beside the times that the reply has it
_WHOLE = 1 << 40  # probabilities are summed as integers, since CUDA's running sum of floats varies from run to run


class Uploaded(NamedTuple):
    """What sampling reads of a `Draws`, on the device."""

    seeds: Tensor  # [draws, 1], as are the next five
    hot: Tensor
    temperature: Tensor  # 1 where it is greedy
    top_k: Tensor  # 0 for none
    top_p: Tensor  # of _WHOLE; 0 for none
    slots: Tensor
    penalties: Tensor  # [3, draws, 1]
    banned: Tensor  # places in the flattened logits
    biases: tuple[Tensor, Tensor] | None  # such places, and what is added there
    masks: tuple[Tensor, Tensor] | None


class DeviceSampler:
    """Each penalised sequence has a slot, whose counts of tokens stay here, so a step uploads only its new tokens."""

    def __init__(self, slots: int, vocabulary: int, kernels: Kernels) -> None:
        self._kernels = kernels
        device = kernels.device
        self._counts = torch.zeros(slots + 1, vocabulary, dtype=torch.int32, device=device)  # the last stays empty
        self._bits = (1 << torch.arange(8, device=device)).to(torch.uint8)
        # Least recently used first: key -> (its slot, how much of its reply is counted).
        self._slots: OrderedDict[Hashable, tuple[int, int]] = OrderedDict((object(), (n, 0)) for n in range(slots))

    def upload(self, draws: Draws, transfer: Transfer) -> Uploaded:
        hot = draws.temperature > 0
        size = self._counts.shape[1]
        top_p = np.where(hot & (draws.top_p < 1), np.maximum(draws.top_p * _WHOLE, 1), 0).astype(np.int64)
        temperature = np.where(hot, draws.temperature, np.float32(1))
        columns = draws.seeds, hot, temperature, _top_k(draws, size), top_p, self._slot(draws, transfer)
        banned = draws.banned[0] * size + draws.banned[1]
        plain = map(transfer.add, [*(each[:, None] for each in columns), draws.penalties[..., None], banned])
        biases = masks = None
        if draws.biases:
            (rows, tokens), amounts = draws.biases
            biases = transfer.add(rows * size + tokens), transfer.add(amounts)
        if draws.masks:
            masks = transfer.add(draws.masks[0]), transfer.add(draws.masks[1])
        return Uploaded._make([*plain, biases, masks])

    def _slot(self, draws: Draws, transfer: Transfer) -> np.ndarray:
        size = self._counts.shape[1]
        slots = np.full(len(draws.each), len(self._slots))
        penalised = np.flatnonzero(_penalised(draws)).tolist()
        if not penalised:
            return slots
        after = self._slots.copy()
        fresh = []
        prompts = []
        replies = []
        for index in penalised:
            if draws.each[index].key in after:
                after.move_to_end(draws.each[index].key)
        for index in penalised:
            draw = draws.each[index]
            slot, counted = after.pop(draw.key) if (known := draw.key in after) else after.popitem(last=False)[1]
            if not known or counted > len(draw.reply):
                fresh.append(slot)
                prompts += [slot * size + token for token in set(draw.prompt)]
                counted = 0
            replies += [slot * size + token for token in draw.reply[counted:]]
            slots[index] = slot
            after[object() if draw.key is None else draw.key] = (slot, len(draw.reply))
        cleared, places = (transfer.add(np.array(each, np.int64)) for each in (fresh, prompts + replies))
        amounts = transfer.add(np.repeat(np.array([_IN_PROMPT, 1], np.int32), [len(prompts), len(replies)]))

        def count() -> None:
            if fresh:
                self._counts.index_fill_(0, cleared, 0)
            self._counts.view(-1).index_add_(0, places, amounts)  # integers, so the order does not matter
            self._slots = after

        transfer.then(count)
        return slots

    def sample(self, logits: Tensor, draws: Draws, uploaded: Uploaded) -> Tensor:
        scores = self.adjust(logits, draws, uploaded)
        return (scores + self.noise(uploaded, scores.shape[1:]) if draws.temperature.any() else scores).argmax(1)

    def noise(self, uploaded: Uploaded, shape: Sequence[int], stream: int = 0) -> Tensor:
        """[draws, *shape]"""
        return self._kernels.gumbel(uploaded.seeds, uploaded.hot, prod(shape), stream).view(-1, *shape)

    def adjust(self, logits: Tensor, draws: Draws, uploaded: Uploaded) -> Tensor:
        """As `sampler.adjust`, but a cut by top-p keeps all equal scores."""
        scores = logits.float()
        size = logits.shape[1]
        if uploaded.biases:  # no place comes twice, so the order of the additions does not matter
            scores = scores.flatten().index_add(0, *uploaded.biases).view(scores.shape)
        if uploaded.masks:
            rows, bits = uploaded.masks
            refused = (bits[..., None] & self._bits == 0).flatten(1)[:, :size]
            scores = scores.index_copy(0, rows, scores.index_select(0, rows).masked_fill_(refused, -torch.inf))
        if draws.banned.size:
            scores = scores.flatten().index_fill(0, uploaded.banned, -torch.inf).view(scores.shape)
        if _penalised(draws).any():
            counts = self._counts[uploaded.slots[:, 0]]
            (repetition, frequency, presence) = uploaded.penalties
            scores = torch.where(counts > 0, torch.where(scores < 0, scores * repetition, scores / repetition), scores)
            if draws.penalties[1:].any():
                said = counts & (_IN_PROMPT - 1)
                scores = scores - frequency * said - presence * (said > 0)
        if not draws.temperature.any():
            return scores
        scores = scores / uploaded.temperature
        top_k = _top_k(draws, size)
        nucleus = (draws.temperature > 0) & (draws.top_p < 1)
        if not (count := size if (nucleus & (top_k == 0)).any() else int(top_k.max())):
            return scores
        best = scores.topk(count).values
        scores = _cut(scores, best, uploaded.top_k)
        if nucleus.any():
            shares = ((best - scores.logsumexp(1, keepdim=True)).exp() * _WHOLE).long()
            scores = _cut(scores, best, (shares.cumsum(1) - shares < uploaded.top_p).sum(1, keepdim=True))
        return scores


def _cut(scores: Tensor, best: Tensor, kept: Tensor) -> Tensor:
    """Drop what is below each row's `kept`th best. A row with 0 keeps all."""
    return scores.masked_fill((scores < best.gather(1, (kept - 1).clamp(min=0))) & (kept > 0), -torch.inf)


def _top_k(draws: Draws, size: int) -> np.ndarray:
    return np.where((draws.temperature > 0) & (draws.top_k < size), np.maximum(draws.top_k, 0), 0)


def _penalised(draws: Draws) -> np.ndarray:
    """A draw with no token before it has nothing to penalise."""
    has_tokens = np.array([bool(draw.prompt or draw.reply) for draw in draws.each])
    return has_tokens & ((draws.penalties[0] != 1) | draws.penalties[1:].any(0))
