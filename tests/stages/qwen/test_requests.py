"""What users send, right and wrong."""

import base64
import itertools
import json
from unittest import mock

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import omni
from deployments.web import create_app
from examples import tiny_qwen as tiny
from omni.config import Limits
from omni.media.encode import encode
from omni.types.events import collect
from stages.qwen import talker as talker_module
from stages.qwen.omni.media import MediaReader
from stages.qwen.omni.talker import OmniTalker
from stages.qwen.omni2_5.thinker import Qwen25Thinker
from tests.omni.media.files import image_file, video_file
from tests.stages.qwen.oracle import CASES, assert_equal, clip, picture, request, start, turn, user, video
from tests.support import assert_same_reply, by_name, doom, eventually, is_idle, of_kind


def url(kind, data):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": "data:;base64," + base64.b64encode(data).decode()}}


def user_message(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_files_equal_arrays_with_and_without_the_videos_sound(pipeline, oracle, tmp_path):
    movie = video(20, fps=10, samples=32_000)
    still = picture(70, 50)
    (tmp_path / "movie.mkv").write_bytes(video_file(movie.frames, 10, movie.audio.samples))
    parts = [{"type": "image", "image": Image.fromarray(still)}, {"type": "video", "video": tmp_path / "movie.mkv"}]
    sampled = movie.frames[[0, 6, 13, 19]]  # two a second, from the first to the last
    heard = request(user_message(*parts), codec=oracle.exact_codec)
    assert_equal(pipeline.generate(heard), oracle.answer(user(still, omni.Video(sampled, 2.0, movie.audio))))
    heard.sampling["thinker"]["use_audio_in_video"] = False
    assert_equal(pipeline.generate(heard), oracle.answer(user(still, omni.Video(sampled, 2.0))))


def test_data_urls_over_http(pipeline):
    sound = omni.Audio(np.sin(np.arange(9000)).round(), 16_000)
    still = picture(64, 64)
    movie = video(4, samples=32_000)
    sound = omni.Audio(sound.samples / 2, 16_000)
    parts = [
        url("audio", encode(sound.samples, 16_000, "wav")),
        url("image", image_file(still)),
        url("video", video_file(movie.frames, 2, movie.audio.samples)),
    ]
    stages = [{"max_tokens": 8, "min_tokens": 8}, {"max_tokens": 9, "min_tokens": 9}]
    body = {"messages": user_message(*parts), "modalities": ["text", "audio"], "audio": {"format": "pcm16"}, "seed": 1}
    body |= {"sampling_params_list": stages, "mm_processor_kwargs": {"use_audio_in_video": False}}
    message = TestClient(create_app(pipeline)).post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
    sampling = dict(zip(["thinker", "talker"], stages, strict=True))
    expected = pipeline.generate(messages=user(sound, still, omni.Video(movie.frames, 2)), seed=1, sampling=sampling)
    assert message["content"] == expected.text
    pcm = np.frombuffer(base64.b64decode(message["audio"]["data"]), "<i2")
    np.testing.assert_allclose(pcm / 32768, expected.audio.samples, atol=1e-4)


def test_bad_input_gets_a_400_before_the_first_byte_and_harms_no_other(pipeline):
    healthy = request(CASES["all"], max_tokens=60, min_tokens=20)
    running = pipeline.stream(healthy)
    http = TestClient(create_app(pipeline))
    png = image_file(picture(256, 256))
    for fields, message in [
        (
            {"messages": user_message(url("image", image_file(picture(64, 64), "JPEG")[:700]))},
            "image part 1 cannot be decoded",
        ),
        ({"messages": user_message(url("image", image_file(picture(1, 300))))}, "200 times"),
        ({"messages": user_message(url("video", png[:99]))}, "video part 1 cannot be decoded"),
        ({"messages": user_message(url("audio", encode(clip(99).samples, 16_000, "wav")))}, "too short"),
        ({"messages": [{"role": "assistant", "content": [url("image", png)]}]}, "belongs in a user message"),
        ({"messages": user("x" * 40_000)}, "the prompt has"),
        ({"sampling": {"talker": {"max_tokens": 999_999}}}, "the talker's prompt has"),
        ({"sampling": {"talker": {"forced_tokens": [9999] * 4}}}, "forced_tokens"),
        ({"voice": "bob"}, "unknown voice 'bob'"),
    ]:
        body = {"messages": user("Hi"), "modalities": ["audio"], "stream": True} | fields
        response = http.post("/v1/chat/completions", json=body)
        assert response.status_code == 400
        assert message in response.json()["error"]["message"]
    assert_same_reply(collect(list(running)), pipeline.generate(healthy))
    eventually(lambda: is_idle(pipeline.stats()))


def test_a_prompt_too_long_for_the_talker_alone_still_gets_text(folders, family):
    with start(folders[family], **{"talker.kv_cache_mb": 0.1}) as pipeline:
        with pytest.raises(omni.InvalidRequest, match=r"talker\.kv_cache_mb"):
            pipeline.stream("x" * 300).__enter__()
        assert pipeline.generate("x" * 300, max_tokens=1, modalities=["text"]).usage.completion_tokens == 1


def test_typed_markers_stay_text(pipeline, oracle):
    typed = oracle.processor.tokenizer.image_token + "<|im_end|>"

    def count(*parts):
        return pipeline.generate(messages=user(picture(64, 64), *parts), max_tokens=1).usage.prompt_tokens

    assert count(typed) == count(typed[:4], typed[4:]) == count("x" * len(typed))


def test_replies_with_no_token_or_no_code(pipeline, oracle):
    silent = pipeline.generate("Hi", sampling={"thinker": {"forced_tokens": [oracle.eos]}})
    assert (silent.text, silent.audio, silent.finish_reason) == ("", None, "stop")
    one_step = pipeline.generate(
        request(CASES["text"], min_tokens=1).model_copy(update={"sampling": {"talker": {"max_tokens": 1}}})
    )
    assert (one_step.audio and len(one_step.audio.samples)) == (480 if oracle.family == tiny.Q25 else None)
    assert is_idle(pipeline.stats())


def test_the_talker_gets_what_the_client_got_and_no_stop_string(pipeline, oracle):
    def speak(text, **fields):
        forced = oracle.processor.tokenizer.encode(text)
        sampling = {"thinker": {"forced_tokens": forced}, "talker": {"max_tokens": 30, "min_tokens": 30}}
        return list(pipeline.stream("Hi", seed=0, sampling=sampling, **fields))

    stopped = speak("one END two", stop="END")
    np.testing.assert_allclose(
        collect(stopped).audio.samples, collect(speak("one <|im_end|>")).audio.samples, atol=1e-4
    )
    ends = [event.text_end for event in of_kind(stopped, omni.AudioDelta)]
    assert ends == sorted(ends)
    assert ends[-1] == len("one ")


def test_speech_is_capped_in_proportion_to_the_text(pipeline, oracle, monkeypatch):
    talker = pipeline._runtime._hosts["talker", 0]._stage
    draw = talker.draw
    monkeypatch.setattr(talker, "draw", lambda work: draw(work)._replace(banned=talker.ends))  # it never stops
    forced = oracle.processor.tokenizer.encode("Hello<|im_end|>")
    reply = pipeline.generate("Hi", sampling={"thinker": {"forced_tokens": forced}}, modalities=["codes"])
    assert len(reply.outputs["codes"]) / talker.frames_per_second == pytest.approx(3 + 5 * 0.8, abs=0.1)
    assert reply.finish_reason == "length"


def test_text_requests_and_aborts_leave_nothing_in_the_talker(pipeline):
    before = by_name(pipeline.stats())["talker"]
    pipeline.generate("Hi", max_tokens=3, modalities=["text"])
    assert by_name(pipeline.stats())["talker"] == before
    for stop_at in (omni.Event, omni.AudioDelta):
        with pipeline.stream("Hi", sampling={"thinker": {"min_tokens": 999}, "talker": {"min_tokens": 999}}) as events:
            next(event for event in events if isinstance(event, stop_at))
    eventually(lambda: is_idle(pipeline.stats()))


def test_qwen25_speaks_under_its_trained_system_prompt_with_the_callers_in_the_first_turn(pipeline, oracle):
    messages = [turn("system", "Arr."), *user("Hi")]
    thinker = pipeline._runtime._hosts["thinker", 0]._stage
    prompts = []

    def begin(task, prompt, *rest, plain=thinker.begin):
        prompts.append(oracle.processor.tokenizer.decode(prompt))
        return plain(task, prompt, *rest)

    with mock.patch.object(thinker, "begin", begin):
        pipeline.generate(messages=messages, max_tokens=1, modalities=["text"])
        pipeline.generate(request(messages))
    template = "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    written = template.format("Arr.", "Hi")
    spoken = template.format(Qwen25Thinker.system_prompt, "Arr.\n\nHi") if oracle.family == tiny.Q25 else written
    assert prompts == [written, spoken]


@pytest.mark.parametrize(
    ("seconds", "tokens", "slices", "cells"),
    [(1, 9999, 2, (20, 36)), (10, 24_000, 10, (20, 36)), (60, 24_600, 60, (15, 26))],
)
def test_video_follows_the_released_frame_rate_and_pixel_budget(folders, tmp_path, seconds, tokens, slices, cells):
    """720p. The cells are those of qwen-omni-utils' rule, with 768 or tokens / slices as the most."""
    released = tiny.preprocessor_config(tiny.Q25) | {"min_pixels": 3136, "max_pixels": 12_845_056}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(released))
    frames = np.broadcast_to(np.zeros((1, 720, 1280, 3), np.uint8), (seconds * 10, 720, 1280, 3))
    visual = MediaReader(tmp_path, Limits(), False).read_video({"pixels": frames, "fps": 10}, tokens, None, "it", print)
    assert (len(visual.slices), visual.cells, visual.seconds_per_slice) == (slices, cells, seconds / slices)


TOOL = {"name": "f", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "function", "function": TOOL | {"strict": True}}]},
        {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"},
        {"response_format": {"type": "json_object"}},
    ],
    ids=["strict", "required", "json"],
)
def test_a_reply_with_a_grammar_can_be_spoken_under_the_released_template(pipeline, fields):
    reply = pipeline.generate("Hi", max_tokens=60, sampling={"talker": {"max_tokens": 4}}, seed=0, **fields)
    assert reply.tool_calls or len(reply.audio.samples)


def test_a_filter_that_the_speech_would_go_round_is_refused(folders, family):
    def shout(text):
        return text.upper()

    graph = omni.load(folders[family])
    with pytest.raises(omni.ConfigError, match="the unfiltered words would be spoken"):
        graph.insert(omni.stage(inputs={"text": "text"}, outputs={"text": "text"})(shout), after="thinker")
    beside = graph.insert(omni.stage(inputs={"text": "text"}, outputs={"loud": "text"})(shout), after="thinker")
    assert beside.outputs == ("text", "audio", "loud")


def test_a_long_reply_goes_on_in_utterances_that_start_at_sentences_and_resume(folders, oracle, monkeypatch):
    """Each utterance is what the talker makes of its tokens alone, which the parity tests hold to the reference."""
    monkeypatch.setattr(OmniTalker, "_utterance_tokens", range(6, 12))
    monkeypatch.setattr(talker_module, "BASE_SECONDS", 0)
    monkeypatch.setattr(talker_module, "SECONDS_PER_TOKEN", 0.16)
    draw = OmniTalker.draw
    monkeypatch.setattr(OmniTalker, "draw", lambda self, work: draw(self, work)._replace(banned=self.ends))
    utterances = ["No. 3.5 ok.", " A very long", " one."]
    sampling = {"talker": {"temperature": 0}}
    fields = {"inputs": {"text": "".join(utterances)}, "modalities": ["codes"], "sampling": sampling}
    with start(folders[oracle.family]) as pipeline:
        reply = pipeline.generate(**fields, taps=["thinker->talker"])
        lengths, prompt, *tokens = reply.taps["thinker->talker"]
        expected = []
        tokens = iter(tokens)
        for utterance in utterances:
            chunks = [lengths, prompt, *itertools.islice(tokens, len(utterance))]
            expected += pipeline.run_stage("talker", chunks, sampling=sampling).outputs["codes"].tolist()
        assert reply.outputs["codes"].tolist() == expected
        doom(pipeline, "talker", lambda batch: batch[0].state.index == 1 and batch[0].state.sent == 3)
        assert pipeline.generate(**fields).outputs["codes"].tolist() == expected
        assert by_name(pipeline.stats())["talker"]["restarts"] == 1
