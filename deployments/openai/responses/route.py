"""One call of the route, and the history that it leaves for the next."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from fastapi import Request
from fastapi.responses import JSONResponse, Response

import omni
from deployments.http.bodies import Json
from deployments.http.fetch import fetch_media
from deployments.http.ids import with_request_id
from deployments.http.responses import EventResponse, sse
from deployments.openai.items import INCOMPLETE_REASONS, append_messages
from deployments.openai.responses.body import ResponsesBody, parse_responses, read_items
from deployments.openai.responses.output import ResponseWriter
from deployments.openai.schema import ChatParams, parse_chat
from deployments.openai.store import MAX_CHARACTERS, TextStore
from omni.errors import quote
from omni.graph.sampling import merge_sampling

MAX_HISTORY = MAX_CHARACTERS // 8  # of one response, so that it cannot push out all the others
_PARAM_NAMES = {"messages": "input", "response_format": "text.format", "max_tokens": "max_output_tokens"}

Recall = Callable[[str], Awaitable[str | None]]


async def respond(data: Json, http: Request, pipeline: omni.Pipeline, store: TextStore, recall: Recall) -> Response:
    try:
        body, chat, warnings = await asyncio.to_thread(parse_responses, data, pipeline)
        messages = await _previous_messages(body.previous_response_id, recall)
        append_messages(messages, await asyncio.to_thread(read_items, body.input))
        if not messages:
            raise omni.InvalidRequest("input is empty; give it a text or a list of items", "input")
        # Before the fetch, so that it has the URLs and not their files.
        history = await asyncio.to_thread(json.dumps, messages, ensure_ascii=False) if body.store else ""
        await fetch_media(messages, pipeline.config)
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        params = await asyncio.to_thread(parse_chat, chat | {"messages": system + messages}, pipeline, {})
        sampling = merge_sampling(params.request, pipeline.graph, pipeline.config)
        if sampling.get(pipeline.graph.roles["thinker"], {}).get("n", 1) > 1:
            raise omni.InvalidRequest("a response has one reply; leave out n, or use chat", "sampling")
        events = await pipeline.astream(with_request_id(params.request, http), live=params.stream).__aenter__()
    except omni.InvalidRequest as error:
        param = _PARAM_NAMES.get((error.param or "").partition(".")[0], error.param)
        message = str(error).replace(error.param, param, 1) if param and error.param else str(error)
        raise omni.InvalidRequest(message, param, error.code) from None

    writer = ResponseWriter(_echoed_settings(body, params), warnings)

    def write(event: omni.Event) -> Iterator[Json]:
        if isinstance(event, omni.Done) and body.store:  # before the client learns of the end
            _save(writer, history, store, event.finish_reason in INCOMPLETE_REASONS)
        return writer.on_event(event)

    async def stream() -> AsyncIterator[str]:
        yield _lines(writer.begin())
        try:
            async for event in events:
                if lines := _lines(write(event)):
                    yield lines
        except omni.OmniError as error:
            yield _lines(writer.fail(error))

    if params.stream:
        return EventResponse(events, stream())
    async with events:
        async for event in events:
            list(write(event))
    return JSONResponse(writer.response)


def _lines(events: Iterator[Json]) -> str:
    return "".join(sse(event, named=True) for event in events)


async def _previous_messages(response_id: str | None, recall: Recall) -> list[Json]:
    if response_id is None:
        return []
    history = await recall(response_id)
    if history is None:
        problem = f"no response with the id {quote(response_id)} is kept; send the whole conversation as input"
        raise omni.InvalidRequest(problem, "previous_response_id", "previous_response_not_found")
    messages, output = await asyncio.to_thread(json.loads, history)
    append_messages(messages, read_items(output))
    return list(messages)


def _save(writer: ResponseWriter, history: str, store: TextStore, incomplete: bool) -> None:
    """As the JSON [input messages, output items]."""
    items = [item | {"status": "incomplete"} for item in writer.items] if incomplete else writer.items
    text = f"[{history}, {json.dumps(items, ensure_ascii=False)}]"
    if len(text) <= MAX_HISTORY:
        store.put(writer.response["id"], text)
    else:
        writer.response["store"] = False
        writer.warnings.append(f"the conversation has over {MAX_HISTORY} characters, so this response is not stored")


def _echoed_settings(body: ResponsesBody, params: ChatParams) -> Json:
    format = body.text.format or {"type": "text"}
    if "schema" in format:
        format = {"name": "response"} | format
    return body.model_dump(exclude={"input", "include", "stream_options"}) | {
        "model": params.model,
        "text": {"format": format, "verbosity": body.text.verbosity},
        "parallel_tool_calls": params.request.parallel_tool_calls is not False,
        "temperature": params.request.temperature,
        "top_p": params.request.top_p,
    }
