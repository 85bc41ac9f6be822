"""A reply as a chat completion, whole or as server-sent events."""

import asyncio
import base64
import json
import time
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

import omni
from deployments.openai import errors
from deployments.openai.schema import ChatCall
from omni.media.encode import Resampler, encode, pcm16

RATE = 24_000  # OpenAI's pcm16 has no header, and clients assume this


async def complete(pipeline: omni.Pipeline, call: ChatCall) -> Response:
    if not call.stream:
        reply = await pipeline.agenerate(call.request)
        return await asyncio.to_thread(_whole, reply, call) if call.audio_format else _whole(reply, call)
    events = await pipeline.astream(call.request).__aenter__()  # a refusal comes before the status line
    return _EventResponse(events, call)


def _whole(reply: omni.Reply, call: ChatCall) -> Response:
    message: dict[str, Any] = {"role": "assistant", "content": reply.text, "refusal": None}
    if call.audio_format:
        audio, resampler = reply.audio or omni.Audio(np.zeros(0, np.float32), RATE), Resampler(RATE)
        samples = np.concatenate([resampler.push(audio.samples, audio.sample_rate), resampler.flush()])
        message["audio"] = {
            "id": f"audio_{reply.request_id}",
            "data": _base64(encode(samples, RATE, call.audio_format)),
            "transcript": reply.text,
            "expires_at": int(time.time()),  # it is not kept
        }
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": reply.finish_reason}
    head = _head("chat.completion", reply.request_id, call)
    return JSONResponse(head | {"choices": [choice], "usage": _usage(reply.usage)})


class _EventResponse(StreamingResponse):
    def __init__(self, events: omni.Stream, call: ChatCall) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(_lines(events, call), headers=headers, media_type="text/event-stream")
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:  # here and not in the generator, which a dropped connection may never start or resume
            self._events.close()


async def _lines(events: omni.Stream, call: ChatCall) -> AsyncIterator[str]:
    head = _head("chat.completion.chunk", events.request_id, call) | ({"usage": None} if call.include_usage else {})
    resampler = Resampler(RATE)

    def line(delta: dict[str, Any], finish_reason: str | None = None) -> str:
        return _event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    opening = {"audio": {"id": f"audio_{events.request_id}"}} if call.audio_format else {"content": ""}
    yield line({"role": "assistant", **opening})
    try:
        async for event in events:
            if isinstance(event, omni.TextDelta):
                yield line({"audio": {"transcript": event.text}} if call.audio_format else {"content": event.text})
            elif isinstance(event, omni.AudioDelta):
                if len(samples := resampler.push(event.samples, event.sample_rate)):
                    yield line({"audio": {"data": _base64(pcm16(samples))}})
            elif isinstance(event, omni.Done):
                if len(samples := resampler.flush()):
                    yield line({"audio": {"data": _base64(pcm16(samples))}})
                if call.audio_format:
                    yield line({"audio": {"expires_at": int(time.time())}})
                yield line({}, event.finish_reason)
                if call.include_usage:
                    yield _event(head | {"choices": [], "usage": _usage(event.usage)})
    except omni.OmniError as error:
        yield _event(errors.describe(error)[1])
    yield "data: [DONE]\n\n"


def _head(kind: str, request_id: str, call: ChatCall) -> dict[str, Any]:
    return {"id": f"chatcmpl-{request_id}", "object": kind, "created": int(time.time()), "model": call.model}


def _usage(usage: omni.Usage) -> dict[str, int]:
    return vars(usage) | {"total_tokens": usage.total_tokens}


def _event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
