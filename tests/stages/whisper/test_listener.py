"""What the listener takes for speech, and when it says that each word began."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

import omni
from omni.models import hub
from stages import cascade
from stages.listening.activity import Activity, windows
from stages.whisper import coverage, decoding, timing, transcriber
from stages.whisper.model import Whisper
from tests.stages.whisper import sounds
from tests.stages.whisper.sounds import RATE, joined, say, silence, trimmed
from tests.support import eventually, spoken, word_error_rate

ONE = "The old lighthouse keeper climbed the stairs."
TWO = "Please bring bread and coffee."


def hear(lite, *pieces, **fields):
    return lite.generate(spoken(joined(*pieces)), modalities=["transcript"], **fields).transcripts[0]


@pytest.mark.parametrize("sound", [sounds.music, sounds.whale, sounds.barking])
def test_other_sounds_give_no_words_and_take_few_steps(lite, sound, monkeypatch):
    steps = []
    step = Whisper.step
    monkeypatch.setattr(Whisper, "step", lambda *arguments: steps.append(1) or step(*arguments))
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


def two_phrases(peaks):
    speaking = np.repeat([1.0, 0, 1], [100, 50, 100])
    activity = Activity(speaking / 10, speaking)
    attention = [np.zeros((1, 250))] * (len(peaks) + 1)
    tokens = list(range(len(peaks)))
    return decoding.Hypothesis(activity, 0, 0, None, tokens, [0] * len(attention), attention, [*peaks, 249])


def test_a_window_is_cut_in_the_pause_where_its_language_changes():
    activity = two_phrases([]).activity
    assert coverage.language_runs(activity, [1, 1]) == [(0, 250)]
    assert coverage.language_runs(activity, [1, 2]) == [(0, 125), (125, 250)]


def test_speech_that_got_no_words_is_a_gap_and_the_other_words_stay():
    assert coverage.gaps(two_phrases([20, 70, 170, 220])) == []
    strays = two_phrases([2, 170, 200, 240])  # a first word often attends to the very start
    ((start, stop),) = gaps = coverage.gaps(strays)
    assert start == 0
    assert 100 <= stop <= 150
    (rest,) = coverage.around(strays, gaps, [" And", " so", " it", " goes"])
    assert (rest.start, rest.tokens) == (stop, [0, 1, 2, 3])


@given(st.lists(st.integers(0, 249), max_size=12), st.lists(st.sampled_from([" a", "b", ".", "\ufffd"]), min_size=12))
def test_no_token_is_repeated_or_reordered_around_gaps(peaks, texts):
    whole = two_phrases(peaks)
    parts = coverage.around(whole, coverage.gaps(whole), texts[: len(peaks)])
    tokens = [token for part in parts for token in part.tokens]
    assert tokens == sorted(set(tokens))
    assert all(len(part.attention) == len(part.tokens) + 1 for part in parts)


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
    assert decoding._loop_period(tokens, [40] * 18) == 2
    assert (
        decoding._loop_period(tokens, list(range(0, 180, 10))) == decoding._loop_period(list(range(18)), [40] * 18) == 0
    )


def test_words_in_a_voice_that_the_detector_doubts_are_not_taken_for_music():
    probabilities = np.repeat([1.0, 0, 0.6, 0, 1], [100, 50, 55, 50, 100])
    activity = Activity(probabilities / 10, probabilities)
    fields = {"tokens": [5] * 6, "logprobs": [0, 0, -1, -1, 0, 0, 0]}
    assert coverage.misheard(decoding.Hypothesis(activity, 0, **fields, peaks=[20, 90, 160, 190, 270, 340])) == []
    assert coverage.misheard(decoding.Hypothesis(activity, 0, **fields, peaks=[20, 90, 120, 235, 270, 340])) == [
        (100, 255)
    ]


def test_real_repetition_is_kept_with_what_follows(lite):
    rest = "That is not what I said at the meeting."
    clip = lite.generate(inputs={"text": "No, " * 11 + f"no. {rest}"}, voice="john", seed=1).audio
    before, found, after = lite.generate(spoken(clip), modalities=["transcript"]).transcript.partition(rest)
    assert (found, after) == (rest, "")
    assert 3 <= before.lower().count("no") <= 16


@pytest.mark.parametrize("quiet_first", [False, True])
def test_a_quiet_speaker_beside_a_loud_one_is_heard(lite, quiet_first):
    pieces = [(ONE, say(ONE)), ("", silence(0.5)), (TWO, say(TWO, "john") / 100)][:: -1 if quiet_first else 1]
    heard = hear(lite, *(clip for _, clip in pieces), timestamps=True)
    assert word_error_rate(" ".join(text for text, _ in pieces), heard.text) == 0
    assert [word.start for word in heard.words] == sorted(word.start for word in heard.words)


def test_one_word_on_a_phone_line_is_heard(lite):
    words = ["Nine.", "Seven.", "Hello."]
    clips = [omni.Audio(soxr.resample(trimmed(say(word, "john")), RATE, 8000) / 30, 8000) for word in words]
    heard = [lite.generate(spoken(clip), modalities=["transcript"]).transcript for clip in clips]
    assert [text.strip(".!").replace("9", "Nine").replace("7", "Seven") + "." for text in heard] == words


def test_a_wrong_guess_of_the_language_loses_to_one_that_reads_better(lite, monkeypatch):
    welsh, english = 50297, 50259
    monkeypatch.setattr(decoding.Decoding, "_likely_languages", lambda *_: [welsh, english])
    heard = hear(lite, say(ONE), timestamps=True)
    assert (heard.text, heard.language) == (ONE, "en")


def test_a_transcript_is_the_same_alone_and_among_others(lite):
    clips = [joined(say(ONE)), joined(say(TWO, "john")), joined(*[say(ONE), silence(1), say(TWO), silence(1)] * 4)]
    fields = [{}, {"sampling": {"listener": {"prompt": "Bread, coffee. " * 25}}}, {}]
    requests = [
        spoken(clip) | more | {"modalities": ["transcript"], "timestamps": True}
        for clip, more in zip(clips, fields, strict=True)
    ]
    alone = [lite.generate(request).transcripts[0].segments for request in requests]
    with ThreadPoolExecutor(6) as pool:
        together = [reply.transcripts[0].segments for reply in pool.map(lite.generate, requests * 2)]
    assert together == alone * 2  # to the last bit of each probability
    assert " ".join(segment.text for segment in alone[2]) == " ".join([ONE, TWO] * 4)


def test_windows_share_steps_and_a_question_passes_them(lite, question, monkeypatch):
    listener = lite._runtime._hosts["listener", 0]._stage
    steps = []  # the frames of each window in each step of the decoder
    step = Whisper.step
    monkeypatch.setattr(
        Whisper, "step", lambda self, rows: steps.append([len(r.feed.frames) for r in rows]) or step(self, rows)
    )
    long = joined(*[say(ONE), silence(1), say(TWO), silence(1)] * 40)
    with lite.stream(spoken(long), modalities=["transcript"], live=False):
        assert eventually(lambda: len(steps) > 3, 120)
        assert lite.generate(spoken(question), modalities=["transcript"]).transcript.endswith("France?")
    assert steps[0] == [1500] * 8
    questions = [at for at, frames in enumerate(steps) if min(frames) < 1500]
    assert questions == list(range(questions[0], questions[-1] + 1))  # with no step of the long one between
    assert eventually(lambda: sorted(listener._free) == list(range(16)))  # a cancel gives its slots back


def test_a_quiet_word_between_pauses_is_heard(lite):
    word = trimmed(say("Seven.", "john")) / 50
    heard = hear(lite, say(ONE), silence(1), word, silence(1), say(TWO)).text
    assert word_error_rate(f"{ONE} Seven. {TWO}", heard.replace("7", "seven")) == 0


def test_short_requests_do_not_starve_a_long_one(lite, monkeypatch):
    listener = lite._runtime._hosts["listener", 0]._stage
    rest = {"waiting": [], "live": None}
    short, long = (
        SimpleNamespace(priority=0, open=(), can_wait=False, state=SimpleNamespace(running=[1], long=long, **rest))
        for long in (False, True)
    )
    clock = iter(np.arange(0, 5, 0.01))
    monkeypatch.setattr("stages.whisper.listener.time", SimpleNamespace(monotonic=lambda: next(clock)))
    listener.schedule([])
    turns = [listener.schedule([long, short]) == [long] for _ in range(499)]
    assert not any(turns[:90])
    assert np.mean(turns) == pytest.approx(0.2, abs=0.03)


def test_a_fault_in_one_transcript_fails_that_request_alone(lite, question, monkeypatch):
    monkeypatch.setattr(timing, "segments", lambda *_: 1 / 0)
    with lite.stream(spoken(question), modalities=["transcript"], timestamps=True) as faulty:
        assert lite.generate(spoken(question), modalities=["transcript"]).transcript.endswith("France?")
        with pytest.raises(omni.StageError, match="ZeroDivisionError"):
            list(faulty)
    with pytest.raises(omni.InvalidRequest, match="scale them to lie from -1 to 1"):
        hear(lite, say(ONE) * 1e20)


def generation_config_with(folder, **changes):
    stated = hub.read_json(hub.fetch_file(cascade.LITE.listener, "generation_config.json"))
    (folder / "generation_config.json").write_text(json.dumps(stated | changes))
    return transcriber._read_generation_config(folder)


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
    generation = generation_config_with(tmp_path, **changes)
    assert transcriber._usual_languages(generation, {"en": 50259, "de": 50261}) == expected


def test_a_generation_config_that_would_fail_every_request_fails_the_start(tmp_path):
    with pytest.raises(omni.ConfigError, match=r"generation_config\.json lacks no_timestamps_token_id"):
        generation_config_with(tmp_path, no_timestamps_token_id=None)


def test_turbo_is_said_not_to_translate(lite, monkeypatch):
    request = spoken(omni.Audio(silence(1), RATE)) | {"sampling": {"listener": {"translate": True}}}
    assert lite.generate(request, modalities=["transcript"]).warnings == ()
    monkeypatch.setattr("stages.whisper.transcriber._TURBO", (6, 6))  # Whisper base's
    assert "not trained to translate" in lite.generate(request, modalities=["transcript"]).warnings[0]


def test_a_segment_fits_two_lines():
    words = [timing._Word(" " + "x" * 25, range(at, at + 1), [at], at, at + 1) for at in range(3)]
    assert sorted(map(len, timing._lines(words))) == [1, 2]


def test_noise_before_a_word_is_no_part_of_it_also_after_a_gap():
    levels = np.repeat([0, 0.01, 0.3], 50)
    probabilities = np.repeat([0, 0, 1.0], 50)
    assert Activity(levels, probabilities).sounds() == [(100, 150, True)]
