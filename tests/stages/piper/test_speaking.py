"""Written text through the real talker and codec."""

import importlib.metadata
import json

import numpy as np
import pytest
import soxr

import omni
from omni.config import load_config
from omni.types.events import collect
from stages import cascade
from stages.piper import voices
from stages.piper.model import TextEncoderFlow
from tests.support import of_kind


def speak(pipeline, text, voice=None, **settings):
    return list(
        pipeline.stream(inputs={"text": text}, voice=voice, sampling={"talker": {"temperature": 0, **settings}})
    )


def sound(*request, **settings):
    return collect(speak(*request, **settings)).audio.samples


def test_a_price_sounds_as_its_words_do_and_text_end_counts_what_was_written(lite):
    events = speak(lite, "Pay $49.95 now.")
    words = sound(lite, "Pay forty-nine dollars ninety-five cents now.", normalize=False)
    np.testing.assert_allclose(collect(events).audio.samples, words, atol=1e-4, rtol=0)
    ends = [event.text_end for event in of_kind(events, omni.AudioDelta)]
    assert ends == sorted(ends)
    assert ends[:2] == [3, 3]
    assert ends[-1] == len("Pay $49.95 now.")
    assert len(sound(lite, "Pay $49.95 now.", normalize=False)) != len(words)


@pytest.mark.parametrize(("text", "speed", "seconds"), [("Yes.\n\nNo.", 1, 0.6), ("- Yes.\n- No.", 2, 0.15)])
def test_layout_adds_silence_between_sentences(lite, text, speed, seconds):
    yes, no = (sound(lite, word, speed=speed) for word in ("Yes.", "No."))
    expected = np.concatenate([yes, np.zeros(round(seconds * 22_050)), no])
    np.testing.assert_allclose(sound(lite, text, speed=speed), expected, atol=1e-4, rtol=0)


def test_text_end_counts_the_markup_and_a_code_block_is_left_out_with_a_warning(lite):
    events = speak(lite, text := "```\nrun\n```\n<!-- A note. -->**Yes.**")
    np.testing.assert_allclose(collect(events).audio.samples, sound(lite, "Yes."), atol=1e-4, rtol=0)
    assert of_kind(events, omni.AudioDelta)[-1].text_end == len(text)
    assert collect(events).warnings == ("a code block was not spoken",)


def test_a_letter_that_espeak_lacks_loses_its_marks_and_one_that_it_has_keeps_them(lite):
    np.testing.assert_allclose(sound(lite, "Nguyễn Ṣola"), sound(lite, "Nguyen Sola"), atol=1e-4, rtol=0)
    assert len(sound(lite, "resumé")) != len(sound(lite, "resume"))


def test_a_script_with_no_voice_is_skipped_with_a_warning(lite):
    reply = collect(speak(lite, "Yes. 你好。再见。"))
    np.testing.assert_allclose(reply.audio.samples, sound(lite, "Yes."), atol=1e-4, rtol=0)
    assert len(reply.warnings) == 1
    assert "Han script was not spoken" in reply.warnings[0]
    nothing = collect(speak(lite, "Привет."))
    assert nothing.audio is None
    assert "Cyrillic" in nothing.warnings[0]
    assert collect(speak(lite, "Привет.", check_scripts=True, skip_scripts=True)).warnings == nothing.warnings


@pytest.mark.parametrize(
    ("extra", "message"),
    [({"pause": np.array([np.nan], "f")}, "pause must be from 0 to 5"), ({"voice": "nobody"}, "unknown voice")],
)
def test_the_codec_refuses_a_bad_pause_or_voice(lite, extra, message):
    with pytest.raises(omni.InvalidRequest, match=message):
        lite.generate(inputs={"latents": np.zeros((4, 192), "f"), **extra})


@pytest.mark.parametrize(("name", "size"), [("a.onnx", 100_000), ("a.onnx", 0), ("a.onnx.json", 100)])
def test_a_truncated_voice_is_named(tmp_path, name, size):
    path, _ = voices.configured(omni.Config())["john"].fetch()
    (tmp_path / "a.onnx").symlink_to(path)
    (tmp_path / "a.onnx.json").symlink_to(f"{path}.json")
    start = (tmp_path / name).read_bytes()[:size]
    (tmp_path / name).unlink()
    (tmp_path / name).write_bytes(start)
    with pytest.raises(omni.ConfigError, match=f"{tmp_path / name} is damaged .*; delete it and download it again"):
        TextEncoderFlow(*voices.VoiceFiles(str(tmp_path), "a.onnx").fetch(), context=None)


@pytest.mark.parametrize(("kind", "extra"), [("pinyin", "zh"), ("japanese", "ja"), ("thai", "th")])
def test_a_voice_that_needs_an_extra_is_refused_as_the_graph_is_built(tmp_path, kind, extra):
    (tmp_path / "a.onnx").touch()
    (tmp_path / "a.onnx.json").write_text(json.dumps({"phoneme_type": kind}))
    with pytest.raises(omni.ConfigError, match=rf"piper-tts\[{extra}\]"):
        cascade.lite(load_config("lite", {"voices.other": str(tmp_path / "a.onnx")}))
    assert extra in importlib.metadata.metadata("piper-tts").get_all("Provides-Extra")


@pytest.mark.slow
def test_a_configured_voice_reads_its_script_at_the_rate_of_the_reply(tmp_path):
    """John's weights stand in for a Russian voice of another sample rate."""
    path, settings = voices.configured(omni.Config())["john"].fetch()
    settings |= {"language": {"code": "ru_RU"}, "espeak": {"voice": "ru"}, "audio": {"sample_rate": 16_000}}
    (russian := tmp_path / "ru.onnx").symlink_to(path)
    (tmp_path / "ru.onnx.json").write_text(json.dumps(settings))
    stages = cascade.lite(load_config("lite", {"voices.ru": str(russian)})).stages
    speech = omni.Graph([stages["talker"], stages["codec"]], voices=["ljspeech", str(russian)])
    with omni.Pipeline(speech, runtime="local") as pipeline:
        reply = collect(speak(pipeline, "Yes. Это стоит 25 рублей."))
        theirs = soxr.resample(sound(pipeline, "Это стоит 25 рублей.", str(russian)), 16_000, 22_050)
        expected = np.concatenate([sound(pipeline, "Yes."), theirs])
    assert reply.warnings == ()
    assert reply.audio.sample_rate == 22_050
    np.testing.assert_allclose(reply.audio.samples, expected, atol=1e-4, rtol=0)
