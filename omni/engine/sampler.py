"""Choose a batch's tokens. Each one's noise comes from its seed alone, so neither batch mates nor timing change it.

On a GPU no value is read on the host, which enqueues the work while the decoder's CUDA graph still runs.
"""

from collections.abc import Callable, Hashable, Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from omni.engine.kernels.base import Kernels, gumbel_noise
from omni.engine.scheduling.plan import Draw
from omni.engine.transfer import Transfer, to_device
from omni.types.sampling import TokenSampling

_CANDIDATES = 128  # that top-p looks at first on a CPU; it mostly keeps far fewer
_IN_PROMPT = 1 << 30  # in a token's count, beside the times that the output has it
_ONE = 1 << 40  # probabilities are summed as integers, since CUDA's running sum of floats varies from run to run

Score = list[tuple[int, float]]  # (token, log-probability): the chosen token's, then the likeliest ones'
Processor = Callable[[Tensor], Tensor]  # of float32 scores [draws, vocabulary], which it may overwrite


class Sampler:
    """Keeps on the device each penalized sequence's counts of tokens, so that a step uploads only its new ones."""

    def __init__(self, slots: int, vocabulary: int, kernels: Kernels) -> None:
        self.kernels = kernels
        self.vocabulary = vocabulary
        self._counts = torch.empty(slots + 1, vocabulary, dtype=torch.int32, device=kernels.device)
        self._counts[-1].zero_()  # for the draws with no penalty
        # Least recently used first: a draw's key -> its slot, and how many of its output tokens are counted there.
        self._slots: dict[Hashable, tuple[int, int]] = {object(): (slot, 0) for slot in range(slots)}
        # [256, 8]: the highest score of each token in a byte of a grammar's mask. A CPU vectorizes `minimum` only.
        allowed = torch.arange(256)[:, None] >> torch.arange(8) & 1
        self._ceilings = to_device(torch.where(allowed == 1, torch.inf, -torch.inf), kernels.device)

    def processors(self, draws: Sequence[Draw], transfer: Transfer) -> list[Processor]:
        """Those that any draw needs, in transformers' order. They can run once the transfer has been made."""
        stages = (self._bias, self._grammar, self._penalties)
        return [processor for stage in stages if (processor := stage(draws, transfer))]

    def _bias(self, draws: Sequence[Draw], transfer: Transfer) -> Processor | None:
        biases: dict[int, float] = {}  # by place in the flattened scores
        for row, draw in enumerate(draws):
            biases |= {row * self.vocabulary + int(token): amount for token, amount in draw.bias.items()}
            biases |= {row * self.vocabulary + token: -np.inf for token in draw.banned}
        if not biases:
            return None
        places = transfer.add(np.array(list(biases), np.int64))
        amounts = transfer.add(np.array(list(biases.values()), np.float32))
        return lambda scores: scores.flatten().index_add_(0, places, amounts).view(scores.shape)

    def _grammar(self, draws: Sequence[Draw], transfer: Transfer) -> Processor | None:
        masks = {row: np.frombuffer(draw.allowed, np.uint8) for row, draw in enumerate(draws) if draw.allowed}
        if not masks:
            return None
        rows = transfer.add(np.array(list(masks), np.int64))
        bits = transfer.add(np.stack(list(masks.values())))

        def mask(scores: Tensor) -> Tensor:
            ceilings = self._ceilings.index_select(0, bits.flatten().int()).view(len(rows), -1)
            return scores.index_copy_(0, rows, scores.index_select(0, rows).minimum(ceilings[:, : self.vocabulary]))

        return mask

    def _penalties(self, draws: Sequence[Draw], transfer: Transfer) -> Processor | None:
        """The repetition penalty covers prompt and output, as in transformers; OpenAI's two cover the output."""
        amounts = [(s.repetition_penalty, s.frequency_penalty, s.presence_penalty) for s in (d.settings for d in draws)]
        with_tokens = {row: draw for row, draw in enumerate(draws) if draw.prompt or draw.reply}
        penalized = {row: draw for row, draw in with_tokens.items() if amounts[row] != (1, 0, 0)}
        if not penalized:
            return None
        slots = np.full(len(draws), len(self._slots))
        slots[list(penalized)] = self._count(list(penalized.values()), transfer)
        uploaded_slots = transfer.add(slots)
        penalties = transfer.add(np.array(amounts, np.float32))
        has_openai_penalty = any(frequency or presence for _, frequency, presence in amounts)

        def penalize(scores: Tensor, counts: Tensor, penalties: Tensor) -> Tensor:
            repetition, frequency, presence = penalties.unbind(-1)
            scores = torch.where(counts > 0, torch.where(scores < 0, scores * repetition, scores / repetition), scores)
            if not has_openai_penalty:
                return scores
            in_output = counts & (_IN_PROMPT - 1)
            return scores - frequency * in_output - presence * (in_output > 0)

        def process(scores: Tensor) -> Tensor:
            if not scores.is_cpu:
                return penalize(scores, self._counts.index_select(0, uploaded_slots), penalties[:, None])
            # A CPU needs no wait to learn which few tokens have a count.
            found = [np.flatnonzero(self._counts.numpy()[slot] != 0) for slot in slots]
            rows = torch.from_numpy(np.repeat(np.arange(len(slots)), list(map(len, found))))
            tokens = torch.from_numpy(np.concatenate(found))
            counts = self._counts[uploaded_slots[rows], tokens]
            return scores.index_put_((rows, tokens), penalize(scores[rows, tokens], counts, penalties[rows]))

        return process

    def _count(self, draws: Sequence[Draw], transfer: Transfer) -> list[int]:
        """Give each draw a slot, whose counts are up to date once the transfer has been made."""
        table = self._slots.copy()
        known = [table.pop(draw.key, None) for draw in draws]
        slots = []
        fresh = []
        prompt_places: list[int] = []
        output_places: list[int] = []
        for draw, entry in zip(draws, known, strict=True):
            slot, counted = entry or table.pop(next(iter(table)))
            if entry is None or counted > len(draw.reply):
                fresh.append(slot)
                prompt_places += [slot * self.vocabulary + token for token in set(draw.prompt)]
                counted = 0
            output_places += [slot * self.vocabulary + token for token in draw.reply[counted:]]
            slots.append(slot)
            table[object() if draw.key is None else draw.key] = (slot, len(draw.reply))
        cleared = transfer.add(np.array(fresh, np.int64))
        places = transfer.add(np.array(prompt_places + output_places, np.int64))
        amounts = transfer.add(np.array([_IN_PROMPT] * len(prompt_places) + [1] * len(output_places), np.int32))

        def count() -> None:
            if fresh:
                self._counts.index_fill_(0, cleared, 0)
            self._counts.view(-1).index_add_(0, places, amounts)  # integers, so the order does not matter
            self._slots = table

        transfer.then(count)
        return slots


class SamplingBatch:
    """One step's draws, as tensors on the device. It can be used once the transfer has been made."""

    def __init__(self, sampler: Sampler, draws: Sequence[Draw], transfer: Transfer) -> None:
        self._kernels = sampler.kernels
        self._size = len(draws)
        self._processors = sampler.processors(draws, transfer)
        self._random = {row: draw for row, draw in enumerate(draws) if not draw.settings.greedy}
        if self._random:
            self._rows = transfer.add(np.array(list(self._random), np.int64))
            self._seeds = transfer.add(np.array([[draw.seed] for draw in self._random.values()], np.int64))
            self.warp = _warper([draw.settings for draw in self._random.values()], sampler.vocabulary, transfer)

    def adjust(self, logits: Tensor) -> Tensor:
        """With bias, grammar and penalties. `logits` is left as it is."""
        scores = logits.to(torch.float32, copy=bool(self._processors))
        for processor in self._processors:
            scores = processor(scores)
        return scores

    def scores(self, logits: Tensor) -> Tensor:
        """With each draw's noise too, so that the highest is its sample."""
        scores = self.adjust(logits)
        if not self._random:
            return scores
        noise = self._kernels.gumbel(self._seeds, scores.shape[1], stream=0)
        if len(self._random) == self._size:
            return noise.add_(self.warp(scores))
        return scores.index_copy(0, self._rows, noise.add_(self.warp(scores.index_select(0, self._rows))))

    def sample(self, logits: Tensor) -> Tensor:
        """logits [draws, vocabulary] -> [draws] token ids, on the same device."""
        return _argmax(self.scores(logits))

    def noise(self, shape: Sequence[int]) -> Tensor:
        """[draws, *shape] of further Gumbel noise from the same seeds, or zero where they are greedy."""
        if len(self._random) == self._size:
            return self._kernels.gumbel(self._seeds, prod(shape), stream=1).view(-1, *shape)
        noise = torch.zeros(self._size, prod(shape), device=self._kernels.device)
        if self._random:
            noise.index_copy_(0, self._rows, self._kernels.gumbel(self._seeds, prod(shape), stream=1))
        return noise.view(-1, *shape)


def _warper(settings: Sequence[TokenSampling], vocabulary: int, transfer: Transfer) -> Processor:
    """Temperature, top-k and top-p. The last two keep all scores that equal the lowest one kept."""
    ks = [each.top_k if 0 < each.top_k < vocabulary else 0 for each in settings]
    ps = [max(1, int(each.top_p * _ONE)) if each.top_p < 1 else 0 for each in settings]
    temperature = transfer.add(np.array([[each.temperature] for each in settings], np.float32))
    # Each [draws, 1]: the index of the last token that top-k keeps, whether there is no top-k, and top-p or 0.
    last_kept = transfer.add(np.array([[max(0, k - 1)] for k in ks], np.int64))
    no_top_k = transfer.add(np.array([[not k] for k in ks]))
    top_p = transfer.add(np.array([[p] for p in ps], np.int64))
    unbounded = any(p and not k for k, p in zip(ks, ps, strict=True))

    def warp(scores: Tensor) -> Tensor:
        scores = scores / temperature
        count = max(ks)
        if unbounded:  # a GPU sorts all, which costs less than the host's wait to learn whether fewer were enough
            count = min(max(count, _CANDIDATES), vocabulary) if scores.is_cpu else vocabulary
        if not count:
            return scores
        best = scores.topk(count).values
        if any(ks):
            floor = best.gather(1, last_kept)
            scores.masked_fill_(scores < (floor if all(ks) else floor.masked_fill_(no_top_k, -torch.inf)), -torch.inf)
        if any(ps):
            scores.masked_fill_(scores < _top_p_floor(scores, best, top_p), -torch.inf)
        return scores

    return warp


def _top_p_floor(scores: Tensor, best: Tensor, top_p: Tensor) -> Tensor:
    """[rows, 1]: the lowest score that top-p keeps. A CPU sorts more than `best` for the rows that need it."""
    probabilities = ((best - scores.logsumexp(1, keepdim=True)).exp() * _ONE).long()
    cumulative = probabilities.cumsum(1)
    floor = _kth(best, (cumulative - probabilities < top_p).sum(1, keepdim=True))
    if scores.is_cpu and best.shape != scores.shape and (short := cumulative[:, -1] < top_p[:, 0]).any():
        scores = scores[short]
        best = scores.topk(min(8 * best.shape[1], scores.shape[1])).values
        floor[short] = _top_p_floor(scores, best, top_p[short])
    return floor


def _kth(best: Tensor, k: Tensor) -> Tensor:
    """Each row's kth of `best`, or -inf where k is 0."""
    return best.gather(1, (k - 1).clamp(min=0)).masked_fill_(k == 0, -torch.inf)


def _argmax(scores: Tensor) -> Tensor:
    return torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)  # NumPy's is vectorized


def score(logits: Tensor, token: int, top: int) -> Score:
    """From the model's own distribution, before penalties and temperature."""
    logprobs = logits.float().log_softmax(0)
    values, ids = logprobs.topk(top)
    return [(token, float(logprobs[token])), *zip(ids.tolist(), values.tolist(), strict=True)]


def gumbel(seeds: Sequence[int | None], shape: Sequence[int], device: torch.device) -> Tensor:
    """[seeds, *shape] of noise that makes an argmax a sample; zero for None."""
    rows = torch.tensor([(seed or 0, seed is not None) for seed in seeds], dtype=torch.int64).view(-1, 2)
    values, is_random = to_device(rows, device).split(1, 1)
    return gumbel_noise(values, prod(shape), stream=0).mul_(is_random).view(-1, *shape)
