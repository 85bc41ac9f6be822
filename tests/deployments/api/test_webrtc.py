"""Calls over WebRTC, on loopback alone."""

import asyncio
import json
import re

import aioice
import numpy as np
import openai
import pytest
import soxr

import omni
from deployments.fleet import Fleet
from deployments.http import sockets
from deployments.openai.realtime import tracks, webrtc
from deployments.web import create_app
from omni.config import load_config
from tests.deployments.api.test_callers import KEYS, bearer
from tests.deployments.peer import RATE, Peer, post_offer, webrtc_call
from tests.deployments.servers import client_of, listening, picked, wire
from tests.support import eventually, spoken, word_error_rate

STORY = "Tell me a long story about a lighthouse."


@pytest.fixture(scope="module")
def server(lite):
    before = lite.config
    settings = load_config(overrides={"server": {"api_keys": KEYS, "webrtc": True}}).server
    lite.reconfigure(before.model_copy(update={"server": settings}))
    fleet = Fleet([lite])
    with listening(create_app(fleet)) as url:
        yield fleet, url
    lite.reconfigure(before)


@pytest.fixture
def url(server):
    fleet, url = server
    yield url
    eventually(lambda: not fleet.sockets._open)


def new_offer():
    async def offer():
        peer = Peer()
        sdp = await peer.offer()
        await peer.connection.close()
        return sdp

    return asyncio.run(offer())


@pytest.mark.parametrize("sends_silence", [True, False])
def test_a_spoken_question_is_answered_on_the_track(url, lite, question, sends_silence):
    session = {"type": "realtime", "max_output_tokens": 9, "sampling": {"thinker": {"temperature": 0}}}
    secret = client_of(url, "key-a").realtime.client_secrets.create(session=session).value

    async def converse():
        async with webrtc_call(url, secret) as peer:
            peer.microphone.sends_silence = sends_silence
            peer.microphone.say(np.pad(soxr.resample(question.samples, question.sample_rate, RATE), 2400))
            events = await peer.until("output_audio_buffer.stopped")
            await asyncio.sleep(0.2)
            return events, peer.heard

    events, heard = asyncio.run(converse())
    kinds = [event["type"] for event in events]
    assert "response.output_audio.delta" not in kinds
    assert kinds.index("response.content_part.added") < kinds.index("output_audio_buffer.started")
    assert "response.done" in kinds
    (text,) = picked(events, "response.output_audio_transcript.done", "transcript")
    assert "Paris" in text
    sound = omni.Audio(np.concatenate([samples for _, samples in heard]), 48_000)
    assert word_error_rate(text, lite.generate(spoken(sound), modalities=["transcript"]).transcript) <= 0.35
    assert sound.duration == pytest.approx(heard[-1][0] - heard[0][0], abs=0.5)  # it is paced


@pytest.mark.parametrize("by_speech", [True, False])
def test_an_interruption_silences_the_track_and_keeps_only_what_was_played(url, question, by_speech):
    async def converse():
        async with webrtc_call(url, "key-b") as peer:
            peer.send("output_audio_buffer.clear")  # the agents SDK sends it in silence too
            turns = {"input": {"turn_detection": {"type": "server_vad", "create_response": False}}}
            peer.send(
                "session.update", session={"type": "realtime", "max_output_tokens": 60, "seed": 1, "audio": turns}
            )
            peer.ask(STORY)
            await peer.until("output_audio_buffer.started")
            await asyncio.sleep(1)
            if by_speech:
                peer.microphone.say(soxr.resample(question.samples, question.sample_rate, RATE))
            else:
                peer.send("output_audio_buffer.clear")
            events = await peer.until("conversation.item.truncated")
            await asyncio.sleep(0.8)
            peer.send("conversation.item.retrieve", item_id=events[-1]["item_id"])
            return events, (await peer.until("conversation.item.retrieved"))[-1]["item"], peer.heard

    events, item, heard = asyncio.run(converse())
    assert len(picked(events, "output_audio_buffer.cleared", "response_id")) == 1
    loud = [number for number, (_, samples) in enumerate(heard) if np.abs(samples).max() > 0.01]
    assert len(heard) - loud[-1] > 20
    assert events[-1]["audio_end_ms"] == pytest.approx(20 * (loud[-1] - loud[0]), abs=500)
    assert 1 <= len(item["content"][0]["transcript"].split()) <= 10


def test_a_drain_lets_a_reply_play_to_its_end_and_unplayed_speech_has_a_limit(url, monkeypatch):
    monkeypatch.setattr(sockets, "TURN_SECONDS", 0)

    async def converse():
        async with webrtc_call(url, "key-b") as peer:
            peer.send("session.update", session={"type": "realtime", "max_output_tokens": 14, "seed": 1})
            peer.ask(STORY)
            await peer.until("response.done")
            monkeypatch.setattr(tracks, "MAX_UNPLAYED_SECONDS", 0.1)
            peer.ask(STORY)
            refused = (await peer.until("response.done"))[-1]["response"]
            assert refused["status_details"]["error"]["type"] == "rate_limit_error"
            monkeypatch.setattr(Fleet, "leaving", True)
            await peer.until("output_audio_buffer.stopped")
            assert "restarting" in (await peer.until("error"))[-1]["error"]["message"]

    asyncio.run(converse())


def test_a_backend_joins_its_own_call_and_hangs_up(url):
    def backend(call_id):
        with wire(f"{url}/v1/realtime?call_id={call_id}", additional_headers=bearer("key-a")) as stranger:
            assert stranger.next()["error"]["code"] == "call_id_not_found"
        with pytest.raises(openai.NotFoundError):
            client_of(url, "key-a").realtime.calls.hangup(call_id)
        with wire(f"{url}/v1/realtime?call_id={call_id}", additional_headers=bearer("key-b")) as sideband:
            sideband.send("session.update", session={"type": "realtime", "instructions": "From the backend."})
            updated = sideband.next()
            client_of(url, "key-b").realtime.calls.hangup(call_id)
            assert list(sideband.connection) == []
        return updated

    async def converse():
        async with webrtc_call(url, "key-b") as peer:
            updated = await asyncio.to_thread(backend, peer.id)
            assert updated["session"]["instructions"] == "From the backend."
            assert await peer.until("session.updated") == [updated]
            await asyncio.to_thread(eventually, lambda: peer.connection.connectionState == "closed")

    asyncio.run(converse())


def test_it_asks_no_stun_server_binds_one_address_and_is_told_of_none(server, url, monkeypatch):
    told = []

    async def record(connection, candidate):
        told.append(candidate)

    monkeypatch.setattr(aioice.Connection, "add_remote_candidate", record)
    monkeypatch.setattr(aioice.ice, "get_host_addresses", lambda **_: ["127.0.0.2", "127.0.0.3"])
    client = client_of(url, "key-b")
    offer = new_offer()
    assert "a=candidate" in offer
    answer = client.realtime.calls.create(sdp=offer, session={"type": "realtime", "instructions": "By form."})
    (call,) = server[0].calls._calls.values()
    connection = call.peer.sctp.transport.transport.iceGatherer._connection
    assert (connection.stun_server, connection.turn_server, told) == (None, None, [])
    assert [protocol.transport.get_extra_info("sockname")[0] for protocol in connection._protocols] == ["127.0.0.1"]
    assert set(re.findall(r"a=candidate:\S+ \d udp \d+ (\S+)", answer.text)) == {"127.0.0.1"}
    assert json.loads(eventually(lambda: call.events._log)[0][1])["session"]["instructions"] == "By form."
    client.realtime.calls.hangup(call.id)


def test_a_call_counts_as_a_socket_until_its_peer_fails_to_connect(server, monkeypatch):
    fleet, url = server
    monkeypatch.setattr(webrtc, "CONNECT_SECONDS", 1)
    offer = new_offer()

    def status():
        return asyncio.run(post_offer(url, "key-a", offer)).status_code

    assert [status(), status()] == [201, 429]
    eventually(lambda: status() == 201)
    eventually(lambda: not fleet.sockets._open)


@pytest.mark.parametrize(
    "change",
    [
        lambda sdp: "",
        lambda sdp: "hello",
        lambda sdp: sdp[:200],
        lambda sdp: sdp.replace("m=audio", "m=video"),
        lambda sdp: re.sub(r"a=ice-pwd.*\n", "", sdp),
        lambda sdp: re.sub(r"a=fingerprint.*\n", "", sdp),
        lambda sdp: re.sub(r"(a=rtpmap:\d+) \w+", r"\1 speex", sdp),
        lambda sdp: re.sub(r"max-message-size:\d+", "max-message-size:200", sdp),
        lambda sdp: sdp + "a=x\r\n" * 20_000,
    ],
)
def test_a_bad_offer_gets_a_400_and_holds_nothing(url, change):
    answer = asyncio.run(post_offer(url, "key-a", change(new_offer())))
    assert (answer.status_code, answer.json()["error"]["code"]) == (400, "invalid_offer")
