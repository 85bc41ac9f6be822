"""What agent frameworks ask of the realtime socket beside a plain call, and their hints on every route."""

import json

import httpx
import pytest

from omni.media.encode import encode
from tests.deployments.api.test_responses import WEATHER
from tests.deployments.servers import Call, client_of, picked, realtime
from tests.deployments.sounds import pcm, silence
from tests.stages.whisper.sounds import RATE, say

HEARD = "conversation.item.input_audio_transcription.completed"
TIMEOUT = "input_audio_buffer.timeout_triggered"
BRIEF = {"output_modalities": ["text"], "max_output_tokens": 4}


def settled(call):
    call.send("session.update", session={})
    return call.until("session.updated")


@pytest.mark.parametrize("detection", [{"type": "server_vad"}, {"type": "semantic_vad"}, None])
def test_a_transcription_session_gives_transcripts_and_never_responds(lite_url, question, detection):
    options = {"extra_query": {"intent": "transcription"}, "websocket_connection_options": {"proxy": None}}
    with client_of(lite_url).realtime.connect(**options) as connection:
        call = Call(connection)
        assert call.next()["session"]["type"] == "transcription"
        heard = {"transcription": {"languages": ["en", "de"], "keywords": ["France"]}, "turn_detection": detection}
        assert call.update(type="transcription", audio={"input": heard}).keys() >= {"id", "audio"}
        call.hear(silence(300) + pcm(question) + silence(2000))
        if not detection:
            call.send("input_audio_buffer.commit")
        events = call.until(HEARD) + settled(call)
        assert picked(events, HEARD, "transcript") == ["What is the capital of France?"]
        assert picked(events, HEARD, "item_id") == picked(events, "input_audio_buffer.committed", "item_id")
        assert not picked(events, "response.created", "type")
        call.send("response.create")
        assert "has no responses" in call.next()["error"]["message"]


def test_a_forced_tool(lite_url):
    with realtime(lite_url, tools=[WEATHER], tool_choice="required") as call:
        call.say("What is the weather in Oslo?")
        for fields in ({"conversation": "none"}, {"tool_choice": {"type": "function", "name": "weather"}}):
            (item,) = call.respond(**fields)[-1]["response"]["output"]
            assert (item["name"], json.loads(item["arguments"])) == ("weather", {"city": "Oslo"})


def test_silence_prompts_the_caller_once_the_timeout_has_passed_in_the_audio(lite_url):
    detection = {"type": "server_vad", "idle_timeout_ms": 5000}
    with realtime(lite_url, audio={"input": {"turn_detection": detection}}, **BRIEF) as call:
        call.hear(silence(4900))
        assert not picked(settled(call), TIMEOUT, "type")
        call.hear(silence(400))
        events = call.until("response.done")
        assert (events[0]["type"], events[0]["audio_start_ms"], events[0]["audio_end_ms"]) == (TIMEOUT, 0, 5024)
        assert picked(events, "input_audio_buffer.committed", "item_id") == [events[0]["item_id"]]
        assert events[-1]["response"]["output"][0]["content"][0]["text"]
        call.update(audio={"input": {"turn_detection": {"type": "server_vad", "idle_timeout_ms": None}}})
        call.hear(silence(6000))
        assert not picked(settled(call), TIMEOUT, "type")


def test_out_of_band_responses_run_beside_the_main_one(lite_url):
    endless = {"max_output_tokens": 2000, "sampling": {"thinker": {"ignore_eos": True}}}
    with realtime(lite_url, **BRIEF) as call:
        call.say("Hello!")
        ids = []
        for place in ("none", "auto"):
            call.send("response.create", response=endless | {"conversation": place})
            ids.append(call.until("response.created")[-1]["response"]["id"])
        aside = call.respond(conversation="none", metadata={"a": "b"})[-1]["response"]
        assert (aside["metadata"], aside["conversation_id"], aside["usage"]["output_tokens"]) == ({"a": "b"}, None, 4)
        for fields, expected in [({}, ids[1]), ({"response_id": ids[0]}, ids[0])]:
            call.send("response.cancel", **fields)
            done = call.until("response.done")[-1]["response"]
            assert (done["id"], done["status"]) == (expected, "cancelled")
        call.send("response.cancel")
        assert call.next()["error"]["message"].startswith("Cancellation failed")
        for _ in range(2):
            item = {"id": "a", "type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
            call.send("conversation.item.create", item=item)
        assert call.until("error")[-1]["error"]["code"] == "item_create_duplicate_item_id"


def test_an_out_of_band_response_that_does_not_fit_deletes_nothing(lite_url):
    with realtime(lite_url, **BRIEF) as call:
        for text in ("word " * 8200, "Hello!"):
            call.say(text)
        events = call.respond(conversation="none")
        assert events[-1]["response"]["output"]
        assert not picked(events, "conversation.item.deleted", "item_id")


def test_hints_that_are_not_followed_are_named(lite_url):
    def names(warnings):
        return [each.split()[0] for each in warnings]

    client = client_of(lite_url)
    hello = [{"role": "user", "content": "Hello!"}]
    hints = {"model": "gpt-5", "messages": hello, "max_tokens": 1, "verbosity": "low", "reasoning_effort": "high"}
    expected = ["reasoning_effort", "verbosity", "reasoning"]
    assert names(client.chat.completions.create(**hints).warnings) == expected
    assert names(list(client.chat.completions.create(**hints, stream=True))[-1].warnings) == expected
    for fields in ({"response_format": "wav"}, {"response_format": "pcm"}, {"stream_format": "sse"}):
        body = {"input": "Hi.", "instructions": "Shout.\r\nX: é"} | fields
        speech = httpx.post(f"{lite_url}/v1/audio/speech", json=body, trust_env=False)
        assert names(json.loads(speech.headers["x-omni-warnings"])) == ["instructions"]
    assert names(json.loads(speech.text.split("data: ")[-1])["warnings"]) == ["instructions"]
    with realtime(lite_url, **BRIEF) as call:
        call.send("session.update", session={"audio": {"input": {"noise_reduction": {"type": "far_field"}}}})
        assert names(call.next()["warnings"]) == ["noise_reduction"]
        call.update(audio={"input": {"noise_reduction": None}})
        assert names(call.respond(reasoning={"effort": "minimal"})[-1]["response"]["warnings"]) == ["reasoning.effort"]


@pytest.mark.slow
def test_names_languages_and_keywords_are_read(lite_url, lite):
    named = lite.generate(
        messages=[{"role": "user", "name": "Ada", "content": "Hi"}], modalities=["text"], max_tokens=8
    )
    written = lite.generate("Ada: Hi", modalities=["text"], max_tokens=8)
    assert (named.text, named.usage.prompt_tokens) == (written.text, written.usage.prompt_tokens)
    create = client_of(lite_url).audio.transcriptions.create
    wav = encode(say("Please call Stephen."), RATE, "wav")
    for name in ("Stephen", "Steven"):
        assert name in create(model="whisper-1", file=wav, keywords=[name]).text
    assert create(model="lite", file=wav, languages=["de", "fr"], response_format="verbose_json").language != "english"
