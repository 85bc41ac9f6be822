"""A listener or a voice as MODEL starts only its own stages, and does what it does within `lite`."""

import numpy as np
import pytest

import omni
from omni.models import hub
from omni.runtime import fit
from stages import cascade
from stages.piper import voices
from tests.deployments.servers import client_of, served
from tests.support import spoken

JOHN = "en/en_US/john/medium/en_US-john-medium.onnx"


def test_a_whisper_checkpoint(lite, question, tmp_path):
    question.save(path := tmp_path / "question.wav")
    with omni.Pipeline(cascade.LITE.listener, runtime="local") as pipeline, served(pipeline) as url:
        assert list(pipeline.graph.stages) == ["listener"]
        timed = pipeline.generate(spoken(question), timestamps=True).transcripts[0]
        assert timed.text == "What is the capital of France?"
        assert timed.words == lite.generate(spoken(question), timestamps=True, max_tokens=1).transcripts[0].words
        assert client_of(url).audio.transcriptions.create(model="whisper-1", file=path).text == timed.text
        with pytest.raises(omni.InvalidRequest, match="takes no messages of text, but audio"):
            pipeline.generate("Hello")


def test_a_piper_voice(lite):
    expected = lite.generate(inputs={"text": "Good morning."}, voice="john", seed=1).audio.samples
    with omni.Pipeline("en_US-john-medium", runtime="local") as pipeline, served(pipeline) as url:
        assert list(pipeline.graph.stages) == ["talker", "codec"]
        np.testing.assert_allclose(pipeline.generate("Good morning.", seed=1).audio.samples, expected, atol=1e-4)
        assert client_of(url).audio.speech.create(model="tts-1", voice="alloy", input="Hi").content


def test_each_way_to_name_a_piper_voice(tmp_path):
    for suffix in ("", ".json"):
        (tmp_path / f"qwen.onnx{suffix}").symlink_to(hub.fetch_file(voices.REPOSITORY, JOHN + suffix))
    assert omni.load(tmp_path / "qwen.onnx").voices == ("qwen",)
    assert omni.load(voices.REPOSITORY).voices == ("ljspeech", "john")
    assert omni.load("piper").voices == ("ljspeech", "john")
    assert omni.load("lite", {"talker.model": "en_US-john-medium"}).voices == ("en_US-john-medium",)


def test_a_folders_name_does_not_choose_its_model(tmp_path):
    collection = tmp_path / "qwen-voices"
    collection.symlink_to(hub.fetch_file(voices.REPOSITORY, JOHN).parents[4])
    assert omni.load("lite", {"talker.model": collection}).voices == ("ljspeech", "john")
    with pytest.raises(omni.ConfigError, match="'whisper', so it cannot be the talker"):
        omni.load("lite", {"talker.model": cascade.LITE.listener})


@pytest.mark.slow
def test_plus_fits_one_card_of_12_gb():
    placed = fit.lay_out(omni.load("plus"), omni.Config(), 1, int(12 * fit.GB))
    assert {each.worker.stage: each.gpu for each in placed} == {"listener": 0, "thinker": 0, "talker": None, "codec": 0}
    assert fit.at_once(placed) >= 4
