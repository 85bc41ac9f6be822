"""OpenAI's Live socket with the stock client, on `lite` and on a tiny Moshi, and Moshi's own socket."""

import base64
import contextlib
import time
from unittest import mock

import numpy as np
import pytest
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.live import ServerEvent

import omni
from deployments.openai.live.duplex import DuplexBackend
from deployments.openai.realtime.conversation import oldest_turns
from deployments.openai.realtime.items import Item
from omni.media import ogg
from omni.media.encode import encode, pcm16
from omni.media.incremental import decode_raw
from tests.deployments.servers import StockClient, b64, by_type, client_of, picked, served, wire
from tests.deployments.sounds import pcm, silence
from tests.stages.moshi import reference  # noqa: F401  (it puts sphn on the path)
from tests.stages.moshi.conftest import moshi, moshi_folder, persona_folder, start
from tests.stages.moshi.test_moshi import FRAME, noise
from tests.support import eventually, is_idle, spoken

__all__ = ["moshi", "moshi_folder", "persona_folder"]
AUDIO = "session.output_audio.delta"
WORDS = "session.output_transcript.delta"


class Live(StockClient):
    def __init__(self, connection):
        super().__init__(connection, by_type(ServerEvent))

    def hear(self, data):
        for at in range(0, len(data), 4801):
            self.send("session.input_audio.append", audio=b64(data[at : at + 4801]))

    def until_said(self, ending):
        events = self.until(WORDS)
        while ending not in "".join(picked(events, WORDS, "delta")):
            events += self.until(WORDS)
        return events + self.until(AUDIO)


@contextlib.contextmanager
def live(url, **session):
    with client_of(url).live.connect(websocket_connection_options={"proxy": None}, max_retries=0) as connection:
        call = Live(connection)
        call.send("session.start", session={"model": "gpt-live-1", **session})
        yield call


def sound_of(events):
    return decode_raw(b"".join(map(base64.b64decode, picked(events, AUDIO, "delta"))), "pcm")


@pytest.fixture(scope="module")
def lite_url(lite):
    with served(lite) as url:
        yield url


@pytest.fixture(scope="module")
def moshi_url(moshi):
    with served(moshi) as url:
        yield url
    eventually(lambda: is_idle(moshi.stats()))


def test_a_spoken_call_with_lite_at_16_khz(lite, lite_url, question):
    audio = {"format": {"type": "audio/pcm", "rate": 16_000}, "output": {"voice": "marin"}}
    with live(lite_url, audio=audio, delegation={"type": "client"}, seed=1) as call:
        assert call.next()["session"]["model"] == "lite"
        call.hear(pcm16(soxr.resample(decode_raw(pcm(question) + silence(2000), "pcm"), 24_000, 16_000)))
        events = call.until_said("Paris.")
        call.send("session.close", event_id="bye")
        closed = call.until("session.closed")[-1]
    assert "".join(picked(events, "session.input_transcript.delta", "delta")) == "What is the capital of France?"
    assert "Paris" in lite.generate(spoken(omni.Audio(sound_of(events), 16_000)), modalities=["transcript"]).transcript
    assert (closed["client_event_id"], closed["usage"]["seconds"]) == ("bye", 3)


def test_speech_comes_at_the_pace_of_playing_and_the_caller_can_cut_in_unless_muted(lite_url, question):
    story = [{"role": "user", "content": [{"type": "input_text", "text": "Tell me a long story about a lighthouse."}]}]
    with live(lite_url, input=story, seed=1, sampling={"thinker": {"min_tokens": 60, "max_tokens": 60}}) as call:
        call.send("session.commentary.append", content="Go ahead.", delegation_id=None)
        began = time.monotonic()
        events = call.until(AUDIO)
        call.send("session.input_audio.mute")
        call.hear(pcm(question) + silence(2000))
        call.send("session.input_audio.unmute")
        events += call.until("session.input_audio.unmuted")
        assert picked(events, "session.input_transcript.delta", "delta") == []
        call.hear(pcm(question) + silence(2000))
        events += call.until_said("Paris")
        assert len(sound_of(events)) / 24_000 < time.monotonic() - began + 1
    assert len("".join(picked(events, WORDS, "delta")).split()) < 45


@pytest.mark.parametrize(
    ("session", "param"),
    [
        ({"delegation": {"type": "responses", "responses": {"model": "gpt-5"}}}, "session.delegation"),
        ({"store": True}, "session.store"),
        ({"triggers": [{}]}, "session.triggers"),
        ({"instructions": "Be brief."}, "instructions"),
        ({"speech_eagerness": "low"}, "session.speech_eagerness"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(moshi_url, session, param):
    with live(moshi_url, **session) as call:
        assert call.next()["error"]["param"] == param


def test_a_live_call_with_moshi_equals_the_pipelines_reply_and_goes_on_after_a_bad_event(moshi, moshi_url):
    data = pcm16(noise(10).samples)
    expected = moshi.generate(inputs={"audio": omni.Audio(decode_raw(data, "pcm"), 24_000)}, seed=5)
    with live(moshi_url, seed=5) as call:
        call.until("session.started")
        for kind in ("session.instructions.append", "response.create", "session.input_audio.append"):
            call.send(kind, content="Hi", audio="?", event_id=kind)
            assert call.next()["error"]["client_event_id"] == kind
        call.hear(data)
        call.send("session.close")
        events = call.until("session.closed")
    np.testing.assert_allclose(sound_of(events), expected.audio.samples, atol=1 / 32768)
    assert "".join(picked(events, WORDS, "delta")) == expected.text


def test_a_long_event_goes_in_pieces_and_all_its_answer_comes_at_a_phones_rate(moshi_url):
    with (
        mock.patch.object(DuplexBackend, "hear", autospec=True, side_effect=DuplexBackend.hear) as hear,
        live(moshi_url, audio={"format": {"type": "audio/pcmu"}}) as call,
    ):
        call.send("session.input_audio.append", audio=b64(b"\xff" * 640 * 60))
        call.send("session.close")
        events = call.until("session.closed")
    assert [each.args[1].duration for each in hear.call_args_list] == [2, 2, 0.8]
    assert sum(len(base64.b64decode(delta)) for delta in picked(events, AUDIO, "delta")) == 640 * 59


@pytest.mark.slow
def test_old_thinking_leaves_a_full_context_and_instructions_stay(lite, lite_url):
    hello = {"forced_tokens": [19556], "max_tokens": 2}  # after such a prompt the model would say nothing
    with (
        mock.patch.object(lite, "astream", wraps=lite.astream) as astream,
        live(lite_url, sampling={"thinker": hello}) as call,
    ):
        call.send("session.instructions.append", content="Be brief.", delegation_id=None)
        for letter in "ABCD":
            call.send("session.thinking.append", content=letter + "1" * 2500, delegation_id=None)
        call.send("session.commentary.append", content="Say hello.", delegation_id=None)
        call.until(AUDIO)
    sent = str(astream.call_args.kwargs["messages"])
    assert "Be brief." in sent
    assert "D111" in sent
    assert "A111" not in sent


def test_notes_do_not_push_out_a_question_that_has_no_answer_yet():
    question = Item.of("message", role="user")
    notes = [Item({"role": "system"}, transient=True) for _ in range(2)]
    assert oldest_turns([question, *notes], 0.75) == notes[:1]
    question.answered = True
    assert oldest_turns([question, *notes], 0.75) == [question]


def test_moshis_own_socket_with_its_own_ogg_library(persona_folder):
    import sphn

    writer = sphn.OpusStreamWriter(24_000)
    pages = b"".join(writer.append_pcm(frame) for frame in noise(14).samples.reshape(-1, FRAME))
    heard = omni.Audio(np.concatenate(list(ogg.OggOpusReader().push(pages))), ogg.RATE)
    with start(persona_folder) as pipeline, served(pipeline) as url:
        expected = pipeline.generate(
            inputs={"audio": heard}, seed=3, sampling={"thinker": {"instructions": "Be kind."}}
        )
        with wire(f"{url}/api/chat?voice_prompt=NATM1.pt&text_prompt=Be%20kind.&seed=3&pad_mult=0") as call:
            assert call.next()["data"] == b"\x00"
            for at in range(0, len(pages), 100):
                call.connection.send(b"\x01" + pages[at : at + 100])
            reader = sphn.OpusStreamReader(24_000)
            sound = np.zeros(0)
            text = b""
            while len(sound) < 8 * FRAME:
                data = call.next()["data"]
                sound = np.concatenate([sound, reader.append_bytes(data[1:]) if data[0] == 1 else []])
                text += data[1:] if data[0] == 2 else b""
            call.connection.send(b"\x01" + bytes(99))
            while (data := call.next()["data"])[0] != 5:
                pass
    assert text
    assert expected.text.startswith(text.decode())
    assert sound.std() == pytest.approx(expected.audio.samples.std(), rel=0.5)
    assert b"Ogg Opus" in data


def test_moshis_socket_is_not_for_a_cascade(lite_url):
    with wire(f"{lite_url}/api/chat") as call:
        assert call.next()["data"].startswith(b"\x05lite does not listen while it speaks")


TONE = np.sin(np.arange(24_000) / 9).astype(np.float32) / 2
OPUS = encode(TONE, 24_000, "opus")


@settings(max_examples=20)
@given(st.integers(1, len(OPUS)))
def test_ogg_in_any_pieces_is_what_ffmpeg_reads(size):
    reader = ogg.OggOpusReader()
    samples = np.concatenate([each for at in range(0, len(OPUS), size) for each in reader.push(OPUS[at : at + size])])
    whole = omni.media.decode_audio(OPUS, ogg.RATE, 9, "it")
    np.testing.assert_allclose(samples[: len(whole)], whole, atol=1e-3)


def test_a_second_ogg_stream_is_refused():
    with pytest.raises(omni.InvalidRequest, match="second Opus header"):
        list(ogg.OggOpusReader().push(OPUS * 2))


@given(st.integers(0, len(OPUS) - 1), st.binary(min_size=1, max_size=40))
def test_damaged_ogg_is_read_or_refused(at, junk):
    with contextlib.suppress(omni.InvalidRequest):
        for samples in ogg.OggOpusReader().push(OPUS[:at] + junk + OPUS[at:]):
            assert samples.ndim == 1
