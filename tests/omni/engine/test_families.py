"""Each family of thinkers against transformers, on tiny random checkpoints."""

import dataclasses
import functools
import json

import peft
import pytest
import torch
import transformers

import omni
from omni.models import language_model_parameters
from omni.models.architectures import ARCHITECTURES, text_config
from omni.types.events import collect
from tests.omni.engine import checkpoints
from tests.omni.engine.test_adapters import train

# Short of the windows and of the original length, across those, and far past them.
PROMPTS = ["Hi", "The quick brown fox jumps over the lazy dog, and then it rests.", "Why is the sky blue? " * 15]
TOKENS = 40
LOCAL = ["mistral", "gemma3_text", "qwen3_5_text"]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: checkpoints.build(family, tmp_path_factory.mktemp(family)))


reference = functools.cache(checkpoints.reference)


def together(pipeline, prompts, **fields):
    streams = [pipeline.stream(prompt, max_tokens=TOKENS, **fields) for prompt in prompts]
    return [collect(list(stream)) for stream in streams]


def stats(pipeline):
    return pipeline.stats()["stages"][0]


@pytest.mark.parametrize("kernels", ["numba", "torch"])
@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_greedy_tokens_equal_transformers_alone_from_the_cache_and_batched(folder_of, family, kernels):
    folder = folder_of(family)
    expected = [reference(folder, prompt, TOKENS) for prompt in PROMPTS]
    assert len({token for tokens in expected for token in tokens}) > 5
    with checkpoints.thinker(folder, kernels=kernels, prefill_chunk=64) as pipeline:
        assert [list(pipeline.generate(prompt, max_tokens=TOKENS).tokens) for prompt in PROMPTS] == expected
        cached = together(pipeline, PROMPTS)
        assert [list(reply.tokens) for reply in cached] == expected
        assert cached[-1].usage.cached_tokens >= 256
        assert [list(reply.tokens) for reply in together(pipeline, PROMPTS, cache_salt="anew")] == expected


@pytest.mark.parametrize("family", [*LOCAL, "phi4"])
def test_beams_several_replies_and_logprobs_equal_transformers(folder_of, family):
    folder = folder_of(family)
    with checkpoints.thinker(folder) as pipeline:
        beams = pipeline.generate(PROMPTS[2], max_tokens=TOKENS, beam_width=3)
        assert list(beams.tokens) == reference(folder, PROMPTS[2], TOKENS, num_beams=3)
        several = pipeline.generate(PROMPTS[1], max_tokens=TOKENS, n=2)
        assert [list(choice.tokens) for choice in several.choices] == [reference(folder, PROMPTS[1], TOKENS)] * 2


def test_granites_logits_are_scaled(folder_of):
    folder = folder_of("granite")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], return_tensors="pt")
    with torch.no_grad():
        expected = checkpoints.oracle(folder)(**inputs).logits[0, -1].log_softmax(0).max().item()
    with checkpoints.thinker(folder) as pipeline:
        assert pipeline.generate("Hi", max_tokens=1, logprobs=True).logprobs[0].logprob == pytest.approx(
            expected, abs=1e-4
        )


@pytest.mark.parametrize(("family", "megabytes"), [("mistral", 0.2), ("gemma3_text", 0.5), ("qwen3_5_text", 0.28)])
def test_replies_are_the_same_when_they_are_paused(folder_of, family, megabytes):
    folder = folder_of(family)
    prompts = [f"{number}" for number in range(6)]
    settings = {"kv_cache_mb": megabytes, "scheduler_policy": "max_utilization", "prefill_chunk": 32}
    with checkpoints.thinker(folder, **settings) as pipeline:
        streams = [
            pipeline.stream(prompt, max_tokens=150, sampling={"thinker": {"min_tokens": 150}}) for prompt in prompts
        ]
        found = [list(collect(list(stream)).tokens) for stream in streams]
        assert stats(pipeline)["pauses"]
    assert found == [reference(folder, prompt, 150, min_new_tokens=150) for prompt in prompts]


def test_a_window_lets_a_context_outgrow_the_cache(folder_of):
    folder = folder_of("mistral")
    with checkpoints.thinker(folder, kv_cache_mb=0.15, prefill_chunk=32) as pipeline:
        assert stats(pipeline)["kv_blocks_total"] * 32 < 200
        assert list(pipeline.generate(PROMPTS[2], max_tokens=TOKENS).tokens) == reference(folder, PROMPTS[2], TOKENS)


def test_a_follow_up_to_qwen3_5_reads_only_the_last_turns(folder_of):
    messages = [{"role": "user", "content": PROMPTS[2]}]
    with checkpoints.thinker(folder_of("qwen3_5")) as pipeline:
        first = pipeline.generate(messages=messages, max_tokens=5)
        messages += [{"role": "assistant", "content": "As it is."}, {"role": "user", "content": "Go on."}]
        warm, cold = (pipeline.generate(messages=messages, max_tokens=20, cache_salt=salt) for salt in (None, "cold"))
    assert warm.usage.cached_tokens > first.usage.prompt_tokens - 64
    assert warm.tokens == cold.tokens


@pytest.mark.parametrize("family", ["mistral", "gemma3_text", "phi4"])
@pytest.mark.parametrize("draft", ["copy", "other"])
def test_drafts_change_no_token(folder_of, family, draft):
    folder = folder_of(family)
    with checkpoints.thinker(folder, draft=folder if draft == "copy" else folder_of("qwen2_sliding")) as pipeline:
        assert list(pipeline.generate(PROMPTS[1], max_tokens=TOKENS).tokens) == reference(folder, PROMPTS[1], TOKENS)
        assert stats(pipeline)["accepted_tokens" if draft == "copy" else "draft_tokens"]


@pytest.mark.parametrize("family", ["gemma3", "phi4", "granite4", "qwen3_5", "qwen3_moe"])
def test_int8_keeps_the_first_tokens_chance(folder_of, family):
    def logprob(**settings):
        forced = {"thinker": {"forced_tokens": reference(folder_of(family), PROMPTS[1], TOKENS)[:1]}}
        with checkpoints.thinker(folder_of(family), **settings) as pipeline:
            return pipeline.generate(PROMPTS[1], max_tokens=1, logprobs=True, sampling=forced).logprobs[0].logprob

    assert 0 < abs(logprob(quantize="int8") - logprob()) < 0.3


@pytest.mark.parametrize(
    ("family", "targets"),
    [("phi4", "all-linear"), ("gemma3_text", "all-linear"), ("qwen3_5_text", ["v_proj", "o_proj", "up_proj"])],
)
def test_an_adapter_by_request_equals_peft(folder_of, family, targets, tmp_path):
    folder = folder_of(family)
    train(checkpoints.oracle(folder), tmp_path / "adapter", target_modules=targets, r=4)
    model = peft.PeftModel.from_pretrained(checkpoints.oracle(folder), tmp_path / "adapter").merge_and_unload()
    model.save_pretrained(tmp_path / "merged")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "merged")
    with checkpoints.thinker(folder, adapters={"tuned": tmp_path / "adapter"}) as pipeline:
        found = list(pipeline.generate(PROMPTS[1], max_tokens=TOKENS, adapter="tuned").tokens)
    assert found == reference(tmp_path / "merged", PROMPTS[1], TOKENS)
    assert found != reference(folder, PROMPTS[1], TOKENS)


@pytest.mark.parametrize(
    ("family", "settings", "problem"),
    [
        ("phi4", {"tensor_parallel": 2}, "cannot be split; remove thinker.tensor_parallel"),
        ("qwen3_5", {"tensor_parallel": 2}, "cannot be split; remove thinker.tensor_parallel"),
        ("qwen3_5", {"draft": "some/model"}, "cannot take back a draft"),
        ("gemma3", {"dtype": "float16"}, "overflow in float16"),
    ],
)
def test_settings_that_a_family_cannot_follow_are_refused(folder_of, family, settings, problem):
    with pytest.raises(omni.ConfigError, match=problem):
        omni.load(folder_of(family), {"thinker": settings})


@pytest.mark.slow
def test_two_ranks_of_gemma_equal_transformers(folder_of, ray_cluster):
    folder = folder_of("gemma3")
    settings = {"thinker": {"tensor_parallel": 2, "num_gpus": 0}}
    with omni.Pipeline(omni.Graph([omni.load(folder)["thinker"]]), overrides=settings) as pipeline:
        assert list(pipeline.generate(PROMPTS[2], max_tokens=TOKENS).tokens) == reference(folder, PROMPTS[2], TOKENS)


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_the_size_from_config_json_is_near_the_checkpoints(folder_of, family):
    folder = folder_of(family)
    true = sum(weight.numel() for name, weight in checkpoints.oracle(folder).named_parameters() if "vis" not in name)
    config = text_config(json.loads((folder / "config.json").read_text()))
    assert language_model_parameters(config) == pytest.approx(true, rel=0.03)


FOLLOWED = """attention_bias attention_multiplier decoder_sparse_step embedding_multiplier eos_token_id head_dim
hidden_size intermediate_size layer_types linear_conv_kernel_dim linear_key_head_dim linear_num_key_heads
linear_num_value_heads linear_value_head_dim logits_scaling max_position_embeddings max_window_layers mlp_bias
mlp_only_layers moe_intermediate_size no_rope_layer_interval no_rope_layers norm_topk_prob num_attention_heads
num_experts num_experts_per_tok num_hidden_layers num_key_value_heads original_max_position_embeddings
position_embedding_type query_pre_attn_scalar residual_multiplier rms_norm_eps rope_parameters
shared_intermediate_size sliding_window tie_word_embeddings use_sliding_window vocab_size"""
CHECKED = """attn_logit_softcapping final_logit_softcapping hidden_act hidden_activation num_local_experts
use_bidirectional_attention"""
FOR_TRAINING = """attention_dropout bos_token_id embd_pdrop initializer_range output_router_logits pad_token_id
pretraining_tp resid_pdrop router_aux_loss_coef use_cache"""


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_every_key_of_transformers_config_is_followed_or_checked(model_type):
    """So that an upgrade which adds one is noticed."""
    keys = {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[model_type])}
    keys -= {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    keys -= set(f"{FOLLOWED} {CHECKED} {FOR_TRAINING}".split())
    assert [key for key in keys if not key.startswith(("mamba_", "time_step_"))] == []  # those layers are refused
