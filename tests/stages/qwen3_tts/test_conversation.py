"""Qwen3-TTS as the voice of `lite`."""

import threading

import pytest

import omni
from stages.whisper.transcriber import Transcriber
from tests.deployments.servers import served
from tests.stages.qwen3_tts.support import LONG, assert_same_speech, clip, request
from tests.support import is_idle

REPLY = LONG[:400] + "  Done...\n\n"
CUT = {"size": 1}
heard = threading.Event()


@omni.stage(inputs={"messages": "list", "transcripts": omni.Port("list", optional=True)}, outputs={"text": "text"})
def dictate(messages, transcripts=()):
    for at in range(0, len(REPLY), CUT["size"]):
        yield REPLY[at : at + CUT["size"]]
        if at < 200 <= at + CUT["size"]:
            assert heard.wait(60), "no speech came while the text was under way"


@pytest.fixture(scope="module")
def pipeline(models):
    graph = omni.load("lite", {"talker.model": models["base"], "talker.kv_cache_mb": 16}).replace("thinker", dictate)
    with omni.Pipeline(graph, runtime="local") as pipeline:
        yield pipeline


def chat(pipeline, content="Hi", **fields):
    asked = dict(request(steps=None, **fields)) | {"inputs": {}, "modalities": None}
    events = []
    heard.clear()
    for event in pipeline.stream(asked, messages=[{"role": "user", "content": content}]):
        events.append(event)
        if isinstance(event, omni.AudioDelta):
            heard.set()
    return omni.types.events.collect(events)


@pytest.mark.parametrize("size", [1, 7])
def test_text_streams_into_speech_that_is_under_way_however_it_is_cut(pipeline, base, size, monkeypatch):
    monkeypatch.setitem(CUT, "size", size)
    voice = {"ref_audio": clip(), "ref_text": "What it says."}
    reply = chat(pipeline, **voice)
    assert (reply.text, reply.transcript) == (REPLY, None)
    assert_same_speech(reply, base.generate(request(REPLY, None, **voice)))


def test_it_is_the_voice_of_a_remote_thinker(pipeline, models, base, monkeypatch):
    monkeypatch.setitem(CUT, "size", 7)
    voice = {"ref_audio": clip(), "ref_text": "What it says."}
    with served(pipeline) as url:
        overrides = {"thinker": {"url": f"{url}/v1", "model": "graph"}, "talker.model": models["base"]}
        with omni.Pipeline("lite", runtime="local", overrides=overrides | {"talker.kv_cache_mb": 16}) as near:
            reply = chat(near, **voice)
    assert reply.text == REPLY
    assert_same_speech(reply, base.generate(request(REPLY, None, **voice)))


def test_the_listener_writes_a_clips_transcript_once(pipeline, base, question, monkeypatch):
    transcribe = Transcriber.transcribe
    calls = []
    monkeypatch.setattr(Transcriber, "transcribe", lambda *given: calls.append(1) or transcribe(*given))
    expected = base.generate(request(ref_audio=question, ref_text="What is the capital of France?"))
    for _ in range(2):
        assert_same_speech(pipeline.generate(request(ref_audio=question)), expected)
    assert len(calls) == 1
    spoken = chat(pipeline, [{"type": "audio", "audio": question}], ref_audio=question)
    assert spoken.transcript == "What is the capital of France?"  # and not twice
    alone = {"ref_audio": question, "x_vector_only_mode": True}
    assert_same_speech(pipeline.generate(request(**alone)), base.generate(request(**alone)))


def test_a_clip_with_no_words_gives_its_timbre_and_a_warning(pipeline, base):
    reply = pipeline.generate(request(ref_audio=clip()))
    assert_same_speech(reply, base.generate(request(ref_audio=clip())))
    assert "no words were heard" in reply.warnings[0]


def test_text_alone_needs_no_voice(pipeline):
    heard.set()
    assert pipeline.generate("Hi", modalities=["text"]).text == REPLY
    with pytest.raises(omni.InvalidRequest, match="only in a cloned voice"):
        pipeline.generate("Hi")
    assert is_idle(pipeline.stats())
