"""Speech and transcription routes, and `audio.id`, on the real models with the stock client."""

import base64
import json
import sys

import httpx
import numpy as np
import openai
import pytest
import soxr

from deployments.openai import store
from omni.media.decode import decode_audio, open_container
from omni.media.encode import encode, pcm16
from omni.media.incremental import Encoder
from tests.deployments.servers import client_of, picked, wav_samples, wire
from tests.support import eventually, word_error_rate
from tests.test_docs import blocks

TEXT = "Good morning, and welcome. The train leaves at noon."
SPEECH = {"model": "tts-1", "voice": "john", "input": TEXT, "extra_body": {"seed": 2}}


@pytest.fixture(scope="module")
def expected(lite):
    audio = lite.generate(inputs={"text": TEXT}, voice="john", seed=2).audio
    return soxr.resample(audio.samples, audio.sample_rate, 24_000)


@pytest.mark.parametrize("format", ["pcm", "wav", "flac", "mp3", "opus", "aac"])
def test_every_format_streamed_and_as_events(lite_url, expected, format):
    speech = client_of(lite_url).audio.speech.with_streaming_response
    with speech.create(**SPEECH, response_format=format) as response:
        plain = response.read()
    with speech.create(**SPEECH, response_format=format, stream_format="sse") as response:
        *deltas, done = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: ")]
    assert done["type"] == "speech.audio.done"
    assert len(deltas) > 2
    for data in (plain, b"".join(base64.b64decode(delta["audio"]) for delta in deltas)):
        got = np.frombuffer(data, "<i2") / 32768 if format == "pcm" else decode_audio(data, 24_000, 99)
        if format in ("pcm", "wav", "flac"):
            np.testing.assert_allclose(got, expected, atol=1e-4)
        else:  # these codecs begin with a delay
            match = np.correlate(np.pad(got, (0, 2400))[: 24_000 + 2400], expected[:24_000]).max()
            assert match > 0.85 * np.sum(expected[:24_000] ** 2)
            assert 0 <= len(got) - len(expected) < 3600


@pytest.mark.parametrize(
    ("format", "streamed"),
    [
        ("wav", {}),
        ("flac", {}),
        *((each, {"stream_format": "audio"}) for each in ("wav", "flac", "mp3", "aac", "opus")),
    ],
)
@pytest.mark.parametrize("rate", [8000, 16_000])
def test_speech_at_a_telephones_rate(lite_url, expected, format, streamed, rate):
    fields = SPEECH | streamed | {"extra_body": {"seed": 2, "sample_rate": rate}}
    data = client_of(lite_url).audio.speech.create(**fields, response_format=format).read()
    assert open_container(data).streams.audio[0].rate == (48_000 if format == "opus" else rate)  # Opus has one rate
    got = decode_audio(data, rate, 99)
    wanted = soxr.resample(expected, 24_000, rate)
    match = np.correlate(got[: rate + 1200], wanted[:rate]).max() / np.sum(wanted[:rate] ** 2)
    assert match == pytest.approx(1, abs=0.01 if format in ("wav", "flac") else 0.2)


def test_it_says_the_text_at_the_speed_asked_and_reads_it_back(lite_url, expected):
    audio = client_of(lite_url).audio
    quick = audio.speech.create(**SPEECH, response_format="wav", speed=1.4).read()
    assert 0.6 < len(wav_samples(quick)) / len(expected) < 0.9
    heard = audio.transcriptions.create(
        model="whisper-1", file=("a.mp3", quick), language="en", prompt="Trains <|en|>"
    ).text
    assert word_error_rate(TEXT, heard) < 0.15
    plain = audio.transcriptions.create(model="lite", file=encode(expected, 24_000, "mp3"), response_format="text")
    assert word_error_rate(TEXT, plain) == 0
    assert httpx.get(f"{lite_url}/v1/audio/voices", trust_env=False).json()["voices"] == ["default", "john", "ljspeech"]


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.5, 4])
def test_the_encoders_tempo_keeps_the_pitch(speed):
    tone = np.sin(2 * np.pi * 440 * np.arange(96_000) / 24_000).astype(np.float32) / 2
    encoder = Encoder("pcm", speed)
    got = np.frombuffer(b"".join(encoder.push(piece, 24_000) for piece in np.split(tone, 40)) + encoder.flush(), "<i2")
    assert len(got) == pytest.approx(96_000 / speed, rel=0.04)
    assert np.abs(np.fft.rfft(got)).argmax() * 24_000 / len(got) == pytest.approx(440, abs=3)


def test_refusals(lite_url):
    audio = client_of(lite_url).audio
    wav = encode(np.zeros(9000, np.float32), 16_000, "wav")
    for change in [{"input": " "}, {"voice": "bob"}, {"speed": 5}, {"input": "a" * 20_000}]:
        with pytest.raises(openai.BadRequestError, match="empty" if change == {"input": " "} else next(iter(change))):
            audio.speech.create(**SPEECH | change)
    for change, message in [
        ({"file": b""}, "cannot be decoded"),
        ({"file": wav[:9000]}, "cut off"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": True}, "stream"),
        ({"language": "xx"}, "no language"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            audio.transcriptions.create(**{"model": "lite", "file": wav} | change)
    for kind in ("application/json", "multipart/form-data", "multipart/form-data; boundary=x"):
        bad = httpx.post(
            f"{lite_url}/v1/audio/transcriptions", content=b"{}", headers={"Content-Type": kind}, trust_env=False
        )
        assert bad.status_code == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_turn_may_name_an_earlier_reply_by_its_audio_id(lite_url, stream):
    create = client_of(lite_url).chat.completions.create
    first = {"role": "user", "content": "What is the capital of Italy?"}
    spoken = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}, "max_tokens": 8}
    reply = create(model="lite", messages=[first], stream=stream, **spoken)
    parts = [chunk.choices[0].delta.audio for chunk in reply] if stream else [reply.choices[0].message.audio]
    text = "".join(part.transcript or "" for part in parts if part)

    def follow(turn):
        messages = [first, {"role": "assistant", **turn}, {"role": "user", "content": "Say that again."}]
        answer = create(model="lite", messages=messages, max_tokens=8)
        return answer.choices[0].message.content, answer.usage.prompt_tokens

    assert "Rome" in text
    assert follow({"audio": {"id": parts[0].id}}) == follow({"content": text})
    with pytest.raises(openai.BadRequestError, match="audio_gone"):
        follow({"audio": {"id": "audio_gone"}})


def test_the_store_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr(store, "MAX_CHARACTERS", 5)
    texts = store.TextStore()
    for name in "abc":
        texts.put(name, name * 2)
    assert [texts.get(name) for name in "abc"] == [None, "bb", "cc"]


def test_an_idle_store_lets_go_of_each_text_when_its_time_is_up(monkeypatch):
    monkeypatch.setattr(store, "SECONDS", 0.1)
    texts = store.TextStore()
    text = "secret" * 3
    alone = sys.getrefcount(text)
    for _ in range(2):
        texts.put("a", text)
        texts.put("b", text)
        assert sys.getrefcount(text) > alone
        eventually(lambda: sys.getrefcount(text) == alone, 2)


def test_a_transcriptions_hints_and_usage(lite_url, expected):
    create = client_of(lite_url).audio.transcriptions.create
    wav = encode(expected, 24_000, "wav")
    hints = {"model": "lite", "file": wav, "temperature": 0.2, "include": ["logprobs"]}
    whole = create(**hints, chunking_strategy="auto")
    *_, done = create(**hints, chunking_strategy={"type": "server_vad", "threshold": 0.4}, stream=True)
    assert (whole.usage.type, whole.usage.seconds) == ("duration", pytest.approx(len(expected) / 24_000, abs=0.01))
    assert done.text == whole.text
    for reply in (whole, done):
        assert [each.split()[0] for each in reply.warnings] == ["temperature", "chunking_strategy", "include"]


def test_text_in_pieces_over_a_socket(lite_url, lite, expected):
    with wire(f"{lite_url}/v1/audio/speech/stream") as socket:
        socket.send("session.config", speaker="john", seed=2)
        for start in range(0, len(TEXT), 5):
            socket.send("input.text", text=TEXT[start : start + 5])
        socket.send("input.done")
        start, file, done, end = socket.until("session.done")
        assert (start["sentence_text"], done["total_bytes"], end["total_sentences"]) == (TEXT, len(file["data"]), 1)
        np.testing.assert_allclose(wav_samples(file["data"]) / 32768, expected, atol=1e-4)

        socket.send("session.config", word_timestamps=True)
        assert "word_timestamps" in socket.next()["message"]
        socket.send("session.config", seed=2, stream_audio=True, response_format="pcm", split_granularity="sentence")
        socket.send("input.text", text="Dr. Li is in. He")
        events = socket.until("audio.done")  # before the text has ended
        first = lite.generate(inputs={"text": "Dr. Li is in."}, seed=2).audio
        got = b"".join(picked(events, "binary", "data"))
        pcm = pcm16(soxr.resample(first.samples, 22_050, 24_000))
        np.testing.assert_allclose(np.frombuffer(got, "<i2"), np.frombuffer(pcm, "<i2"), atol=3)
        socket.send("input.done")
        socket.send("session.close")
        events = socket.until("session.done")
        assert [(e["utterance_index"], e["sentence_index"], e["sentence_text"]) for e in events[:1]] == [(1, 1, "He")]


@pytest.mark.slow
def test_the_manuals_example(lite_url, capsys):
    exec(blocks("docs/use/voice.md", "python")[0].replace("http://127.0.0.1:8000", lite_url), {})
    assert word_error_rate("Good morning. The capital of France is Paris.", capsys.readouterr().out) == 0
