"""A reply as a chat completion, whole or as server-sent events."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse, Response

import omni
from deployments.http import errors
from deployments.http.ids import with_request_id
from deployments.http.responses import EventResponse, sse, to_base64
from deployments.openai.parameters import warnings_field
from deployments.openai.schema import ChatCall, parse_chat
from deployments.openai.store import TextStore
from deployments.voice import whole_file
from omni.media.incremental import Encoder
from omni.types.events import Ending

Chunk = dict[str, Any]


class Completion:
    """One call of the route. A dialect overrides how its body is read, and how text and speech are sent."""

    def __init__(self, data: Any, pipeline: omni.Pipeline, transcripts: TextStore, earlier: Mapping[str, str]) -> None:
        self.pipeline = pipeline
        self.call = self.parse(data, earlier)
        self.encoder = Encoder()
        self._transcripts = transcripts
        self._id = ""
        self._audio_id = f"audio_{uuid.uuid4().hex}"  # not the request's id, which others could guess
        self._calls: list[int] = []  # how many each choice has made

    def parse(self, data: Any, earlier: Mapping[str, str]) -> ChatCall:
        return parse_chat(data, self.pipeline, earlier)

    async def respond(self, http: Request) -> Response:
        request = with_request_id(self.call.request, http)
        self._id = str(request.id)
        if self.call.stream:
            events = await self.pipeline.astream(request).__aenter__()  # a refusal comes before the status line
            return EventResponse(events, self._lines(events))
        reply = await self.pipeline.agenerate(request)
        expiry = self._keep(reply.text)
        return await asyncio.to_thread(lambda: JSONResponse(self.whole(reply, expiry)))

    def whole(self, reply: omni.Reply, expiry: int) -> Chunk:
        choices: list[Chunk] = []
        for index, choice in enumerate(reply.choices):
            message = choice.message | {"content": choice.text or (None if choice.tool_calls else ""), "refusal": None}
            message |= {"reasoning_content": choice.reasoning} if choice.reasoning else {}
            logprobs = logprobs_of(choice.logprobs) if choice.logprobs or self.call.request.logprobs else None
            choices.append({"index": index, "message": message, "logprobs": logprobs, **_ending(choice)})
        if self.call.audio_format and (reply.audio or not reply.tool_calls):
            data, count = whole_file(reply.audio, self.call.audio_format)
            audio = {"id": self._audio_id, "data": to_base64(data), "transcript": reply.text, "expires_at": expiry}
            choices[0]["message"]["audio"] = audio
            choices[0] |= self.about_audio(count)
        body = self._head("chat.completion") | {"choices": choices, "usage": usage_of(reply.usage)}
        return body | warnings_field(self.call.warnings, reply.warnings)

    def about_audio(self, samples: int) -> Chunk:
        return {}

    def chunk(self, delta: Chunk, choice: int = 0, **more: Any) -> Chunk:
        return {"choices": [{"index": choice, "delta": delta, "finish_reason": None} | more]}

    def opening(self) -> Chunk:
        return {"audio": {"id": self._audio_id}} if self.call.audio_format else {"content": ""}

    def text(self, event: omni.TextDelta) -> Iterator[Chunk]:
        said = {"audio": {"transcript": event.text}} if self.call.audio_format else {"content": event.text}
        yield self.chunk(said, event.choice, logprobs=logprobs_of(event.logprobs) if event.logprobs else None)

    def speech(self, pcm: bytes) -> Iterator[Chunk]:
        yield self.chunk({"audio": {"data": to_base64(pcm)}})

    def closing(self, expiry: int) -> Iterator[Chunk]:
        if self.call.audio_format:
            yield self.chunk({"audio": {"expires_at": expiry}})

    async def _lines(self, events: omni.Stream) -> AsyncIterator[str]:
        head = self._head("chat.completion.chunk") | ({"usage": None} if self.call.include_usage else {})
        said: list[str] = []
        yield "".join(sse(head | chunk) for chunk in self._begin(0))
        try:
            async for event in events:
                made = self._chunks(event, said)
                slow = self.call.audio_format not in (None, "pcm16", "pcm") and not isinstance(event, omni.TextDelta)
                if lines := "".join(
                    sse(head | chunk) for chunk in (await asyncio.to_thread(list, made) if slow else made)
                ):
                    yield lines
        except omni.OmniError as error:
            yield sse(errors.describe(error)[1] | {"request_id": self._id})
        yield "data: [DONE]\n\n"

    def _begin(self, choice: int) -> Iterator[Chunk]:
        while len(self._calls) <= choice:  # the SDK needs choices to begin in order
            yield self.chunk({"role": "assistant"} | self.opening(), len(self._calls))
            self._calls.append(0)

    def _chunks(self, event: omni.Event, said: list[str]) -> Iterator[Chunk]:
        if isinstance(event, omni.TextDelta):
            said.append(event.text)
            yield from self._begin(event.choice)
            yield from self.text(event)
        elif isinstance(event, omni.ReasoningDelta):
            yield from self._begin(event.choice)
            yield self.chunk({"reasoning_content": event.text}, event.choice)
        elif isinstance(event, omni.ToolCall):
            yield from self._begin(event.choice)
            yield self.chunk({"tool_calls": [event.as_dict() | {"index": self._calls[event.choice]}]}, event.choice)
            self._calls[event.choice] += 1
        elif isinstance(event, omni.AudioDelta):
            if pcm := self.encoder.push(event.samples, event.sample_rate):
                yield from self.speech(pcm)
        elif isinstance(event, omni.Done):
            if pcm := self.encoder.flush():
                yield from self.speech(pcm)
            endings = event.endings or [Ending(event.finish_reason)]
            yield from self._begin(len(endings) - 1)
            yield from self.closing(self._keep("".join(said)))
            for choice, ending in enumerate(endings):
                reason = {} if choice else {"finish_reason": event.finish_reason}  # the speech's counts too
                warnings = {} if choice else warnings_field(self.call.warnings, event.warnings)
                yield self.chunk({}, choice, **_ending(ending) | reason) | warnings
            if self.call.include_usage:
                yield {"choices": [], "usage": usage_of(event.usage)}

    def _keep(self, text: str) -> int:
        """Returns when the `audio.id` expires."""
        if self.call.audio_format and self.call.store:
            return self._transcripts.put(self._audio_id, text)
        return int(time.time())

    def _head(self, kind: str) -> Chunk:
        return {"id": f"chatcmpl-{self._id}", "object": kind, "created": int(time.time()), "model": self.call.model}


def _ending(ending: omni.Choice | Ending) -> dict[str, Any]:
    total = {} if ending.cumulative_logprob is None else {"cumulative_logprob": ending.cumulative_logprob}
    return {"finish_reason": ending.finish_reason, **total}


def logprobs_of(logprobs: Sequence[omni.Logprob]) -> dict[str, Any]:
    def entry(each: omni.Logprob) -> dict[str, Any]:
        return {"token": each.text, "bytes": list(each.bytes), "logprob": max(each.logprob, -9999.0)}

    return {
        "content": [entry(each) | {"top_logprobs": list(map(entry, each.top))} for each in logprobs],
        "refusal": None,
    }


def usage_of(usage: omni.Usage) -> dict[str, Any]:
    counts = {name: getattr(usage, name) for name in ("prompt_tokens", "completion_tokens", "total_tokens")}
    return counts | {"prompt_tokens_details": {"cached_tokens": usage.cached_tokens}}
