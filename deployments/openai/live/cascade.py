"""A cascade behind a Live session: a realtime session, with this as its transport.

No event of Live takes sound back. So speech is sent at the pace of playing, and an interruption drops the rest.
"""

import asyncio
import base64
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field
from typing import Any

import omni
from deployments.http.bodies import Json
from deployments.openai.live import Client, ContextKind
from deployments.openai.live.settings import LiveSettings
from deployments.openai.realtime.items import Playback
from deployments.openai.realtime.session import Session
from deployments.openai.realtime.settings import AudioFormat, SessionSettings
from omni.media.encode import pcm16
from omni.media.incremental import RATE, decode_raw
from omni.types.caller import current_caller

LEAD_SECONDS = 0.3  # of sound that the client has in hand
MAX_UNSENT_SECONDS = 900
_PIECE_SECONDS = 0.1
_BYTES_A_SECOND = 2 * RATE


@dataclass
class _Speech:
    """Of one reply."""

    item_id: str
    playback: Playback
    pcm: bytearray = field(default_factory=bytearray)  # not yet sent
    sent_ms: float = 0
    sent_characters: int = 0
    complete: bool = False


class CascadeBackend:
    def __init__(self, client: Client, pipeline: omni.Pipeline, settings: LiveSettings) -> None:
        self._client = client
        self._speeches: deque[_Speech] = deque()
        self._changed = asyncio.Event()
        self._transcribed_ms = 0
        detection = {"type": "semantic_vad", "eagerness": settings.speech_eagerness}
        audio = {
            "input": {"turn_detection": detection, "transcription": {}},
            "output": settings.audio.output.model_dump(),
        }
        given = settings.model_dump(include={"instructions", "seed", "sampling"}) | {"audio": audio}
        self.session = Session(pipeline, self, SessionSettings().updated(given, pipeline, "session"), trace=False)

    @property
    def in_turn(self) -> bool:
        return bool(self._speeches) or self.session.user_has_turn

    async def hear(self, audio: omni.Audio) -> None:
        await self.session.hear(pcm16(audio.samples), AudioFormat(rate=audio.sample_rate))

    async def finish(self) -> None:
        """A reply that is under way is cut off."""

    async def add_message(self, role: str, text: str, transient: bool = False) -> None:
        part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
        item = {"type": "message", "role": "system" if role == "developer" else role, "content": [part]}
        await self.session.create_item({"item": item}, transient)

    async def add_context(self, kind: ContextKind, text: str) -> None:
        await self.add_message("developer", text, transient=kind != "instructions")
        if kind == "commentary":
            await self.session.respond_when_free()

    async def speak(self) -> None:
        played_at = 0.0  # when the client will have played all that it was sent
        while True:
            await asyncio.sleep(played_at - LEAD_SECONDS - time.monotonic())
            speech = self._speeches[0] if self._speeches else None
            if speech is None or not (speech.pcm or speech.complete):
                self._changed.clear()
                await self._changed.wait()
                continue
            piece = bytes(speech.pcm[: int(_PIECE_SECONDS * _BYTES_A_SECOND)])
            del speech.pcm[: len(piece)]
            seconds = len(piece) / _BYTES_A_SECOND
            played_at = max(played_at, time.monotonic()) + seconds
            speech.sent_ms += 1000 * seconds
            text = speech.playback.text_until(speech.sent_ms + 1)[speech.sent_characters :]
            speech.sent_characters += len(text)
            now = self._client.heard_ms
            await self._client.transcript("output", text, now, now + round(1000 * seconds))
            if not piece:
                await self._drop_speech(speech.item_id)
            elif self._is_playing(speech.item_id):  # it may have been interrupted meanwhile
                await self._client.play(omni.Audio(decode_raw(piece, "pcm"), RATE))

    def _is_playing(self, item_id: str) -> bool:
        return bool(self._speeches) and self._speeches[0].item_id == item_id

    async def _drop_speech(self, item_id: str) -> None:
        was_playing = self._is_playing(item_id)
        self._speeches = deque(speech for speech in self._speeches if speech.item_id != item_id)
        if was_playing:
            await self._client.end_speech()

    # As the session's transport

    def spawn(self, work: Coroutine[Any, Any, Any], /) -> asyncio.Task[Any]:
        return self._client.spawn(work)

    def extra_request(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # nothing here asks for one

    async def send(self, kind: str, /, **fields: Any) -> None:
        match kind:
            case "input_audio_buffer.speech_started":
                self._transcribed_ms = fields["audio_start_ms"]
            case "conversation.item.input_audio_transcription.delta":
                await self._client.transcript("input", fields["delta"], self._transcribed_ms, self._client.heard_ms)
                self._transcribed_ms = self._client.heard_ms
            case "response.output_audio.delta":
                self._add_sound(fields["item_id"], base64.b64decode(fields["delta"]))
            case "conversation.item.truncated":
                await self._drop_speech(fields["item_id"])
            case "response.done":
                for speech in self._speeches:
                    speech.complete = True
                fields = fields["response"].get("status_details") or {}
        self._changed.set()
        if error := fields.get("error"):
            await self._client.report(_as_exception(error))

    def _add_sound(self, item_id: str, pcm: bytes) -> None:
        if sum(len(speech.pcm) for speech in self._speeches) > MAX_UNSENT_SECONDS * _BYTES_A_SECOND:
            raise omni.Overloaded(f"over {MAX_UNSENT_SECONDS} s of speech wait to be played; ask for less")
        if not self._speeches or self._speeches[-1].item_id != item_id:
            self._speeches.append(_Speech(item_id, self.session.playback_of(item_id)))
        self._speeches[-1].pcm += pcm


def _as_exception(error: Json) -> omni.OmniError:
    if error.get("type") == "invalid_request_error":
        return omni.InvalidRequest(error["message"], code=error.get("code"))
    kind = omni.Overloaded if error.get("type") == "rate_limit_error" else omni.OmniError
    return kind(error["message"])


@contextlib.asynccontextmanager
async def cascade_backend(
    client: Client, pipeline: omni.Pipeline, settings: LiveSettings
) -> AsyncIterator[CascadeBackend]:
    current_caller.set(current_caller.get()._replace(metered=False))  # its responses record their own usage
    backend = CascadeBackend(client, pipeline, settings)
    try:
        for message in settings.input:
            await backend.add_message(message.role, "\n".join(part.text for part in message.content))
        yield backend
    finally:
        backend.session.close()
