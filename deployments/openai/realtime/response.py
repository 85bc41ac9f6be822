"""One response: a request's events as the protocol's."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from itertools import takewhile
from typing import Any

import omni
from deployments import voice
from deployments.http import errors
from deployments.http.bodies import Json
from deployments.http.responses import to_base64, token_usage, warnings_field
from deployments.http.sockets import stop
from deployments.openai.items import INCOMPLETE_REASONS, is_cut_off, new_id
from deployments.openai.realtime.conversation import Conversation, oldest_turns, pending_transcripts
from deployments.openai.realtime.early_start import EarlyReply
from deployments.openai.realtime.items import Item, Playback
from deployments.openai.realtime.settings import SessionSettings
from omni.errors import outcome_of
from omni.media.incremental import Encoder
from omni.media.playback import Player
from omni.types.trace import Trace

_TOO_LONG = "context_length_exceeded"
_MAX_BARS = 100  # of one stage in a timeline


class RealtimeResponse:
    def __init__(
        self,
        conversation: Conversation,
        settings: SessionSettings,
        inputs: list[Item] | None = None,
        out_of_band: bool = False,
        metadata: Any = None,
        early_reply: EarlyReply | None = None,
    ) -> None:
        """`inputs` stand in for the conversation. If `out_of_band`, the output does not enter it."""
        self.id = new_id("resp")
        self.out_of_band = out_of_band
        self.message: Item | None = None
        self.done = False
        self._conversation = conversation
        self._pipeline = conversation.pipeline
        self._send = conversation.transport.send
        self._settings = settings
        self._inputs = inputs
        self._metadata = metadata
        self._early_reply = early_reply
        self._output: list[Item] = []
        self._playback = Playback(player=Player(0, 0 if out_of_band else conversation.playing_until))
        self._tempo = voice.tempo(self._pipeline, settings.audio.output.speed)
        self._encoder = Encoder(settings.audio.output.format.name, self._tempo)
        self._task: asyncio.Task[None] | None = None
        self._finishing = False

    async def start(self, on_done: Callable[["RealtimeResponse"], Awaitable[None]]) -> None:
        self._on_done = on_done
        self._meter = self._conversation.new_meter()
        self._meter.heard_seconds += sum(clip.duration for item in self._own_inputs() for clip in item.clips.values())
        self._conversation.transcriber.preempt()
        await self._send("response.created", response=self._body("in_progress"))
        if not self._finishing:  # it may have been cancelled meanwhile
            self._task = self._conversation.transport.spawn(self._run())

    def _own_inputs(self) -> list[Item]:
        return [item for item in self._inputs or () if item not in self._conversation.items]

    async def cancel(self, reason: str) -> None:
        """Of speech, the text keeps what had been sent."""
        if self._task and self._finishing:
            await asyncio.wait([self._task])
        else:
            await stop(self._task)
            await self._finish("cancelled", {"reason": reason})

    async def _run(self) -> None:
        outcome = "Cancelled"
        try:
            with self._conversation.transport.extra_request() if self.out_of_band else contextlib.nullcontext():
                async with await self._submit() as events:
                    async for event in events:
                        self._meter.add(event, events.usage)
                        if isinstance(event, omni.Done):
                            outcome = "ok"
                        await self._on_event(event)
        except omni.OmniError as error:
            outcome = outcome_of(error)
            described = errors.describe(error)
            await self._finish("failed", {"error": {key: described[key] for key in ("type", "code", "message")}})
        finally:
            self._pipeline.record_usage(self.id, self._meter, outcome)

    # Fitting the conversation into the context

    async def _submit(self) -> omni.Stream:
        """Drops the oldest turns until the rest, and a reply of fair length, fit thinker and talker."""
        conversation = self._conversation
        may_delete = self._inputs is None and not self.out_of_band
        items = list(conversation.items if self._inputs is None else self._inputs)
        if voice.has_listener(self._pipeline) and (pending := pending_transcripts(items)):
            await asyncio.wait(pending)
        dropped = conversation.excess(items) if self._inputs is None else []  # deleted only once that has helped
        while True:
            items = [item for item in items if item not in dropped]
            try:
                events = await self._stream(items).__aenter__()
                break
            except omni.InvalidRequest as error:
                oldest = oldest_turns(items, self._settings.retention)
                refused = await self._at_fault(error, items, oldest) if may_delete else []
                await conversation.delete(refused)  # or later turns would fail too, or push out all that came before
                if error.code != _TOO_LONG or refused or not oldest:
                    raise
                dropped += oldest
        if not self.out_of_band:
            for item in items:
                item.answered = True
        if may_delete:
            await conversation.delete(dropped)
        return events

    def _stream(self, items: list[Item]) -> omni.Stream:
        request = self._conversation.request(self._settings, items)
        early = self._early_reply.take(request) if self._early_reply else None
        return early or self._pipeline.astream(**request)

    async def _at_fault(self, error: omni.InvalidRequest, items: list[Item], oldest: list[Item]) -> list[Item]:
        """The items that a refusal is owed to. `oldest` would be dropped next."""
        if error.code == "invalid_media":
            return [item for item in items if (item.clips or item.images) and not item.answered]
        if error.code == "unsupported_parameter":
            return [item for item in items if item.type != "message"]
        new = list(takewhile(_is_new_input, reversed(items)))
        suspects = [item for item in oldest or items if item in new]
        if error.code != _TOO_LONG or not suspects:  # a request may also be refused for its bytes
            return [item for item in suspects if item.size > self._conversation.max_bytes]
        if not await self._fits([item for item in items if item.is_instruction and item not in suspects]):
            return []  # the instructions or the token limit leave room for no message at all
        largest = max(suspects, key=lambda item: item.size)
        if not await self._fits([largest]):
            return [largest]
        return [] if oldest or self._settings.retention is None else suspects

    async def _fits(self, items: list[Item]) -> bool:
        """Only the stages can count tokens, so they are asked, and stopped as soon as they accept."""
        try:
            async with self._stream(items):
                return True
        except omni.InvalidRequest as error:
            return error.code != _TOO_LONG

    # The output

    async def _on_event(self, event: omni.Event) -> None:
        if isinstance(event, omni.TextDelta):
            if event.text:
                self._playback.text += event.text
                kind = "output_audio_transcript" if self._settings.speaks else "output_text"
                await self._send_content(f"{kind}.delta", delta=event.text)
        elif isinstance(event, omni.AudioDelta):
            self._playback.add(event, self._tempo)
            await self._send_audio(self._encoder.push(event.samples, event.sample_rate))
            self._conversation.transcriber.resume()
        elif isinstance(event, omni.ToolCall):
            item = Item.of("function_call", status="in_progress", call_id=event.id, name=event.name, arguments="")
            await self._add(item)
            item.body |= {"arguments": event.arguments, "status": "completed"}
            ids = self._position(item) | {"item_id": item.id, "call_id": event.id}
            await self._send("response.function_call_arguments.delta", **ids, delta=event.arguments)
            await self._send("response.function_call_arguments.done", **ids, name=event.name, arguments=event.arguments)
        elif isinstance(event, omni.Done):
            await self._send_audio(self._encoder.flush())
            if reason := INCOMPLETE_REASONS.get(event.finish_reason):
                await self._finish("incomplete", {"reason": reason}, event)
            else:
                await self._finish("completed", None, event)

    async def _send_audio(self, data: bytes) -> None:
        if data:
            await self._send_content("output_audio.delta", delta=to_base64(data))

    async def _send_content(self, kind: str, **fields: Any) -> None:
        """An event about the message's one content part. The first such event adds the message."""
        if self.message is None:
            self.message = Item.of("message", status="in_progress", role="assistant", content=[])
            self.message.playback = self._playback if self._settings.speaks else None
            await self._add(self.message)
            await self._send_content("content_part.added", part=self._part(""))
        ids = self._position(self.message) | {"item_id": self.message.id, "content_index": 0}
        await self._send(f"response.{kind}", **ids, **fields)

    async def _add(self, item: Item) -> None:
        self._output.append(item)
        await self._send("response.output_item.added", **self._position(item), item=item.body)
        if not self.out_of_band:
            await self._conversation.add(item)

    async def _finish(self, status: str, details: Json | None, done: omni.Done | None = None) -> None:
        self._finishing = True
        if self._early_reply:
            self._early_reply.cancel()
        if self.message:
            await self._finish_message(self.message, status)
        for item in self._output:
            if status != "completed" and is_cut_off(item.body):  # clients run every call that is completed
                item.body["status"] = "incomplete"
            await self._send("response.output_item.done", **self._position(item), item=item.body)
            if not self.out_of_band:
                await self._conversation.announce("done", item)
        self.done = True
        self._conversation.transcriber.resume()
        await self._send("response.done", response=self._body(status, details, done))
        await self._on_done(self)

    async def _finish_message(self, message: Item, status: str) -> None:
        playback = self._playback
        text = playback.text
        if self._settings.speaks:
            if status in ("cancelled", "failed"):
                text = playback.text_until(playback.sent_ms)
            else:
                playback.marks[-1] = (playback.sent_ms, len(text))  # what follows the last word is never voiced
            await self._send_content("output_audio.done")
            await self._send_content("output_audio_transcript.done", transcript=text)
        else:
            await self._send_content("output_text.done", text=text)
        part = self._part(text)
        await self._send_content("content_part.done", part=part)
        message.body["content"] = [part | {"type": f"output_{part['type']}"}]
        message.body["status"] = "completed" if status == "completed" else "incomplete"

    def _part(self, text: str) -> Json:
        return {"type": "audio", "transcript": text} if self._settings.speaks else {"type": "text", "text": text}

    def _position(self, item: Item) -> Json:
        return {"response_id": self.id, "output_index": self._output.index(item)}

    def _body(self, status: str, details: Json | None = None, done: omni.Done | None = None) -> Json:
        settings = self._settings.describe(self._pipeline)
        usage = token_usage(self._meter.usage) | {
            "input_token_details": {"cached_tokens": self._meter.usage.cached_tokens},
            "output_token_details": {"text_tokens": self._meter.usage.completion_tokens},
        }
        body = {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": {"type": status, **details} if details else None,
            "output": [item.body for item in self._output],
            "conversation_id": None if self.out_of_band else self._conversation.id,
            "output_modalities": settings["output_modalities"],
            "max_output_tokens": settings["max_output_tokens"],
            "audio": {"output": {key: settings["audio"]["output"][key] for key in ("format", "voice")}},
            "usage": None if status == "in_progress" else usage,
            "metadata": self._metadata,
        }
        if done and done.trace:
            body["timeline"] = timeline(done.trace)
        return body | warnings_field(self._settings.warnings(self._pipeline), done.warnings if done else ())


def _is_new_input(item: Item) -> bool:
    return not (item.answered or item.role == "assistant" or item.type == "function_call")


def timeline(trace: Trace) -> list[Json]:
    """When each stage worked. Pauses too short to draw are closed, which bounds the size."""
    spans = [span for span in trace.spans if span.kind in ("prepare", "step")]
    pause = (max(span.end for span in spans) - spans[0].start) / _MAX_BARS if spans else 0
    stages: dict[str, list[list[float]]] = {}
    for span in spans:
        bars = stages.setdefault(span.stage, [])
        if bars and span.start - bars[-1][1] <= pause:
            bars[-1][1] = max(bars[-1][1], span.end)
        else:
            bars.append([span.start, span.end])
    return [{"stage": stage, "busy": [[round(at, 4) for at in bar] for bar in bars]} for stage, bars in stages.items()]
