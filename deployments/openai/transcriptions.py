"""/audio/transcriptions and /audio/translations."""

import asyncio
from collections.abc import AsyncIterator
from typing import Literal

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from pydantic import Field
from starlette.datastructures import UploadFile

import omni
from deployments import transcripts, voice
from deployments.http import errors
from deployments.http.bodies import Json, read_body, read_form, validated
from deployments.http.ids import with_request_id
from deployments.http.models import Models, hears
from deployments.http.responses import EventResponse, finish_fields, sse, token_usage, warnings_field, warnings_header
from deployments.openai.parameters import TranscriptionParams, warn_ignored
from omni.types.events import collect

_LISTS = ("timestamp_granularities", "languages", "keywords", "include")


class _Form(TranscriptionParams):
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: float = Field(0, ge=0, le=1)
    chunking_strategy: Literal["auto", "server_vad"] | None = None
    include: list[Literal["logprobs"]] = []
    stream: bool = False
    timestamp_granularities: list[Literal["segment", "word"]] = []

    @property
    def timed(self) -> bool:
        return self.response_format not in ("json", "text")

    def check(self) -> None:
        if self.timestamp_granularities and self.response_format != "verbose_json":
            problem = "timestamp_granularities needs the response_format verbose_json; set that, or leave it out"
            raise omni.InvalidRequest(problem, "timestamp_granularities")
        if self.stream and self.timed:
            raise omni.InvalidRequest(f"stream gives text alone; leave it out to get {self.response_format}", "stream")


def routes(models: Models) -> APIRouter:
    router = APIRouter(prefix="/audio")

    @router.post("/transcriptions")
    async def transcriptions(http: Request) -> Response:
        return await _respond(models, http, translate=False)

    @router.post("/translations")
    async def translations(http: Request) -> Response:
        return await _respond(models, http, translate=True)

    return router


async def _respond(models: Models, http: Request, translate: bool) -> Response:
    file, fields = await _read_form(http, await read_body(http, models.config.limits.max_input_mb))
    form = validated(_Form, fields)
    form.check()
    pipeline = models.choose(form.model, hears)
    request = with_request_id(form.request(pipeline, file, translate), http)
    warnings = warn_ignored(pipeline, form.model_dump(include={"temperature", "chunking_strategy", "include"}))
    if form.stream:
        events = await transcripts.follow(pipeline, request).__aenter__()
        return EventResponse(events, _text_events(events, warnings))
    try:
        async with transcripts.follow(pipeline, request, timestamps=form.timed) as events:
            reply = collect([event async for event in events])
    except omni.InvalidRequest as error:
        if error.param != "timestamps":
            raise
        asked = f"response_format {form.response_format}"
        if form.timestamp_granularities:
            asked += " with timestamp_granularities"
        problem = f"{asked} needs timestamps, and {pipeline.config.served_name} has none; ask for json or text"
        raise omni.InvalidRequest(problem, "response_format", error.code) from None
    return await asyncio.to_thread(_whole, reply, form, translate, [*warnings, *reply.warnings])


def _whole(reply: omni.Reply, form: _Form, translate: bool, warnings: list[str]) -> Response:
    headers = {"X-Finish-Reason": reply.finish_reason}
    if form.response_format == "json":
        return JSONResponse(
            {"text": voice.transcript_of(reply)} | _usage(reply) | warnings_field(warnings), headers=headers
        )
    if form.response_format == "verbose_json":
        body = transcripts.verbose(reply.transcripts[0], translate, "word" in form.timestamp_granularities)
        return JSONResponse(body | _usage(reply) | warnings_field(warnings), headers=headers)
    headers |= warnings_header(warnings)
    if form.response_format == "text":
        return PlainTextResponse(voice.transcript_of(reply) + "\n", headers=headers)
    if form.response_format == "srt":
        return PlainTextResponse(transcripts.srt(reply.transcripts[0].segments), headers=headers)
    return Response(transcripts.vtt(reply.transcripts[0].segments), headers=headers, media_type="text/vtt")


def _usage(reply: omni.Reply) -> Json:
    """A listener counts seconds, and a thinker tokens."""
    if passages := reply.outputs.get("passages"):
        return {"usage": {"type": "duration", "seconds": passages[-1]["duration"]}}
    return {"usage": {"type": "tokens", **token_usage(reply.usage)}} if reply.usage.total_tokens else {}


async def _text_events(events: omni.Stream, warnings: list[str]) -> AsyncIterator[str]:
    sent = ""
    held = ""  # space at the end waits for a word, so that the deltas add up to the plain route's text
    try:
        async for event in events:
            if isinstance(event, omni.TensorDelta):
                held += "".join(f"{passage['text']} " for passage in event.value if passage["text"])
            elif isinstance(event, omni.TextDelta):
                held += event.text
            elif isinstance(event, omni.Transcript) and not sent:  # from a listener with no passages
                held = event.text
            elif isinstance(event, omni.Done):
                yield sse({"type": "transcript.text.done", "text": sent} | finish_fields(event, warnings))
            delta = held.rstrip() if sent else held.strip()
            if delta:
                sent += delta
                held = held[len(held.rstrip()) :]
                yield sse({"type": "transcript.text.delta", "delta": delta})
    except omni.OmniError as error:
        yield sse({"type": "error", "error": errors.describe(error)})


async def _read_form(http: Request, body: bytearray) -> tuple[bytes, Json]:
    form = await read_form(http, body)
    fields: Json = dict(form)
    for name in fields.keys() & {*_LISTS, *(f"{key}[]" for key in _LISTS)}:
        del fields[name]
        fields[name.removesuffix("[]")] = form.getlist(name)
    if "chunking_strategy[type]" in fields:  # an object, whose settings are no more followed than it is
        strategy = fields["chunking_strategy[type]"]
        fields = {name: value for name, value in fields.items() if not name.startswith("chunking_strategy[")}
        fields["chunking_strategy"] = strategy
    if not isinstance(file := fields.pop("file", None), UploadFile):
        raise omni.InvalidRequest("the form has no file; send the recording in the field `file`", "file")
    return await file.read(), fields
