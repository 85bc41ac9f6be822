"""Kokoro on its released weights."""

import json

import numpy as np
import onnxruntime
import pytest

import omni
from omni.types.events import collect
from stages.cascade import PLUS
from stages.kokoro import codec
from stages.kokoro.files import Files
from tests.stages.kokoro import released
from tests.support import give_up, of_kind, sent, spoken, word_error_rate

pytestmark = pytest.mark.slow
TEXT = "Welcome aboard. The train to London leaves from the second platform."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not released.VOICES.is_dir():
        give_up("no voices for Kokoro; install npm for `make test-slow` to fetch them with")
    return released.assemble(tmp_path_factory.mktemp("kokoro"))


@pytest.fixture(scope="module")
def kokoro(folder):
    with omni.Pipeline(folder, runtime="local") as pipeline:
        yield pipeline


def test_samples_equal_the_whole_onnx_models_before_trimming(kokoro, folder, monkeypatch):
    phonemes = "ɡˈʊd mˈɔːɹnɪŋ."
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    feed = {
        "input_ids": [[0, *map(vocabulary.get, phonemes), 0]],
        "style": np.fromfile(folder / "voices/am_adam.bin", "<f4").reshape(-1, 1, 256)[len(phonemes) - 1],
        "speed": np.array([1.25], np.float32),
    }
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    whole = onnxruntime.InferenceSession(folder / "onnx/model.onnx", options).run(None, feed)[0].ravel()
    request = {"voice": "am_adam", "sampling": {"talker": {"speed": 1.25}}}
    trimmed = kokoro.generate("Good morning.", **request).audio.samples
    monkeypatch.setattr(codec, "trimmed", lambda samples: samples)
    found = kokoro.generate("Good morning.", **request).audio.samples
    np.testing.assert_allclose(found, np.pad(whole, (0, 4800)), atol=1e-4)
    assert len(trimmed) < len(found) - 0.3 * 24_000
    assert np.square(trimmed).sum() == pytest.approx(np.square(whole).sum(), rel=1e-3)


def test_whisper_reads_it_back_and_open_text_sounds_the_same(kokoro, lite):
    events = list(kokoro.stream(TEXT, voice="bf_emma"))
    audio = collect(events).audio
    ends = [event.text_end for event in of_kind(events, omni.AudioDelta)]
    assert word_error_rate(TEXT, lite.generate(spoken(audio), modalities=["transcript"]).transcript) < 0.05
    assert ends == sorted(ends)
    assert ends[-1] == len(TEXT)
    piecewise = collect(sent(kokoro, "text", TEXT, voice="bf_emma"))
    np.testing.assert_array_equal(piecewise.audio.samples, audio.samples)


def test_the_voices_that_we_ask_the_hub_for_are_kokoros(folder):
    assert Files(PLUS.talker, None).voices == Files(str(folder), None).voices
    assert omni.load("lite", {"talker.model": folder}).voices[0] == "af_heart"
