import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from omni.engine.kernels.base import Kernels
from omni.engine.sampler import Sampler, SamplingBatch, gumbel
from omni.engine.scheduling.plan import Draw
from omni.engine.transfer import Transfer
from omni.types.sampling import TokenSampling

CPU = torch.device("cpu")
KERNELS = Kernels(CPU, torch.float32, 1)
SETTINGS = st.builds(
    TokenSampling,
    temperature=st.floats(0.1, 2),
    top_k=st.just(0) | st.integers(1, 3100),
    top_p=st.just(1) | st.integers(0, 99).map(lambda percent: percent / 100),
    repetition_penalty=st.just(1) | st.floats(0.5, 2),
)


def theirs(logits, settings, tokens):
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(float(settings.repetition_penalty)),
        transformers.TemperatureLogitsWarper(settings.temperature),
        transformers.TopKLogitsWarper(settings.top_k or len(logits)),
        transformers.TopPLogitsWarper(settings.top_p),
    ]
    scores = transformers.LogitsProcessorList(processors[: 4 if settings.top_p < 1 else 3])
    return scores(torch.tensor([tokens]), logits[None].clone())[0]


def batch_of(draws, vocabulary, sampler=None):
    with Transfer(CPU) as transfer:
        return SamplingBatch(sampler or Sampler(len(draws), vocabulary, KERNELS), draws, transfer)


def scores_of(logits, draws, sampler=None):
    batch = batch_of(draws, logits.shape[1], sampler)
    return batch.warp(batch.adjust(logits))


@pytest.mark.parametrize("on_cpu", [True, False])
@given(st.integers(0, 99), st.lists(SETTINGS, min_size=1, max_size=4), st.data())
def test_scores_equal_transformers_while_sequences_come_and_go(on_cpu, seed, settings, data):
    """There are fewer slots than sequences, and one sequence has no key, as a beam has none."""
    sampler = Sampler(2, 3000, KERNELS)
    replies = [[] for _ in settings]
    for step in range(4):
        batch = data.draw(st.lists(st.sampled_from(range(len(settings))), min_size=1, max_size=2, unique=True))
        logits = 3 * torch.randn(len(batch), 3000, generator=torch.Generator().manual_seed(seed + step))
        draws = [Draw(settings[n], 0, [n, 9, 9], list(replies[n]), key=n or None) for n in batch]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "is_cpu", on_cpu)
            got = scores_of(logits, draws, sampler)
        for n, row, scores in zip(batch, logits, got, strict=True):
            expected = theirs(row, settings[n], [n, 9, *replies[n]])
            both = scores.isfinite() & expected.isfinite()  # rounding may move a cut by top-p past a tiny share
            assert (scores.softmax(0) - expected.softmax(0)).abs().max() < 1e-4
            torch.testing.assert_close(scores[both], expected[both])
            replies[n].append(int(scores.argmax()))


@pytest.mark.parametrize("limit", [{"top_k": 2}, {"top_p": 0.6}])
def test_a_cut_keeps_equal_scores(limit):
    logits = torch.tensor([[0.5, 0.2, 0.2, 0.1]]).log()
    kept = scores_of(logits, [Draw(TokenSampling(temperature=1, **limit), 0)]).isfinite()
    assert kept.tolist() == [[True, True, True, False]]


def test_top_p_sorts_only_what_it_may_keep(monkeypatch):
    sizes = []
    topk = torch.Tensor.topk
    monkeypatch.setattr(torch.Tensor, "topk", lambda self, k: sizes.append(k) or topk(self, k))
    monkeypatch.setattr(torch.Tensor, "sort", None)
    logits = -torch.arange(50_000.0)[None] / 100  # 0.9 of the mass lies in the first 231
    assert scores_of(logits, [Draw(TokenSampling(temperature=1, top_p=0.9), 0)]).isfinite().sum() == 231
    assert max(sizes) <= 1024


def test_a_step_uploads_only_its_new_tokens_and_openais_penalties_count_the_reply():
    sampler = Sampler(2, 4, KERNELS)
    settings = TokenSampling(frequency_penalty=0.5, presence_penalty=0.25)
    batch_of([Draw(settings, 0, [0], [1, 2], key=1)], 4, sampler)
    draws = [Draw(TokenSampling(), 0, [0], [1], banned=[3]), Draw(settings, 0, [0], [None, None, 2], key=1)]
    scores = batch_of(draws, 4, sampler).adjust(torch.zeros(2, 4))
    assert scores.tolist() == [[0, 0, 0, -torch.inf], [0, -0.75, -1.25, 0]]


def test_draws_follow_the_distribution():
    probabilities = torch.tensor([0.3, 0.4, 0.1, 0.0, 0.2])
    draws = [Draw(TokenSampling(temperature=1), seed) for seed in range(4000)]
    tokens = batch_of(draws, 5).sample(probabilities.log().expand(4000, -1))
    torch.testing.assert_close(tokens.bincount(minlength=5) / 4000, probabilities, atol=0.025, rtol=0)


def test_a_draw_is_the_same_alone_and_beside_greedy_ones():
    logits = torch.randn(6, 500)
    draws = [Draw(TokenSampling(temperature=seed % 2), seed) for seed in range(6)]
    alone = [batch_of([draw], 500) for draw in draws]
    together = batch_of(draws, 500)
    assert together.sample(logits).tolist() == [int(one.sample(logits[n : n + 1])) for n, one in enumerate(alone)]
    torch.testing.assert_close(together.noise([2, 3]), torch.cat([one.noise([2, 3]) for one in alone]))
    assert together.noise([3]).any(1).tolist() == [False, True] * 3


def test_the_noise_is_splitmix64():
    published = np.array([6457827717110365317, 3203168211198807973, 9817491932198370423], np.uint64)  # for this seed
    before_last_step = published ^ published >> 31 ^ published >> 62
    uniform = before_last_step.view(np.int32) / 2**32 + 0.5
    np.testing.assert_allclose(gumbel([1234567, None], [6], CPU), [-np.log(-np.log(uniform)), [0] * 6], atol=1e-4)
