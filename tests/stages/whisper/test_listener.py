"""What the listener takes for speech, and when it says that each word began."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

import omni
from omni.models import hub
from stages import cascade
from stages.whisper import checkpoint, parts, timing
from stages.whisper import decoding as reading
from stages.whisper.activity import Activity, windows
from stages.whisper.model import Whisper
from tests.stages.whisper import sounds
from tests.stages.whisper.sounds import RATE, joined, say, silence, trimmed
from tests.support import spoken, word_error_rate

ONE = "The old lighthouse keeper climbed the stairs."
TWO = "Please bring bread and coffee."


def hear(lite, *pieces, **fields):
    return lite.generate(spoken(joined(*pieces)), modalities=["transcript"], **fields).transcripts[0]


@pytest.mark.parametrize("sound", [sounds.music, sounds.whale, sounds.barking])
def test_other_sounds_give_no_words_and_take_few_steps(lite, sound, monkeypatch):
    steps = []
    decode = Whisper.decode
    monkeypatch.setattr(Whisper, "decode", lambda *arguments: steps.append(1) or decode(*arguments))
    assert hear(lite, sound(6)).text == ""
    assert len(steps) < 30


def test_short_answers_pass_the_gate(lite):
    heard = [hear(lite, say(text, "john")).text for text in ("Yes.", "No, stop.")]
    assert word_error_rate("yes no stop", " ".join(heard)) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: say(ONE) / 1000, id="quiet"),
        pytest.param(lambda: sounds.distant(say(ONE), 20), id="distant"),
        pytest.param(lambda: sounds.sung(ONE), id="sung"),
    ],
)
def test_hard_speech_passes_the_gate(lite, make):
    assert word_error_rate(ONE, hear(lite, make()).text) < 0.45


@pytest.mark.slow
def test_music_before_speech_has_no_word_and_no_time(lite):
    heard = hear(lite, sounds.music(6), trimmed(say(TWO)), timestamps=True)
    assert heard.text == TWO
    assert heard.words[0].start == pytest.approx(6, abs=0.2)


def test_a_pause_belongs_to_no_word_also_an_hour_in(lite):
    one = trimmed(say(ONE))
    two = trimmed(say(TWO))
    audio = omni.Audio((np.concatenate([silence(3573), one, silence(2), two, silence(1)]) * 32767).astype("<i2"), RATE)
    (heard,) = lite.generate(spoken(audio), modalities=["transcript"], timestamps=True).transcripts
    first = 3573
    second = 3573 + len(one) / RATE + 2
    assert [each.text for each in heard.segments] == [ONE, TWO]
    assert heard.language == "en"
    times = [time for each in heard.segments for time in (each.start, each.end)]
    assert times == pytest.approx([first, second - 2, second, second + len(two) / RATE], abs=0.2)
    assert heard.duration == pytest.approx(second + len(two) / RATE + 1)


def test_times_change_no_text_and_survive_a_controller(lite, question):
    plain = lite.generate(spoken(question), modalities=["transcript"]).transcripts[0]
    controller = omni.controllers.best_of(n=1)
    fields = {"modalities": ["transcript", "text"], "max_tokens": 1, "controller": controller}
    reply = lite.generate(spoken(question), timestamps="word", **fields)
    assert [word.text for word in reply.transcripts[0].words] == plain.text.split()
    assert (reply.transcript, reply.outputs, plain.segments) == (plain.text, {}, ())


@pytest.mark.slow
def test_words_start_where_transformers_has_them(lite):
    clip = say("One winter night a storm broke the window and the light went out.")
    ours = hear(lite, clip, timestamps=True).words
    theirs = sounds.transformers_words(clip)
    assert [word.text for word in ours] == [text for text, _ in theirs]
    joined_on = [at for at in range(1, len(ours)) if ours[at].start - ours[at - 1].end < 0.2]  # not after a pause
    assert len(joined_on) > 10
    assert [ours[at].start for at in joined_on] == pytest.approx([theirs[at][1] for at in joined_on], abs=0.2)


@pytest.mark.slow
def test_a_translation_equals_transformers(lite):
    clip = say("Guten Morgen. Danke.", language="de")
    settings = {"listener": {"language": "de", "translate": True, "exact": True}}
    assert hear(lite, clip, sampling=settings).text == sounds.transformers_text(clip, language="de", task="translate")


@pytest.mark.parametrize(
    ("languages", "peaks", "expected"),
    [
        ([1, 1], [20, 90, 170, 240], [(0, 250)]),
        ([1, 2], [20, 90, 170, 240], [(0, 125), (125, 250)]),
        ([1, 1], [170, 200, 220, 240], [(0, 125), (125, 250)]),
    ],
    ids=["all is well", "two languages", "a phrase got no words"],
)
def test_a_window_is_cut_in_the_pause_where_one_hearing_would_lose_speech(languages, peaks, expected):
    speaking = np.repeat([1.0, 0, 1], [100, 50, 100])
    whole = reading.Reading(Activity(speaking / 10, speaking), 0, tokens=[5, 6, 7, 8], scores=[0] * 5, peaks=peaks)
    assert parts.cut(whole, languages) == expected


def test_a_pipeline_with_no_times_refuses_them():
    own = omni.load("lite").replace("listener", lambda clips: {"transcript": "hi", "transcripts": ["hi"]})
    with (
        omni.Pipeline(omni.Graph([own["listener"]]), runtime="local") as pipeline,
        pytest.raises(omni.InvalidRequest, match="leave out timestamps"),
    ):
        pipeline.generate(inputs={"clips": [b""]}, timestamps=True)


@given(st.integers(1, 6), st.integers(1, 30), st.integers(0, 1000))
def test_warping_equals_transformers(rows, frames, seed):
    likeness = np.random.default_rng(seed).normal(size=(rows, frames))
    tokens, times = _dynamic_time_warping(-likeness)
    assert timing._warp(likeness) == [times[tokens == row][0] for row in range(rows)]


@given(arrays(np.float32, st.integers(0, 80), elements=st.sampled_from([0, 2**-7, 0.5])))
def test_windows_are_in_order_and_no_longer_than_whisper_takes(levels):
    samples = np.repeat(levels, RATE) * np.resize(np.float32([1, -1]), len(levels) * RATE)
    end = 0
    for start, window in windows(samples):
        assert end <= start
        assert len(window) <= 30 * RATE
        assert np.array_equal(window, samples[start:][: len(window)])
        end = start + len(window)


def test_a_loop_is_told_from_a_speaker_who_repeats():
    tokens = [1, 2, *[7, 8] * 8]
    assert reading._looped(tokens, [40] * 18) == 14
    assert reading._looped(tokens, list(range(0, 180, 10))) == reading._looped(list(range(18)), [40] * 18) == 0


def test_words_in_a_voice_that_the_detector_doubts_are_not_taken_for_music():
    chances = np.repeat([1.0, 0, 0.6, 0, 1], [100, 50, 55, 50, 100])
    activity = Activity(chances / 10, chances)
    fields = {"tokens": [5] * 6, "scores": [0, 0, -1, -1, 0, 0, 0]}
    assert parts.misheard(reading.Reading(activity, 0, **fields, peaks=[20, 90, 160, 190, 270, 340])) == []
    assert parts.misheard(reading.Reading(activity, 0, **fields, peaks=[20, 90, 120, 235, 270, 340])) == [(100, 255)]


@pytest.mark.slow
def test_what_follows_a_loop_is_heard(lite):
    assert "market" in hear(lite, *[trimmed(say("No,"))] * 12, trimmed(say("I will not go to the market today."))).text


def rules_with(folder, **changes):
    stated = hub.read_json(hub.fetch_file(cascade.LISTENER, "generation_config.json"))
    (folder / "generation_config.json").write_text(json.dumps(stated | changes))
    return checkpoint.read_rules(folder)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["en", "de"]),
        ({"language": "German"}, ["de"]),
        ({"language": "<|de|>", "forced_decoder_ids": [[1, 50259]]}, ["de"]),
        ({"forced_decoder_ids": [[1, 50261], [2, 50359]]}, ["de"]),
    ],
)
def test_a_fine_tune_names_its_language(tmp_path, changes, expected):
    assert checkpoint.usual_languages(rules_with(tmp_path, **changes), {"en": 50259, "de": 50261}) == expected


def test_a_generation_config_that_would_fail_every_request_fails_the_start(tmp_path):
    with pytest.raises(omni.ConfigError, match=r"generation_config\.json lacks no_timestamps_token_id"):
        rules_with(tmp_path, no_timestamps_token_id=None)


def test_turbo_is_said_not_to_translate(lite, monkeypatch):
    request = spoken(omni.Audio(silence(1), RATE)) | {"sampling": {"listener": {"translate": True}}}
    assert lite.generate(request, modalities=["transcript"]).warnings == ()
    monkeypatch.setattr("stages.whisper.listener._TURBO", (6, 6))  # Whisper base's
    assert "not trained to translate" in lite.generate(request, modalities=["transcript"]).warnings[0]


def test_a_segment_fits_two_lines():
    words = [timing._Word(" " + "x" * 25, range(at, at + 1), [at], at, at + 1) for at in range(3)]
    assert sorted(map(len, timing._lines(words))) == [1, 2]


def test_noise_before_a_word_is_no_part_of_it_also_after_a_gap():
    levels = np.repeat([0, 0.01, 0.3], 50)
    chances = np.repeat([0, 0, 1.0], 50)
    assert Activity(levels, chances).sounds() == [(100, 150, True)]
