"""One response: a request's events as the protocol's."""

import asyncio
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any, Protocol

import omni
from deployments import voice
from deployments.http import errors
from deployments.http.responses import to_base64
from deployments.http.sockets import stop
from deployments.openai.parameters import warnings_field
from deployments.openai.realtime.early_start import Draft, request_for
from deployments.openai.realtime.items import (
    Conversation,
    Item,
    Playback,
    new_id,
    newest_input,
    oldest_turns,
    under_way,
)
from deployments.openai.realtime.settings import SessionSettings
from deployments.openai.responses.output import CUT_SHORT
from omni.media.incremental import Encoder
from omni.media.playback import Player
from omni.types.trace import Trace

_TOO_LONG = "context_length_exceeded"
_MAX_BARS = 100  # of one stage in a timeline


class Owner(Protocol):
    """What a response uses of its session."""

    pipeline: omni.Pipeline
    conversation: Conversation
    wants_timelines: bool

    @property
    def playing_until(self) -> float: ...
    def spawn(self, work: Coroutine[Any, Any, None], /) -> asyncio.Task[None]: ...
    def shown(self, settings: SessionSettings) -> dict[str, Any]: ...
    def spoke(self) -> None: ...
    def responded(self, response: "Response") -> None: ...
    async def send(self, kind: str, /, **fields: Any) -> None: ...
    async def add(self, item: Item) -> None: ...
    async def announce(self, what: str, item: Item) -> None: ...
    async def delete(self, items: list[Item]) -> None: ...
    async def respond_if_owed(self) -> None: ...


class Response:
    def __init__(
        self,
        session: Owner,
        settings: SessionSettings,
        items: list[Item] | None = None,
        kept: bool = True,
        metadata: Any = None,
        draft: Draft | None = None,
    ) -> None:
        """`items` stand in for the conversation. Unless `kept`, the output does not enter it."""
        self.id = new_id("resp")
        self.message: Item | None = None
        self._session = session
        self._settings = settings
        self._items = items
        self.kept = kept
        self._metadata = metadata
        self._output: list[Item] = []
        self._playback = Playback(player=Player(0, session.playing_until if kept else 0))
        self._tempo = voice.pace(session.pipeline, settings.audio.output.speed)[1]
        self._encoder = Encoder(settings.audio.output.format.name, self._tempo)
        self._usage = omni.Usage()
        self._draft = draft
        self._warnings: tuple[str, ...] = ()
        self._trace: Trace | None = None
        self._task: asyncio.Task[None] | None = None
        self._ending = False

    async def start(self) -> None:
        await self._session.send("response.created", response=self._body("in_progress"))
        self._task = self._session.spawn(self._run())
        if draft := self._draft:  # the task may be cancelled before it can claim it
            self._task.add_done_callback(lambda _: draft.drop())

    async def cancel(self, reason: str) -> None:
        """Of speech, the text keeps what had been sent."""
        if self._ending:
            await asyncio.wait([self._task] if self._task else [])
        else:
            await stop(self._task)
            await self._end("cancelled", {"reason": reason})

    async def _run(self) -> None:
        try:
            async with await self._submit() as events:
                async for event in events:
                    self._usage = replace(events.usage, completion_tokens=self._usage.completion_tokens)
                    await self._take(event)
        except omni.OmniError as error:
            described = errors.describe(error)[1]["error"]
            await self._end("failed", {"error": {key: described[key] for key in ("type", "code", "message")}})

    async def _submit(self) -> omni.Stream:
        """Drops the oldest turns until the rest, and a reply of fair length, fit thinker and talker."""
        session = self._session
        settings = self._settings
        pipeline = self._session.pipeline
        items = list(session.conversation.items if self._items is None else self._items)
        if voice.has_listener(pipeline) and (pending := under_way(items)):
            await asyncio.wait(pending)
        own = self._items is None and self.kept  # whether it may change the conversation
        dropped = session.conversation.excess(items) if self._items is None else []  # deleted only once that has helped
        while True:
            items = [item for item in items if item not in dropped]
            old = [] if settings.retention is None else oldest_turns(items, settings.retention)
            try:
                events = await self._stream(items, keep_room=bool(old)).__aenter__()
            except omni.InvalidRequest as error:
                refused = await self._at_fault(error, items, old) if own else []
                await session.delete(refused)  # or later turns would fail too, or push out all that came before
                if error.code != _TOO_LONG or refused or not old:
                    raise
                dropped += old
                continue
            for item in items if self.kept else ():
                item.answered = True
            await session.delete(dropped if own else [])
            return events

    def _stream(self, items: list[Item], keep_room: bool = False) -> omni.Stream:
        pipeline = self._session.pipeline
        request = request_for(pipeline, self._settings, items, keep_room, self._session.wants_timelines)
        return (self._draft and self._draft.claim(request)) or pipeline.astream(**request)

    async def _at_fault(self, error: omni.InvalidRequest, items: list[Item], old: list[Item]) -> list[Item]:
        """The items that a refusal is owed to. `old` would be dropped next."""
        if error.code == "invalid_media":
            return [item for item in items if item.media and not item.answered]
        if error.code == "unsupported_parameter":
            return [item for item in items if item.body["type"] != "message"]
        suspects = [item for item in newest_input(items) if item in (old or items)]
        if error.code != _TOO_LONG or not suspects:  # a request may also be refused for its bytes
            return [item for item in suspects if item.size > self._session.conversation.max_bytes]
        if not await self._fits([item for item in items if item.role == "system" and item not in suspects]):
            return []  # the instructions or the token limit leave room for no message at all
        largest = max(suspects, key=lambda item: item.size)
        if not await self._fits([largest]):
            return [largest]
        return [] if old or self._settings.retention is None else suspects

    async def _fits(self, items: list[Item]) -> bool:
        """Only the stages can count tokens, so they are asked, and stopped as soon as they accept."""
        try:
            async with self._stream(items):
                return True
        except omni.InvalidRequest as error:
            return error.code != _TOO_LONG

    async def _take(self, event: omni.Event) -> None:
        if isinstance(event, omni.TextDelta):
            self._usage = replace(self._usage, completion_tokens=self._usage.completion_tokens + len(event.tokens))
            if event.text:
                self._playback.text += event.text
                kind = "output_audio_transcript" if self._settings.speaks else "output_text"
                await self._in_part(f"{kind}.delta", delta=event.text)
        elif isinstance(event, omni.AudioDelta):
            self._playback.add(event, self._tempo)
            await self._sound(self._encoder.push(event.samples, event.sample_rate))
            self._session.spoke()
        elif isinstance(event, omni.ToolCall):
            item = Item.of("function_call", status="in_progress", call_id=event.id, name=event.name, arguments="")
            await self._add(item)
            place = self._place(item) | {"call_id": event.id}
            item.body |= {"arguments": event.arguments, "status": "completed"}
            await self._session.send("response.function_call_arguments.delta", **place, delta=event.arguments)
            await self._session.send(
                "response.function_call_arguments.done", **place, name=event.name, arguments=event.arguments
            )
        elif isinstance(event, omni.Done):
            self._usage = event.usage
            self._trace = event.trace
            self._warnings = event.warnings
            await self._sound(self._encoder.flush())
            reason = CUT_SHORT.get(event.finish_reason)
            await self._end("incomplete" if reason else "completed", {"reason": reason} if reason else {})

    async def _sound(self, data: bytes) -> None:
        if data:
            await self._in_part("output_audio.delta", delta=to_base64(data))

    async def _in_part(self, kind: str, **fields: Any) -> None:
        if self.message is None:
            self.message = Item.of("message", status="in_progress", role="assistant", content=[])
            self.message.playback = self._playback if self._settings.speaks else None
            await self._add(self.message)
            await self._in_part("content_part.added", part=self._part(""))
        await self._session.send(f"response.{kind}", **self._place(self.message), content_index=0, **fields)

    async def _add(self, item: Item) -> None:
        self._output.append(item)
        place = {"response_id": self.id, "output_index": len(self._output) - 1}
        await self._session.send("response.output_item.added", **place, item=item.body)
        if self.kept:
            await self._session.add(item)

    async def _end(self, status: str, details: dict[str, Any]) -> None:
        self._ending = True
        session = self._session
        playback = self._playback
        if self.message:
            broken = status in ("cancelled", "failed") and self._settings.speaks
            text = playback.heard(playback.sent_ms) if broken else playback.text
            if self._settings.speaks:
                if not broken:
                    playback.marks[-1] = (playback.sent_ms, len(text))  # what follows the last word is never voiced
                await self._in_part("output_audio.done")
                await self._in_part("output_audio_transcript.done", transcript=text)
            else:
                await self._in_part("output_text.done", text=text)
            await self._in_part("content_part.done", part=(part := self._part(text)))
            content = [part | {"type": f"output_{part['type']}"}]
            self.message.body |= {"content": content, "status": "completed" if status == "completed" else "incomplete"}
        for index, item in enumerate(self._output):
            if status != "completed":
                item.mark_if_cut()
            await session.send("response.output_item.done", response_id=self.id, output_index=index, item=item.body)
            if self.kept:
                await session.announce("done", item)
        session.responded(self)
        await session.send("response.done", response=self._body(status, details))
        await session.respond_if_owed()

    def _part(self, text: str) -> dict[str, Any]:
        return {"type": "audio", "transcript": text} if self._settings.speaks else {"type": "text", "text": text}

    def _place(self, item: Item) -> dict[str, Any]:
        return {"response_id": self.id, "item_id": item.id, "output_index": self._output.index(item)}

    def _body(self, status: str, details: dict[str, Any] | None = None) -> dict[str, Any]:
        used = self._usage
        shown = self._session.shown(self._settings)
        usage = {
            "input_tokens": used.prompt_tokens,
            "output_tokens": used.completion_tokens,
            "total_tokens": used.total_tokens,
            "input_token_details": {"cached_tokens": used.cached_tokens},
            "output_token_details": {"text_tokens": used.completion_tokens},
        }
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": {"type": status, **details} if details else None,
            "output": [item.body for item in self._output],
            "conversation_id": self._session.conversation.id if self.kept else None,
            "output_modalities": shown["output_modalities"],
            "max_output_tokens": shown["max_output_tokens"],
            "audio": {"output": {key: shown["audio"]["output"][key] for key in ("format", "voice")}},
            "usage": None if status == "in_progress" else usage,
            "metadata": self._metadata,
            **({"timeline": timeline(self._trace)} if self._trace else {}),
            **warnings_field(self._settings.warnings(self._session.pipeline), self._warnings),
        }


def timeline(trace: Trace) -> list[dict[str, Any]]:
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
