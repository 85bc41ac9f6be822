import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from omni.engine.sampler import adjust, sample
from omni.engine.scheduling.plan import Draw, Draws
from omni.types.sampling import TokenSampling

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


@given(st.integers(0, 99), st.lists(SETTINGS, min_size=1, max_size=4), st.booleans())
def test_a_mixed_batchs_scores_equal_transformers_row_by_row(seed, settings, with_ties):
    logits = 3 * torch.randn(len(settings), 3000, generator=torch.Generator().manual_seed(seed))
    logits = logits.bfloat16().float() if with_ties else logits
    got = adjust(logits, Draws.of([Draw(each, 0, [1, 2, 2], [2, 7]) for each in settings]))
    for row, each, scores in zip(logits, settings, got, strict=True):
        torch.testing.assert_close(scores, theirs(row, each, [1, 2, 2, 2, 7]))


def test_top_p_sorts_only_what_it_may_keep(monkeypatch):
    sizes = []
    topk = torch.Tensor.topk
    monkeypatch.setattr(torch.Tensor, "topk", lambda self, k: sizes.append(k) or topk(self, k))
    monkeypatch.setattr(torch.Tensor, "sort", None)
    logits = -torch.arange(50_000.0)[None] / 100  # 0.9 of the mass lies in the first 231
    assert adjust(logits, Draws.of([Draw(TokenSampling(temperature=1, top_p=0.9), 0)])).isfinite().sum() == 231
    assert max(sizes) <= 1024


def test_openai_penalties_count_the_reply_alone_and_bans_hold_for_their_own_row():
    penalised = Draw(TokenSampling(frequency_penalty=0.5, presence_penalty=0.25), 0, [0], [1, 2, 2])
    scores = adjust(torch.zeros(2, 4), Draws.of([Draw(TokenSampling(), 0, [0], [1], banned=[3]), penalised]))
    assert scores.tolist() == [[0, 0, 0, -torch.inf], [0, -0.75, -1.25, 0]]


def test_draws_follow_the_distribution():
    probabilities = torch.tensor([0.6, 0.3, 0.1, 0.0])
    draws = Draws.of([Draw(TokenSampling(temperature=1), seed) for seed in range(4000)])
    tokens = sample(probabilities.log().expand(4000, -1), draws)
    torch.testing.assert_close(tokens.bincount(minlength=4) / 4000, probabilities, atol=0.025, rtol=0)


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"temperature": 1}, [191, 3044, 1383, 698, 769, 2859, 618, 2688]),
        ({"temperature": 0.7, "top_p": 0.5}, [191, 3044, 3843, 1549, 769, 1736, 327, 2688]),
        (
            {"temperature": 0.9, "top_k": 40, "top_p": 0.8, "repetition_penalty": 1.05, "frequency_penalty": 0.5},
            [191, 1193, 1193, 1176, 1176, 1108, 242, 191],
        ),
    ],
)
def test_a_stored_seed_draws_what_it_drew_in_the_first_release(fields, tokens):
    logits = 3 * torch.arange(5000.0).mul(0.37).sin()
    settings = TokenSampling(**fields)
    draws = [Draw(settings, 7**power, [4, 21], [38, 38]) for power in range(1, 23, 3)]
    assert sample(logits.expand(9, -1), Draws.of([Draw(TokenSampling(), 0), *draws]))[1:].tolist() == tokens
