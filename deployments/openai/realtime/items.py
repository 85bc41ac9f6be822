"""A conversation's items: as clients send and see them, and as messages for the pipeline."""

import asyncio
import time
import uuid
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

import omni
from deployments.http.bodies import Strict, validated, without_nulls
from deployments.openai.realtime.input_audio_buffer import RATE, InputAudioBuffer
from deployments.openai.realtime.settings import AudioFormat
from deployments.openai.responses.body import add_call, is_cut
from omni.config import Limits
from omni.errors import quote
from omni.media.decode import file_bytes
from omni.media.pictures import decode_image
from omni.media.playback import Player
from omni.types.request import MAX_PARTS

MAX_ITEMS = 1024
UNHEARD = "(inaudible)"  # stands in for a turn in which the listener found no word
_PART_TYPES = {"user": {"input_text", "input_audio", "input_image"}, "system": {"input_text"}}
_Name = Annotated[str, Field(pattern=r"^[!-~]{1,128}$")]


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


class _Part(Strict):
    type: Literal["input_text", "input_audio", "input_image", "output_text", "output_audio", "text", "audio"]
    text: str | None = None
    audio: str | None = None
    transcript: str | None = None
    image_url: str | None = None
    detail: Literal["auto", "low", "high"] | None = None


class _Sent(Strict):
    type: Literal["message", "function_call", "function_call_output"]
    id: _Name | None = None
    object: Literal["realtime.item"] | None = None
    status: str | None = None
    role: Literal["user", "assistant", "system"] | None = None
    content: list[_Part] | None = Field(None, min_length=1, max_length=MAX_PARTS)
    call_id: _Name | None = None
    name: str | None = Field(None, max_length=128)
    arguments: str | None = None
    output: str | None = None


@dataclass(eq=False)
class Playback:
    """How an assistant's speech lies against its text and the clock."""

    text: str = ""  # all of it, also after a truncation
    marks: list[tuple[float, int]] = field(default_factory=lambda: [(0, 0)])  # (milliseconds, characters by then)
    player: Player = field(default_factory=lambda: Player(buffer=0))

    @property
    def sent_ms(self) -> float:
        return self.marks[-1][0]

    @property
    def played_ms(self) -> float:
        return max(0, self.sent_ms - 1000 * self.player.in_hand(time.monotonic()))

    def add(self, delta: omni.AudioDelta, tempo: float) -> None:
        seconds = len(delta.samples) / delta.sample_rate / tempo
        self.marks.append((self.sent_ms + 1000 * seconds, delta.text_end))
        self.player.add(time.monotonic(), seconds)

    def heard(self, ms: float) -> str:
        """Without a word that was cut."""
        # A stage that does not say how far it has read is taken to read evenly.
        marks = self.marks if self.marks[-1][1] or not self.sent_ms else [(0, 0), (self.sent_ms, len(self.text))]
        end = int(np.interp(ms, [at for at, _ in marks], [end for _, end in marks]))
        whole = end
        while 0 < whole < len(self.text) and self.text[whole - 1 : whole + 1].isalnum():
            whole -= 1
        return self.text[: whole if end - whole < 24 else end].rstrip()  # a longer run is a script without spaces


@dataclass(eq=False)
class Item:
    body: dict[str, Any]  # as the client sees it
    media: dict[int, NDArray[np.int16] | bytes] = field(default_factory=dict)  # by the index of its part
    transcribing: list[asyncio.Task[None]] = field(default_factory=list)
    playback: Playback | None = None
    answered: bool = False  # the pipeline has taken it before

    @classmethod
    def of(cls, kind: str, id: str | None = None, status: str = "completed", **fields: Any) -> "Item":
        return cls({"id": id or new_id("item"), "object": "realtime.item", "type": kind, "status": status, **fields})

    @property
    def id(self) -> str:
        return str(self.body["id"])

    @property
    def role(self) -> str | None:
        return self.body.get("role")

    @property
    def size(self) -> int:
        media = sum(len(each) if isinstance(each, bytes) else each.nbytes for each in self.media.values())
        texts = [*self.body.values(), *(value for part in self.body.get("content", ()) for value in part.values())]
        return media + sum(len(text) for text in texts if isinstance(text, str))

    def mark_if_cut(self) -> None:
        """For an item of a reply that ended early. Clients run every call that is completed."""
        if self.body["type"] == "function_call" and is_cut(self.body["arguments"]):
            self.body["status"] = "incomplete"

    def parts(self) -> list[dict[str, Any]]:
        parts: list[dict[str, Any]] = []
        for at, part in enumerate(self.body["content"]):
            if isinstance(media := self.media.get(at), bytes):
                parts.append({"type": "image", "image": media, "detail": part.get("detail")})
            elif media is not None:
                parts.append({"type": "audio", "audio": omni.Audio(media, RATE)})  # type: ignore[arg-type]
            else:
                text = part.get("text") or part.get("transcript") or ""
                parts.append({"type": "text", "text": text or (UNHEARD if part["type"] == "input_audio" else "")})
        return parts


def read_item(data: Any, format: AudioFormat, pipeline: omni.Pipeline) -> Item:
    """Media is checked here, since one bad item would fail every later turn."""
    sent = validated(_Sent, without_nulls(data, "item"), "item.")
    needed = {"message": ("role", "content"), "function_call": ("name", "arguments")}.get(
        sent.type, ("call_id", "output")
    )
    for key in needed:
        if getattr(sent, key) is None:
            raise omni.InvalidRequest(f"an item of type {sent.type} needs {key}", f"item.{key}")
    item = Item.of(sent.type, sent.id, **sent.model_dump(include=set(needed) - {"content"}))
    if sent.type == "function_call":
        item.body["call_id"] = sent.call_id or new_id("call")
        if sent.status == "incomplete":
            item.mark_if_cut()
    elif sent.type == "message":
        item.body["content"] = [
            _read_part(item, at, part, format, pipeline) for at, part in enumerate(sent.content or ())
        ]
    omni.Request(messages=as_messages([item]))
    return item


def _read_part(item: Item, at: int, part: _Part, format: AudioFormat, pipeline: omni.Pipeline) -> dict[str, Any]:
    role = item.body["role"]
    if part.type not in _PART_TYPES.get(role, {"output_text", "output_audio", "text", "audio"}):
        raise omni.InvalidRequest(f"a part of type {part.type} does not belong in the {role}'s message", "item.content")
    if part.type == "input_image":
        require(pipeline, "images", "pictures")
        header, _, data = (part.image_url or "").partition(",")
        if not header.startswith("data:"):
            raise omni.InvalidRequest("image_url must be a base64 data: URL", "item.content")
        item.media[at] = picture = file_bytes({"base64": data}, "the picture")
        decode_image(picture, pipeline.config.limits, "the picture")
    elif part.type == "input_audio" and (part.audio or part.transcript is None):
        require(pipeline, "clips", "audio")
        hearing = InputAudioBuffer()
        hearing.append(file_bytes({"base64": part.audio or ""}, "the audio"), format, False)
        item.media[at] = checked_turn(hearing.take())
    elif part.text is None and part.transcript is None:
        raise omni.InvalidRequest(f"a part of type {part.type} needs its text or transcript", "item.content")
    shown = part.model_dump(include={"type", "text", "transcript", "detail"}, exclude_none=True)
    return shown | ({"transcript": part.transcript} if part.type == "input_audio" else {})  # clients need its null


def require(pipeline: omni.Pipeline, port: str, what: str) -> None:
    if port not in pipeline.graph.inputs:
        problem = f"{pipeline.config.served_name} does not take {what}{pipeline.graph.hint(port)}"
        raise omni.InvalidRequest(problem, code="unsupported_modality")


def checked_turn(samples: NDArray[np.int16]) -> NDArray[np.int16]:
    if len(samples) < RATE // 10:
        problem = f"the audio has {1000 * len(samples) // RATE} ms; send at least 100 ms"
        raise omni.InvalidRequest(problem, code="input_audio_buffer_commit_empty")
    return samples


def as_messages(items: list[Item]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    cut = {item.body["call_id"] for item in items if "call_id" in item.body and item.body["status"] != "completed"}
    for item in items:
        body = item.body
        if body.get("call_id") in cut:  # the call, and any output
            continue
        if body["type"] == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": body["call_id"], "content": body["output"]})
        elif body["type"] == "function_call":
            add_call(messages, body["call_id"], body["name"], body["arguments"])
        elif parts := [part for part in item.parts() if part.get("text") != ""]:  # a reply cut before its first word
            messages.append({"role": body["role"], "content": parts})
    return messages


class Conversation:
    def __init__(self, limits: Limits) -> None:
        self.id = new_id("conv")
        self.items: list[Item] = []
        # Half a request's limit, which leaves room for the turn that passes it.
        self.max_bytes = min(limits.max_input_mb * 2**20, limits.max_audio_seconds * RATE * 2) / 2

    def find(self, name: Any, code: str = "item_not_found") -> Item:
        for item in self.items:
            if item.id == name:
                return item
        raise omni.InvalidRequest(f"the conversation has no item {quote(name)}", "item_id", code)

    def before(self, item: Item) -> str | None:
        at = self.items.index(item) if item in self.items else 0
        return self.items[at - 1].id if at else None

    def insert(self, item: Item, after: Any = None) -> None:
        if any(other.id == item.id for other in self.items):
            problem = f"the conversation already has an item {quote(item.id)}"
            raise omni.InvalidRequest(problem, "item.id", "item_create_duplicate_item_id")
        at = len(self.items) if after is None else 0 if after == "root" else self.items.index(self.find(after)) + 1
        self.items.insert(at, item)

    def excess(self, items: list[Item]) -> list[Item]:
        """The oldest of these, as far as they take the conversation past what it may hold."""
        size = sum(item.size for item in items)
        count = len(self.items)
        gone = list[Item]()
        # System messages go last of all, and a call's result goes with the call.
        for item in sorted(items[:-1], key=lambda item: item.role == "system"):
            if size <= self.max_bytes and count <= MAX_ITEMS and not (gone and "output" in item.body):
                break
            size = size - item.size
            count = count - 1
            gone.append(item)
        return gone


def newest_input(items: list[Item]) -> list[Item]:
    """What has come since the assistant's last turn, and has never been taken by the pipeline."""

    def is_new(item: Item) -> bool:
        return not (item.answered or item.role == "assistant" or item.body["type"] == "function_call")

    return list(takewhile(is_new, reversed(items)))[::-1]


def under_way(items: list[Item]) -> list[asyncio.Task[None]]:
    """Their transcripts that are not made yet."""
    return [task for item in items for task in item.transcribing if not task.done()]


def spoken_turn(id: str, samples: NDArray[np.int16]) -> Item:
    item = Item.of("message", id, role="user", content=[{"type": "input_audio", "transcript": None}])
    item.media[0] = samples
    return item


def ends_in_question(items: list[Item]) -> bool:
    """Whether the assistant spoke last, and asked something."""
    last = items[-1] if items and items[-1].role == "assistant" else None
    return bool(last and "".join(part.get("text", "") for part in last.parts()).rstrip().endswith(("?", "？")))


def oldest_turns(items: list[Item], kept: float) -> list[Item]:
    """At least one, if there are several. A turn starts at a user's message, so a call stays with its result."""
    starts = [at for at, item in enumerate(items) if item.role == "user"]
    if len(starts) < 2:
        return []
    stop = starts[min(max(1, round(len(starts) * (1 - kept))), len(starts) - 1)]
    return [item for item in items[:stop] if item.role != "system"]
