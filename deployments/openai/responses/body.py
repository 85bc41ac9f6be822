"""The body of POST /v1/responses, as that of a chat completion."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field

import omni
from deployments.http.bodies import Strict, validated, without_nulls
from deployments.openai.parameters import IF_SET, Effort, Verbosity, thinking, warn_ignored
from omni.errors import quote
from omni.types.request import MAX_MESSAGES, MAX_PARTS, MAX_TOOLS
from omni.types.sampling import TokenCount

_LOGPROBS = "message.output_text.logprobs"
_AS_IN_CHAT = frozenset(
    ["model", "stream", "temperature", "top_p", "top_logprobs", "parallel_tool_calls", "user", "service_tier",
     "safety_identifier", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
     "seed", "top_k", "sampling", "controller", "timeout", "adapter"]  # ours
)  # fmt: skip
_STATEFUL = ("conversation", "prompt", "background")
_PLAIN_TOOL = {"defer_loading": False, "async": False, "allowed_callers": ["direct"]}  # values that ask for nothing


class _Text(Strict):
    format: dict[str, Any] | None = None
    verbosity: Verbosity | None = None


class _Reasoning(Strict):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: None = None  # its former name, which the SDK's type still has
    context: Annotated[Literal["auto", "current_turn", "all_turns"] | None, IF_SET] = None
    mode: Annotated[Literal["standard", "pro"] | None, IF_SET] = None


class _StreamOptions(Strict):
    include_obfuscation: bool | None = None


class Body(Strict):
    input: list[dict[str, Any]] = Field([], max_length=MAX_MESSAGES)
    instructions: str | None = None
    previous_response_id: str | None = Field(None, max_length=128)
    store: bool = True
    tools: list[dict[str, Any]] = Field([], max_length=MAX_TOOLS)
    tool_choice: Any = "auto"
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    max_output_tokens: TokenCount | None = None
    max_tool_calls: int | None = None  # counts only hosted tools
    include: list[str] = Field([], max_length=16)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = Field(
        {}, max_length=16
    )
    stream_options: _StreamOptions | None = None


class _Part(Strict):
    type: Literal["input_text", "output_text", "refusal", "input_image", "input_audio"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    input_audio: dict[str, Any] | None = None
    detail: str | None = None
    prompt_cache_breakpoint: Any = None
    # These come back with an earlier output.
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None


class _Item(Strict):
    type: Literal["message", "function_call", "function_call_output"] = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Any = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Any = None
    id: Any = None
    status: Any = None
    phase: Any = None
    parsed_arguments: Any = None


_NEEDED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}


def read(data: Any, pipeline: omni.Pipeline) -> tuple[Body, dict[str, Any], list[str]]:
    """The body, a chat body with all but its messages, and warnings."""
    data = without_nulls(data)
    for key in _STATEFUL:
        if data.pop(key, None):
            raise _unsupported(key, f"{key} is not supported; send the conversation as input")
    chat = {key: data.pop(key) for key in _AS_IN_CHAT & data.keys()}
    if isinstance(data.get("input"), str):
        data["input"] = [{"role": "user", "content": data["input"]}]
    body = validated(Body, data)
    thinks, warnings = thinking(pipeline, body.reasoning.effort, "reasoning.effort")
    hints: dict[str, Any] = {"text.verbosity": body.text.verbosity, "reasoning.summary": body.reasoning.summary}
    hints |= {
        "reasoning.context": body.reasoning.context == "all_turns",
        "reasoning.mode": body.reasoning.mode == "pro",
    }
    hints |= {f"include {quote(each)}": each != _LOGPROBS for each in body.include}
    chat |= {
        "tools": [nested_tool(tool, f"tools.{at}") for at, tool in enumerate(body.tools)],
        "tool_choice": nested_choice(body.tool_choice),
        "response_format": _format(body.text.format),
        "max_tokens": body.max_output_tokens,
        "logprobs": _LOGPROBS in body.include or bool(chat.get("top_logprobs")),
        "reasoning": thinks,
    }
    return body, chat, warnings + warn_ignored(pipeline, hints | {"truncation": body.truncation == "auto"})


def nested_tool(tool: dict[str, Any], param: str) -> dict[str, Any]:
    if (kind := tool.get("type")) != "function":
        raise _unsupported(param, f"tools of type {quote(kind)} are not supported; offer it as a function")
    function = {
        key: value for key, value in without_nulls(tool).items() if key != "type" and value != _PLAIN_TOOL.get(key)
    }
    return {"type": "function", "function": function}


def nested_choice(choice: Any) -> Any:
    """Chat has a tool's name one level further down."""
    named = isinstance(choice, dict) and choice.get("type") == "function"
    return nested_tool(choice, "tool_choice") if named else choice


def _format(format: dict[str, Any] | None) -> dict[str, Any] | None:
    if not format or format.get("type") != "json_schema":
        return format
    return {"type": "json_schema", "json_schema": {key: value for key, value in format.items() if key != "type"}}


def extend(messages: list[dict[str, Any]], items: list[dict[str, Any]]) -> None:
    """Add the items to chat messages. A call that was cut off is left out, with any output."""
    cut = set()
    for at, data in enumerate(items):
        if (kind := data.get("type") or "message") == "reasoning":  # templates leave earlier thinking out
            continue
        if not (isinstance(kind, str) and kind in _NEEDED):
            problem = f"items of type {quote(kind)} are not supported; send messages, function calls and their outputs"
            raise _unsupported(f"input.{at}", problem)
        item = validated(_Item, without_nulls(data), f"input.{at}.")
        for key in _NEEDED[kind]:
            if getattr(item, key) is None:
                raise omni.InvalidRequest(f"an item of type {kind} needs {key}", f"input.{at}.{key}")
        if kind == "message":
            messages.append({"role": item.role, "content": _content(item.content, f"input.{at}.content")})
        elif kind == "function_call" and item.status == "incomplete" and is_cut(str(item.arguments)):
            cut.add(item.call_id)
        elif kind == "function_call":
            add_call(messages, str(item.call_id), str(item.name), str(item.arguments))
        elif item.call_id not in cut:
            content = _content(item.output, f"input.{at}.output")
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})


def is_cut(arguments: str) -> bool:
    """For a call in a reply that ended early. Endpoints refuse a conversation that holds such arguments."""
    try:
        return not isinstance(json.loads(arguments), dict)
    except (ValueError, RecursionError):
        return True


def add_call(messages: list[dict[str, Any]], call_id: str, name: str, arguments: str) -> None:
    """In chat, calls belong to the assistant's message before them."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    messages[-1].setdefault("tool_calls", []).append(
        {"id": call_id, "function": {"name": name, "arguments": arguments}}
    )


def _content(content: Any, param: str) -> Any:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or len(content) > MAX_PARTS:
        raise omni.InvalidRequest(f"{param} must be a string or a list of at most {MAX_PARTS} parts", param)
    return [_part(without_nulls(part, param), f"{param}.{at}") for at, part in enumerate(content)]


def _part(data: dict[str, Any], param: str) -> dict[str, Any]:
    if data.get("type") == "input_file" or "file_id" in data:
        raise _unsupported(param, "input_file and file_id are not supported; send text, or a picture as image_url")
    part = validated(_Part, data, f"{param}.")
    key = {"input_image": "image_url", "input_audio": "input_audio", "refusal": "refusal"}.get(part.type, "text")
    if (value := getattr(part, key)) is None:
        raise omni.InvalidRequest(f"a part of type {part.type} needs {key}", f"{param}.{key}")
    key = "text" if key == "refusal" else key
    return {"type": key, key: {"url": value, "detail": part.detail} if key == "image_url" else value}


def _unsupported(param: str, problem: str) -> omni.InvalidRequest:
    return omni.InvalidRequest(problem, param, "unsupported_parameter")
