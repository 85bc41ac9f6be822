"""A reply as a chat completion, whole or as server-sent events."""

import asyncio
import base64
import json
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import numpy as np
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

import omni
from deployments.openai import errors
from deployments.openai.schema import ChatCall
from omni.events import Ending
from omni.media.encode import Resampler, encode, pcm16

RATE = 24_000  # OpenAI's pcm16 has no header, and clients assume this


async def complete(pipeline: omni.Pipeline, call: ChatCall) -> Response:
    if not call.stream:
        reply = await pipeline.agenerate(call.request)
        return await asyncio.to_thread(_whole, reply, call) if call.audio_format else _whole(reply, call)
    events = await pipeline.astream(call.request).__aenter__()  # a refusal comes before the status line
    return _EventResponse(events, call)


def _whole(reply: omni.Reply, call: ChatCall) -> Response:
    choices: list[dict[str, Any]] = [
        {
            "index": index,
            "message": choice.message
            | {"content": choice.text or (None if choice.tool_calls else ""), "refusal": None},
            "logprobs": _logprobs(choice.logprobs) if choice.logprobs or call.request.logprobs else None,
            **_ending(choice),
        }
        for index, choice in enumerate(reply.choices)
    ]
    if call.audio_format and (reply.audio or not reply.tool_calls):
        audio, resampler = reply.audio or omni.Audio(np.zeros(0, np.float32), RATE), Resampler(RATE)
        samples = np.concatenate([resampler.push(audio.samples, audio.sample_rate), resampler.flush()])
        choices[0]["message"]["audio"] = {
            "id": f"audio_{reply.request_id}",
            "data": _base64(encode(samples, RATE, call.audio_format)),
            "transcript": reply.text,
            "expires_at": int(time.time()),  # it is not kept
        }
    head = _head("chat.completion", reply.request_id, call)
    return JSONResponse(head | {"choices": choices, "usage": _usage(reply.usage)})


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

    calls: list[int] = []  # how many each choice has made

    def line(delta: dict[str, Any], choice: int = 0, **more: Any) -> str:
        lines: list[dict[str, Any]] = []
        while len(calls) <= choice:  # the SDK needs choices to begin in order
            opening = {"audio": {"id": f"audio_{events.request_id}"}} if call.audio_format else {"content": ""}
            lines.append({"index": len(calls), "delta": {"role": "assistant"} | opening})
            calls.append(0)
        lines += [{"index": choice, "delta": delta} | more] if delta or more else []
        return "".join(_event(head | {"choices": [{"finish_reason": None} | each]}) for each in lines)

    yield line({})
    try:
        async for event in events:
            if isinstance(event, omni.TextDelta):
                said = {"audio": {"transcript": event.text}} if call.audio_format else {"content": event.text}
                yield line(said, event.choice, logprobs=_logprobs(event.logprobs) if event.logprobs else None)
            elif isinstance(event, omni.ToolCall):
                number = calls[event.choice] if event.choice < len(calls) else 0
                yield line({"tool_calls": [event.as_dict() | {"index": number}]}, event.choice)
                calls[event.choice] += 1
            elif isinstance(event, omni.AudioDelta):
                if len(samples := resampler.push(event.samples, event.sample_rate)):
                    yield line({"audio": {"data": _base64(pcm16(samples))}})
            elif isinstance(event, omni.Done):
                if len(samples := resampler.flush()):
                    yield line({"audio": {"data": _base64(pcm16(samples))}})
                if call.audio_format:
                    yield line({"audio": {"expires_at": int(time.time())}})
                for choice, ending in enumerate(event.endings or [Ending(event.finish_reason)]):
                    yield line(
                        {}, choice, **_ending(ending) | ({} if choice else {"finish_reason": event.finish_reason})
                    )
                if call.include_usage:
                    yield _event(head | {"choices": [], "usage": _usage(event.usage)})
    except omni.OmniError as error:
        yield _event(errors.describe(error)[1])
    yield "data: [DONE]\n\n"


def _head(kind: str, request_id: str, call: ChatCall) -> dict[str, Any]:
    return {"id": f"chatcmpl-{request_id}", "object": kind, "created": int(time.time()), "model": call.model}


def _ending(ending: omni.Choice | Ending) -> dict[str, Any]:
    total = {} if ending.cumulative_logprob is None else {"cumulative_logprob": ending.cumulative_logprob}
    return {"finish_reason": ending.finish_reason, **total}


def _logprobs(logprobs: Sequence[omni.Logprob]) -> dict[str, Any]:
    def entry(each: omni.Logprob) -> dict[str, Any]:
        return {"token": each.text, "bytes": list(each.bytes), "logprob": max(each.logprob, -9999.0)}

    return {
        "content": [entry(each) | {"top_logprobs": list(map(entry, each.top))} for each in logprobs],
        "refusal": None,
    }


def _usage(usage: omni.Usage) -> dict[str, Any]:
    counts = {name: getattr(usage, name) for name in ("prompt_tokens", "completion_tokens", "total_tokens")}
    return counts | {"prompt_tokens_details": {"cached_tokens": usage.cached_tokens}}


def _event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
