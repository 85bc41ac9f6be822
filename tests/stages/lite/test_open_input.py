"""Open text and open audio on the real models."""

import numpy as np
import pytest

import omni
from omni.types.events import collect
from tests.stages.whisper.sounds import RATE, hiss, joined, say, silence
from tests.support import by_name, doom, eventually, of_kind, sent, spoken, word_error_rate

TEXT = "Dr. Lee paid $4.50, and left.\n\n```\ncode\n```\nThe **train** is late today."
SENTENCES = [
    "The train to London leaves from the second platform at a quarter past nine, and it stops at every station.",
    "Please keep your ticket until you have left the building.",
]


@pytest.fixture(scope="module")
def speech():
    return joined(silence(2), say(SENTENCES[0]), silence(1.5), say(SENTENCES[1], "john"), silence(0.2)).samples


def pieces(samples, size, rate=RATE):
    return [omni.Audio(samples[at : at + size], rate) for at in range(0, len(samples), size)]


def words(events):
    return [(event.text, event.start, event.end) for event in of_kind(events, omni.TranscriptDelta)]


@pytest.fixture(scope="module")
def heard(lite, speech):
    return sent(lite, "audio", pieces(speech, 1600))


@pytest.mark.parametrize("size", [1, 9])
def test_open_text_is_spoken_as_the_whole_text_is(lite, size):
    whole = lite.generate(inputs={"text": TEXT}, seed=3)
    reply = collect(sent(lite, "text", [TEXT[at : at + size] for at in range(0, len(TEXT), size)], seed=3))
    np.testing.assert_array_equal(reply.audio.samples, whole.audio.samples)
    assert reply.warnings == whole.warnings


def test_a_controller_that_passes_all_on_changes_no_sample(lite):
    async def relay(run):
        async for event in run.submit("thinker"):
            run.send(event)

    plain, steered = (
        lite.generate("Tell me about the moon.", max_tokens=30, seed=2, controller=c) for c in (None, relay)
    )
    np.testing.assert_array_equal(steered.audio.samples, plain.audio.samples)


def test_the_words_are_those_said_and_join_to_the_transcript(lite, speech, heard):
    transcript = collect(heard).transcript
    assert "".join(text for text, *_ in words(heard)) == transcript
    assert word_error_rate(" ".join(SENTENCES), transcript) < 0.1
    whole = lite.generate(**spoken(omni.Audio(speech, RATE)), modalities=["transcript"], timestamps=True)
    starts = {word.text: word.start for word in whole.transcripts[0].words}
    for name in ("London", "platform", "ticket"):
        assert [start for text, start, _ in words(heard) if name in text] == [pytest.approx(starts[name], abs=0.3)]


def test_the_words_come_before_the_end(lite, speech):
    with lite.stream(open=["audio"], timeout=30) as call:
        call.send(audio=omni.Audio(speech[: 5 * RATE], RATE))
        assert [next(call).text for _ in range(2)] == ["The", " train"]


def test_the_words_do_not_depend_on_the_pieces_or_on_a_death(lite, speech, heard):
    lite._router.supervisor.replicas["listener", 0].attempts = 0  # no back-off
    resumes = lite.stats()["resumes"]
    doom(lite, "listener", lambda batch: batch[0].state.live.state is None and batch[0].state.live._passage.start > 400)
    assert words(sent(lite, "audio", pieces(speech, 33_333))) == words(heard)
    assert lite.stats()["resumes"] == resumes + 1


@pytest.mark.parametrize(("sound", "seconds"), [(silence, 3), (hiss, 3), (silence, 0), (silence, 0.001)])
def test_no_speech_gives_an_empty_transcript(lite, sound, seconds):
    events = sent(lite, "audio", pieces(sound(seconds), 4000, 44_100))
    assert collect(events).transcript == ""
    assert not words(events)


def test_a_stream_beyond_what_it_can_hear_is_refused(lite, question, monkeypatch):
    monkeypatch.setattr(lite._runtime._hosts["listener", 0]._stage._streams, "pass_seconds", [0.3])
    with lite.stream(open=["audio"]), lite.stream(open=["audio"]):
        with pytest.raises(omni.Overloaded, match="keeps up with 2 streams"), lite.stream(open=["audio"]):
            pass
        assert "France" in lite.generate(**spoken(question), modalities=["transcript"]).transcript
    eventually(lambda: by_name(lite.stats())["listener"]["streams"] == 0)
    assert collect(sent(lite, "audio", [question])).transcript == "What is the capital of France?"


def test_a_clip_goes_on_from_its_prefix(lite, question):
    sampling = {"listener": {"prefix": "What's the"}}
    reply = lite.generate(**spoken(question), modalities=["transcript"], sampling=sampling)
    assert reply.transcript == "What's the capital of France?"
