"""Choose one token. The noise comes from a seed alone, so neither batch mates nor timing can change it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omni.engine.graphs import to_device
from omni.sampling import TokenSampling

_GREEDY_BELOW = 1e-5  # dividing by less would overflow

Score = list[tuple[int, float]]  # (token, log-probability): the chosen token's, then the likeliest ones'


def sample(
    logits: Tensor, settings: TokenSampling, seed: int, prompt: Sequence[int] = (), reply: Sequence[int] = ()
) -> Tensor:
    """logits [vocabulary] -> a 0-d token id, on the same device."""
    scores = adjust(logits, settings, prompt, reply)
    return scores.argmax() if is_greedy(settings) else (scores + gumbel(scores, seed)).argmax()


def score(logits: Tensor, token: int, top: int) -> Score:
    """From the model's own distribution, before penalties and temperature."""
    logprobs = logits.float().log_softmax(0)
    values, ids = logprobs.topk(top)
    return [(token, float(logprobs[token])), *zip(ids.tolist(), values.tolist(), strict=True)]


def is_greedy(settings: TokenSampling) -> bool:
    return settings.temperature < _GREEDY_BELOW


def gumbel(like: Tensor, seed: int) -> Tensor:
    """Noise that makes an argmax a draw. Unlike a draw by running sum, rounding almost never changes its winner."""
    generator = torch.Generator(like.device).manual_seed(seed)
    uniform = torch.rand(like.shape, generator=generator, device=like.device).clamp_(min=1e-20)
    return uniform.log_().neg_().log_().neg_()


def adjust(logits: Tensor, settings: TokenSampling, prompt: Sequence[int], reply: Sequence[int]) -> Tensor:
    """Penalties, temperature, top-k and top-p, in transformers' order. `logits` is left as it is.

    The repetition penalty covers prompt and reply, as in transformers; OpenAI's two cover the reply.
    """
    scores = logits.float()
    if settings.repetition_penalty != 1 and (prompt or reply):
        seen = to_device(torch.tensor([*prompt, *reply]), scores.device)
        old, penalty = scores[seen], settings.repetition_penalty
        scores = scores.index_put((seen,), torch.where(old < 0, old * penalty, old / penalty))
    if (settings.frequency_penalty or settings.presence_penalty) and reply:
        counts = torch.bincount(torch.tensor(reply), minlength=len(scores)).to(scores.device)
        scores = scores - settings.frequency_penalty * counts - settings.presence_penalty * (counts > 0)
    if is_greedy(settings):
        return scores
    scores = scores / settings.temperature
    if 0 < settings.top_k < len(scores):
        scores.masked_fill_(scores < scores.topk(settings.top_k).values[-1], -torch.inf)
    if settings.top_p < 1:
        ascending, order = scores.sort()
        tail = ascending.softmax(0).cumsum(0) <= 1 - settings.top_p
        tail[-1] = False
        scores.scatter_(0, order, ascending.masked_fill_(tail, -torch.inf))
    return scores
