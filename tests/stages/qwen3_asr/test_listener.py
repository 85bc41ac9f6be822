"""Qwen3-ASR against transformers, on a tiny random checkpoint."""

import json

import numpy as np
import pytest
import transformers

import omni
from omni.types.events import collect
from stages.listening.activity import windows
from stages.qwen.asr.model import Prompter
from stages.qwen.asr.transcriber import Transcriber
from tests.deployments.servers import client_of, served
from tests.stages.lite.test_open_input import SENTENCES, pieces, words
from tests.stages.qwen3_asr.checkpoint import parsed, reference
from tests.stages.whisper.sounds import RATE, joined, say, silence
from tests.support import at_step, by_name, doom, eventually, is_idle, sent, spoken

ENGLISH = {"listener": {"language": "en"}}


@pytest.fixture(scope="module")
def listener(asr_folder):
    with omni.Pipeline(asr_folder, runtime="local", overrides={"listener.prefill_chunk": 64}) as pipeline:
        yield pipeline
        eventually(lambda: is_idle(pipeline.stats()))


@pytest.fixture(scope="module")
def speech():
    return np.concatenate([say(SENTENCES[0])] * 7)


@pytest.mark.parametrize("hints", [{}, {"language": "de", "prompt": "Names: Ada."}])
def test_clips_alone_and_together_equal_transformers(listener, asr_folder, speech, hints):
    """They are under the least length, within a chunk, of whole chunks, and of several windows."""
    clips = [speech[3000:][:length] for length in (7000, 13_777, 48_000, 300_001)]
    expected = [parsed(asr_folder, reference(asr_folder, clip, **hints)) for clip in clips]
    requests = [spoken(omni.Audio(clip, RATE)) | {"sampling": {"listener": hints}} for clip in clips]
    assert len(set(expected)) == len(clips)
    assert [listener.generate(request).transcript for request in requests] == expected
    streams = [listener.stream(request) for request in requests]
    assert [collect(list(stream)).transcript for stream in streams] == expected


def test_a_long_recording_is_cut_at_pauses_and_served_over_http(listener, asr_folder, speech, tmp_path):
    omni.Audio(speech, RATE).save(path := tmp_path / "long.wav")
    heard = omni.media.decode_audio(path.read_bytes(), RATE, 99, "it")
    expected = [parsed(asr_folder, reference(asr_folder, part)) for _, part in windows(heard)]
    assert len(expected) == 2
    with served(listener) as url:
        assert client_of(url).audio.transcriptions.create(model="whisper-1", file=path).text == " ".join(expected)


def test_silence_has_no_words(listener):
    assert listener.generate(spoken(omni.Audio(silence(3), RATE))).transcript == ""
    assert collect(sent(listener, "audio", pieces(silence(5), 4000))).transcript == ""


def test_a_prefix_is_continued(listener, asr_folder, speech):
    clip = speech[: 3 * RATE]
    reply = listener.generate(spoken(omni.Audio(clip, RATE)), sampling={"listener": {"language": "en", "prefix": "So"}})
    assert reply.transcript == parsed(asr_folder, "So" + reference(asr_folder, clip, "So", language="en"))


def test_open_audio_is_heard_again_every_two_seconds_with_its_earlier_words_forced(listener, asr_folder, speech):
    clip = speech[: 5 * RATE]
    deltas = words(sent(listener, "audio", pieces(clip, 1600), sampling=ENGLISH))
    assert [(start, end) for _, start, end in deltas] == [(0, 2), (0, 5)]  # at 4 s, no more words were whole
    settled = ""
    for text, _, end in deltas:
        rest = reference(asr_folder, clip[: int(end * RATE)], settled, language="en")
        lead = rest[: len(rest) - len(rest.lstrip())] if not settled else ""
        assert rest.startswith(lead + text)
        assert len(rest) - len(lead + text) >= 5 if end < 5 else rest == text
        settled += lead + text


def test_open_audio_depends_on_neither_its_pieces_nor_a_death(listener):
    sound = joined(silence(3), say(SENTENCES[0]), silence(1.5), say(SENTENCES[1], "john")).samples
    events = sent(listener, "audio", pieces(sound, 777), sampling=ENGLISH)
    starts = sorted({start for _, start, _ in words(events)})
    assert starts[0] == pytest.approx(2.5, abs=1)
    assert starts[-1] == pytest.approx(4 + len(say(SENTENCES[0])) / RATE, abs=1)
    assert "".join(text for text, *_ in words(events)) == collect(events).transcript
    steps = by_name(listener.stats())["listener"]["steps"]
    assert words(sent(listener, "audio", pieces(sound, 99_999), sampling=ENGLISH)) == words(events)
    doom(listener, "listener", at_step(by_name(listener.stats())["listener"]["steps"] - steps - 5))
    assert words(sent(listener, "audio", pieces(sound, 99_999), sampling=ENGLISH)) == words(events)
    assert by_name(listener.stats())["listener"]["restarts"] == 1


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"timestamps": True}, "times"),
        ({"sampling": {"listener": {"translate": True}}}, "translate"),
        ({"sampling": {"listener": {"language": "xx"}}}, "knows no language 'xx'"),
    ],
)
def test_what_it_cannot_do_is_refused(listener, speech, fields, problem):
    with pytest.raises(omni.InvalidRequest, match=problem):
        listener.generate(spoken(omni.Audio(speech[:RATE], RATE)), **fields)


def test_it_is_a_listener_of_the_cascade(asr_folder, tmp_path):
    assert "transcripts" in omni.load("lite", {"listener.model": asr_folder})["listener"].outputs
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_asr", "thinker_config": {}}))
    with pytest.raises(omni.ConfigError, match="ends in -hf"):
        omni.load("lite", {"listener.model": tmp_path})


def test_the_language_that_the_model_names_is_no_part_of_the_words_and_is_kept_for_the_passage(asr_folder, speech):
    prompter = Prompter(asr_folder, transformers.AutoConfig.from_pretrained(asr_folder))
    encode = prompter.tokenizer.encode_markup
    task = omni.Task("id", "listener", 0, None, {}, frozenset(["transcript"]), {"transcript": omni.Port("text")})
    task.inbox.append({"audio": omni.Audio(speech[: 3 * RATE], RATE)})
    task.input_ended = True
    passes = Transcriber(prompter, task).hear_live()
    assert next(passes).forced == []
    assert passes.send(encode("language German<asr_text>Guten Morgen")).forced == encode(
        "language German<asr_text>Guten"
    )
    with pytest.raises(StopIteration):
        passes.send(encode("language German<asr_text>Guten Abend."))
    assert [chunk["transcript"].text for chunk in task.emitted] == ["Guten", " Abend.", ""]
