"""A conversation's items: as clients send and see them, and as messages for the pipeline."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field

import omni
from deployments import voice
from deployments.http.bodies import Json, Strict, validated, without_nulls
from deployments.http.responses import to_base64
from deployments.openai.items import InputItem, append_messages, is_cut_off, new_id
from deployments.openai.realtime.input_audio_buffer import RATE, InputAudioBuffer
from deployments.openai.realtime.settings import AudioFormat
from omni.media.decode import file_bytes
from omni.media.incremental import Encoder, decode_raw
from omni.media.pictures import decode_image
from omni.media.playback import Player
from omni.types.request import ID_PATTERN, MAX_PARTS

INAUDIBLE = "(inaudible)"  # stands in for a turn in which the listener found no word
_PART_TYPES = {
    "user": {"input_text", "input_audio", "input_image"},
    "system": {"input_text"},
    "assistant": {"output_text", "output_audio", "text", "audio"},
}


class _RealtimePart(Strict):
    type: Literal["input_text", "input_audio", "input_image", "output_text", "output_audio", "text", "audio"]
    text: str | None = None
    audio: str | None = None
    transcript: str | None = None
    image_url: str | None = None
    detail: Literal["auto", "low", "high"] | None = None


class _RealtimeItem(InputItem):
    id: str | None = Field(None, pattern=ID_PATTERN)
    object: Literal["realtime.item"] | None = None
    role: Literal["user", "assistant", "system"] | None = None
    content: list[_RealtimePart] | None = Field(None, min_length=1, max_length=MAX_PARTS)
    call_id: str | None = Field(None, pattern=ID_PATTERN)
    name: str | None = Field(None, max_length=128)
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

    def text_until(self, ms: float) -> str:
        """What has been spoken by then, without a word that was cut."""
        # A stage that does not say how far it has read is taken to read evenly.
        marks = self.marks if self.marks[-1][1] or not self.sent_ms else [(0, 0), (self.sent_ms, len(self.text))]
        end = int(np.interp(ms, [at for at, _ in marks], [end for _, end in marks]))
        word_start = end
        while 0 < word_start < len(self.text) and self.text[word_start - 1 : word_start + 1].isalnum():
            word_start -= 1
        if end - word_start < 24:  # a longer run is a script without spaces
            end = word_start
        return self.text[:end].rstrip()


@dataclass(eq=False)
class Item:
    body: Json  # as the client sees it
    # These two are by the index of their content part.
    clips: dict[int, omni.Audio] = field(default_factory=dict)
    images: dict[int, bytes] = field(default_factory=dict)
    transcribing: list[asyncio.Task[None]] = field(default_factory=list)
    settled: Sequence[omni.TranscriptDelta] = ()  # the words of a spoken turn that the client has already
    playback: Playback | None = None
    answered: bool = False  # the pipeline has accepted it before
    transient: bool = False  # a system message that grows old, as a user's turn does

    @classmethod
    def of(cls, type: str, id: str | None = None, status: str = "completed", **fields: Any) -> Self:
        return cls({"id": id or new_id("item"), "object": "realtime.item", "type": type, "status": status, **fields})

    @classmethod
    def spoken(cls, id: str, audio: omni.Audio, transcript: str | None = None) -> Self:
        """A user's turn. A listener's transcript stands in for the audio."""
        item = cls.of("message", id, role="user", content=[{"type": "input_audio", "transcript": transcript}])
        if transcript is None:
            item.clips[0] = audio
        return item

    @property
    def id(self) -> str:
        return str(self.body["id"])

    @property
    def is_instruction(self) -> bool:
        """These stay when the oldest turns are dropped."""
        return self.role == "system" and not self.transient

    @property
    def type(self) -> str:
        return str(self.body["type"])

    @property
    def role(self) -> str | None:
        return self.body.get("role")

    @property
    def size(self) -> int:
        media = sum(clip.samples.nbytes for clip in self.clips.values()) + sum(map(len, self.images.values()))
        values = [*self.body.values(), *(value for part in self.body.get("content", ()) for value in part.values())]
        return media + sum(len(value) for value in values if isinstance(value, str))

    def parts(self) -> list[Json]:
        """Its content as a chat message's. A reply that was cut before its first word has none."""
        parts: list[Json] = []
        for index, part in enumerate(self.body.get("content", ())):
            if index in self.images:
                parts.append({"type": "image", "image": self.images[index], "detail": part.get("detail")})
            elif index in self.clips:
                parts.append({"type": "audio", "audio": self.clips[index]})
            elif text := part.get("text") or part.get("transcript"):
                parts.append({"type": "text", "text": text})
            elif part["type"] == "input_audio":
                parts.append({"type": "text", "text": INAUDIBLE})
        return parts

    def body_with_audio(self, format: AudioFormat) -> Json:
        if not self.clips:
            return self.body
        content = list(self.body["content"])
        for index, clip in self.clips.items():
            encoder = Encoder(format.name)
            data = encoder.push(decode_raw(clip.samples.tobytes(), "pcm"), RATE) + encoder.flush()
            content[index] = content[index] | {"audio": to_base64(data)}
        return self.body | {"content": content}


def read_item(data: Any, format: AudioFormat, pipeline: omni.Pipeline) -> Item:
    """Media is checked here, since one bad item would fail every later turn."""
    sent = validated(_RealtimeItem, without_nulls(data, "item"), "item.")
    if sent.type == "function_call" and sent.call_id is None:
        sent.call_id = new_id("call")
    item = Item.of(sent.type, sent.id, **sent.required_fields("item"))
    if sent.status == "incomplete" and is_cut_off(item.body):
        item.body["status"] = "incomplete"
    if sent.type == "message":
        parts = enumerate(item.body["content"])
        item.body["content"] = [_read_part(item, index, part, format, pipeline) for index, part in parts]
    omni.Request(messages=as_messages([item]))
    return item


def _read_part(item: Item, index: int, part: _RealtimePart, format: AudioFormat, pipeline: omni.Pipeline) -> Json:
    """Moves its media into the item, and gives the rest."""
    role = item.body["role"]
    if part.type not in _PART_TYPES[role]:
        raise omni.InvalidRequest(f"a part of type {part.type} does not belong in the {role}'s message", "item.content")
    if part.type == "input_image":
        voice.require_input(pipeline, "images", "pictures")
        header, _, data = (part.image_url or "").partition(",")
        if not header.startswith("data:"):
            raise omni.InvalidRequest("image_url must be a base64 data: URL", "item.content")
        item.images[index] = file_bytes({"base64": data}, "the picture")
        decode_image(item.images[index], pipeline.config.limits, "the picture")
    elif part.type == "input_audio" and (part.audio or part.transcript is None):
        voice.require_input(pipeline, "clips", "audio")
        buffer = InputAudioBuffer()
        buffer.append(file_bytes({"base64": part.audio or ""}, "the audio"), format, detect=False)
        item.clips[index] = buffer.commit()
    elif part.text is None and part.transcript is None:
        raise omni.InvalidRequest(f"a part of type {part.type} needs its text or transcript", "item.content")
    body = part.model_dump(include={"type", "text", "transcript", "detail"}, exclude_none=True)
    if part.type == "input_audio":
        body["transcript"] = part.transcript  # clients need its null
    return body


def as_messages(items: list[Item]) -> list[Json]:
    messages: list[Json] = []
    bodies = [item.body | {"content": item.parts()} for item in items if item.body["status"] != "in_progress"]
    append_messages(messages, [body for body in bodies if body["content"] or body["type"] != "message"])
    return messages
