"""Whisper's network against transformers', on released weights and on random ones of other shapes."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import omni
from omni.config import StageConfig
from omni.engine import Feed, choose_kernels
from omni.models import hub
from stages import cascade
from stages.whisper.model import Step
from stages.whisper.transcriber import Transcriber
from tests.stages.whisper.sounds import RATE, say
from tests.support import spoken

SENTENCE = "Please bring bread and coffee."
ODD = {"d_model": 60, "encoder_attention_heads": 3, "decoder_attention_heads": 5, "activation_function": "relu"}
ODD |= {"encoder_ffn_dim": 70, "decoder_ffn_dim": 50, "encoder_layers": 2, "decoder_layers": 2, "init_std": 0.2}
# large-v3-turbo, but for its 32 encoder layers.
TURBO = {"num_mel_bins": 128, "d_model": 1280, "encoder_attention_heads": 20, "decoder_attention_heads": 20}
TURBO |= {
    "encoder_ffn_dim": 5120,
    "decoder_ffn_dim": 5120,
    "encoder_layers": 1,
    "decoder_layers": 4,
    "vocab_size": 51866,
}


def random_checkpoint(folder, shape):
    released = hub.fetch_checkpoint(cascade.LITE.listener)
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig.from_pretrained(released, **shape))
    for name, values in model.named_parameters():
        if name.endswith("bias"):  # which would all be zero
            torch.nn.init.normal_(values, std=0.1)
    model.half().save_pretrained(folder)
    for file in released.iterdir():
        if file.name not in ("config.json", "model.safetensors"):
            shutil.copy(file, folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"feature_size": model.config.num_mel_bins}))
    return folder


@torch.inference_mode()
def assert_equals_transformers(folder, kernels):
    """Two clips in two slots, with tokens that come one and several at a time."""
    context = omni.StageContext("listener", StageConfig(kernels=kernels), 2, 0)
    ours = Transcriber(folder, choose_kernels(context), slots=2)
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(folder, attn_implementation="eager").float()
    features = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    tokens = transformers.WhisperTokenizer.from_pretrained(folder)(" " + SENTENCE * 7).input_ids[:40]
    end = ours.generation.eos_token_id
    expected = []
    for slot, clip in enumerate([say(SENTENCE), np.resize(say("Good morning.", "john"), 30 * RATE)]):
        list(ours.model.encode(clip, slot, thinned=False))
        mel = features(clip, sampling_rate=RATE, return_tensors="pt").input_features
        expected.append(theirs(mel, decoder_input_ids=torch.tensor([tokens]), output_attentions=True))
    for start, stop in [(0, 2), (2, 3), (3, 31), (31, 32), (32, 33), (33, 40)]:
        steps = [Step(Feed(slot, start, tokens[start:stop], range(1500))) for slot in range(2)]
        for prediction, output in zip(ours.model.step(steps), expected, strict=True):
            logits = output.logits[0, stop - 1].clone()
            np.testing.assert_allclose(prediction.controls, logits[end:].log_softmax(0), atol=3e-3)
            logits[ours.generation.suppress_tokens] = -torch.inf
            logprob, token = logits[: end + 1].log_softmax(0).max(0)
            assert prediction.token == token
            assert prediction.logprob == pytest.approx(float(logprob), abs=3e-3)
            heads = [output.cross_attentions[layer][0, head, stop - 1] for layer, head in ours._alignment_heads()]
            np.testing.assert_allclose(prediction.attention, torch.stack(heads), atol=1e-3)


def test_base():
    assert_equals_transformers(hub.fetch_checkpoint(cascade.LITE.listener), "numba")


@pytest.mark.parametrize("kernels", ["numba", "torch"])
def test_sizes_that_fill_no_vector(tmp_path, kernels):
    assert_equals_transformers(random_checkpoint(tmp_path, ODD), kernels)


@pytest.mark.slow
def test_the_shapes_of_large_v3_turbo(tmp_path):
    assert_equals_transformers(random_checkpoint(tmp_path, TURBO), "numba")


@pytest.mark.slow
def test_small():
    assert_equals_transformers(hub.fetch_checkpoint("openai/whisper-small"), "numba")
    with omni.Pipeline("openai/whisper-small", runtime="local") as pipeline:
        assert pipeline.generate(spoken(omni.Audio(say(SENTENCE), RATE))).transcript == SENTENCE
