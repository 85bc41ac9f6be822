"""One connection: the client's events, and what they do to the conversation."""

import asyncio
import time
from typing import Any

import numpy as np
from fastapi import WebSocket
from numpy.typing import NDArray

import omni
from deployments import voice
from deployments.http import errors
from deployments.http.bodies import without_nulls
from deployments.http.responses import to_base64
from deployments.http.sockets import Socket
from deployments.openai.parameters import warnings_field
from deployments.openai.realtime.early_start import Draft
from deployments.openai.realtime.input_audio_buffer import RATE
from deployments.openai.realtime.items import (
    MAX_ITEMS,
    Conversation,
    Item,
    checked_turn,
    new_id,
    read_item,
    require,
    spoken_turn,
    under_way,
)
from deployments.openai.realtime.response import Response
from deployments.openai.realtime.settings import SessionSettings
from deployments.openai.realtime.transcription import Transcripts, Words
from deployments.openai.realtime.turn_detection import Turn, TurnDetector
from omni.graph.voices import resolve_voice
from omni.media.incremental import Encoder, decode_raw

MAX_OUT_OF_BAND = 16  # responses at once
MAX_TRANSCRIPTS = 3  # under way, beside that of the turn being spoken


class Session(Socket):
    idle_seconds = 900

    def __init__(self, websocket: WebSocket, pipeline: omni.Pipeline) -> None:
        super().__init__(websocket, pipeline)
        self.conversation = Conversation(pipeline.config.limits)
        self.wants_timelines = websocket.query_params.get("timeline") == "true"
        self._id = new_id("sess")
        self.settings = SessionSettings(output_modalities=["audio" if "audio" in pipeline.graph.outputs else "text"])
        if websocket.query_params.get("intent") == "transcription":
            self.settings.type = "transcription"
        self._turns = TurnDetector(self)
        self._transcripts = Transcripts(self)
        self._turn = new_id("item")  # that the buffer will become
        self._response: Response | None = None  # the one that writes to the conversation
        self._out_of_band: list[Response] = []
        self._draft: Draft | None = None  # the latest
        self._owed = False  # a turn ended during a response that it was not allowed to interrupt
        self._pushing = False  # a turn that the client ends by hand has begun, and has no response yet

    async def run(self) -> None:
        require(self.pipeline, "messages", "conversations")
        voice.check_model(self.pipeline, self.websocket.query_params.get("model"))
        if "call_id" in self.websocket.query_params:
            problem = "this server has no WebRTC or SIP calls to join; connect without call_id"
            raise omni.InvalidRequest(problem, "call_id", "unsupported_parameter")
        handlers = {
            "session.update": self._update,
            "input_audio_buffer.append": self._append,
            "input_audio_buffer.commit": self._commit,
            "input_audio_buffer.clear": self._clear,
            "conversation.item.create": self._create,
            "conversation.item.retrieve": self._retrieve,
            "conversation.item.truncate": self._truncate,
            "conversation.item.delete": lambda event: self.delete([self.conversation.find(event.get("item_id"))]),
            "response.create": self._create_response,
            "response.cancel": self._cancel,
        }
        await self.send("session.created", session=self.shown(self.settings))
        try:
            while True:
                await self.handle(handlers, await self.receive())
        finally:
            self._turns.forget()
            if self._draft:  # it may be on its way from a turn to its response
                self._draft.drop()

    @property
    def in_turn(self) -> bool:
        return super().in_turn or self._turns.speaking or self._pushing

    async def send(self, kind: str, /, **fields: Any) -> None:
        await super().send(kind, event_id=new_id("event"), **fields)

    async def report(self, error: omni.OmniError, message: dict[str, Any] | None = None) -> None:
        cause = (message or {}).get("event_id")
        await self.send("error", error=errors.describe(error)[1]["error"] | {"event_id": cause and str(cause)[:512]})

    def shown(self, settings: SessionSettings) -> dict[str, Any]:
        shown: dict[str, Any] = settings.model_dump() | {
            "id": self._id,
            "object": "realtime.session",
            "model": self.pipeline.config.served_name,
        }
        asked = settings.fields(self.pipeline)["voice"]
        shown["audio"]["output"]["voice"] = asked or resolve_voice(None, self.pipeline.graph, self.pipeline.config)
        for side in shown["audio"].values():
            if side["format"]["type"] != "audio/pcm":
                del side["format"]["rate"]
        if settings.transcribes:
            own = {"object": "realtime.transcription_session", "audio": {"input": shown["audio"]["input"]}}
            return {key: shown[key] for key in ("id", "type", "include")} | own
        return shown

    async def _update(self, event: dict[str, Any]) -> None:
        self.settings = self.settings.updated(event.get("session"), self.pipeline, "session")
        warnings = warnings_field(self.settings.warnings(self.pipeline))
        await self.send("session.updated", session=self.shown(self.settings), **warnings)

    # The input buffer

    async def _append(self, event: dict[str, Any]) -> None:
        require(self.pipeline, "clips", "audio")
        self._pushing = not self.settings.audio.input.turn_detection
        await self._turns.hear(event.get("audio"))

    async def _commit(self, _: dict[str, Any]) -> None:
        await self._add_turn(checked_turn(self._turns.take()))
        self._pushing &= not self.settings.transcribes  # no response will follow

    async def _clear(self, _: dict[str, Any]) -> None:
        self._turns.take()
        self._pushing = False
        await self.send("input_audio_buffer.cleared")

    async def speech_started(self, ms: int, interrupts: bool) -> None:
        await self.send("input_audio_buffer.speech_started", audio_start_ms=ms, item_id=self._turn)
        self._owed = False
        if interrupts:
            await self._interrupt()

    async def speech_stopped(self, ms: int, turn: Turn | None, responds: bool) -> None:
        await self.send("input_audio_buffer.speech_stopped", audio_end_ms=ms, item_id=self._turn)
        if turn is None:
            self._turn = new_id("item")
            return
        await self._answer(turn, responds)

    async def timed_out(self, start_ms: int, end_ms: int, turn: Turn, responds: bool) -> None:
        span = {"audio_start_ms": start_ms, "audio_end_ms": end_ms}
        await self.send("input_audio_buffer.timeout_triggered", **span, item_id=self._turn)
        await self._answer(turn, responds)

    async def _answer(self, turn: Turn, responds: bool) -> None:
        await self._add_turn(turn.samples, turn.words)
        self._owed = responds and not self.settings.transcribes
        await self.respond_if_owed(turn.draft)

    def draft(self, samples: NDArray[np.int16], words: str | None) -> Draft | None:
        item = spoken_turn(self._turn, samples)
        items = self.conversation.items
        if words is not None:
            if under_way(items):
                return None
            item.body["content"][0]["transcript"] = words
            item.media = {}
        # A controller may act on the world, which cannot be undone.
        steered = self.settings.controller or self.pipeline.config.controller
        if self._response or steered or self.settings.transcribes:
            return None
        self._draft = Draft.begin(self.pipeline, self.settings, [*items, item], self.wants_timelines)
        return self._draft

    async def _catch_up(self) -> None:
        """Audio that comes faster than it is transcribed waits here. No turn is pushed out before its transcript."""
        items = self.conversation.items
        while len(pending := under_way(items)) >= MAX_TRANSCRIPTS or under_way(self.conversation.excess(items)):
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)

    async def _add_turn(self, samples: NDArray[np.int16], words: Words | None = None) -> None:
        await self._catch_up()
        item = spoken_turn(self._turn, samples)
        self._turn = new_id("item")
        last = self.conversation.items[-1].id if self.conversation.items else None
        await self.send("input_audio_buffer.committed", item_id=item.id, previous_item_id=last)
        await self.add(item, words=words)
        await self.announce("done", item)

    async def _interrupt(self) -> None:
        """Speech is sent faster than it is played, so replies that have ended may be cut too."""
        spoken = [(item, item.playback) for item in self.conversation.items if item.playback]
        running = self._response and self._response.message
        cuts = [(item, each.played_ms) for item, each in spoken if item is running or each.played_ms < each.sent_ms]
        if self._response:
            await self._response.cancel("turn_detected")
        for item, played in cuts:
            await self._cut(item, int(played))

    @property
    def replying(self) -> bool:
        return bool(self._response) or self.playing_until > time.monotonic()

    @property
    def playing_until(self) -> float:
        return max((item.playback.player.dry_at or 0 for item in self.conversation.items if item.playback), default=0)

    # Items

    async def add(self, item: Item, after: Any = None, words: Words | None = None) -> None:
        self.conversation.insert(item, after)
        await self.announce("added", item)
        # The newest item may yet be refused, so until then its size pushes nothing out.
        await self.delete(self.conversation.excess(self.conversation.items[:-1]))
        asked = self.settings.transcription
        if asked or voice.has_listener(self.pipeline):
            clips = [at for at, media in item.media.items() if not isinstance(media, bytes)]
            item.transcribing = [self.spawn(self._transcripts.make(item, at, asked, words)) for at in clips]

    async def announce(self, what: str, item: Item) -> None:
        await self.send(f"conversation.item.{what}", previous_item_id=self.conversation.before(item), item=item.body)

    async def delete(self, items: list[Item]) -> None:
        for item in items:
            if item in self.conversation.items:
                self.conversation.items.remove(item)
                for task in item.transcribing:
                    task.cancel()
                await self.send("conversation.item.deleted", item_id=item.id)

    async def _create(self, event: dict[str, Any]) -> None:
        item = await asyncio.to_thread(read_item, event.get("item"), self.settings.audio.input.format, self.pipeline)
        await self._catch_up()
        await self.add(item, event.get("previous_item_id"))
        await self.announce("done", item)

    async def _retrieve(self, event: dict[str, Any]) -> None:
        item = self.conversation.find(event.get("item_id"), "item_retrieve_invalid_item_id")
        body = item.body | ({"content": [dict(part) for part in item.body["content"]]} if item.media else {})
        for at, media in item.media.items():
            if not isinstance(media, bytes):
                encoder = Encoder(self.settings.audio.input.format.name)
                body["content"][at]["audio"] = to_base64(
                    encoder.push(decode_raw(media.tobytes(), "pcm"), RATE) + encoder.flush()
                )
        await self.send("conversation.item.retrieved", item=body)

    async def _truncate(self, event: dict[str, Any]) -> None:
        item = self.conversation.find(event.get("item_id"))
        ms = event.get("audio_end_ms")
        if not item.playback or event.get("content_index") != 0:
            raise omni.InvalidRequest("only an assistant's speech can be truncated, at content_index 0", "item_id")
        if type(ms) is not int or not 0 <= ms <= item.playback.sent_ms + 100:  # players round, and resamplers lag
            raise omni.InvalidRequest(f"audio_end_ms must be from 0 to {int(item.playback.sent_ms)}", "audio_end_ms")
        if self._response and self._response.message is item:
            await self._response.cancel("client_cancelled")
        await self._cut(item, ms)

    async def _cut(self, item: Item, ms: int) -> None:
        assert item.playback
        item.playback.player.dry_at = 0
        item.body["content"] = [{"type": "output_audio", "transcript": item.playback.heard(ms)}]
        await self.send("conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=ms)

    # Responses

    async def _create_response(self, event: dict[str, Any]) -> None:
        options = without_nulls(event.get("response") or {}, "response")
        metadata = options.pop("metadata", None)
        given = options.pop("input", None)
        place = options.pop("conversation", "auto")
        if place not in ("auto", "none"):
            raise omni.InvalidRequest("response.conversation is auto or none", "response.conversation")
        self._check_room(place == "auto")
        if given is not None and not (isinstance(given, list) and len(given) <= MAX_ITEMS):
            raise omni.InvalidRequest(f"response.input is a list of up to {MAX_ITEMS} items", "response.input")
        settings = self.settings.updated(options, self.pipeline, "response")
        items = None if given is None else [await self._given(each) for each in given]
        self._check_room(place == "auto")  # one that was owed may have begun meanwhile
        await self._start(Response(self, settings, items, place == "auto", metadata))

    def _check_room(self, kept: bool) -> None:
        if kept and self._response:
            problem = f"Conversation already has an active response in progress: {self._response.id}"
        elif not kept and len(self._out_of_band) >= MAX_OUT_OF_BAND:
            problem = f"{MAX_OUT_OF_BAND} out-of-band responses are running"
        else:
            return
        problem += "; wait for an end, or cancel"
        raise omni.InvalidRequest(problem, code="conversation_already_has_active_response")

    async def _given(self, data: Any) -> Item:
        if isinstance(data, dict) and data.get("type") == "item_reference":
            return self.conversation.find(data.get("id"))
        return await asyncio.to_thread(read_item, data, self.settings.audio.input.format, self.pipeline)

    async def _cancel(self, event: dict[str, Any]) -> None:
        for response in [*filter(None, [self._response]), *self._out_of_band]:
            if event.get("response_id") in (None, response.id):
                return await response.cancel("client_cancelled")
        # LiveKit knows this error by its first words, and Pipecat by its code.
        raise omni.InvalidRequest("Cancellation failed: no such response is running", code="response_cancel_not_active")

    async def _start(self, response: Response) -> None:
        if response.kept:
            self._response = response
            self._owed = False
        else:
            self._out_of_band.append(response)
        self._pushing = False
        self._transcripts.give_way()
        await response.start()

    async def respond_if_owed(self, draft: Draft | None = None) -> None:
        if self._owed and not self._response:
            await self._start(Response(self, self.settings, draft=draft))
        elif draft:
            draft.drop()

    def spoke(self) -> None:
        self._transcripts.go_on()

    def responded(self, response: Response) -> None:
        if response.kept:
            self._response = None
        else:
            self._out_of_band.remove(response)
        self._transcripts.go_on()
