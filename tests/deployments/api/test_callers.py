"""Named keys, their limits and their privacy, usage, and several models."""

import contextlib
import hashlib
import json
import logging
import time

import httpx
import numpy as np
import openai
import pytest
import soxr
from websockets.exceptions import ConnectionClosed, InvalidStatus

import omni
from deployments.fleet import Fleet
from deployments.http.callers import Callers, Keyring
from deployments.settings import model_configs, reconfigured, with_models_read
from deployments.web import create_app
from omni.config import load_config
from omni.graph.voice_folder import VoiceFolder
from omni.media.encode import encode, pcm16
from tests import toys
from tests.deployments.servers import client_of, listening, realtime, sound_of, wire
from tests.deployments.test_app import body, parse, stream
from tests.support import eventually


def digest(key):
    return hashlib.sha256(key.encode()).hexdigest()


KEYS = {
    "a": {"key_sha256": digest("key-a"), "max_requests": 1, "max_sockets": 1},
    "b": {"key_sha256": [digest("key-b"), digest("next-b")]},
}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def http_of(url, key):
    return httpx.Client(base_url=url, headers=bearer(key), trust_env=False, timeout=60)


@pytest.fixture(scope="module")
def toy():
    settings = {"server": {"api_keys": KEYS, "api_key": "operator"}}
    with omni.Pipeline(toys.graph, runtime="local", overrides=settings) as pipeline:
        fleet = Fleet([pipeline])
        with listening(create_app(fleet)) as url:
            yield fleet, url


@pytest.fixture
def lite_with_keys(lite):
    before = lite.config
    lite.reconfigure(before.model_copy(update={"server": load_config(overrides={"server.api_keys": KEYS}).server}))
    with listening(create_app(lite)) as url:
        yield url
    lite.reconfigure(before)


@pytest.fixture
def usage(caplog):
    caplog.set_level(logging.INFO, "omni.usage")
    return lambda: [json.loads(each.args[0]) for each in caplog.records if each.name == "omni.usage"]


def test_each_key_opens_and_any_other_gets_a_401(toy):
    _, url = toy
    statuses = {"key-a": 200, "key-b": 200, "next-b": 200, "operator": 200, "key-c": 401, digest("key-a"): 401}
    assert {key: http_of(url, key).get("/v1/models").status_code for key in statuses} == statuses
    with pytest.raises(InvalidStatus, match="401"), wire(f"{url}/v1/realtime", additional_headers=bearer("key-c")):
        pass


def test_a_caller_over_its_limit_gets_a_429_and_no_other_does(toy):
    _, url = toy
    a = http_of(url, "key-a")
    with stream(a, toys.ENDLESS) as running:
        refused = a.post("/v1/chat/completions", json=body("2"))
        assert refused.status_code == 429
        assert "a may have 1 requests" in refused.text
        assert http_of(url, "key-b").post("/v1/chat/completions", json=body("2")).status_code == 200
        with realtime(url, "key-a") as call:
            with wire(f"{url}/v1/realtime", additional_headers=bearer("key-a")) as second:
                assert second.next()["error"]["type"] == "rate_limit_error"
            call.say("2")
            assert call.respond()[-1]["response"]["status"] == "completed"
            aside = call.respond(conversation="none")[-1]["response"]
            assert aside["status_details"]["error"]["type"] == "rate_limit_error"
        assert a.delete(f"/requests/{running.headers['x-request-id']}").status_code == 200
    eventually(lambda: a.post("/v1/chat/completions", json=body("2")).status_code == 200)


def test_a_caller_cannot_cancel_or_even_notice_anothers_request(toy):
    _, url = toy
    b = http_of(url, "key-b")
    b.headers["X-Request-ID"] = "mine"
    with stream(b, toys.ENDLESS) as running:
        for key in ("key-a", "operator"):
            other = http_of(url, key)
            assert other.delete("/requests/mine").status_code == 404
            assert other.delete("/requests/mine of b").status_code == 404
            same_id = other.post("/v1/chat/completions", json=body("2"), headers={"X-Request-ID": "mine"})
            assert same_id.json()["id"] == "chatcmpl-mine"
        assert http_of(url, "next-b").delete("/requests/mine").status_code == 200
        assert "cancelled" in parse(running)[-1]["error"]["message"]


def test_a_caller_cannot_continue_anothers_conversation(toy):
    _, url = toy
    b = client_of(url, "key-b")
    response_id = b.responses.create(input="2").id
    audio_id = b.chat.completions.create(model="graph", **body("2")).choices[0].message.audio.id
    turns = [{"role": "assistant", "audio": {"id": audio_id}}, {"role": "user", "content": "1"}]
    for client, refusal in [
        (b, contextlib.nullcontext),
        (client_of(url, "key-a"), lambda: pytest.raises(openai.BadRequestError)),
    ]:
        with refusal():
            client.responses.create(input="1", previous_response_id=response_id)
        with refusal():
            client.chat.completions.create(model="graph", messages=turns)


@pytest.mark.parametrize("controller", [None, "plain"])
def test_the_prefix_cache_is_divided_by_caller_and_by_salt(lite, lite_with_keys, controller):
    controllers = load_config(overrides={"controllers.plain.use": f"{__name__}:pass_on"}).controllers
    lite.reconfigure(lite.config.model_copy(update={"controllers": controllers, "controller": controller}))
    messages = [{"role": "user", "content": f"The password of {controller} is swordfish. " * 12}]

    def cached(key, **extra):
        reply = client_of(lite_with_keys, key).chat.completions.create(
            model="lite", messages=messages, max_tokens=1, extra_body=extra
        )
        return reply.usage.prompt_tokens_details.cached_tokens > 0

    assert [cached("key-b"), cached("next-b"), cached("key-a"), cached("key-a")] == [False, True, False, True]
    salts = ["x", "x", "y"]
    assert [cached("key-b", cache_salt=salt) for salt in salts] == [False, True, False]
    assert not cached("key-a", cache_salt="x")


async def pass_on(run):
    async for event in run.submit("thinker"):
        run.send(event)


def test_uploaded_voices_are_their_callers_and_stored_ones_are_everybodys(tmp_path):
    def upload(folder, name, value):
        folder.write({"name": name, "embedding_source": "direct"}, {"embedding": np.float32([value])})

    operator, a, b = (VoiceFolder(str(tmp_path), caller) for caller in (None, "a", "b"))
    upload(operator, "old", 1)
    upload(a, "own", 2)
    upload(a, "old", 3)
    assert [[each["name"] for each in folder.details()] for folder in (operator, a, b)] == [
        ["old"],
        ["old", "own"],
        ["old"],
    ]
    assert [folder.read("old")["embedding"][0] for folder in (operator, a, b)] == [1, 3, 1]
    assert not b.delete("own")
    with pytest.raises(omni.InvalidRequest, match="is shared"):
        b.delete("old")
    assert a.delete("old")
    assert a.read("old")["embedding"][0] == 1


def test_each_reply_has_one_line_of_usage_with_no_content(lite_with_keys, question, usage, caplog):
    client = client_of(lite_with_keys, "key-b")
    wav = encode(question.samples, question.sample_rate, "wav")
    client.audio.transcriptions.create(model="lite", file=wav)
    speech = client.audio.speech.create(model="lite", input="Swordfish.", voice="john", response_format="pcm").content
    audio = {"input": {"turn_detection": None}}
    with realtime(lite_with_keys, "key-a", audio=audio, max_output_tokens=8) as call:
        call.hear(pcm16(soxr.resample(question.samples, question.sample_rate, 24_000)))
        call.send("input_audio_buffer.commit")
        events = call.respond()
    eventually(lambda: len(usage()) == 3)
    heard, spoken, answered = usage()
    assert (heard["caller"], heard["route"], heard["outcome"]) == ("b", "/v1/audio/transcriptions", "ok")
    assert heard["heard_seconds"] == pytest.approx(question.duration, abs=0.01)
    assert spoken["spoken_seconds"] == pytest.approx(len(speech) / 48_000, abs=0.01)
    assert 0 < spoken["first_audio_seconds"] <= spoken["seconds"]
    response = events[-1]["response"]
    assert (answered["caller"], answered["route"], answered["id"]) == ("a", "/v1/realtime", response["id"])
    assert answered["prompt_tokens"] == response["usage"]["input_tokens"] > 0
    assert answered["completion_tokens"] == response["usage"]["output_tokens"] > 0
    assert answered["heard_seconds"] == pytest.approx(question.duration, abs=0.01)
    assert answered["spoken_seconds"] == pytest.approx(len(sound_of(events)) / 48_000, abs=0.01)
    assert "France" not in caplog.text
    assert "Swordfish" not in caplog.text


def test_a_reply_that_is_cut_off_counts_what_it_had_made(lite_with_keys, usage):
    messages = [{"role": "user", "content": "Tell a long story."}]
    with client_of(lite_with_keys, "key-b").chat.completions.create(
        model="lite", messages=messages, stream=True
    ) as chunks:
        assert len([next(chunks) for _ in range(4)]) == 4
    (line,) = eventually(usage)
    assert line["outcome"] == "Cancelled"
    assert line["prompt_tokens"] > 20
    assert line["completion_tokens"] >= 3


def test_a_client_secret_opens_a_call_with_its_settings_and_nothing_else(toy, monkeypatch):
    _, url = toy
    session = {"type": "realtime", "instructions": "Be brief."}
    expiry = {"anchor": "created_at", "seconds": 10}
    secret = client_of(url, "key-b").realtime.client_secrets.create(session=session, expires_after=expiry)
    assert secret.session.instructions == "Be brief."
    protocols = ["realtime", f"openai-insecure-api-key.{secret.value}"]
    with wire(f"{url}/v1/realtime", subprotocols=protocols) as call:
        assert call.next()["session"]["instructions"] == "Be brief."
    browser = http_of(url, secret.value)
    for path in ["/v1/chat/completions", "/v1/realtime/client_secrets", "/v1/realtime/calls/rtc_1/hangup"]:
        assert browser.post(path, json=body("1")).status_code == 401
    assert browser.get("/stats").status_code == 401
    for path in ["/v1/realtime?call_id=rtc_1", "/v1/audio/speech/stream"]:
        with pytest.raises(InvalidStatus, match="401"), wire(url + path, subprotocols=protocols):
            pass
    assert "WebRTC is off" in browser.post("/v1/realtime/calls").text
    forged = "ek_" + Callers(load_config().server, Keyring())._signer.dumps(["", 2**40, {}])
    assert http_of(url, forged).post("/v1/realtime/calls").status_code == 401
    monkeypatch.setattr(time, "time", lambda: secret.expires_at)
    assert "expired" in browser.post("/v1/realtime/calls").json()["error"]["message"]


def test_revoking_a_key_ends_its_sockets_and_secrets_alone(toy):
    fleet, url = toy
    server = fleet.models.config.server
    secret = client_of(url, "key-b").realtime.client_secrets.create().value
    with realtime(url, "key-b") as old, realtime(url, "next-b") as new:
        fleet.callers.configure(load_config(overrides={"server.api_keys.b.key_sha256": digest("next-b")}).server)
        try:
            assert "revoked" in old.next()["error"]["message"]
            with pytest.raises(ConnectionClosed, match="1008"):
                old.next()
            assert http_of(url, secret).post("/v1/realtime/calls").status_code == 401
            assert new.update(instructions="Still here.")["instructions"] == "Still here."
        finally:
            fleet.callers.configure(server)


@pytest.mark.parametrize(
    ("callers", "problem"),
    [
        ({"a": {"key_env": "NOT_SET_ANYWHERE"}}, "a has no key"),
        ({"a": {}}, "a has no key"),
        ({"a": KEYS["b"], "b": KEYS["b"]}, "the key of another caller"),
        ({"../a": KEYS["a"]}, "should match pattern"),
        ({"a": {"key_sha256": "sesame"}}, "should match pattern"),
    ],
)
def test_bad_callers_are_refused(callers, problem):
    with pytest.raises(omni.ConfigError, match=problem):
        Callers(load_config(overrides={"server.api_keys": callers}).server, Keyring())


def test_user_config_changes_only_what_no_stage_has_read():
    config = with_models_read(
        load_config("lite", {"server.api_keys": KEYS, "server.models.other": "echo", "system_prompt": "Old."})
    )
    changes = {
        "server": {"api_keys": {"b": KEYS["b"]}},
        "limits.max_requests": 300,
        "server.models.other.system_prompt": "B.",
    }
    first, other = model_configs(reconfigured(config, changes))
    assert list(first.server.api_keys) == ["b"]
    assert (first.system_prompt, other.system_prompt) == ("Old.", "B.")
    assert first.limits.max_requests == other.limits.max_requests == 300
    for bad, problem in [
        ({"voice": "john"}, "cannot change voice"),
        ({"thinker.max_batch": 2}, "cannot change stages.thinker"),
        ({"limits.max_pixels": 9}, "cannot change limits.max_pixels"),
        ({"server.api_key": "sesame"}, "cannot change server.api_key;"),
        ({"server.models.other.voice": "john"}, "cannot change voice"),
        ({"server.models.third": "echo"}, "cannot add a model"),
        ({"server.api_keys": {}}, "no key"),
        ({"system_promt": "New."}, "system_promt is not supported"),
        (["system_prompt"], "must be a mapping"),
    ]:
        with pytest.raises(omni.ConfigError, match=problem):
            reconfigured(config, bad)
    with pytest.raises(omni.ConfigError, match="give it a key in args too"):
        reconfigured(load_config(), {"server.api_keys": KEYS})


def test_a_request_goes_to_the_model_that_it_names(lite):
    with (
        omni.Pipeline("echo", runtime="local") as echo,
        omni.Pipeline(toys.graph, runtime="local", overrides={"served_model_name": "toy"}) as toy,
        listening(create_app(Fleet([echo, toy, lite]))) as url,
    ):
        client = client_of(url)
        assert [model.id for model in client.models.list()] == ["echo", "toy", "lite"]
        assert client.responses.create(model="toy", input="3").output_text == "0 1 2 "
        assert client.responses.create(model="gpt-5", input="3").output_text == "0 1 2 "  # the first that chats
        assert (
            "Paris"
            in client.responses.create(model="lite", input="Name the capital of France.", temperature=0).output_text
        )
        speech = client.audio.speech.create(model="lite", input="Good morning.", voice="john", response_format="wav")
        assert "morning" in client.audio.transcriptions.create(model="lite", file=speech.content).text
        with wire(f"{url}/v1/realtime?model=lite") as call:
            assert call.next()["session"]["model"] == "lite"
        assert http_of(url, "none").get("/v2/models/toy").json()["name"] == "toy"
        assert {stage["model"] for stage in http_of(url, "none").get("/stats").json()["stages"]} == {
            "echo",
            "toy",
            "lite",
        }
        with pytest.raises(openai.NotFoundError, match="'echo', 'toy', 'lite'"):
            client.responses.create(model="other", input="3")
