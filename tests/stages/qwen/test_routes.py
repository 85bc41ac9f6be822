"""The voice routes on models that hear and see for themselves."""

import json

import numpy as np
import pytest

import omni
from deployments import voice
from examples import tiny_qwen as tiny
from omni.control import speaker
from omni.media.encode import encode, pcm16
from tests.deployments.servers import b64, client_of, picked, realtime, served, sound_of, wav_samples, wire
from tests.omni.engine.text.test_calls import markup
from tests.omni.media.files import image_file
from tests.stages.qwen.oracle import clip, picture, start, user
from tests.support import by_name, eventually, is_idle

SHORT = {"thinker": {"max_tokens": 4, "min_tokens": 4}, "talker": {"max_tokens": 6, "min_tokens": 6}}
TRANSCRIPT = "conversation.item.input_audio_transcription.completed"


@pytest.fixture
def url(pipeline):
    with served(pipeline) as url:
        yield url
    eventually(lambda: is_idle(pipeline.stats()))


def test_speech_is_the_text_forced_as_the_reply(url, pipeline, monkeypatch):
    def say(text, **fields):
        options = {"model": "tts-1", "voice": "alloy", "response_format": "wav"}
        extra = {"seed": 1, "max_new_tokens": 12}
        return wav_samples(client_of(url).audio.speech.create(input=text, extra_body=extra, **options | fields).read())

    def direct(text, seed):
        return pipeline.generate(
            inputs={"text": text}, seed=seed, sampling={"talker": {"max_tokens": 12}}
        ).audio.samples

    np.testing.assert_allclose(say("One. Two.") / 32768, direct("One. Two.", 1), atol=1e-4)
    assert len(say("One. Two.", speed=0.5)) > 1.5 * len(direct("One. Two.", 1))
    monkeypatch.setattr(speaker, "PART", 5)
    np.testing.assert_allclose(
        say("One. Two.") / 32768, np.concatenate([direct("One. ", 1), direct("Two.", 2)]), atol=1e-4
    )


def test_the_transcript_comes_from_the_thinker_after_first_audio(url, pipeline):
    sound = clip(16_000)
    audio = {"input": {"turn_detection": None, "transcription": {}, "format": {"rate": 24_000}}}
    with realtime(url, audio=audio, sampling=SHORT) as call:
        call.hear(pcm16(sound.samples), 99_999)
        call.send("input_audio_buffer.commit")
        call.send("response.create")
        events = call.until(TRANSCRIPT)
        heard = call.item(events[-1]["item_id"])["content"][0]
    assert sound_of(events)
    assert heard["transcript"] == events[-1]["transcript"]
    assert heard["audio"]
    text = (
        client_of(url).audio.transcriptions.create(model="whisper-1", file=encode(sound.samples, 16_000, "flac")).text
    )
    exact = omni.Audio(np.frombuffer(pcm16(sound.samples), "<i2"), 16_000)
    assert text == pipeline.generate(voice.transcription_request(pipeline, exact, None, None)).text.strip()


def test_function_calls(url, oracle):
    def forcing(text):
        return {
            "thinker": {"forced_tokens": oracle.processor.tokenizer.encode(text + "<|im_end|>")},
            "talker": SHORT["talker"],
        }

    with realtime(url, tools=[{"type": "function", "name": "weather", "parameters": {}}]) as call:
        call.say("Cold?")
        events = call.respond(sampling=forcing(markup("Oslo")))
        (made,) = events[-1]["response"]["output"]
        assert (made["name"], json.loads(made["arguments"]), sound_of(events)) == ("weather", {"city": "Oslo"}, b"")
        assert picked(events, "response.function_call_arguments.done", "call_id") == [made["call_id"]]
        call.send(
            "conversation.item.create",
            item={"type": "function_call_output", "call_id": made["call_id"], "output": "x" * 50},
        )
        answer = call.respond(sampling=forcing("Yes."))
    assert sound_of(answer)
    assert picked(answer, "response.output_audio_transcript.done", "transcript") == ["Yes."]
    before, after = (each[-1]["response"]["usage"]["input_tokens"] for each in (events, answer))
    assert after > before + 50 + len(markup("Oslo"))


def test_a_long_call_drops_its_oldest_turns(folders, pipeline, family):
    """The thinker is the first to fill on one family, and the talker on the other."""
    hold_a_long_call(folders, pipeline, family, 20)


@pytest.mark.slow
def test_two_hundred_turns(folders):
    with start(folders[tiny.Q3]) as pipeline:
        hold_a_long_call(folders, pipeline, tiny.Q3, 200)


def hold_a_long_call(folders, pipeline, family, turns):
    tight = "thinker" if family == tiny.Q25 else "talker"
    megabytes = 64 * 14 / by_name(pipeline.stats())[tight]["kv_blocks_total"]
    deleted = []
    prompts = []
    audio = {"input": {"turn_detection": None}}
    with (
        start(folders[family], **{f"{tight}.kv_cache_mb": megabytes, "thinker.prefill_chunk": 256}) as small,
        served(small) as url,
        realtime(url, audio=audio, sampling=SHORT, instructions="Hi.") as call,
    ):
        for turn in range(turns):
            call.say("Once more, please.") if turn % 2 else call.hear(pcm16(clip(24_000).samples), 99_999)
            if not turn % 2:
                call.send("input_audio_buffer.commit")
            events = call.respond()
            assert events[-1]["response"]["status"] != "failed"
            assert sound_of(events)
            deleted += picked(events, "conversation.item.deleted", "item_id")
            prompts.append(events[-1]["response"]["usage"]["input_tokens"])
        hopeless = call.respond(sampling={"thinker": {"max_tokens": 10**6}})
        assert hopeless[-1]["response"]["status"] == "failed"
        assert len(hopeless) == 2  # and nothing is deleted
        call.update(truncation="disabled")
        call.say("x" * 500)
        assert call.respond()[-1]["response"]["status_details"]["error"]["code"] == "context_length_exceeded"
    assert len(deleted) > turns / 5
    assert min(prompts[15:]) > 250


def test_the_video_socket_equals_chat(url, pipeline):
    frames = [picture(64, 64) for _ in range(2)]
    sound = np.frombuffer(pcm16(clip(8000).samples), "<i2")
    stages = [
        SHORT["thinker"] | {"output_kind": 1},
        SHORT["talker"] | {"stop_token_ids": [8294]},
        {"temperature": 0.0, "seed": 42},
    ]
    with wire(f"{url}/v1/video/chat/stream") as socket:
        socket.send("session.config", sampling_params_list=stages, evs_enabled=False)
        for frame in frames:
            socket.send("video.frame", data=b64(image_file(frame)))
        socket.send("video.query", text="What?", audio_data=b64(sound.tobytes()))
        events = socket.until("response.output_audio.done")
    expected = pipeline.generate(
        messages=user(*frames, omni.Audio(sound, 16_000), "What?"), sampling=SHORT, seed=42, temperature=0
    )
    assert picked(events, "response.text.done", "text") == [expected.text]
    got = np.concatenate([wav_samples(data) for data in picked(events, "response.output_audio.delta", "data")])
    np.testing.assert_allclose(got / 32768, expected.audio.samples, atol=1e-4)
