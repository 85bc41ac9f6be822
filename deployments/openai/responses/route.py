"""One call of the route, and the history that it leaves for the next."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse, Response

import omni
from deployments.http.fetch import fetch_media
from deployments.http.ids import with_request_id
from deployments.http.responses import EventResponse, sse
from deployments.openai.responses.body import Body, extend, read
from deployments.openai.responses.output import CUT_SHORT, Json, Output
from deployments.openai.schema import parse_chat
from deployments.openai.store import MAX_CHARACTERS, TextStore
from omni.errors import quote
from omni.graph.sampling import merge_sampling

MAX_HISTORY = MAX_CHARACTERS // 8  # of one response, so that it cannot push out all the others
_OUR_NAMES = {"messages": "input", "response_format": "text.format", "max_tokens": "max_output_tokens"}

Recall = Callable[[str], Awaitable[str | None]]


async def respond(data: Any, http: Request, pipeline: omni.Pipeline, kept: TextStore, recall: Recall) -> Response:
    try:
        body, chat, warnings = await asyncio.to_thread(read, data, pipeline)
        messages = await _earlier(body, recall)
        await asyncio.to_thread(extend, messages, body.input)
        if not messages:
            raise omni.InvalidRequest("input is empty; give it a text or a list of items", "input")
        # Before the fetch, so that it has the URLs and not their files.
        history = await asyncio.to_thread(json.dumps, messages, ensure_ascii=False) if body.store else ""
        await fetch_media(messages, pipeline.config)
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        call = await asyncio.to_thread(parse_chat, chat | {"messages": system + messages}, pipeline, {})
        thinker = merge_sampling(call.request, pipeline.graph, pipeline.config).get(pipeline.graph.roles["thinker"], {})
        if thinker.get("n", 1) > 1:
            raise omni.InvalidRequest("a response has one reply; leave out n, or use chat", "sampling")
        events = await pipeline.astream(with_request_id(call.request, http), live=call.stream).__aenter__()
    except omni.InvalidRequest as error:
        param = _OUR_NAMES.get((error.param or "").partition(".")[0], error.param)
        message = str(error).replace(error.param, param, 1) if param and error.param else str(error)
        raise omni.InvalidRequest(message, param, error.code) from None

    output = Output(_shown(body, call.request, call.model))
    output.warnings += warnings

    def take(event: omni.Event) -> Iterator[Json]:
        if isinstance(event, omni.Done) and body.store:  # before the client hears of the end
            _store(output, history, kept, event.finish_reason in CUT_SHORT)
        return output.take(event)

    if call.stream:
        return EventResponse(events, _lines(events, output, take))
    async with events:
        async for event in events:
            list(take(event))
    return JSONResponse(output.response)


async def _earlier(body: Body, recall: Recall) -> list[Json]:
    if (name := body.previous_response_id) is None:
        return []
    if (history := await recall(name)) is None:
        problem = f"no response with the id {quote(name)} is kept; send the whole conversation as input"
        raise omni.InvalidRequest(problem, "previous_response_id", "previous_response_not_found")
    messages, items = await asyncio.to_thread(json.loads, history)
    extend(messages, items)
    return list(messages)


def _store(output: Output, history: str, kept: TextStore, cut: bool) -> None:
    items = [item | {"status": "incomplete"} for item in output.items] if cut else output.items
    whole = f"[{history}, {json.dumps(items, ensure_ascii=False)}]"
    if len(whole) <= MAX_HISTORY:
        kept.put(output.response["id"], whole)
    else:
        output.response["store"] = False
        output.warnings.append(f"the conversation has over {MAX_HISTORY} characters, so this response is not stored")


async def _lines(
    events: omni.Stream, output: Output, take: Callable[[omni.Event], Iterator[Json]]
) -> AsyncIterator[str]:
    yield "".join(sse(each, True) for each in output.begin())
    try:
        async for event in events:
            if lines := "".join(sse(each, True) for each in take(event)):
                yield lines
    except omni.OmniError as error:
        yield "".join(sse(each, True) for each in output.fail(error))


def _shown(body: Body, request: omni.Request, model: str) -> Json:
    """The settings that a response repeats."""
    format = body.text.format or {"type": "text"}
    text = {"format": {"name": "response"} | format if "schema" in format else format, "verbosity": body.text.verbosity}
    more = {"model": model, "text": text, "parallel_tool_calls": request.parallel_tool_calls is not False}
    own = body.model_dump(exclude={"input", "include", "stream_options"})
    return own | more | {"temperature": request.temperature, "top_p": request.top_p}
