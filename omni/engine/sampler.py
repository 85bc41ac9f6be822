"""Choose a batch's tokens. Each one's noise comes from its seed alone, so neither batch mates nor timing change it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from omni.engine.scheduling.plan import Draws
from omni.engine.transfer import to_device

_CANDIDATES = 128  # that top-p looks at first; it mostly keeps far fewer
# [256, 8]: the highest score of each token in a byte of a grammar's mask. `minimum` is vectorised and `where` is not.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.float32(np.inf), np.float32(-np.inf))

Score = list[tuple[int, float]]  # (token, log-probability): the chosen token's, then the likeliest ones'


def sample(logits: Tensor, draws: Draws) -> Tensor:
    """logits [draws, vocabulary] -> [draws] token ids, on the same device."""
    scores = adjust(logits, draws)
    if draws.temperature.any():
        seeds = [int(seed) if hot else None for seed, hot in zip(draws.seeds, draws.temperature, strict=True)]
        scores = gumbel(seeds, scores.shape[1:], scores.device).add_(scores)
    return torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)  # NumPy's is vectorised


def score(logits: Tensor, token: int, top: int) -> Score:
    """From the model's own distribution, before penalties and temperature."""
    logprobs = logits.float().log_softmax(0)
    values, ids = logprobs.topk(top)
    return [(token, float(logprobs[token])), *zip(ids.tolist(), values.tolist(), strict=True)]


def gumbel(seeds: Sequence[int | None], shape: Sequence[int], device: torch.device) -> Tensor:
    """[seeds, *shape] of noise that makes an argmax a draw; zero for None. Rounding almost never changes its winner.

    People keep seeds, so on a CPU a seed's noise must stay what it is.
    """
    noise = torch.zeros(len(seeds), *shape, device=device)
    generator = torch.Generator(device)
    for row, seed in zip(noise, seeds, strict=True):
        if seed is not None:
            row.uniform_(generator=generator.manual_seed(seed)).clamp_(min=1e-20).log_().neg_().log_().neg_()
    return noise


def adjust(logits: Tensor, draws: Draws) -> Tensor:
    """Bias, grammar, penalties, temperature, top-k and top-p, in transformers' order. `logits` is left as it is.

    The repetition penalty covers prompt and reply, as in transformers; OpenAI's two cover the reply.
    """

    def tensor(values: NDArray[Any]) -> Tensor:
        return to_device(torch.from_numpy(values), logits.device)

    scores = logits.float()
    if draws.biases:
        scores = scores.index_put(tuple(tensor(draws.biases[0])), tensor(draws.biases[1]), accumulate=True)
    if draws.masks:
        allowed = np.full((len(scores), draws.masks[1].shape[1]), 255, np.uint8)
        allowed[draws.masks[0]] = draws.masks[1]
        scores = scores.minimum(tensor(_CEILINGS.take(allowed, 0)).flatten(1)[:, : scores.shape[1]])
    if draws.banned.size:
        scores = scores.index_put(tuple(tensor(draws.banned)), scores.new_full((), -torch.inf))
    if draws.seen.size:
        seen = tuple(tensor(draws.seen))
        penalty = tensor(draws.penalties[0, draws.seen[0]])
        old = scores[seen]
        scores = scores.index_put(seen, torch.where(old < 0, old * penalty, old / penalty))
    if draws.said.size:
        pairs, counts = np.unique(draws.said, axis=1, return_counts=True)
        said = tuple(tensor(pairs))
        (frequency, presence) = draws.penalties[1:, pairs[0]]
        scores = scores.index_put(said, scores[said] - tensor(frequency * counts.astype(np.float32)) - tensor(presence))
    if not (hot := draws.temperature > 0).any():
        return scores
    size = scores.shape[1]
    scores = scores / tensor(np.where(hot, draws.temperature, np.float32(1)))[:, None]
    top_k = np.where(hot & (draws.top_k > 0) & (draws.top_k < size), draws.top_k, 0)
    if top_k.any():
        floor = scores.topk(int(top_k.max())).values.gather(1, tensor(np.maximum(top_k - 1, 0))[:, None])
        scores.masked_fill_(scores < floor.masked_fill_(tensor(top_k == 0)[:, None], -torch.inf), -torch.inf)
    if (rows := np.flatnonzero(hot & (draws.top_p < 1))).size:
        count = 2 * int(top_k[rows].max()) if top_k[rows].all() else _CANDIDATES  # twice, since top-k keeps its ties
        scores[tensor(rows)] = _nucleus(scores[tensor(rows)], tensor(draws.top_p[rows].astype(np.float32)), count)
    return scores


def _nucleus(scores: Tensor, top_p: Tensor, count: int) -> Tensor:
    """Keep each row's likeliest tokens until they hold `top_p`. On a CPU `count` are sorted, and more only at need.

    A GPU sorts them all, which costs less than the host's wait to learn whether fewer were enough.
    """
    size = scores.shape[1]
    best, ids = scores.topk(count := min(count, size) if scores.is_cpu else size)
    before = F.pad(scores.softmax(1).gather(1, ids).cumsum(1), (1, 0))  # [rows, count + 1]
    kept = (before[:, :-1] < top_p[:, None]).sum(1, keepdim=True).clamp_(min=1)
    dropped = scores < best.gather(1, kept - 1)
    cut = scores.masked_fill(dropped, -torch.inf)
    if scores.is_cpu:
        short = (before[:, -1] < top_p) & (count < size)
        if short.any():
            cut[short] = _nucleus(scores[short], top_p[short], 8 * count)
        # A cut among equal scores is rare, and falls where transformers' sort leaves it.
        tied = size - np.count_nonzero(dropped.numpy(), 1) > kept[:, 0].numpy()
        for row in np.flatnonzero(tied & ~short.numpy()):
            cut[row, scores[row].sort().indices[: size - int(kept[row])]] = -torch.inf
    return cut
