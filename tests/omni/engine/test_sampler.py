import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from omni.engine.sampler import adjust, sample
from omni.sampling import TokenSampling


@given(st.integers(0, 99), st.floats(0.1, 2), st.integers(1, 60), st.floats(0, 1), st.floats(0.5, 2))
def test_scores_equal_transformers(seed, temperature, top_k, top_p, penalty):
    logits = 3 * torch.randn(50, generator=torch.Generator().manual_seed(seed))
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
    settings = TokenSampling(temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=penalty)
    got = adjust(logits, settings, [1, 2, 2], [2, 7])
    torch.testing.assert_close(got, processors(torch.tensor([[1, 2, 2, 2, 7]]), logits[None])[0])


def test_openai_penalties_count_the_reply_alone():
    settings = TokenSampling(frequency_penalty=0.5, presence_penalty=0.25)
    assert adjust(torch.zeros(4), settings, [0], [1, 2, 2]).tolist() == [0, -0.75, -1.25, 0]


def test_draws_follow_the_distribution():
    probabilities = torch.tensor([0.6, 0.3, 0.1, 0.0])
    draws = torch.stack([sample(probabilities.log(), TokenSampling(temperature=1), seed) for seed in range(4000)])
    torch.testing.assert_close(draws.bincount(minlength=4) / 4000, probabilities, atol=0.025, rtol=0)
