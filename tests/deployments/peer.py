"""A WebRTC client on loopback alone, which asks no STUN server."""

import asyncio
import contextlib
import json
import time
from fractions import Fraction

import av
import httpx
import numpy as np
from aiortc import MediaStreamTrack, RTCConfiguration, RTCPeerConnection, RTCSessionDescription
from aiortc.mediastreams import MediaStreamError

from deployments.openai.realtime.webrtc import _gather_only_on
from omni.media.encode import pcm16
from tests.deployments.servers import REALTIME_EVENTS

RATE = 24_000


class Microphone(MediaStreamTrack):
    kind = "audio"

    def __init__(self):
        super().__init__()
        self.pcm = bytearray()
        self.sends_silence = True
        self._pts = 0
        self._start = None

    def say(self, samples):
        self.pcm += pcm16(samples)

    async def recv(self):
        self._start = self._start or time.monotonic()
        while True:
            self._pts += 480
            await asyncio.sleep(self._start + self._pts / RATE - time.monotonic())
            if self.pcm or self.sends_silence:
                break
        pcm = bytes(self.pcm[:960]).ljust(960, b"\0")
        del self.pcm[:960]
        frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2")[None], format="s16", layout="mono")
        frame.sample_rate = RATE
        frame.time_base = Fraction(1, RATE)
        frame.pts = self._pts
        return frame


class Peer:
    def __init__(self):
        self.connection = RTCPeerConnection(RTCConfiguration(iceServers=[]))
        self.microphone = Microphone()
        self.heard = []  # when each frame came, and its samples at 48 kHz
        self._events = asyncio.Queue()
        self._sender = self.connection.addTrack(self.microphone)
        self._channel = self.connection.createDataChannel("oai-events")
        self._channel.on("message", self._events.put_nowait)
        self.connection.on("track", self._listen)

    async def _listen(self, track):
        with contextlib.suppress(MediaStreamError):
            while frame := await track.recv():
                self.heard.append((time.monotonic(), frame.to_ndarray()[0, ::2] / np.float32(32768)))

    async def offer(self):
        for transport in {self._sender.transport, self.connection.sctp.transport}:
            _gather_only_on(transport, "127.0.0.1")
        await self.connection.setLocalDescription(await self.connection.createOffer())
        return self.connection.localDescription.sdp

    def send(self, kind, **fields):
        self._channel.send(json.dumps({"type": kind, **fields}))

    def ask(self, text):
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
        self.send("conversation.item.create", item=item)
        self.send("response.create")

    async def until(self, kind):
        events = []
        while not events or events[-1]["type"] != kind:
            assert not events or events[-1]["type"] != "error", events[-1]
            events.append(json.loads(await asyncio.wait_for(self._events.get(), 60)))
            REALTIME_EVENTS[events[-1]["type"]].model_validate(events[-1])
        return events


async def post_offer(url, key, offer):
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/sdp"}
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        return await http.post(f"{url}/v1/realtime/calls", content=offer, headers=headers)


@contextlib.asynccontextmanager
async def webrtc_call(url, key="unused"):
    peer = Peer()
    try:
        answer = await post_offer(url, key, await peer.offer())
        assert answer.status_code == 201, answer.text
        peer.id = answer.headers["location"].rpartition("/")[2]
        await peer.connection.setRemoteDescription(RTCSessionDescription(answer.text, "answer"))
        await peer.until("session.created")
        yield peer
    finally:
        await peer.connection.close()
