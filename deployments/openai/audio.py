"""/audio/speech, and the list of its models."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, Literal, Self

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from pydantic import AliasChoices, Field

import omni
from deployments import voice
from deployments.http import errors
from deployments.http.bodies import parse_json, read_body, validated, without_nulls
from deployments.http.fetch import fetch_clip
from deployments.http.ids import with_request_id
from deployments.http.responses import EventResponse, ending_fields, sse, to_base64
from deployments.openai.parameters import warn_ignored, warnings_header
from deployments.openai.schema import VoiceId
from omni.media.incremental import Encoder
from omni.types.sampling import Seed, TokenCount

Format = Literal["wav", "pcm", "mp3", "opus", "flac", "aac"]
_CHUNK_FRAMES = 8  # after a first chunk whose size the client chose
_MEDIA_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg"}


class SpeechSettings(voice.Cloning):
    """What the route and vLLM-Omni's socket share."""

    model: str | None = None
    voice: str | VoiceId | None = Field(None, validation_alias=AliasChoices("voice", "speaker"))
    response_format: Format | None = None
    speed: float | None = Field(None, ge=0.25, le=4)
    seed: Seed | None = None
    max_new_tokens: TokenCount | None = None
    sample_rate: Literal[8_000, 24_000] = 24_000
    instructions: str = Field("", max_length=16_384)
    language: str | None = None
    task_type: str | None = None
    non_streaming_mode: bool | None = None
    initial_codec_chunk_frames: int | None = Field(None, ge=0, le=512)

    @classmethod
    async def read(cls, data: Any, pipeline: omni.Pipeline) -> Self:
        await fetch_clip(fields := without_nulls(data), pipeline.config)
        return validated(cls, fields)

    def request(self, pipeline: omni.Pipeline, text: str, whole: bool = False) -> tuple[omni.Request, float]:
        """Also gives the tempo for the encoder. A text that is `whole` can still be refused before any sound."""
        voice.check_model(pipeline, self.model)
        sampling, tempo = voice.pace(pipeline, self.speed)
        talker = self.model_dump(include={"language", "task_type", "non_streaming_mode"}, exclude_none=True)
        if self.max_new_tokens:
            talker["max_tokens"] = self.max_new_tokens
        if self.instructions and not self.warnings(pipeline):
            talker["instructions"] = self.instructions
        if whole and voice.takes(pipeline, "talker", "check_scripts"):
            talker["check_scripts"] = True
        if talker:
            sampling["talker"] = sampling.get("talker", {}) | talker
        if self.initial_codec_chunk_frames:
            sampling["codec"] = {"chunk_frames": [self.initial_codec_chunk_frames, _CHUNK_FRAMES]}
        fields = self.model_dump(include={"seed", *voice.Cloning.model_fields})
        name = self.voice.id if isinstance(self.voice, VoiceId) else self.voice
        return voice.speech_request(pipeline, text, voice=name, sampling=sampling, **fields), tempo

    def warnings(self, pipeline: omni.Pipeline) -> list[str]:
        told = voice.takes(pipeline, "talker", "instructions")
        return [] if told else warn_ignored(pipeline, {"instructions": self.instructions})


class _Speech(SpeechSettings):
    input: str = Field(max_length=voice.MAX_TEXT)
    stream: bool = False
    stream_format: Literal["sse", "audio"] | None = None


def routes(pipeline: omni.Pipeline, default_format: Format) -> APIRouter:
    router = APIRouter(prefix="/audio")
    max_mb = pipeline.config.limits.max_input_mb

    @router.post("/speech")
    async def speech(http: Request) -> Response:
        body = await _Speech.read(await asyncio.to_thread(parse_json, await read_body(http, max_mb)), pipeline)
        request, tempo = body.request(pipeline, body.input, whole=True)
        format = body.response_format or default_format
        mode = body.stream_format or ("sse" if body.stream else None)
        media_type = _MEDIA_TYPES.get(format, f"audio/{format}")
        request = with_request_id(request, http)
        warnings = body.warnings(pipeline)
        if mode is None and format in ("wav", "flac"):  # their headers hold the length, which some readers need
            reply = await pipeline.agenerate(request)
            data, _ = await asyncio.to_thread(voice.whole_file, reply.audio, format, tempo, body.sample_rate)
            headers = {"X-Finish-Reason": reply.finish_reason} | warnings_header(warnings, reply.warnings)
            return Response(data, headers=headers, media_type=media_type)
        events = await pipeline.astream(request).__aenter__()
        pieces = voice.encoded(events, Encoder(format, tempo, body.sample_rate))
        if mode == "sse":
            response = EventResponse(events, _speech_events(pieces, format, warnings))
        else:
            response = EventResponse(events, _plain_bytes(pieces), media_type)
        response.headers.update(warnings_header(warnings))
        return response

    @router.get("/models")
    async def models() -> Response:
        """Open WebUI asks here."""
        return JSONResponse({"models": [{"id": pipeline.config.served_name}]})

    return router


async def _plain_bytes(pieces: AsyncIterator[bytes | omni.Done]) -> AsyncIterator[bytes]:
    """An error breaks the connection, which is the only way for plain bytes to say that they are not all."""
    async for piece in pieces:
        if isinstance(piece, bytes):
            yield piece
        elif piece.finish_reason != "stop":
            raise omni.OmniError(f"the speech was cut short, with the finish reason {piece.finish_reason}")


async def _speech_events(
    pieces: AsyncIterator[bytes | omni.Done], format: str, warnings: list[str]
) -> AsyncIterator[str]:
    partial: dict[str, Any] = {}
    try:
        async for piece in pieces:
            if isinstance(piece, bytes):
                partial = {"partial_audio": True, "action": "discard"}
                yield sse({"type": "speech.audio.delta", "audio": to_base64(piece), "response_format": format}, True)
            else:
                used = piece.usage
                usage = {"input_tokens": used.prompt_tokens, "output_tokens": used.completion_tokens}
                done = {"type": "speech.audio.done", "usage": usage | {"total_tokens": used.total_tokens}}
                yield sse(done | ending_fields(piece, warnings), True)
    except omni.OmniError as error:
        yield sse({"type": "speech.audio.error"} | errors.describe(error)[1] | partial, True)
