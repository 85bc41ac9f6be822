"""POST /v1/chat/completions: a reply as one chat completion, or as server-sent chunks."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence

from fastapi import Request
from fastapi.responses import JSONResponse, Response

import omni
from deployments.http import errors
from deployments.http.bodies import Json
from deployments.http.ids import with_request_id
from deployments.http.responses import EventResponse, sse, to_base64, warnings_field
from deployments.openai.schema import PCM_FORMATS, ChatParams, parse_chat
from deployments.openai.store import TextStore
from deployments.voice import pcm_file
from omni.media.incremental import Encoder
from omni.types.events import Ending


class ChatHandler:
    """One call of the route. vLLM-Omni's dialect overrides the public methods, which give the shapes on the wire."""

    def __init__(self, data: Json, pipeline: omni.Pipeline, store: TextStore, transcripts: Mapping[str, str]) -> None:
        self.pipeline = pipeline
        self.params = self.parse(data, transcripts)
        self.texts: dict[int, str] = {}  # so far, by choice
        self._store = store
        self._encoder = Encoder()  # to PCM at OpenAI's rate
        self._request_id = ""
        self._audio_id = f"audio_{uuid.uuid4().hex}"  # not the request's id, which others could guess
        self._tool_calls = Counter[int]()  # by choice

    def parse(self, data: Json, transcripts: Mapping[str, str]) -> ChatParams:
        return parse_chat(data, self.pipeline, transcripts)

    async def respond(self, http: Request) -> Response:
        request = with_request_id(self.params.request, http)
        self._request_id = str(request.id)
        if self.params.stream:
            # Entering waits until the prompt is accepted, so a refusal still gets its own HTTP status.
            events = await self.pipeline.astream(request).__aenter__()
            return EventResponse(events, self._stream(events))
        reply = await self.pipeline.agenerate(request)
        return await asyncio.to_thread(lambda: JSONResponse(self.completion(reply)))

    def _header(self, kind: str) -> Json:
        created = int(time.time())
        return {"id": f"chatcmpl-{self._request_id}", "object": kind, "created": created, "model": self.params.model}

    def _store_transcript(self, text: str) -> int:
        """So that a later request can name this reply by its `audio.id`. Returns when that expires."""
        return self._store.put(self._audio_id, text) if self.params.store else int(time.time())

    # The whole reply

    def completion(self, reply: omni.Reply) -> Json:
        choices: list[Json] = []
        for index, choice in enumerate(reply.choices):
            message = choice.message | {"content": choice.text, "refusal": None}
            if choice.tool_calls and not choice.text:
                message["content"] = None
            if choice.reasoning:
                message["reasoning_content"] = choice.reasoning
            logprobs = logprobs_of(choice.logprobs) if choice.logprobs or self.params.request.logprobs else None
            choices.append({"index": index, "message": message, "logprobs": logprobs, **_finish_fields(choice)})
        if self.params.audio_format and (reply.audio or not reply.tool_calls):
            pcm = self._encoder.push(reply.audio.samples, reply.audio.sample_rate) if reply.audio else b""
            pcm += self._encoder.flush()
            choices[0]["message"]["audio"] = {
                "id": self._audio_id,
                "data": to_base64(pcm_file(pcm, self.params.audio_format)),
                "transcript": reply.text,
                "expires_at": self._store_transcript(reply.text),
            }
            choices[0] |= self.audio_metadata(pcm)
        body = self._header("chat.completion") | {"choices": choices, "usage": _usage(reply.usage)}
        return body | warnings_field(self.params.warnings, reply.warnings)

    def audio_metadata(self, pcm: bytes) -> Json:
        return {}

    # The stream

    async def _stream(self, events: omni.Stream) -> AsyncIterator[str]:
        header = self._header("chat.completion.chunk")
        if self.params.include_usage:
            header["usage"] = None
        makes_files = self.params.audio_format not in (None, *PCM_FORMATS)

        def lines(chunks: Iterator[Json]) -> str:
            return "".join(sse(header | chunk) for chunk in chunks)

        yield lines(self._open_choices(1))
        try:
            async for event in events:
                if makes_files and not isinstance(event, omni.TextDelta):  # encoding one would hold up the loop
                    text = await asyncio.to_thread(lines, self._chunks(event))
                else:
                    text = lines(self._chunks(event))
                if text:
                    yield text
        except omni.OmniError as error:
            yield sse({"error": errors.describe(error), "request_id": self._request_id})
        yield "data: [DONE]\n\n"

    def _chunks(self, event: omni.Event) -> Iterator[Json]:
        if isinstance(event, omni.TextDelta | omni.ReasoningDelta | omni.ToolCall):
            yield from self._open_choices(event.choice + 1)
        if isinstance(event, omni.TextDelta):
            self.texts[event.choice] += event.text
            yield from self.text_chunks(event, logprobs_of(event.logprobs) if event.logprobs else None)
        elif isinstance(event, omni.ReasoningDelta):
            yield self.chunk({"reasoning_content": event.text}, event.choice)
        elif isinstance(event, omni.ToolCall):
            call = event.as_dict() | {"index": self._tool_calls[event.choice]}
            self._tool_calls[event.choice] += 1
            yield self.chunk({"tool_calls": [call]}, event.choice)
        elif isinstance(event, omni.AudioDelta):
            if pcm := self._encoder.push(event.samples, event.sample_rate):
                yield from self.audio_chunks(pcm)
        elif isinstance(event, omni.Done):
            if pcm := self._encoder.flush():
                yield from self.audio_chunks(pcm)
            yield from self._finish(event)

    def _open_choices(self, count: int) -> Iterator[Json]:
        for choice in range(len(self.texts), count):  # the SDK needs choices to begin in order
            self.texts[choice] = ""
            yield self.chunk(self.first_delta(), choice)

    def _finish(self, done: omni.Done) -> Iterator[Json]:
        first, *others = done.endings or [Ending(done.finish_reason)]
        yield from self._open_choices(1 + len(others))
        yield from self.last_chunks(self._store_transcript(self.texts[0]) if self.params.audio_format else None)
        fields = _finish_fields(first) | {"finish_reason": done.finish_reason}  # a limit on the speech counts too
        yield self.chunk({}, 0, **fields) | warnings_field(self.params.warnings, done.warnings)
        for choice, ending in enumerate(others, 1):
            yield self.chunk({}, choice, **_finish_fields(ending))
        if self.params.include_usage:
            yield {"choices": [], "usage": _usage(done.usage)}

    def chunk(self, delta: Json, choice: int = 0, **fields: object) -> Json:
        return {"choices": [{"index": choice, "delta": delta, "finish_reason": None, **fields}]}

    def first_delta(self) -> Json:
        if self.params.audio_format:
            return {"role": "assistant", "audio": {"id": self._audio_id}}
        return {"role": "assistant", "content": ""}

    def text_chunks(self, event: omni.TextDelta, logprobs: Json | None) -> Iterator[Json]:
        delta = {"audio": {"transcript": event.text}} if self.params.audio_format else {"content": event.text}
        yield self.chunk(delta, event.choice, logprobs=logprobs)

    def audio_chunks(self, pcm: bytes) -> Iterator[Json]:
        yield self.chunk({"audio": {"data": to_base64(pcm)}})

    def last_chunks(self, audio_expires_at: int | None) -> Iterator[Json]:
        if audio_expires_at:
            yield self.chunk({"audio": {"expires_at": audio_expires_at}})


def _finish_fields(ending: omni.Choice | Ending) -> Json:
    if ending.cumulative_logprob is None:
        return {"finish_reason": ending.finish_reason}
    return {"finish_reason": ending.finish_reason, "cumulative_logprob": ending.cumulative_logprob}


def logprobs_of(logprobs: Sequence[omni.Logprob]) -> Json:
    def entry(token: omni.Logprob) -> Json:
        return {"token": token.text, "bytes": list(token.bytes), "logprob": max(token.logprob, -9999.0)}

    content = [entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in logprobs]
    return {"content": content, "refusal": None}


def _usage(usage: omni.Usage) -> Json:
    counts = {name: getattr(usage, name) for name in ("prompt_tokens", "completion_tokens", "total_tokens")}
    return counts | {"prompt_tokens_details": {"cached_tokens": usage.cached_tokens}}
