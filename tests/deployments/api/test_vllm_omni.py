"""vLLM-Omni's chat dialect and video socket, with stages whose every sample is known."""

import time

import numpy as np
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray import serve
from websockets.exceptions import ConnectionClosed

import omni
from deployments.app import build
from tests import toys
from tests.deployments.servers import b64, client_of, picked, realtime, served, sound_of, wav_samples, wire
from tests.omni.media.files import image_file
from tests.support import eventually, is_idle

SAID = "1 messages, shades [], samples [], gain 0"


@pytest.fixture(scope="module")
def pipeline():
    with omni.Pipeline(toys.with_vision, runtime="local", overrides={"server.dialect": "vllm-omni"}) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def url(pipeline):
    with served(pipeline) as url:
        yield url


def chat(url, text, stream=False, **extra):
    messages = [{"role": "user", "content": text}]
    return client_of(url).chat.completions.create(model="graph", messages=messages, stream=stream, extra_body=extra)


def contents(chunks, modality):
    return [
        chunk.choices[0].delta.content
        for chunk in chunks
        if chunk.modality == modality and chunk.choices[0].delta.content
    ]


def test_a_whole_reply_speaks_by_default(url):
    (choice,) = chat(url, "5 7").choices
    assert choice.message.content == SAID
    assert wav_samples(choice.message.audio.data).tolist() == list(range(12))
    assert choice.audio_metadata == {"format": "wav", "sample_rate_hz": 24_000, "frame_count": 12, "channels": 1}
    assert chat(url, "5", modalities=["text"]).choices[0].message.audio is None


@pytest.mark.parametrize(
    ("kind", "lengths"),
    [(None, [5, 7]), ("DELTA", [5, 7]), (0, [5, 12]), (2, [12])],
)
def test_a_stream_has_whole_wav_files_in_content(url, kind, lengths):
    chunks = list(
        chat(
            url,
            "5 0 7",
            stream=True,
            sampling_params_list=[{"output_kind": kind, "detokenize": True}],
            output_kind=kind,
        )
    )
    files = [wav_samples(data) for data in contents(chunks, "audio")]
    texts = contents(chunks, "text")
    assert [len(file) for file in files] == lengths
    assert files[-1][-1] == 11
    assert ("".join(texts) if lengths == [5, 7] else texts[-1]) == SAID
    assert len(texts) == len(lengths)
    assert (chunks[0].choices[0].delta.role, chunks[0].modality) == ("assistant", "text")
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


def test_additional_information_reaches_the_stage_that_declares_it(url):
    assert chat(url, "1", additional_information={"gain": [2.5]}).choices[0].message.content.endswith("gain 2.5")
    for extra, message in [
        ({"additional_information": {"gian": 1}}, "no stage takes additional_information.gian"),
        ({"additional_information": {"gain": ["a"]}}, "must be float32"),
        ({"additional_information": {"speaker": ["bob"]}}, "unknown voice"),
        ({"output_kind": 3}, "output_kind"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            chat(url, "1", **extra)


def test_the_example_clients_list_works_under_its_own_prefix_on_lite(lite_url, lite):
    plain = {"temperature": 0.0, "top_p": 1.0, "top_k": -1, "max_tokens": 8, "seed": 42, "repetition_penalty": 1.1}
    stages = [plain | {"detokenize": True}, plain | {"temperature": 0.9, "stop_token_ids": [8294]}, plain]
    client = client_of(f"{lite_url}/vllm-omni")
    fields = {"model": "lite", "messages": [{"role": "user", "content": "Hello!"}], "stream": True}
    chunks = list(
        client.chat.completions.create(**fields, extra_body={"sampling_params_list": stages, "speaker": "John"})
    )
    expected = lite.generate(
        "Hello!", voice="john", sampling={"thinker": plain, "talker": {"temperature": 0.9}}, seed=42
    )
    assert "".join(contents(chunks, "text")) == expected.text
    assert sum(len(wav_samples(data)) for data in contents(chunks, "audio")) == pytest.approx(
        expected.audio.duration * 24_000, abs=1
    )
    assert client.audio.speech.create(model="lite", voice="default", input="Hi.").read()[:4] == b"RIFF"


def shade(value):
    return b64(image_file(np.full((8, 8, 3), value, np.uint8)))


def ask(url, text, **config):
    with wire(f"{url}/v1/video/chat/stream") as socket:
        socket.send("session.config", **config)
        socket.send("video.frame", data=shade(0))
        socket.send("video.query", text=text)
        socket.send("video.done")
        return socket.until("session.done")


def samples_of(events):
    return [n for data in picked(events, "response.output_audio.delta", "data") for n in wav_samples(data).tolist()]


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([0, 1, 1920, 3840, 3841, 5000]), max_size=6),
    st.booleans(),
    st.sampled_from(["chunked", "whole"]),
)
def test_every_sample_arrives_once_and_in_order(url, sizes, trim, mode):
    events = ask(url, f"{sizes}", trim_first_chunk=trim, video_audio=mode)
    skipped = 1920 if trim and next(filter(None, sizes), 0) > 3840 else 0
    assert samples_of(events) == list(range(skipped, sum(sizes)))
    kinds = [event["type"] for event in events]
    assert kinds[0] == "response.start"
    assert kinds[-2] == "response.output_audio.done"
    assert kinds.count(kinds[-2]) == 1
    assert picked(events, "response.text.done", "text") == [SAID.replace("[]", "[0]", 1)]
    assert mode == "chunked" or (kinds.count("response.output_audio.delta") <= 1 and "response.text.delta" not in kinds)


def test_frames_are_filtered_buffered_and_sampled(url):
    with wire(f"{url}/vllm-omni/v1/video/chat/stream") as socket:
        socket.send("session.config", num_sample_frames=3, max_frames=7, evs_threshold=0.999, system_prompt="Look.")
        acks = []
        for value in [0, 8, 9, 20, 30, 40, 50, 60, 70, 80]:
            socket.send("video.frame", data=shade(value), frame_id=f"f{value}", pts_ms=value)
            acks.append(socket.next())
        assert [ack.get("reason") for ack in acks[:3]] == [None, "filtered", None]
        assert not acks[1]["accepted"]
        assert (acks[-1]["buffered_frames"], acks[-1]["dropped_frame_id"]) == (7, "f9")
        socket.send("audio.chunk", data=b64(bytes(3001)))
        socket.send("video.query", text="Well?", audio_data=b64(bytes(999)))
        events = socket.until("response.output_audio.done")
        assert picked(events, "response.text.done", "text") == [
            "2 messages, shades [20, 40, 80], samples [2000], gain 0"
        ]
        assert picked(events, "video.frames.consumed", "frame_ids") == [["f20", "f40", "f80"]]
        for _ in range(2):  # the turn before is kept, and the sound is used up
            socket.send("video.query", text="And?")
            said = picked(socket.until("response.output_audio.done"), "response.text.done", "text")
            assert said == ["4 messages, shades [20, 40, 80], samples [], gain 0"]


@settings(max_examples=25)
@given(st.lists(st.sampled_from([0, 30, 60, 200]), min_size=1, max_size=8), st.integers(1, 4))
def test_a_query_sees_the_newest_frame_whatever_the_filter_made_of_it(url, shades, count):
    with wire(f"{url}/v1/video/chat/stream") as socket:
        socket.send("session.config", num_frames=count)
        for at, value in enumerate(shades):
            socket.send("video.frame", data=shade(value), frame_id=at)
        socket.send("video.query", text="Well?")
        events = socket.until("response.text.done")
    (seen,) = picked(events, "video.frames.consumed", "frame_ids")
    assert seen[-1] == len(shades) - 1
    assert seen == sorted(set(seen))
    assert len(seen) == min(count, sum(picked(events, "video.frame.ack", "accepted")))
    assert f"shades {[shades[at] for at in seen]}" in events[-1]["text"]


def test_a_query_interrupts_the_one_before_and_mistakes_end_nothing(url, pipeline):
    with wire(f"{url}/v1/video/chat/stream") as socket:
        socket.send("session.config")
        for kind, fields, message in [
            ("video.query", {"text": "?"}, "No frames buffered"),
            ("video.frame", {"data": b64(b"not a picture")}, "Invalid image data"),
            ("video.frame", {"data": "A" * (11 << 20)}, "Frame too large"),
            ("audio.chunk", {"data": b64(bytes(5 << 20))}, "Audio buffer overflow"),
            ("dance", {}, "Unknown type: dance"),
        ]:
            socket.send(kind, **fields)
            assert socket.next()["message"].startswith(message)
        socket.connection.send("{")
        assert socket.next()["message"].startswith("Invalid JSON")
        socket.send("video.frame", data=shade(0))
        socket.send("video.query", text="9 -20 " * 999)
        socket.until("response.output_audio.delta")
        socket.send("video.query", text="4")
        assert not picked(socket.until("response.start"), "response.output_audio.done", "type")
        assert samples_of(socket.until("response.output_audio.done")) == [0, 1, 2, 3]
        socket.send("ping")
        assert socket.next() == {"type": "pong"}
        socket.send("video.query", text="9 -20 " * 9999)
        socket.send("video.done")
        socket.until("response.output_audio.delta")
    eventually(lambda: is_idle(pipeline.stats()))
    with wire(f"{url}/v1/video/chat/stream") as socket:
        socket.send("session.config", num_frames=0)
        assert "num_frames" in socket.next()["message"]
        with pytest.raises(ConnectionClosed, match="1008"):
            socket.next()


@pytest.mark.slow
def test_behind_serve_a_slow_reader_misses_nothing_and_the_key_holds(serve_url):
    handle = serve.run(
        build({"model": "tests.toys:with_vision", "server.api_key": "sesame"}), name="video", route_prefix="/video"
    )
    try:
        with pytest.raises(Exception, match="401"), wire(f"{serve_url}/video/v1/realtime"):
            pass
        key = {"Authorization": "Bearer sesame"}
        with wire(f"{serve_url}/video/v1/video/chat/stream", additional_headers=key, max_queue=1) as socket:
            socket.send("session.config")
            socket.send("video.frame", data=shade(0))
            socket.send("video.query", text="30 0 " * 1000)
            time.sleep(2)
            assert samples_of(socket.until("response.output_audio.done")) == list(range(30_000))
        with realtime(f"{serve_url}/video", "sesame") as call:
            call.say("100 200")
            assert np.frombuffer(sound_of(call.respond()), "<i2").tolist() == list(range(300))
            call.say("9 -20 " * 9999)
            call.send("response.create")
            call.until("response.output_audio.delta")
        eventually(lambda: is_idle(handle.stats.remote().result()))
    finally:
        serve.delete("video")
