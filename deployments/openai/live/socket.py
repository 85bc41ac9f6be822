"""The events of a Live session."""

import asyncio
import time
from typing import Any, Literal

import omni
from deployments.http import errors
from deployments.http.bodies import Json, validated, without_nulls
from deployments.http.models import converses, is_duplex
from deployments.http.responses import to_base64
from deployments.http.sockets import MAX_SECONDS, Handlers, Socket, race
from deployments.openai.items import new_id
from deployments.openai.live import Backend
from deployments.openai.live.cascade import cascade_backend
from deployments.openai.live.duplex import duplex_backend
from deployments.openai.live.settings import LiveSettings
from omni.media.decode import file_bytes
from omni.media.incremental import Encoder, decode_raw

MAX_CONTEXT = 8192  # characters in one event
_CONTEXT_EVENTS = ("session.instructions.append", "session.thinking.append", "session.commentary.append")
_UNSUPPORTED = (
    "session.start", "session.update", "session.output_audio.fixture.play", "response.create", "response.item.create",
    "decision.create", "decision.item.create", "decision.item.delete",
)  # fmt: skip


class LiveSocket(Socket):
    idle_seconds: float = 900
    heard_ms = 0
    _backend: Backend | None = None
    _encoder: Encoder | None = None  # of the speech that is under way
    _heard_samples = 0
    _half_sample = b""  # an event may end within one
    _muted = False

    async def run(self) -> None:
        start = await self.receive(seconds=60)
        if start["type"] != "session.start":
            raise omni.InvalidRequest("the first event must be session.start", "type")
        settings = validated(LiveSettings, without_nulls(start.get("session"), "session"), "session.")
        pipeline = self.models.choose(settings.model, converses)
        if not converses(pipeline.graph):
            problem = f"{pipeline.config.served_name} cannot both listen and speak; name another model"
            raise omni.InvalidRequest(problem, "session.model", "unsupported_modality")
        self.idle_seconds = max(self.idle_seconds, pipeline.config.limits.idle_timeout)
        self._format = settings.audio.format
        session = settings.describe() | {"id": new_id("live"), "model": pipeline.config.served_name}
        session |= {"status": "active", "expires_at": int(time.time()) + MAX_SECONDS}
        make_backend = duplex_backend if is_duplex(pipeline.graph) else cascade_backend
        async with make_backend(self, pipeline, settings) as backend:
            self._backend = backend
            await self._answer(start, "session.started", session=session)
            await race(self._converse(backend), backend.speak())
        usage = {"seconds": self.heard_ms // 1000}
        await self._answer(self._last, "session.closed", reason="close_requested", session=session, usage=usage)

    async def _converse(self, backend: Backend) -> None:
        handlers: Handlers = {
            "session.input_audio.append": self._append,
            "session.input_audio.mute": self._mute,
            "session.input_audio.unmute": self._mute,
            **dict.fromkeys(_CONTEXT_EVENTS, self._add_context),
            **dict.fromkeys(_UNSUPPORTED, self._refuse),
        }
        while (event := await self.receive())["type"] != "session.close":
            await self.handle(handlers, event)
        self._last = event
        await backend.finish()

    @property
    def in_turn(self) -> bool:
        return super().in_turn or (self._backend is not None and self._backend.in_turn)

    async def _append(self, event: Json) -> None:
        assert self._backend
        data = self._half_sample + file_bytes({"base64": event.get("audio")}, "audio")
        whole = len(data) - len(data) % 2 if self._format.name == "pcm" else len(data)
        self._half_sample = data[whole:]
        rate = self._format.sample_rate
        piece = 2 * rate  # bytes, of a second or two: a long event must wait for the stages, and hold up nobody
        for start in range(0, whole, piece):
            samples = decode_raw(data[start : min(start + piece, whole)], self._format.name)
            self._heard_samples += len(samples)
            self.heard_ms = 1000 * self._heard_samples // rate
            await self._backend.hear(omni.Audio(samples * (not self._muted), rate))
            await asyncio.sleep(0)

    async def _mute(self, event: Json) -> None:
        self._muted = event["type"] == "session.input_audio.mute"
        await self._answer(event, f"{event['type']}d")

    async def _add_context(self, event: Json) -> None:
        assert self._backend
        text = event.get("content")
        if not (isinstance(text, str) and 0 < len(text) <= MAX_CONTEXT):
            raise omni.InvalidRequest(f"content is a string of 1 to {MAX_CONTEXT} characters", "content")
        if event.get("delegation_id") is not None:
            raise omni.InvalidRequest("there is no such delegation; set delegation_id to null", "delegation_id")
        await self._backend.add_context(event["type"].split(".")[1], text)
        await self._answer(event, f"{event['type']}ed", start_ms=self.heard_ms, end_ms=self.heard_ms)

    async def _refuse(self, event: Json) -> None:
        problem = f"{event['type']} is not supported during a session; for tools and responses, use /v1/realtime"
        raise omni.InvalidRequest(problem, "type", "unsupported_event")

    # To the client

    async def play(self, audio: omni.Audio) -> None:
        self._encoder = self._encoder or Encoder(self._format.name, rate=self._format.sample_rate)
        await self._send_audio(self._encoder.push(audio.samples, audio.sample_rate))

    async def end_speech(self) -> None:
        if encoder := self._encoder:
            self._encoder = None
            await self._send_audio(encoder.flush())

    async def _send_audio(self, data: bytes) -> None:
        if data:
            await self.send("session.output_audio.delta", delta=to_base64(data))

    async def transcript(self, side: Literal["input", "output"], text: str, start_ms: int, end_ms: int) -> None:
        if text:
            await self._answer({}, f"session.{side}_transcript.delta", delta=text, start_ms=start_ms, end_ms=end_ms)

    async def report(self, error: omni.OmniError, message: Json | None = None) -> None:
        described = errors.describe(error)
        described["code"] = described["code"] or described["type"]
        await self._answer(message or {}, "error", error=described | _cause(message or {}))

    async def _answer(self, event: Json, kind: str, **fields: Any) -> None:
        await self.send(kind, event_id=new_id("event"), **_cause(event), **fields)


def _cause(event: Json) -> Json:
    return {"client_event_id": str(event["event_id"])[:512]} if event.get("event_id") else {}
