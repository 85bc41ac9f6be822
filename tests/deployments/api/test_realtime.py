"""/v1/realtime with the stock client, mostly on the real models."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

import omni
from deployments.openai.realtime.response import timeline
from deployments.openai.realtime.settings import AudioFormat, SessionSettings
from deployments.openai.realtime.turn_detection import TurnDetector
from omni.media.encode import pcm16
from omni.media.incremental import Encoder, decode_raw
from omni.types.trace import Span, Trace
from tests.deployments.servers import Call, b64, client_of, picked, realtime, served, sound_of
from tests.support import word_error_rate

SILENCE = bytes(48_000)  # a second
MANUAL = {"input": {"turn_detection": None, "transcription": {"model": "whisper-1"}}}
TRANSCRIPT = "conversation.item.input_audio_transcription.completed"
DELETED = "conversation.item.deleted"


@pytest.fixture(scope="module")
def asked(question):
    return pcm16(soxr.resample(question.samples, question.sample_rate, 24_000))


def test_text_turns_equal_the_pipelines_replies(lite_url, lite):
    messages = [{"role": "system", "content": "Be brief."}]
    with realtime(
        lite_url, instructions="Be brief.", seed=1, max_output_tokens=12, audio={"output": {"voice": "john"}}
    ) as call:
        for text in ("What is the capital of France?", "And why is the sky blue?"):
            messages.append({"role": "user", "content": text})
            expected = lite.generate(messages=messages, seed=1, max_tokens=12, voice="john")
            messages.append(expected.message)
            call.say(text)
            events = call.respond()
            assert "".join(picked(events, "response.output_audio_transcript.delta", "delta")) == expected.text
            samples = soxr.resample(expected.audio.samples, 22_050, 24_000)
            np.testing.assert_allclose(decode_raw(sound_of(events), "pcm"), samples, atol=1e-4)
            done = events[-1]["response"]
            assert (done["usage"]["total_tokens"], done["output"][0]["content"][0]["transcript"]) == (
                expected.usage.total_tokens,
                expected.text,
            )
        assert (done["status"], done["status_details"]["reason"]) == ("incomplete", "max_output_tokens")
        order = [event["type"].removeprefix("response.") for event in events if "delta" not in event][2:]
        assert order == [
            "created", "output_item.added", "conversation.item.added", "content_part.added", "output_audio.done",
            "output_audio_transcript.done", "content_part.done", "output_item.done", "conversation.item.done", "done",
        ]  # fmt: skip
        aside = call.respond(conversation="none", output_modalities=["text"], input=[], metadata={"a": "b"})
        assert picked(aside, "response.output_text.done", "text")[0]
        assert not picked(aside, "conversation.item.added", "item")


def test_a_manual_turn_in_g711(lite_url, question):
    encoder = Encoder("pcmu")
    phone = {"format": {"type": "audio/pcmu"}}
    with realtime(lite_url, audio={"input": MANUAL["input"] | phone, "output": phone}, max_output_tokens=8) as call:
        call.hear(b"\xff" * 4000)
        call.send("input_audio_buffer.clear")
        call.send("input_audio_buffer.commit", event_id="mine")
        error = call.until("error")[-1]["error"]
        assert (error["code"], error["event_id"]) == ("input_audio_buffer_commit_empty", "mine")
        call.hear(encoder.push(question.samples, question.sample_rate) + encoder.flush())
        call.send("input_audio_buffer.commit")
        events = call.respond()
    assert word_error_rate("What is the capital of France?", picked(events, TRANSCRIPT, "transcript")[0]) == 0
    assert "Paris" in picked(events, "response.output_audio_transcript.done", "transcript")[0]
    assert 1 < len(sound_of(events)) / 8000 < 4


def test_detected_turns_and_talking_over_the_reply(lite_url, asked):
    with realtime(lite_url, audio={"input": {"transcription": {}}}, max_output_tokens=60) as call:
        call.say("Why is the sky blue?")
        events = call.respond()
        whole = events[-1]["response"]["output"][0]
        call.send("conversation.item.truncate", item_id=whole["id"], content_index=0, audio_end_ms=1500)
        heard = call.item(whole["id"])["content"][0]["transcript"]
        assert whole["content"][0]["transcript"].startswith(heard + " ")
        assert 2 <= len(heard.split()) <= 7

        call.say("Tell me about the moon.")
        call.send("response.create", response={"max_output_tokens": 400, "sampling": {"thinker": {"min_tokens": 400}}})
        begun = call.until("response.output_audio.delta")
        time.sleep(1)
        call.hear(SILENCE + asked)
        events = call.until("conversation.item.truncated")
        (done,) = picked(events, "response.done", "response")
        cut = events[-1]
        assert (done["status"], done["status_details"]["reason"]) == ("cancelled", "turn_detected")
        assert 500 < picked(events, "input_audio_buffer.speech_started", "audio_start_ms")[0] < 1100
        assert not sound_of(events[[event["type"] for event in events].index("response.output_audio.done") :])
        said = "".join(picked(begun + events, "response.output_audio_transcript.delta", "delta"))
        kept = call.item(cut["item_id"])["content"][0]["transcript"]
        assert said.startswith(kept)
        assert 0 < len(kept) < min(len(said), 25 * cut["audio_end_ms"] / 1000)

        call.update(max_output_tokens=8)
        call.hear(SILENCE)
        events = call.until("response.done")
    assert word_error_rate("What is the capital of France?", picked(events, TRANSCRIPT, "transcript")[0]) == 0
    assert "Paris" in picked(events, "response.output_audio_transcript.done", "transcript")[0]


def test_mistakes_get_an_error_and_the_call_goes_on(lite_url):
    with realtime(lite_url, output_modalities=["text"], max_output_tokens=4) as call:
        picture = {"type": "message", "role": "user", "content": [{"type": "input_image", "image_url": "data:,AAAA"}]}
        for kind, fields, message in [
            ("session.update", {"session": {"audio": {"output": {"voice": "bob"}}}}, "unknown voice"),
            (
                "session.update",
                {"session": {"audio": {"input": {"turn_detection": {"type": "psychic_vad"}}}}},
                "server_vad",
            ),
            ("session.update", {"session": {"prompt": {"id": "a"}}}, "session.prompt is not supported"),
            ("session.update", {"session": {"audio": 3}}, "session.audio"),
            ("input_audio_buffer.append", {"audio": "@"}, "not valid base64"),
            ("conversation.item.create", {"item": picture}, "does not take pictures"),
            ("conversation.item.create", {"item": {"type": "message", "role": "user"}}, "needs content"),
            ("conversation.item.delete", {"item_id": []}, "no item"),
            ("response.cancel", {}, "no such response"),
            ("dance", {}, "Unknown type: dance"),
        ]:
            call.send(kind, **fields)
            assert message in call.next()["error"]["message"]
        call.say("Hello!")
        call.send("response.create", response={"max_output_tokens": 900, "sampling": {"thinker": {"min_tokens": 900}}})
        call.send("response.create")
        assert call.until("error")[-1]["error"]["code"] == "conversation_already_has_active_response"
        call.send("response.cancel")
        assert call.until("response.done")[-1]["response"]["status"] == "cancelled"
        call.say("Hello!")
        assert call.respond(tool_choice="required")[-1]["response"]["status"] == "failed"
        assert call.respond(max_output_tokens=2)[-1]["response"]["usage"]["output_tokens"] == 2
        call.send(
            "response.create", response={"max_output_tokens": 4000, "sampling": {"thinker": {"min_tokens": 4000}}}
        )
        call.until("response.output_text.delta")  # and hanging up stops it, as the fixture checks


def turns(pieces):
    found = []

    class Session:
        """Stands in for the transport too."""

        async def send(self, kind, item_id, **times):
            (self.ms,) = times.values()

        async def on_speech(self, interrupts):
            found.append((self.ms, None))

        async def on_turn(self, item, responds, transcript):
            found.append((self.ms, len(item.clips[0].samples)))

    async def hear():
        session = Session()
        detector = TurnDetector(session, None, session)
        for piece in pieces:
            await detector.append(piece, AudioFormat(), SessionSettings(early_start=False))

    with ThreadPoolExecutor(1) as thread:  # a browser's tests leave a loop running in this one
        thread.submit(asyncio.run, hear()).result()
    return found


@settings(max_examples=10)
@given(st.lists(st.integers(0, 400_000), max_size=30))
def test_turns_do_not_depend_on_how_the_audio_is_cut(asked, cuts):
    noise = pcm16(np.random.default_rng(0).normal(0, 0.02, 48_000).astype(np.float32))
    audio = noise + asked + SILENCE + asked + SILENCE
    found = turns(bytes(piece) for piece in np.split(np.frombuffer(audio, np.uint8), sorted(cuts)))
    assert found == turns([audio])
    assert len(found) == 4
    (start, _), (stop, samples) = found[:2]
    assert 1600 < start < 2100
    assert samples == 16 * (stop - start)
    assert 200 < stop - 2000 - len(asked) / 48 < 800


def test_an_item_may_bring_its_own_audio(lite_url, asked):
    item = {"type": "message", "role": "user", "content": [{"type": "input_audio", "audio": b64(asked)}]}
    with realtime(lite_url, output_modalities=["text"], max_output_tokens=8) as call:
        call.send("conversation.item.create", item=item)
        assert "Paris" in picked(call.respond(), "response.output_text.done", "text")[0]


class Parrot(omni.Stage):
    """Says the user's and the system's texts back, each by its first letter. Its context is 100 characters."""

    def prepare(self, task, inputs):
        texts = [turn["content"][0]["text"] for turn in inputs["messages"] if turn["role"] != "assistant"]
        if len("".join(texts)) > 100:
            raise omni.InvalidRequest("the prompt is too long", "messages", "context_length_exceeded")
        return {"text": "".join(text[0] for text in texts)}

    def step(self, batch):
        (task,) = batch
        task.emit(**task.inbox.popleft()) if task.inbox else task.finish()


@pytest.fixture(scope="module")
def parrot_url():
    inputs = {"messages": "list", "tools": omni.Port("list", optional=True)}
    graph = omni.Graph([omni.stage(name="thinker", inputs=inputs, outputs={"text": "text"})(Parrot)])
    with (
        omni.Pipeline(graph, runtime="local", overrides={"limits.max_input_mb": 0.1}) as pipeline,
        served(pipeline) as url,
    ):
        yield url


def ask(call, *texts, **response):
    """The reply's text, or None if it failed, and how many items were deleted."""
    for text in texts:
        call.say(text)
    events = call.respond(**response)
    return next(iter(picked(events, "response.output_text.done", "text")), None), len(
        picked(events, DELETED, "item_id")
    )


@pytest.mark.parametrize("truncation", ["auto", "disabled"])
@pytest.mark.parametrize("length", [101, 60_000, 200_000], ids=["context", "conversation", "request"])
def test_a_message_that_is_too_long_is_refused_alone(parrot_url, truncation, length):
    with realtime(parrot_url, truncation=truncation) as call:
        assert [ask(call, "a"), ask(call, "b")] == [("a", 0), ("ab", 0)]
        assert ask(call, "x" * length) == (None, 1)
        assert ask(call, "c") == ("abc", 0)


def test_what_is_too_long_is_found_among_other_new_items(parrot_url):
    with realtime(parrot_url) as call:
        ask(call, "a")
        assert ask(call, "x" * 101, "b") == (None, 1)
        assert ask(call) == ("ab", 0)
        call.send(
            "conversation.item.create", item={"type": "function_call", "call_id": "1", "name": "f", "arguments": ""}
        )
        call.send(
            "conversation.item.create", item={"type": "function_call_output", "call_id": "1", "output": "x" * 101}
        )
        assert ask(call) == (None, 1)
        assert ask(call, "c") == ("abc", 0)


def test_a_message_stays_if_the_settings_are_at_fault(parrot_url):
    with realtime(parrot_url) as call:
        ask(call, "a")
        assert ask(call, "b", instructions="x" * 101) == (None, 0)
        assert ask(call, "c" * 60, instructions="x" * 60) == (None, 1)
        assert ask(call) == ("ab", 0)
        call.update(truncation="disabled")
        assert ask(call, "d" * 99) == (None, 0)  # it would fit, once the client has made room


def test_a_long_call_loses_its_oldest_turns(parrot_url):
    with realtime(parrot_url) as call:
        assert [ask(call, letter * 30) for letter in "abcd"] == [("a", 0), ("ab", 0), ("abc", 0), ("bcd", 2)]
        assert ask(call, *(letter * 30 for letter in "efghi")) == ("ghi", 8)


def test_the_real_thinker_keeps_the_conversation_after_a_refusal(lite_url):
    with realtime(lite_url, max_output_tokens=2, output_modalities=["text"]) as call:
        call.say("Hello!")
        first = call.respond()[-1]["response"]["output"][0]
        call.say("word " * 40_000)
        events = call.respond()
        assert events[-1]["response"]["status_details"]["error"]["code"] == "context_length_exceeded"
        assert picked(events, DELETED, "item_id") == [events[0]["item"]["id"]]
        assert ask(call, "Hello!")[1] == 0
        assert call.item(first["id"]) == first


def test_a_timeline_comes_only_if_asked_for(parrot_url):
    with realtime(parrot_url) as call:
        assert "timeline" not in call.respond()[-1]["response"]
    options = {"extra_query": {"timeline": "true"}, "websocket_connection_options": {"proxy": None}}
    with client_of(parrot_url).realtime.connect(model="gpt-realtime", **options) as connection:
        (row,) = Call(connection).respond()[-1]["response"]["timeline"]
    assert row["stage"] == "thinker"
    assert row["busy"][0][0] <= row["busy"][-1][1]


def test_a_timeline_keeps_long_pauses_and_stays_small():
    steps = [Span("talker", "step", at / 100, at / 100 + 0.001) for at in range(10_000) if not 4000 < at < 6000]
    (row,) = timeline(Trace("a", (Span("front", "handoff", 0, 1), *steps)))
    assert row == {"stage": "talker", "busy": [[0, 40.001], [60, 99.991]]}
