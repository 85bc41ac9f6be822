"""One connection: the client's events, turn-taking, and input transcripts."""

import asyncio
from typing import Any

import numpy as np
from fastapi import WebSocket
from numpy.typing import NDArray

import omni
from deployments import voice
from deployments.http import errors
from deployments.http.bodies import present
from deployments.http.responses import to_base64
from deployments.http.sockets import Socket
from deployments.openai.realtime.hearing import RATE, Hearing, Started
from deployments.openai.realtime.items import MAX_ITEMS, Conversation, Item, checked_turn, new_id, read_item, require
from deployments.openai.realtime.response import Response
from deployments.openai.realtime.settings import Settings, Transcription
from omni.graph.settings import resolve_voice
from omni.media.decode import file_bytes
from omni.media.incremental import Encoder, decode_raw

_GRACE_SECONDS = 0.3  # for the `response.create` that may follow a commit


class Session(Socket):
    idle_seconds = 900

    def __init__(self, websocket: WebSocket, pipeline: omni.Pipeline) -> None:
        super().__init__(websocket, pipeline)
        self.conversation = Conversation(pipeline.config.limits)
        self.wants_timelines = websocket.query_params.get("timeline") == "true"
        self._id = new_id("sess")
        self._settings = Settings(output_modalities=["audio" if "audio" in pipeline.graph.outputs else "text"])
        self._hearing = Hearing()
        self._turn = new_id("item")  # that the buffer will become
        self._response: Response | None = None
        self._owed = False  # a turn ended during a response that it was not allowed to interrupt
        self._pushing = False  # a turn that the client ends by hand has begun, and has no response yet
        self._calm = asyncio.Event()  # no response is waiting for its first audio
        self._calm.set()
        self._transcriber = asyncio.Lock()
        self._aside: omni.Stream | None = None  # a transcript that the thinker is making

    async def run(self) -> None:
        require(self.pipeline, "messages", "conversations")
        voice.check_model(self.pipeline, self.websocket.query_params.get("model"))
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
        await self.send("session.created", session=self.shown(self._settings))
        while True:
            event = await self.receive()
            await self.handle(handlers, event)

    @property
    def in_turn(self) -> bool:
        return super().in_turn or self._hearing.speaking or self._pushing

    async def send(self, kind: str, /, **fields: Any) -> None:
        await super().send(kind, event_id=new_id("event"), **fields)

    async def report(self, error: omni.OmniError, message: dict[str, Any] | None = None) -> None:
        cause = (message or {}).get("event_id")
        await self.send("error", error=errors.describe(error)[1]["error"] | {"event_id": cause and str(cause)[:512]})

    def shown(self, settings: Settings) -> dict[str, Any]:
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
        return shown

    async def _update(self, event: dict[str, Any]) -> None:
        self._settings = self._settings.updated(event.get("session"), self.pipeline, "session")
        await self.send("session.updated", session=self.shown(self._settings))

    # The input buffer

    async def _append(self, event: dict[str, Any]) -> None:
        require(self.pipeline, "clips", "audio")
        format, detection = self._settings.audio.input.format, self._settings.audio.input.turn_detection

        self._pushing = not detection

        def listen() -> list[Any]:
            return self._hearing.append(file_bytes({"base64": event.get("audio")}, "audio"), format, detection)

        for found in await asyncio.to_thread(listen):
            assert detection
            if isinstance(found, Started):
                await self.send("input_audio_buffer.speech_started", audio_start_ms=found.ms, item_id=self._turn)
                self._owed = False
                if detection.interrupt_response:
                    await self._interrupt()
            else:
                await self.send("input_audio_buffer.speech_stopped", audio_end_ms=found.ms, item_id=self._turn)
                await self._add_turn(found.samples)
                self._owed = detection.create_response
                await self.respond_if_owed()

    async def _commit(self, _: dict[str, Any]) -> None:
        await self._add_turn(checked_turn(self._hearing.take()))

    async def _clear(self, _: dict[str, Any]) -> None:
        self._hearing.take()
        self._pushing = False
        await self.send("input_audio_buffer.cleared")

    async def _add_turn(self, samples: NDArray[np.int16]) -> None:
        item = Item.of("message", self._turn, role="user", content=[{"type": "input_audio", "transcript": None}])
        item.media[0], self._turn = samples, new_id("item")
        last = self.conversation.items[-1].id if self.conversation.items else None
        await self.send("input_audio_buffer.committed", item_id=item.id, previous_item_id=last)
        await self.add(item)
        await self.announce("done", item)

    async def _interrupt(self) -> None:
        """Speech is sent faster than it is played, so replies that have ended may be cut too."""
        spoken = [(item, item.playback) for item in self.conversation.items if item.playback]
        running = self._response and self._response.message
        cuts = [(item, each.played_ms) for item, each in spoken if item is running or each.played_ms < each.sent_ms]
        if self._response and self._response.kept:
            await self._response.cancel("turn_detected")
        for item, played in cuts:
            await self._cut(item, int(played))

    @property
    def playing_until(self) -> float:
        return max((item.playback.player.dry_at or 0 for item in self.conversation.items if item.playback), default=0)

    # Items

    async def add(self, item: Item, after: Any = None) -> None:
        self.conversation.insert(item, after)
        await self.announce("added", item)
        # The newest item may yet be refused, so until then its size pushes nothing out.
        await self.delete(self.conversation.excess(self.conversation.items[:-1]))
        asked = self._settings.audio.input.transcription
        if asked or voice.has_listener(self.pipeline):
            clips = [at for at, media in item.media.items() if not isinstance(media, bytes)]
            item.transcribing = [self.spawn(self._transcribe(item, at, asked)) for at in clips]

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
        item = await asyncio.to_thread(read_item, event.get("item"), self._settings.audio.input.format, self.pipeline)
        await self.add(item, event.get("previous_item_id"))
        await self.announce("done", item)

    async def _retrieve(self, event: dict[str, Any]) -> None:
        item = self.conversation.find(event.get("item_id"), "item_retrieve_invalid_item_id")
        body = item.body | ({"content": [dict(part) for part in item.body["content"]]} if item.media else {})
        for at, media in item.media.items():
            if not isinstance(media, bytes):
                encoder = Encoder(self._settings.audio.input.format.name)
                body["content"][at]["audio"] = to_base64(
                    encoder.push(decode_raw(media.tobytes(), "pcm"), RATE) + encoder.flush()
                )
        await self.send("conversation.item.retrieved", item=body)

    async def _truncate(self, event: dict[str, Any]) -> None:
        item, ms = self.conversation.find(event.get("item_id")), event.get("audio_end_ms")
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

    async def _transcribe(self, item: Item, at: int, asked: Transcription | None) -> None:
        samples, hints = item.media[at], asked or Transcription()
        clip = omni.Audio(samples, RATE)  # type: ignore[arg-type]
        place = {"item_id": item.id, "content_index": at}
        try:
            request = voice.transcription_request(self.pipeline, clip, hints.language, hints.prompt)
            async with self._transcriber:
                if voice.has_listener(self.pipeline):
                    text = voice.words(await self.pipeline.agenerate(request, live=True))
                    del item.media[at]  # this thinker reads only the words, so no later turn pays for hearing them
                else:
                    text = await self._ask_thinker(
                        request.model_copy(update={"max_tokens": 16 + int(12 * clip.duration)})
                    )
        except omni.OmniError as error:
            if asked:
                await self.send(
                    "conversation.item.input_audio_transcription.failed", **place, **errors.describe(error)[1]
                )
            return
        item.body["content"][at]["transcript"] = text
        if asked:
            await self.send("conversation.item.input_audio_transcription.delta", **place, delta=text)
            usage = {"type": "duration", "seconds": clip.duration}
            await self.send(
                "conversation.item.input_audio_transcription.completed", **place, transcript=text, usage=usage
            )

    async def _ask_thinker(self, request: omni.Request) -> str:
        """It gives way to any response that has not spoken yet, and starts over afterwards."""
        await asyncio.sleep(_GRACE_SECONDS)
        while True:
            while not self._calm.is_set():
                await self._calm.wait()
            try:
                self._aside = self.pipeline.astream(request, live=False)
                async with self._aside as events:
                    return "".join([event.text async for event in events if isinstance(event, omni.TextDelta)]).strip()
            except omni.Cancelled:
                if self._aside:
                    raise

    # Responses

    async def _create_response(self, event: dict[str, Any]) -> None:
        if self._response:
            problem = f"response {self._response.id} is running; wait for its end or cancel it"
            raise omni.InvalidRequest(problem, code="conversation_already_has_active_response")
        options = present(event.get("response") or {}, "response")
        metadata, given, place = (
            options.pop("metadata", None),
            options.pop("input", None),
            options.pop("conversation", "auto"),
        )
        if place not in ("auto", "none"):
            raise omni.InvalidRequest("response.conversation is auto or none", "response.conversation")
        if given is not None and not (isinstance(given, list) and len(given) <= MAX_ITEMS):
            raise omni.InvalidRequest(f"response.input is a list of up to {MAX_ITEMS} items", "response.input")
        settings = self._settings.updated(options, self.pipeline, "response")
        items = None if given is None else [await self._given(each) for each in given]
        await self._start(Response(self, settings, items, place == "auto", metadata))

    async def _given(self, data: Any) -> Item:
        if isinstance(data, dict) and data.get("type") == "item_reference":
            return self.conversation.find(data.get("id"))
        return await asyncio.to_thread(read_item, data, self._settings.audio.input.format, self.pipeline)

    async def _cancel(self, event: dict[str, Any]) -> None:
        if not self._response or event.get("response_id") not in (None, self._response.id):
            raise omni.InvalidRequest("no such response is running", code="response_cancel_not_active")
        await self._response.cancel("client_cancelled")

    async def _start(self, response: Response) -> None:
        self._response, self._owed, self._pushing = response, False, False
        self._calm.clear()
        if aside := self._aside:
            self._aside = None
            aside.close()
        await response.start()

    async def respond_if_owed(self) -> None:
        if self._owed and not self._response:
            await self._start(Response(self, self._settings, None, True, None))

    def spoke(self) -> None:
        self._calm.set()

    def responded(self) -> None:
        self._response = None
        self._calm.set()
