"""One call: the client's events, its settings, and when a response starts or is interrupted."""

import asyncio
import time
from typing import Any

import omni
from deployments import voice
from deployments.http.bodies import Json, without_nulls
from deployments.http.responses import warnings_field
from deployments.http.sockets import Handlers
from deployments.openai.items import new_id
from deployments.openai.realtime import Transport
from deployments.openai.realtime.conversation import MAX_ITEMS, Conversation, pending_transcripts
from deployments.openai.realtime.early_start import EarlyReply
from deployments.openai.realtime.items import Item, Playback, read_item
from deployments.openai.realtime.response import RealtimeResponse
from deployments.openai.realtime.settings import AudioFormat, SessionSettings
from deployments.openai.realtime.transcription import EarlyTranscript
from deployments.openai.realtime.turn_detection import TurnDetector
from omni.media.decode import file_bytes

MAX_OUT_OF_BAND = 16  # responses at once


class Session:
    def __init__(self, pipeline: omni.Pipeline, transport: Transport, settings: SessionSettings, trace: bool) -> None:
        voice.require_input(pipeline, "messages", "conversations")
        self._id = new_id("sess")
        self._pipeline = pipeline
        self._transport = transport
        self._settings = settings
        self._conversation = Conversation(pipeline, transport, trace)
        self._detector = TurnDetector(transport, self._conversation, self)
        self._responses: list[RealtimeResponse] = []
        self._early_reply: EarlyReply | None = None  # the latest
        self._response_due = False  # a turn has ended, perhaps during a response that it may not interrupt
        self._manual_turn = False  # a turn that the client commits itself has begun, and has no response yet
        self.handlers: Handlers = {
            "session.update": self._update,
            "input_audio_buffer.append": self._append,
            "input_audio_buffer.commit": self._commit,
            "input_audio_buffer.clear": self._clear,
            "conversation.item.create": self.create_item,
            "conversation.item.retrieve": self._retrieve_item,
            "conversation.item.truncate": self._truncate_item,
            "conversation.item.delete": self._delete_item,
            "response.create": self._create_response,
            "response.cancel": self._cancel_response,
        }

    async def start(self) -> None:
        await self._transport.send("session.created", session=self._settings.session_body(self._id, self._pipeline))

    def close(self) -> None:
        self._detector.reset()
        if self._early_reply:
            self._early_reply.cancel()
        self._conversation.record_unanswered()

    @property
    def user_has_turn(self) -> bool:
        return self._detector.speaking or self._manual_turn

    async def _update(self, event: Json) -> None:
        self._settings = self._settings.updated(event.get("session"), self._pipeline, "session")
        warnings = warnings_field(self._settings.warnings(self._pipeline))
        await self._transport.send(
            "session.updated", session=self._settings.session_body(self._id, self._pipeline), **warnings
        )

    async def respond_when_free(self) -> None:
        self._response_due = True
        if not self._active:
            await self._start(RealtimeResponse(self._conversation, self._settings))

    def playback_of(self, item_id: str) -> Playback:
        """Of a spoken reply."""
        playback = self._conversation.find(item_id).playback
        assert playback
        return playback

    # The input audio buffer

    async def _append(self, event: Json) -> None:
        voice.require_input(self._pipeline, "clips", "audio")
        self._manual_turn = not self._settings.audio.input.turn_detection
        data = file_bytes({"base64": event.get("audio")}, "audio")
        await self._detector.append(data, self._settings.audio.input.format, self._settings)

    async def hear(self, pcm: bytes, format: AudioFormat) -> None:
        """From a track, which never stops. So with no turn detection, a full buffer starts over."""
        if "clips" in self._pipeline.graph.inputs:
            try:
                await self._detector.append(pcm, format, self._settings)
            except omni.InvalidRequest:
                self._detector.clear()

    async def _commit(self, _: Json) -> None:
        await self._conversation.commit(self._detector.commit(), self._settings.transcription)
        if self._settings.transcription_only:  # no response will follow
            self._manual_turn = False
            self._conversation.record_unanswered()

    async def _clear(self, _: Json) -> None:
        self._detector.clear()
        self._manual_turn = False
        await self._transport.send("input_audio_buffer.cleared")

    # For the turn detector

    @property
    def replying(self) -> bool:
        return self._active is not None or self._conversation.playing_until > time.monotonic()

    async def on_speech(self, interrupts: bool) -> None:
        self._response_due = False
        if interrupts:
            await self.interrupt("turn_detected")

    async def interrupt(self, reason: str) -> None:
        """Speech is sent faster than it is played, so replies that have ended may be truncated too."""
        active = self._active
        unplayed = self._conversation.unplayed(active.message if active else None)
        if active:
            await active.cancel(reason)
        for item, played_ms in unplayed:
            await self._conversation.truncate(item, played_ms)

    async def on_turn(self, item: Item, responds: bool, transcript: EarlyTranscript | None) -> None:
        await self._conversation.commit(item, self._settings.transcription, transcript)
        if self._settings.transcription_only:
            self._conversation.record_unanswered()
        self._response_due = responds and not self._settings.transcription_only
        if self._response_due and not self._active:
            await self._start(RealtimeResponse(self._conversation, self._settings, early_reply=self._early_reply))
        elif self._early_reply:
            self._early_reply.cancel()

    def reply_early(self, item: Item) -> EarlyReply | None:
        items = self._conversation.items
        # A controller may act on the world, which cannot be undone.
        if self._active or self._settings.transcription_only or self._settings.has_controller(self._pipeline):
            return None
        if voice.has_listener(self._pipeline) and pending_transcripts(items):  # they would change the request
            return None
        try:
            self._early_reply = EarlyReply(self._pipeline, self._conversation.request(self._settings, [*items, item]))
        except omni.OmniError:  # the response will meet it too, and report it
            return None
        return self._early_reply

    # Items

    async def _read_item(self, data: Any) -> Item:
        return await asyncio.to_thread(read_item, data, self._settings.audio.input.format, self._pipeline)

    async def create_item(self, event: Json, transient: bool = False) -> None:
        item = await self._read_item(event.get("item"))
        item.transient = transient
        await self._conversation.create(item, self._settings.transcription, after=event.get("previous_item_id"))

    async def _retrieve_item(self, event: Json) -> None:
        item = self._conversation.find(event.get("item_id"), "item_retrieve_invalid_item_id")
        body = item.body_with_audio(self._settings.audio.input.format)
        await self._transport.send("conversation.item.retrieved", item=body)

    async def _truncate_item(self, event: Json) -> None:
        item = self._conversation.find(event.get("item_id"))
        ms = event.get("audio_end_ms")
        if not item.playback or event.get("content_index") != 0:
            raise omni.InvalidRequest("only an assistant's speech can be truncated, at content_index 0", "item_id")
        if type(ms) is not int or not 0 <= ms <= item.playback.sent_ms + 100:  # players round, and resamplers lag
            raise omni.InvalidRequest(f"audio_end_ms must be from 0 to {int(item.playback.sent_ms)}", "audio_end_ms")
        if self._active and self._active.message is item:
            await self._active.cancel("client_cancelled")
        await self._conversation.truncate(item, ms)

    async def _delete_item(self, event: Json) -> None:
        await self._conversation.delete([self._conversation.find(event.get("item_id"))])

    # Responses

    def _running(self, out_of_band: bool) -> list[RealtimeResponse]:
        return [response for response in self._responses if response.out_of_band == out_of_band and not response.done]

    @property
    def _active(self) -> RealtimeResponse | None:
        """The one response that writes to the conversation."""
        return next(iter(self._running(out_of_band=False)), None)

    async def _create_response(self, event: Json) -> None:
        options = without_nulls(event.get("response") or {}, "response")
        metadata = options.pop("metadata", None)
        inputs = options.pop("input", None)
        target = options.pop("conversation", "auto")
        if target not in ("auto", "none"):
            raise omni.InvalidRequest("response.conversation is auto or none", "response.conversation")
        if inputs is not None and not (isinstance(inputs, list) and len(inputs) <= MAX_ITEMS):
            raise omni.InvalidRequest(f"response.input is a list of up to {MAX_ITEMS} items", "response.input")
        settings = self._settings.updated(options, self._pipeline, "response")
        items = None if inputs is None else [await self._read_input(data) for data in inputs]
        await self._start(RealtimeResponse(self._conversation, settings, items, target == "none", metadata))

    async def _read_input(self, data: Any) -> Item:
        if isinstance(data, dict) and data.get("type") == "item_reference":
            return self._conversation.find(data.get("id"))
        return await self._read_item(data)

    async def _cancel_response(self, event: Json) -> None:
        for response in self._running(out_of_band=False) + self._running(out_of_band=True):
            if event.get("response_id") in (None, response.id):
                return await response.cancel("client_cancelled")
        # LiveKit knows this error by its first words, and Pipecat by its code.
        raise omni.InvalidRequest("Cancellation failed: no such response is running", code="response_cancel_not_active")

    async def _start(self, response: RealtimeResponse) -> None:
        running = self._running(response.out_of_band)
        if not response.out_of_band:
            if running:
                raise _busy(f"Conversation already has an active response in progress: {running[0].id}")
            self._response_due = False
        elif len(running) >= MAX_OUT_OF_BAND:
            raise _busy(f"{MAX_OUT_OF_BAND} out-of-band responses are running")
        self._responses.append(response)
        self._manual_turn = False
        await response.start(self._on_response_done)

    async def _on_response_done(self, response: RealtimeResponse) -> None:
        self._responses.remove(response)
        if self._response_due and not self._active:
            await self._start(RealtimeResponse(self._conversation, self._settings))


def _busy(problem: str) -> omni.InvalidRequest:
    problem += "; wait for an end, or cancel"
    return omni.InvalidRequest(problem, code="conversation_already_has_active_response")
