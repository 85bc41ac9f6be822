"""A realtime session over WebRTC: the sound goes on tracks, and the other events on a data channel."""

import asyncio
import base64
import contextlib
import ipaddress
import json
import time
from collections import deque
from functools import partial
from typing import Any

import ray
from aiortc import MediaStreamTrack, RTCConfiguration, RTCDataChannel, RTCPeerConnection, RTCSessionDescription
from aiortc.exceptions import InvalidStateError
from aiortc.sdp import SessionDescription
from starlette.requests import HTTPConnection

import omni
from deployments.http.bodies import Json
from deployments.http.responses import to_base64
from deployments.http.sockets import Closed, Sockets, race
from deployments.openai.items import new_id
from deployments.openai.realtime.session import Session
from deployments.openai.realtime.settings import AudioFormat, first_settings
from deployments.openai.realtime.tracks import INPUT_FORMAT, OutputTrack, incoming_pcm
from deployments.openai.realtime.websocket import RealtimeSocket
from omni.config import WebRTCConfig

MAX_OFFER = 1 << 16  # characters
MIN_MESSAGE_BYTES = 1 << 14  # that a peer's data channel must take
CONNECT_SECONDS = 20  # with no candidates from the peer, aiortc would wait for ever
MAX_UNREAD_BYTES = 16 << 20  # of events, for the peer and for a sideband
_FLUSH_SECONDS = 0.2  # for the last events to leave
_TRACK_AUDIO = "track.audio"  # it queues with the client's events, so that a commit finds the sound before it


class Events:
    """A call's channel. The peer and its sidebands all send into it, and each reads the latest events at its pace."""

    def __init__(self) -> None:
        self.count = 0  # of the server's events
        self.last_at = time.monotonic()
        self._inbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._log: deque[tuple[int, str]] = deque()  # with their numbers
        self._log_bytes = 0
        self._grown = asyncio.Event()

    def put(self, event: str | bytes) -> None:
        self._inbox.put_nowait(event.encode() if isinstance(event, str) else event)

    def hang_up(self) -> None:
        self._inbox.put_nowait(None)

    async def receive(self) -> bytes | None:
        return await self._inbox.get()

    async def send(self, data: str | bytes) -> None:
        assert isinstance(data, str)
        self._log.append((self.count, data))
        self._log_bytes += len(data)
        while self._log_bytes > MAX_UNREAD_BYTES:
            self._log_bytes -= len(self._log.popleft()[1])
        self.count += 1
        self.last_at = time.monotonic()
        self._grown.set()

    async def read(self, start: int, seconds: float | None = None) -> list[tuple[int, str]]:
        """The events from number `start` on. It waits for one."""
        if start >= self.count:
            self._grown.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._grown.wait(), seconds)
        return [self._log[-back] for back in range(min(self.count - start, len(self._log)), 0, -1)]

    async def close(self, code: int) -> None:
        await asyncio.sleep(_FLUSH_SECONDS)


class Call(RealtimeSocket):
    def __init__(self, http: HTTPConnection, sockets: Sockets, session: Json) -> None:
        self.id = new_id("rtc")
        self.events = Events()
        super().__init__(self.events, http, sockets)
        pipeline, settings = first_settings(self.models, self.query, session)
        self.session = Session(pipeline, self, settings, trace=False)
        given = self.models.config.server.webrtc
        self._config = given if isinstance(given, WebRTCConfig) else WebRTCConfig()
        self._address = str(self._config.address or _own_address(http))
        self._output = OutputTrack(self._send_playback)
        self._input: MediaStreamTrack | None = None
        self._data_channel: asyncio.Future[RTCDataChannel] = asyncio.Future()
        self.peer = RTCPeerConnection(RTCConfiguration(iceServers=[]))  # by default it asks a public STUN server
        self.peer.on("track", partial(setattr, self, "_input"))
        self.peer.on("datachannel", self._on_data_channel)
        self.peer.on("connectionstatechange", self._on_state)

    async def accept(self, offer: str) -> None:
        """Sets `answer`."""
        try:
            await self.peer.setRemoteDescription(RTCSessionDescription(_without_candidates(offer), "offer"))
            (transceiver,) = self.peer.getTransceivers()
            if transceiver.stopped:
                raise ValueError("its audio has none of the codecs Opus, G.722, PCMU and PCMA")
            self.peer.addTrack(self._output)
            _pass_packets_on_at_once(transceiver.receiver)
            answer = await self.peer.createAnswer()
        except Exception as error:  # aiortc's parser raises all kinds
            problem = f"the offer cannot be used ({str(error)[:200] or type(error).__name__})"
            raise omni.InvalidRequest(f"{problem}; send a peer connection's SDP", "sdp", "invalid_offer") from None
        for transport in {transceiver.sender.transport, self.peer.sctp and self.peer.sctp.transport} - {None}:
            _gather_only_on(transport, self._address)
        await self.peer.setLocalDescription(answer)
        self.answer = self.peer.localDescription.sdp
        if "a=candidate:" not in self.answer:
            raise omni.OmniError(f"no UDP port could be opened on {self._address}; set server.webrtc.address")
        if public := self._config.public_address:
            self.answer = self.answer.replace(f" {self._address}", f" {public}")

    def start(self, undo: contextlib.AsyncExitStack) -> None:
        """In a task of its own, which gives everything back even if the answer never reaches the client."""

        async def serve() -> None:
            async with undo:
                await race(self.serve(), self._write_data_channel())

        self._task = asyncio.create_task(serve())

    async def wait(self) -> None:
        await self._task

    async def run(self) -> None:
        handlers = {"output_audio_buffer.clear": self._clear_output, _TRACK_AUDIO: self._hear}
        await race(self.converse({**self.session.handlers, **handlers}), self._read_track(), self._watch())

    def _on_state(self) -> None:
        if self.peer.connectionState in ("failed", "closed"):
            self.events.hang_up()

    async def _watch(self) -> None:
        """Sound always comes, so a call is idle when the server has nothing to say of it."""
        await asyncio.sleep(CONNECT_SECONDS)
        if self.peer.connectionState != "connected":
            raise Closed(1000, f"the peer did not connect within {CONNECT_SECONDS} s; it must reach UDP on this server")
        while (left := self.events.last_at + self.idle_seconds - time.monotonic()) > 0:
            await asyncio.sleep(left)
        raise Closed(1000, f"Idle timeout: no speech and no event for {self.idle_seconds:g} s")

    # Events

    def _on_data_channel(self, channel: RTCDataChannel) -> None:
        if self._data_channel.done():
            channel.close()
        else:
            channel.on("message", self.events.put)
            self._data_channel.set_result(channel)

    async def _write_data_channel(self) -> None:
        channel = await self._data_channel
        position = 0
        with contextlib.suppress(InvalidStateError):  # the peer has closed it
            while channel.bufferedAmount <= MAX_UNREAD_BYTES:
                for number, event in await self.events.read(position):
                    position = number + 1
                    try:
                        channel.send(event)
                    except ValueError:
                        problem = f"an event {json.loads(event)['type']} is larger than the data channel takes"
                        await self.report(omni.InvalidRequest(f"{problem}; read it on the sideband"))

    async def send(self, kind: str, /, **fields: Any) -> None:
        if kind == "response.output_audio.delta":
            self._output.add(fields["response_id"], fields["item_id"], base64.b64decode(fields["delta"]))
            return
        if kind == "conversation.item.truncated":
            await self._output.clear(fields["item_id"])
        elif kind == "conversation.item.retrieved" and "content" in (item := fields["item"]):
            parts = [{key: value for key, value in part.items() if key != "audio"} for part in item["content"]]
            fields["item"] = item | {"content": parts}  # 4 s of sound would be too large for the data channel
        await super().send(kind, **fields)
        if kind == "response.created":
            format = AudioFormat(**fields["response"]["audio"]["output"]["format"])
            self.spawn(self._output.begin(fields["response"]["id"], format).wait())  # so that a drain lets it play
        elif kind == "response.done":
            self._output.end(fields["response"]["id"])

    # Sound

    async def _read_track(self) -> None:
        if self._input:
            async for pcm in incoming_pcm(self._input):
                self.events.put(json.dumps({"type": _TRACK_AUDIO, "audio": to_base64(pcm)}))
        await asyncio.Future()  # a call goes on without a microphone

    async def _hear(self, event: Json) -> None:
        await self.session.hear(base64.b64decode(event["audio"]), INPUT_FORMAT)

    async def _clear_output(self, _: Json) -> None:
        if self._output.is_playing:
            await self.session.interrupt("client_cancelled")
            await self._output.clear()

    async def _send_playback(self, change: str, response_id: str) -> None:
        await self.send(f"output_audio_buffer.{change}", response_id=response_id)


def _without_candidates(offer: str) -> str:
    """aiortc would send to any address that they name. We learn the peer's own from its connectivity checks."""
    if len(offer) > MAX_OFFER:
        raise ValueError(f"it is over {MAX_OFFER} characters long")
    description = SessionDescription.parse(offer)
    if sorted(media.kind for media in description.media) not in (["audio"], ["application", "audio"]):
        raise ValueError("a call has one audio track, perhaps a data channel, and no video")
    if not all(media.dtls and media.dtls.fingerprints for media in description.media):
        raise ValueError("it has no DTLS fingerprint")
    for media in description.media:
        if media.sctpCapabilities and 0 < media.sctpCapabilities.maxMessageSize < MIN_MESSAGE_BYTES:
            raise ValueError(f"its max-message-size is under {MIN_MESSAGE_BYTES}")
        media.ice_candidates = []
        media.ice_candidates_complete = False
    return str(description)


def _own_address(http: HTTPConnection) -> str:
    """The one that the request came to. On a cluster, that may be the address of another node's proxy."""
    address: str = http.scope["server"][0]
    node = ray.util.get_node_ip_address() if ray.is_initialized() else address
    return address if any(ipaddress.ip_address(each).is_loopback for each in (address, node)) else node


def _gather_only_on(transport: Any, address: str) -> None:
    """aioice opens a port on every interface, and has no setting for that."""
    connection = transport.transport.iceGatherer._connection
    gather = connection.get_component_candidates
    connection.get_component_candidates = lambda component, addresses: gather(component, [address])


def _pass_packets_on_at_once(receiver: Any) -> None:
    """aiortc holds 80 ms back for a player's sake, and has no setting for that. It still puts packets in order."""
    receiver._RTCRtpReceiver__jitter_buffer._prefetch = 1
