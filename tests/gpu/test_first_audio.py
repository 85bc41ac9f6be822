"""What lies between a question and its first sound on a GPU."""

import threading
import time
from collections import Counter

import numpy as np
import pytest
import torch

import omni
from examples import tiny_qwen
from stages.qwen.omni import thinker
from stages.qwen.omni2_5.encoders import Qwen25VisionEncoder
from tests.gpu import device, stand_in
from tests.gpu.test_families import SMALL, omni_settings
from tests.stages.qwen import oracle
from tests.stages.qwen.test_gpu_path import stages_of


def true_depth(config):
    """The released model's counts of layers and codebooks, which decide the launches, at the tiny widths."""
    thinker = config["thinker_config"]
    talker = config["talker_config"]
    codec = config["code2wav_config"]
    thinker["audio_config"] |= {"encoder_layers": 32, "n_window_infer": 800}
    thinker["text_config"]["num_hidden_layers"] = 48
    talker["text_config"]["num_hidden_layers"] = 20
    talker["code_predictor_config"] |= {"num_hidden_layers": 5, "layer_types": None, "num_code_groups": 16}
    talker["num_code_groups"] = 16
    codec |= {"num_hidden_layers": 8, "num_quantizers": 16}
    return config


@pytest.mark.slow
def test_a_spoken_question_costs_few_waits_and_few_launches_outside_graphs(tmp_path):
    tiny_qwen.build(tiny_qwen.Q3, tmp_path, resize=true_depth)
    sampling = {"thinker": {"min_tokens": 1, "max_tokens": 1}, "talker": {"min_tokens": 2, "max_tokens": 2}}
    settings = omni_settings(tiny_qwen.Q3)
    with stand_in.installed(), omni.Pipeline(tmp_path, runtime="local", overrides=settings) as pipeline:
        with device.counting() as counts:
            reply = pipeline.generate(messages=oracle.user(oracle.clip(5 * 16_000)), sampling=sampling)
        print(counts.eager.total(), counts.graphed, counts.waits, *counts.eager.most_common(), sep="\n")
    assert len(reply.audio.samples) == 1920 - 555  # so all that was counted came before the first sound
    assert counts.waits.total() <= 10
    assert counts.eager.total() <= 71
    assert counts.graphed > 2500


def test_a_1080p_picture_takes_one_call_of_attention_in_each_layer(monkeypatch):
    from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as modeling

    config = modeling.Qwen2_5OmniVisionEncoderConfig(
        hidden_size=16, intermediate_size=8, num_heads=2, out_hidden_size=8
    )
    with torch.device("meta"):
        tower = modeling.Qwen2_5OmniVisionEncoder._from_config(config)
    calls = Counter()
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda query, *_: calls.update([query.shape[2]]) or query
    )
    features = Qwen25VisionEncoder(tower)(torch.empty(78 * 138, 3 * 2 * 14 * 14, device="meta"), (78, 138))
    assert features.shape == (1, 39 * 69, 8)
    assert calls == {64: 28, 78 * 138: 4}  # by the patches that each query sees


@pytest.fixture(scope="module")
def on_one_gpu(folders):
    settings = omni_settings(tiny_qwen.Q3) | {"thinker": SMALL | {"prefix_cache": False}}
    with stand_in.installed(), omni.Pipeline(folders[tiny_qwen.Q3], runtime="local", overrides=settings) as pipeline:
        yield pipeline


def test_the_talker_reads_a_typed_prompt_before_the_thinker_has_a_token(on_one_gpu, monkeypatch):
    thinking, talking, _ = stages_of(on_one_gpu)
    request = oracle.request(oracle.CASES["turns"])
    expected = on_one_gpu.generate(request)
    read = threading.Event()
    in_time = []

    def talk(batch, step=talking.step):
        step(batch)
        read.set()

    def think(batch, step=thinking.step):
        in_time.append(read.wait(20))
        step(batch)

    monkeypatch.setattr(talking, "step", talk)
    monkeypatch.setattr(thinking, "step", think)
    np.testing.assert_array_equal(on_one_gpu.generate(request).audio.samples, expected.audio.samples)
    assert in_time[0]


def test_the_thinker_pauses_from_its_first_token_to_the_first_sound(on_one_gpu, monkeypatch):
    monkeypatch.setattr(thinker, "FIRST_AUDIO_SECONDS", 600)
    thinking, _, codec = stages_of(on_one_gpu)
    steps = []

    def decode(batch, plain=codec.decode):
        time.sleep(0.2 * ("codec" not in steps))  # in which the thinker could write all of its reply
        steps.append("codec")
        return plain(batch)

    monkeypatch.setattr(codec, "decode", decode)
    monkeypatch.setattr(thinking, "step", lambda batch, step=thinking.step: steps.append("thinker") or step(batch))
    on_one_gpu.generate(oracle.request(oracle.CASES["text"]))
    assert steps[:2] == ["thinker", "codec"]
    assert steps.count("thinker") > 2


def test_the_pause_ends_when_the_first_sound_needs_more_of_the_reply(on_one_gpu):
    reply = on_one_gpu.generate(oracle.request(oracle.CASES["text"], codec={"chunk_frames": [8]}), timeout=30)
    assert len(reply.audio.samples) > 1920


def test_clips_of_different_requests_are_encoded_in_one_replay(on_one_gpu):
    encoder = stages_of(on_one_gpu)[0].audio_encoder
    reader = stages_of(on_one_gpu)[0].reader
    sounds = []
    for samples in (9000, 40_000, 20_000):
        sounds.append(reader.read_audio(oracle.clip(samples).samples, "it"))
        reader.count_frames(sounds[-1:])
        reader.to_spectrogram(sounds[-1])
    windows = [thinker.AudioWindow(sound, range(sound.frames)) for sound in sounds]
    with device.Device(), torch.inference_mode(), device.counting() as counts:
        together = encoder(windows)
        assert counts.replays == 1
        for window, features in zip(windows, together, strict=True):
            torch.testing.assert_close(features.cpu(), encoder([window])[0].cpu(), atol=1e-4, rtol=0)
