"""/audio/speech, and the list of its models."""

import asyncio
from collections.abc import AsyncIterator
from typing import Literal, Self

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from pydantic import AliasChoices, Field

import omni
from deployments import voice
from deployments.http import errors
from deployments.http.bodies import Json, read_json, validated
from deployments.http.fetch import fetch_clip
from deployments.http.ids import with_request_id
from deployments.http.models import Models, speaks
from deployments.http.responses import EventResponse, finish_fields, sse, to_base64, token_usage, warnings_header
from deployments.openai.parameters import Voice, warn_ignored
from omni.media.incremental import Encoder
from omni.types.sampling import Seed, TokenCount

SpeechFormat = Literal["wav", "pcm", "mp3", "opus", "flac", "aac"]
EncodedSpeech = AsyncIterator[bytes | omni.Done]
PARTIAL_AUDIO: Json = {"partial_audio": True, "action": "discard"}  # in an error that comes after some audio
_CHUNK_FRAMES = 8  # after a first chunk whose size the client chose
_MEDIA_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg"}


class SpeechParams(voice.Cloning):
    """What the route and vLLM-Omni's socket share."""

    model: str | None = None
    voice: Voice | None = Field(None, validation_alias=AliasChoices("voice", "speaker"))
    response_format: SpeechFormat | None = None
    speed: float | None = Field(None, ge=0.25, le=4)
    seed: Seed | None = None
    max_new_tokens: TokenCount | None = None
    sample_rate: Literal[8_000, 16_000, 24_000] = 24_000
    instructions: str = Field("", max_length=16_384)
    language: str | None = None
    task_type: str | None = None
    non_streaming_mode: bool | None = None
    initial_codec_chunk_frames: int | None = Field(None, ge=0, le=512)

    @classmethod
    async def read(cls, data: Json, pipeline: omni.Pipeline) -> Self:
        await fetch_clip(data, pipeline.config)
        return validated(cls, data)

    def request(self, pipeline: omni.Pipeline, text: str, whole_text: bool = False) -> omni.Request:
        """A `whole_text` can still be refused for its script before any sound."""
        talker = self.model_dump(include={"language", "task_type", "non_streaming_mode"}, exclude_none=True)
        if self.max_new_tokens:
            talker["max_tokens"] = self.max_new_tokens
        optional = {"speed": self.speed, "instructions": self.instructions, "check_scripts": whole_text}
        talker |= {key: value for key, value in optional.items() if value and voice.takes(pipeline, "talker", key)}
        sampling = {"talker": talker} if talker else {}
        if self.initial_codec_chunk_frames:
            sampling["codec"] = {"chunk_frames": [self.initial_codec_chunk_frames, _CHUNK_FRAMES]}
        fields = self.model_dump(include={"voice", "seed", *voice.Cloning.model_fields})
        return voice.speech_request(pipeline, text, sampling=sampling, **fields)

    def warnings(self, pipeline: omni.Pipeline) -> list[str]:
        followed = voice.takes(pipeline, "talker", "instructions")
        return [] if followed else warn_ignored(pipeline, {"instructions": self.instructions})

    async def encode(
        self, pipeline: omni.Pipeline, events: AsyncIterator[omni.Event], format: str, stream: bool
    ) -> EncodedSpeech:
        """The speech's bytes, and then its end. Unless `stream`, they are one file with its length in the header."""
        encoder = Encoder(format if stream else "pcm", voice.tempo(pipeline, self.speed), self.sample_rate)
        data = bytearray()
        async for event in events:
            if isinstance(event, omni.AudioDelta):
                data += await asyncio.to_thread(encoder.push, event.samples, event.sample_rate)
            elif isinstance(event, omni.Done):
                data += await asyncio.to_thread(encoder.flush)
            if stream and data:
                yield bytes(data)
                data.clear()
            if isinstance(event, omni.Done):
                if not stream:
                    yield await asyncio.to_thread(voice.pcm_file, bytes(data), format, self.sample_rate)
                yield event


class _SpeechBody(SpeechParams):
    input: str = Field(max_length=voice.MAX_TEXT)
    stream: bool = False
    stream_format: Literal["sse", "audio"] | None = None


def routes(models: Models, default_format: SpeechFormat) -> APIRouter:
    router = APIRouter(prefix="/audio")

    @router.post("/speech")
    async def speech(http: Request) -> Response:
        data = await read_json(http, models.config.limits.max_input_mb)
        pipeline = models.choose(data.get("model"), speaks)
        body = await _SpeechBody.read(data, pipeline)
        request = with_request_id(body.request(pipeline, body.input, whole_text=True), http)
        format = body.response_format or default_format
        mode = body.stream_format or ("sse" if body.stream else None)
        stream = mode is not None or format not in ("wav", "flac")  # some readers need the length in their headers
        media_type = _MEDIA_TYPES.get(format, f"audio/{format}")
        warnings = body.warnings(pipeline)
        events = await pipeline.astream(request, live=stream).__aenter__()
        chunks = body.encode(pipeline, events, format, stream)
        if not stream:
            async with events:
                file, done = [chunk async for chunk in chunks]
            assert isinstance(done, omni.Done)
            headers = {"X-Finish-Reason": done.finish_reason} | warnings_header(warnings, done.warnings)
            return Response(file, headers=headers, media_type=media_type)
        if mode == "sse":
            response = EventResponse(events, _speech_events(chunks, format, warnings))
        else:
            response = EventResponse(events, _plain_bytes(chunks), media_type)
        response.headers.update(warnings_header(warnings))
        return response

    @router.get("/models")
    async def list_models() -> Response:
        """Open WebUI asks here."""
        return JSONResponse({"models": [{"id": name} for name in models.names]})

    return router


async def _plain_bytes(chunks: EncodedSpeech) -> AsyncIterator[bytes]:
    """An error breaks the connection, which is the only way for plain bytes to say that they are not all."""
    async for chunk in chunks:
        if isinstance(chunk, bytes):
            yield chunk
        elif chunk.finish_reason != "stop":
            raise omni.OmniError(f"the speech was cut short, with the finish reason {chunk.finish_reason}")


async def _speech_events(chunks: EncodedSpeech, format: str, warnings: list[str]) -> AsyncIterator[str]:
    started = False
    try:
        async for chunk in chunks:
            if isinstance(chunk, bytes):
                started = True
                event: Json = {"type": "speech.audio.delta", "audio": to_base64(chunk), "response_format": format}
            else:
                event = {"type": "speech.audio.done", "usage": token_usage(chunk.usage)}
                event |= finish_fields(chunk, warnings)
            yield sse(event, named=True)
    except omni.OmniError as error:
        partial = PARTIAL_AUDIO if started else {}
        yield sse({"type": "speech.audio.error", "error": errors.describe(error), **partial}, named=True)
