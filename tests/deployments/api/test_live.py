"""Open input behind the sockets, on the real models."""

import numpy as np
import pytest

import omni
from omni.media.encode import Resampler, pcm16
from tests.deployments.servers import picked, realtime, served, wire
from tests.stages.whisper.sounds import RATE, say
from tests.support import eventually, is_idle, word_error_rate

HEARD = "conversation.item.input_audio_transcription"
TEXT = (
    "The train to London leaves from the second platform in the morning, and it stops at every station on the way, "
    "so that the people who live in the small towns by the river can get to their work in time."
)


@pytest.mark.parametrize(
    "detection",
    [
        {"type": "server_vad"},
        *(pytest.param(each, marks=pytest.mark.slow) for each in (None, {"type": "semantic_vad"})),
    ],
)
def test_words_come_while_the_user_speaks_and_join_to_the_transcript(lite_url, lite, detection):
    speech = pcm16(say(TEXT))
    heard = {"format": {"type": "audio/pcm", "rate": RATE}, "transcription": {}, "turn_detection": detection}
    with realtime(lite_url) as call:
        call.connection.send(
            {"type": "session.update", "session": {"type": "transcription", "audio": {"input": heard}}}
        )
        call.connection.recv_bytes()  # the stock client's types know no other rate
        call.hear(speech[: -2 * RATE])
        events = []
        while "river" not in "".join(picked(events, f"{HEARD}.delta", "delta")):
            events.append(call.next())
        assert "input_audio_buffer.committed" not in [event["type"] for event in events]
        call.hear(speech[-2 * RATE :] + bytes(4 * RATE))
        if not detection:
            call.send("input_audio_buffer.commit")
        events += call.until(f"{HEARD}.completed")
        eventually(lambda: is_idle(lite.stats()))
    assert "".join(picked(events, f"{HEARD}.delta", "delta")) == events[-1]["transcript"]
    assert set(picked(events, f"{HEARD}.delta", "item_id")) == {events[-1]["item_id"]}
    assert word_error_rate(TEXT, events[-1]["transcript"]) < 0.06


def test_the_speech_sockets_sentences_add_up_to_the_whole_texts_speech(lite_url, lite):
    text = "Good morning, all of you.\n\nThe train is late. It will come at 9:30."
    with wire(f"{lite_url}/v1/audio/speech/stream") as socket:
        socket.send("session.config", seed=5, stream_audio=True, split_granularity="sentence", sample_rate=24_000)
        for start in range(0, len(text), 5):
            socket.send("input.text", text=text[start : start + 5])
        events = socket.until("audio.done")
        socket.send("input.done")
        events += socket.until("session.done")
    assert picked(events, "audio.start", "sentence_text") == [
        "Good morning, all of you.",
        "The train is late.",
        "It will come at 9:30.",
    ]
    assert min(picked(events, "audio.done", "total_bytes")) > 48_000
    whole = lite.generate(inputs={"text": text}, seed=5).audio
    resampler = Resampler(24_000)
    expected = np.concatenate([resampler.push(whole.samples, whole.sample_rate), resampler.flush()])
    found = np.frombuffer(b"".join(picked(events, "binary", "data")), "<i2") / 32768
    assert len(found) == pytest.approx(len(expected), abs=3)  # each unit is resampled by itself
    np.testing.assert_allclose(found[:20_000], expected[:20_000], atol=1e-4)


@omni.stage(inputs={"text": omni.Port("text", stream=True)}, outputs={"audio": "audio"})
class Talker(omni.Stage):
    """A sample for each letter. It keeps the last one back until the end, and after a `!` claims to be far ahead."""

    def open(self, task):
        task.state = ""

    def step(self, batch):
        (task,) = batch
        before = len(task.state.strip())
        task.state += task.inbox.popleft()["text"] if task.inbox else ""
        count = len(task.state.strip()) - before - (not before)
        if "boom" in task.state:
            raise ValueError("boom")
        task.emit(audio=omni.Speech(np.ones(count, np.float32), 24_000, 999 * ("!" in task.state)))
        if task.input_ended and not task.inbox:
            task.emit(audio=omni.Speech(np.ones(1, np.float32), 24_000, 999))
            task.finish()


def test_no_speech_is_lost_or_held_back_with_a_talker_that_waits_or_reads_ahead():
    with (
        omni.Pipeline(omni.Graph([Talker]), runtime="local") as pipeline,
        served(pipeline) as url,
        wire(f"{url}/v1/audio/speech/stream") as socket,
    ):
        socket.send("session.config", stream_audio=True, split_granularity="sentence")
        socket.send("input.text", text="boom\n")
        assert [socket.next()["type"] for _ in range(3)] == ["audio.start", "error", "audio.done"]
        for text, samples in [("Waits.\n", 6), ("Ahead!\n", 5)]:
            socket.send("input.text", text=text)
            assert socket.until("audio.done")[-1]["total_bytes"] == 2 * samples
        socket.send("input.done")
        events = socket.until("session.done")
    assert picked(events, "audio.start", "sentence_text") == [""]
    assert picked(events, "audio.done", "total_bytes") == [2]
