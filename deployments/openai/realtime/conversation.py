"""A session's items in order. The client is told of every change to them."""

import asyncio
from typing import Any

import omni
from deployments import voice
from deployments.http.bodies import Json
from deployments.openai.items import new_id
from deployments.openai.realtime import Transport
from deployments.openai.realtime.input_audio_buffer import RATE
from deployments.openai.realtime.items import Item, as_messages
from deployments.openai.realtime.settings import InputTranscription, SessionSettings
from deployments.openai.realtime.transcription import EarlyTranscript, Transcriber
from omni.errors import quote
from omni.runtime.front.meter import Meter

MAX_ITEMS = 1024
MAX_TRANSCRIPTS = 3  # under way, beside that of the turn being spoken
_OPENING = "Begin."  # the user's turn, for a conversation that the assistant is to open


class Conversation:
    def __init__(self, pipeline: omni.Pipeline, transport: Transport, trace: bool) -> None:
        self.id = new_id("conv")
        self.pipeline = pipeline
        self.transport = transport
        self.items: list[Item] = []
        self.transcriber = Transcriber(pipeline, transport)
        # Half a request's limit, which leaves room for the turn that passes it.
        limits = pipeline.config.limits
        self.max_bytes = min(limits.max_input_mb * 2**20, limits.max_audio_seconds * RATE * 2) / 2
        self._trace = trace
        self._heard_seconds = 0.0  # that are in no record of usage yet

    def find(self, item_id: Any, code: str = "item_not_found") -> Item:
        for item in self.items:
            if item.id == item_id:
                return item
        raise omni.InvalidRequest(f"the conversation has no item {quote(item_id)}", "item_id", code)

    def request(self, settings: SessionSettings, items: list[Item]) -> Json:
        """The fields of the request that replies to these items."""
        fields = settings.request_fields(self.pipeline)
        if oldest_turns(items, settings.retention):  # better to drop those than to cut the reply short
            for role in ("thinker", "talker"):
                if voice.takes(self.pipeline, role, "keep_room"):
                    fields["sampling"].setdefault(role, {})["keep_room"] = True
        messages = [{"role": "system", "content": settings.instructions}] if settings.instructions else []
        messages += as_messages(items)
        if not any(message["role"] == "user" for message in messages):
            messages.append({"role": "user", "content": _OPENING})
        trace = self._trace and not settings.has_controller(self.pipeline)  # a controller takes no trace
        return fields | {"messages": messages, "trace": trace}

    async def commit(self, item: Item, params: InputTranscription | None, early: EarlyTranscript | None = None) -> None:
        """Add a turn from the input audio buffer."""
        await self._wait_for_transcripts()
        last_id = self.items[-1].id if self.items else None
        await self.transport.send("input_audio_buffer.committed", item_id=item.id, previous_item_id=last_id)
        await self.add(item)
        self.transcriber.start(item, params, early)
        await self.announce("done", item)

    async def create(self, item: Item, params: InputTranscription | None, after: Any) -> None:
        """Add an item from the client."""
        await self._wait_for_transcripts()
        await self.add(item, after)
        self.transcriber.start(item, params)
        await self.announce("done", item)

    async def _wait_for_transcripts(self) -> None:
        """Audio that comes faster than it is transcribed waits here. No turn is pushed out before its transcript."""
        while pending := pending_transcripts(self.items):
            if len(pending) < MAX_TRANSCRIPTS and not pending_transcripts(self.excess(self.items)):
                return
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)

    async def add(self, item: Item, after: Any = None) -> None:
        if any(other.id == item.id for other in self.items):
            problem = f"the conversation already has an item {quote(item.id)}"
            raise omni.InvalidRequest(problem, "item.id", "item_create_duplicate_item_id")
        if after is None:
            self.items.append(item)
        else:
            self.items.insert(0 if after == "root" else self.items.index(self.find(after)) + 1, item)
        self._heard_seconds += sum(clip.duration for clip in item.clips.values())
        await self.announce("added", item)
        # The newest item may yet be refused, so until then its size pushes nothing out.
        await self.delete(self.excess(self.items[:-1]))

    def new_meter(self) -> Meter:
        """It takes over the sound that has come since the last one."""
        meter = Meter()
        meter.heard_seconds = self._heard_seconds
        self._heard_seconds = 0
        return meter

    def record_unanswered(self) -> None:
        if self._heard_seconds:
            self.pipeline.record_usage(self.id, self.new_meter(), "ok")

    async def announce(self, change: str, item: Item) -> None:
        index = self.items.index(item) if item in self.items else 0
        previous_id = self.items[index - 1].id if index else None
        await self.transport.send(f"conversation.item.{change}", previous_item_id=previous_id, item=item.body)

    async def delete(self, items: list[Item]) -> None:
        for item in items:
            if item in self.items:
                self.items.remove(item)
                for task in item.transcribing:
                    task.cancel()
                await self.transport.send("conversation.item.deleted", item_id=item.id)

    async def truncate(self, item: Item, ms: int) -> None:
        assert item.playback
        item.playback.player.dry_at = 0
        item.body["content"] = [{"type": "output_audio", "transcript": item.playback.text_until(ms)}]
        await self.transport.send("conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=ms)

    def unplayed(self, unfinished: Item | None) -> list[tuple[Item, int]]:
        """The spoken replies that the client has not played to their end, and how many milliseconds it has."""
        return [
            (item, int(item.playback.played_ms))
            for item in self.items
            if item.playback and (item is unfinished or item.playback.played_ms < item.playback.sent_ms)
        ]

    @property
    def playing_until(self) -> float:
        return max((item.playback.player.dry_at or 0 for item in self.items if item.playback), default=0)

    @property
    def ends_in_question(self) -> bool:
        """Whether the assistant spoke last, and asked something."""
        if not self.items or self.items[-1].role != "assistant":
            return False
        return "".join(part["text"] for part in self.items[-1].parts()).rstrip().endswith(("?", "？"))

    def excess(self, items: list[Item]) -> list[Item]:
        """The oldest of these, as far as they take the conversation past what it may hold."""
        size = sum(item.size for item in items)
        excess: list[Item] = []
        for item in sorted(items[:-1], key=lambda item: item.is_instruction):  # instructions go last of all
            fits = size <= self.max_bytes and len(self.items) - len(excess) <= MAX_ITEMS
            if fits and not (excess and item.type == "function_call_output"):  # which goes with its call
                break
            size -= item.size
            excess.append(item)
        return excess


def pending_transcripts(items: list[Item]) -> list[asyncio.Task[None]]:
    return [task for item in items for task in item.transcribing if not task.done()]


def oldest_turns(items: list[Item], retention: float | None) -> list[Item]:
    """At least one, if there are several. A turn starts at a user's message, so a call stays with its result."""
    question = next((item for item in reversed(items) if item.role == "user"), None)
    if question and not question.answered and any(item.transient for item in items[items.index(question) :]):
        items = [item for item in items if item is not question]  # newer notes must not push it out
    starts = [index for index, item in enumerate(items) if item.role == "user" or item.transient]
    if retention is None or len(starts) < 2:
        return []
    count = min(max(1, round(len(starts) * (1 - retention))), len(starts) - 1)
    return [item for item in items[: starts[count]] if not item.is_instruction]
