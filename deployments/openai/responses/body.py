"""The body of POST /v1/responses, as that of a chat completion."""

from typing import Annotated, Any, Literal

from pydantic import Field

import omni
from deployments.http.bodies import Json, Strict, validated, without_nulls
from deployments.openai.items import REQUIRED_FIELDS, InputItem, chat_tool, chat_tool_choice
from deployments.openai.parameters import IF_SET, Effort, Verbosity, reasoning_of, warn_ignored
from omni.errors import quote
from omni.types.request import MAX_MESSAGES, MAX_PARTS, MAX_TOOLS
from omni.types.sampling import TokenCount

_LOGPROBS = "message.output_text.logprobs"
_AS_IN_CHAT = frozenset(
    ["model", "stream", "temperature", "top_p", "top_logprobs", "parallel_tool_calls", "user", "service_tier",
     "safety_identifier", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
     "seed", "top_k", "sampling", "controller", "timeout", "adapter", "cache_salt"]  # ours
)  # fmt: skip
_STATEFUL = ("conversation", "prompt", "background")
_Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class _Text(Strict):
    format: Json | None = None
    verbosity: Verbosity | None = None


class _Reasoning(Strict):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: None = None  # its former name, which the SDK's type still has
    context: Annotated[Literal["auto", "current_turn", "all_turns"] | None, IF_SET] = None
    mode: Annotated[Literal["standard", "pro"] | None, IF_SET] = None


class _StreamOptions(Strict):
    include_obfuscation: bool | None = None


class ResponsesBody(Strict):
    input: list[Json] = Field([], max_length=MAX_MESSAGES)
    instructions: str | None = None
    previous_response_id: str | None = Field(None, max_length=128)
    store: bool = True
    tools: list[Json] = Field([], max_length=MAX_TOOLS)
    tool_choice: Any = "auto"
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    max_output_tokens: TokenCount | None = None
    max_tool_calls: int | None = None  # counts only hosted tools
    include: list[str] = Field([], max_length=16)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: _Metadata = Field({}, max_length=16)
    stream_options: _StreamOptions | None = None


class _ResponsesPart(Strict):
    type: Literal["input_text", "output_text", "refusal", "input_image", "input_audio"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    input_audio: Json | None = None
    detail: str | None = None
    prompt_cache_breakpoint: Any = None
    # These come back with an earlier output.
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None


class _ResponsesItem(InputItem):
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Any = None
    output: Any = None
    phase: Any = None
    parsed_arguments: Any = None


def parse_responses(data: Json, pipeline: omni.Pipeline) -> tuple[ResponsesBody, Json, list[str]]:
    """The body, a chat body with all but its messages, and warnings."""
    for key in _STATEFUL:
        if data.pop(key, None):
            raise _unsupported(key, f"{key} is not supported; send the conversation as input")
    chat = {key: data.pop(key) for key in _AS_IN_CHAT & data.keys()}
    if isinstance(data.get("input"), str):
        data["input"] = [{"role": "user", "content": data["input"]}]
    body = validated(ResponsesBody, data)
    reasoning, warnings = reasoning_of(pipeline, body.reasoning.effort, "reasoning.effort")
    hints = {
        "text.verbosity": body.text.verbosity,
        "reasoning.summary": body.reasoning.summary,
        "reasoning.context": body.reasoning.context == "all_turns",
        "reasoning.mode": body.reasoning.mode == "pro",
        **{f"include {quote(name)}": name != _LOGPROBS for name in body.include},
        "truncation": body.truncation == "auto",
    }
    chat |= {
        "tools": [chat_tool(tool, f"tools.{index}") for index, tool in enumerate(body.tools)],
        "tool_choice": chat_tool_choice(body.tool_choice),
        "response_format": _chat_format(body.text.format),
        "max_tokens": body.max_output_tokens,
        "logprobs": _LOGPROBS in body.include or bool(chat.get("top_logprobs")),
        "reasoning": reasoning,
    }
    return body, chat, warnings + warn_ignored(pipeline, hints)


def _chat_format(format: Json | None) -> Json | None:
    if not format or format.get("type") != "json_schema":
        return format
    return {"type": "json_schema", "json_schema": {key: value for key, value in format.items() if key != "type"}}


def read_items(inputs: list[Json]) -> list[Json]:
    """The items, with their content as chat has it."""
    items = []
    for index, data in enumerate(inputs):
        param = f"input.{index}"
        kind = data.get("type") or "message"
        if kind == "reasoning":  # templates leave earlier thinking out
            continue
        if kind not in list(REQUIRED_FIELDS):
            problem = f"items of type {quote(kind)} are not supported; send messages, function calls and their outputs"
            raise _unsupported(param, problem)
        item = validated(_ResponsesItem, without_nulls(data) | {"type": kind}, f"{param}.")
        fields = item.required_fields(param)
        for key in fields.keys() & {"content", "output"}:
            fields[key] = _content(fields[key], f"{param}.{key}")
        items.append({"type": kind, "status": item.status, **fields})
    return items


def _content(content: Any, param: str) -> Any:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or len(content) > MAX_PARTS:
        raise omni.InvalidRequest(f"{param} must be a string or a list of at most {MAX_PARTS} parts", param)
    return [_part(without_nulls(part, param), f"{param}.{index}") for index, part in enumerate(content)]


def _part(data: Json, param: str) -> Json:
    if data.get("type") == "input_file" or "file_id" in data:
        raise _unsupported(param, "input_file and file_id are not supported; send text, or a picture as image_url")
    part = validated(_ResponsesPart, data, f"{param}.")
    key = {"input_image": "image_url", "input_audio": "input_audio", "refusal": "refusal"}.get(part.type, "text")
    if (value := getattr(part, key)) is None:
        raise omni.InvalidRequest(f"a part of type {part.type} needs {key}", f"{param}.{key}")
    if key == "image_url":
        value = {"url": value, "detail": part.detail}
    kind = "text" if key == "refusal" else key
    return {"type": kind, kind: value}


def _unsupported(param: str, problem: str) -> omni.InvalidRequest:
    return omni.InvalidRequest(problem, param, "unsupported_parameter")
