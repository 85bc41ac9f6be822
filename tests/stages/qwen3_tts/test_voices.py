"""Voices in the config, over HTTP, in the folder of uploads, and from the commands."""

import base64
import dataclasses
import json
import os
from functools import partial
from itertools import takewhile

import httpx
import numpy as np
import pyarrow.parquet as pq
import pytest
import soxr
from openai.types.audio import Voice
from typer.testing import CliRunner
from websockets.sync.client import connect

import omni
from deployments.cli.commands import app, where_to_call
from omni.graph import voice_folder
from omni.media import decode_audio
from omni.media.encode import encode
from tests.deployments.servers import client_of, served, wav_samples
from tests.stages.qwen3_tts.support import TEXT, clip, request, start
from tests.support import by_name

MINE, YOURS = (encode(clip(2, seed).samples, 24_000, "wav") for seed in (0, 1))
WORDS = "What it says."


def data_url(file):
    return "data:audio/wav;base64," + base64.b64encode(file).decode()


@pytest.fixture(scope="module")
def home(models, tmp_path_factory):
    (home := tmp_path_factory.mktemp("voices")).joinpath("me.wav").write_bytes(MINE)
    voices = {"me": {"ref_audio": "me.wav", "ref_text": WORDS}, "timbre": "me.wav"}
    config = {"model": str(models["base"]), "voices": voices, "server": {"voices_folder": "uploads"}}
    (home / "tts.yaml").write_text(json.dumps(config | {"stages": {"talker": {"sampling": {"max_tokens": 12}}}}))
    return home


@pytest.fixture(scope="module")
def pipeline(home):
    with start(home / "tts.yaml") as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def http(pipeline):
    with served(pipeline) as url, httpx.Client(base_url=f"{url}/v1/audio", timeout=60, trust_env=False) as client:
        yield client


def direct(pipeline, file, words=None):
    return pipeline.generate(request(steps=12, ref_audio=file, ref_text=words)).audio.samples


def assert_says(data, samples):
    got = wav_samples(data) if data.startswith(b"RIFF") else np.frombuffer(data, "<i2")
    np.testing.assert_allclose(got / 32768, samples, atol=1e-4)


def say(http, **fields):
    """As a whole file, since these talkers run to their limit, which breaks a stream."""
    return http.post("/speech", json={"input": TEXT, "seed": 1, "response_format": "wav"} | fields)


def upload(http, name, file=YOURS, **fields):
    files = {"audio_sample": ("x.wav", file, "audio/wav")} if file else {"name": (None, name)}
    return http.post("/voices", data={"name": name, "consent": "form 7"} | fields, files=files)


def test_a_voice_from_the_config_equals_its_clip_in_a_request(http, pipeline):
    cloned = direct(pipeline, MINE, WORDS)
    timbre = direct(pipeline, MINE)
    assert not np.allclose(cloned[:1920], timbre[:1920], atol=1e-3)
    brought = {"voice": "anyone", "ref_audio": data_url(MINE), "ref_text": WORDS, "task_type": "Base"}
    for fields in (
        {},
        {"voice": "ME"},
        {"voice": "alloy", "language": "Auto", "initial_codec_chunk_frames": 3},
        brought,
    ):
        assert_says(say(http, **fields).content, cloned)
    for fields in ({"voice": "timbre"}, {"x_vector_only_mode": True}, brought | {"x_vector_only_mode": True}):
        assert_says(say(http, **fields).content, timbre)
    assert "instructions was not followed" in say(http, instructions="Shout").headers["x-omni-warnings"]


def test_ref_audio_is_never_a_path_and_obeys_the_guards(http, home):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "modalities": ["text", "audio"]}
    for source in (
        str(home / "me.wav"),
        (home / "me.wav").as_uri(),
        f"{http.base_url}voices",
        {"base64": ""},
        "data:,!",
    ):
        elsewhere = http.post(http.base_url.join("../chat/completions"), json=chat | {"ref_audio": source})
        for response in (say(http, ref_audio=source), elsewhere):
            assert (response.status_code, response.json()["error"]["param"]) == (400, "ref_audio")


def test_the_socket_takes_a_clip_larger_than_its_other_messages(http, pipeline):
    file = encode(clip(4).samples, 24_000, "wav")
    with connect(str(http.base_url.copy_with(scheme="ws")) + "speech/stream", proxy=None) as socket:
        config = {"ref_audio": data_url(file), "ref_text": WORDS, "seed": 1, "response_format": "pcm"}
        for kind, fields in [("session.config", config), ("input.text", {"text": TEXT}), ("input.done", {})]:
            socket.send(json.dumps({"type": kind} | fields))
        assert json.loads(socket.recv(60))["type"] == "audio.start"
        assert_says(socket.recv(60), direct(pipeline, file, WORDS))


def test_the_socket_speaks_at_a_telephones_rate(http, pipeline):
    wanted = soxr.resample(direct(pipeline, MINE, WORDS), 24_000, 8000)
    for streamed in (False, True):
        with connect(str(http.base_url.copy_with(scheme="ws")) + "speech/stream", proxy=None) as socket:
            config = {"sample_rate": 8000, "seed": 1, "response_format": "pcm", "stream_audio": streamed}
            for kind, fields in [("session.config", config), ("input.text", {"text": TEXT}), ("input.done", {})]:
                socket.send(json.dumps({"type": kind} | fields))
            assert json.loads(socket.recv(60))["sample_rate"] == 8000
            pieces = takewhile(lambda message: isinstance(message, bytes), iter(partial(socket.recv, 60), None))
            assert_says(b"".join(pieces), wanted.clip(-1, 1))


def test_serve_names_the_route_that_speaks(models):
    assert where_to_call(omni.load(models["base"]), "URL") == "URL/v1/audio/speech"
    assert where_to_call(omni.load("echo"), "URL") == "URL/v2"


def test_the_list_follows_a_replaced_stage(models):
    with start(models["base"]) as pipeline, served(pipeline) as url:
        pipeline.replace("talker", dataclasses.replace(pipeline.graph["talker"], voices=("ada",)))
        assert httpx.get(f"{url}/v1/audio/voices", trust_env=False).json()["voices"] == ["ada", "default"]


def test_openais_client_uploads_a_voice_and_speaks_with_it(http, pipeline):
    audio = client_of(str(http.base_url).removesuffix("/v1/audio/")).audio
    hers = encode(clip(2, 2).samples, 24_000, "wav")
    made = audio.voices.create(name="Ada", consent="form 7", audio_sample=("x.wav", hers), type="audio_sample")
    Voice.model_validate(made.to_dict())
    speech = audio.speech.create(
        model="tts-1", input=TEXT, voice={"id": made.id}, response_format="wav", extra_body={"seed": 1}
    )
    assert_says(speech.read(), direct(pipeline, hers))
    assert http.delete(f"/voices/{made.id}").status_code == 200


def test_an_upload_is_encoded_once_seen_by_another_pipeline_and_can_be_deleted(http, pipeline, home):
    before = by_name(pipeline.stats())["encoder"]["voices_encoded"]
    stored = upload(http, "Your voice", ref_text=WORDS).json()["voice"]
    assert (stored["consent"], stored["file_size"], stored["ref_text"]) == ("form 7", len(YOURS), WORDS)
    assert http.get("/voices").json() == {
        "voices": ["Your voice", "default", "me", "timbre"],
        "uploaded_voices": [{"name": "Your voice", "created_at": stored["created_at"]}],
    }
    speech = say(http, voice="your VOICE").content
    assert by_name(pipeline.stats())["encoder"]["voices_encoded"] == before + 1
    assert_says(speech, direct(pipeline, YOURS, WORDS))
    with start(home / "tts.yaml") as other:
        assert_says(speech, other.generate(request(steps=12, voice="Your voice")).audio.samples)
        assert [http.delete("/voices/your voice").status_code for _ in "ab"] == [200, 404]
        with pytest.raises(omni.InvalidRequest, match="unknown voice"):
            other.generate(request(voice="Your voice"))


def test_an_embedding_is_a_voice_too(http, pipeline):
    made = pipeline.generate(stage="encoder", chunks=[{"voice_reference": {"audio": MINE}}]).outputs["voiceprint"]
    assert upload(http, "numbers", None, speaker_embedding=json.dumps(made["x_vector"].tolist())).is_success
    assert_says(say(http, voice="numbers").content, direct(pipeline, MINE))
    assert http.delete("/voices/numbers").is_success


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("../../etc", {}, "name"),
        ("Me", {}, "is the config's"),
        ("a", {"consent": " "}, "consent"),
        ("a", {"file": b"PK\3\4" * 99}, "audio_sample cannot be decoded"),
        ("a", {"file": encode(np.zeros(48_000, np.float32), 24_000, "wav")}, "is silent"),
        ("a", {"file": None}, "either"),
        ("a", {"speaker_embedding": "[1]"}, "either"),
        ("a", {"file": None, "speaker_embedding": "[1]"}, "48 finite numbers"),
    ],
    ids=range(8),
)
def test_a_bad_upload_is_refused_and_stores_nothing(http, name, fields, message):
    response = upload(http, name, **fields)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]
    assert http.get("/voices").json()["uploaded_voices"] == []


def test_uploads_are_off_without_a_folder(base):
    with served(base) as url, httpx.Client(base_url=f"{url}/v1/audio", trust_env=False) as client:
        for response in (upload(client, "a"), client.delete("/voices/a")):
            assert response.status_code == 403
            assert "server.voices_folder" in response.text


def test_the_folder_survives_a_kill_mid_write_damage_and_a_newer_version(tmp_path, monkeypatch):
    folder = voice_folder.VoiceFolder(str(tmp_path))

    def write(name, value):
        folder.write({"name": name, "embedding_source": "direct"}, {"embedding": np.float32([value])})

    write("a", 1)
    (first,) = tmp_path.glob("*.voice")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda file: (os.ftruncate(file, 9), exit()))
        with pytest.raises(SystemExit):
            write("a", 2)
    assert folder.read("A")["embedding"] == 1
    monkeypatch.setattr(voice_folder, "MAX_VOICES", 2)
    write("b", 3), write("b", 4)
    with pytest.raises(omni.InvalidRequest, match="2 uploaded voices already"):
        write("c", 5)
    for data, message in [
        (first.read_bytes().replace(b'"version":"1"', b'"version":"2"'), "upgrade"),
        (b"", "damaged"),
    ]:
        first.write_bytes(data)
        with pytest.raises(omni.InvalidRequest, match=message):
            folder.read("a")
        assert [each["name"] for each in folder.details()] == ["b"]
        assert folder.read("b")["embedding"] == 4


def test_speak_takes_a_clip(pipeline, home, tmp_path):
    options = ["--model", home / "tts.yaml", "--runtime", "local", "--seed", 1, "-o", tmp_path / "out.wav"]
    (tmp_path / "you.wav").write_bytes(YOURS)
    options += ["--ref-audio", tmp_path / "you.wav", "--ref-text", WORDS, "--language", "auto"]
    CliRunner().invoke(app, ["speak", TEXT, *map(str, options)], catch_exceptions=False)
    speech = decode_audio((tmp_path / "out.wav").read_bytes(), 24_000, 60)
    np.testing.assert_allclose(speech, direct(pipeline, YOURS, WORDS), atol=1e-4)


def test_batch_says_each_prompt_in_its_rows_voice(pipeline, home, tmp_path):
    (tmp_path / "you.wav").write_bytes(YOURS)
    (tmp_path / "in.csv").write_text(f'prompt,seed,ref_audio,ref_text\n"{TEXT}",1, you.wav,{WORDS}\n"{TEXT}",1,,\n')
    options = [tmp_path / "in.csv", tmp_path / "out", "--model", home / "tts.yaml", "--runtime", "local"]
    CliRunner().invoke(app, ["batch", *map(str, options)], catch_exceptions=False)
    rows = sorted(pq.read_table(tmp_path / "out").to_pylist(), key=lambda row: row["id"])
    for row, file in zip(rows, (YOURS, MINE), strict=True):
        speech = decode_audio(row["audio"], 24_000, 60)
        np.testing.assert_allclose(speech, direct(pipeline, file, WORDS), atol=1e-4)


def test_the_default_voice_may_be_uploaded_after_the_start(models, tmp_path):
    settings = {"voice": "anna", "server.voices_folder": str(tmp_path), "talker.sampling.max_tokens": 12}
    with (
        start(models["base"], **settings) as pipeline,
        served(pipeline) as url,
        httpx.Client(base_url=f"{url}/v1/audio", trust_env=False, timeout=60) as client,
    ):
        assert "'anna' is not uploaded" in say(client).text
        assert upload(client, "Anna").is_success
        assert_says(say(client).content, direct(pipeline, YOURS))
