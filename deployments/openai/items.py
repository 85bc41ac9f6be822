"""What the Responses and Realtime APIs share: conversation items and tools, and their forms in a chat request."""

import json
import uuid
from typing import Any, Literal

import omni
from deployments.http.bodies import Json, Strict, without_nulls
from omni.errors import quote

INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}  # by finish reason
REQUIRED_FIELDS = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}
_TOOL_DEFAULTS = {"defer_loading": False, "async": False, "allowed_callers": ["direct"]}  # these ask for nothing


class InputItem(Strict):
    """An item from a client. Each API adds its own `role`, `content` and `output`."""

    type: Literal["message", "function_call", "function_call_output"]
    id: Any = None
    status: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None

    def required_fields(self, param: str) -> Json:
        fields = {key: getattr(self, key) for key in REQUIRED_FIELDS[self.type]}
        for key, value in fields.items():
            if value is None:
                raise omni.InvalidRequest(f"an item of type {self.type} needs {key}", f"{param}.{key}")
        return fields


def new_id(prefix: str, digits: int = 24) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:digits]}"


def is_cut_off(item: Json) -> bool:
    """Whether an item of a reply that ended early is a function call that lacks the end of its arguments."""
    try:
        return item["type"] == "function_call" and not isinstance(json.loads(item["arguments"]), dict)
    except (ValueError, RecursionError):
        return True


def append_messages(messages: list[Json], items: list[Json]) -> None:
    """The items' content is chat's already. Endpoints refuse a call that was cut off, so it is left out."""
    cut_off = {item["call_id"] for item in items if item["status"] == "incomplete" and is_cut_off(item)}
    for item in items:
        if item.get("call_id") in cut_off:  # the call, and any output
            continue
        if item["type"] == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        elif item["type"] == "function_call":  # in chat, it belongs to the assistant's message before it
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            function = {"name": item["name"], "arguments": item["arguments"]}
            messages[-1].setdefault("tool_calls", []).append({"id": item["call_id"], "function": function})
        else:
            messages.append({"role": item["role"], "content": item["content"]})


def chat_tool(tool: Json, param: str) -> Json:
    """Chat has a tool's fields one level further down."""
    function = without_nulls(tool)
    kind = function.pop("type", None)
    if kind != "function":
        problem = f"tools of type {quote(kind)} are not supported; offer it as a function"
        raise omni.InvalidRequest(problem, param, "unsupported_parameter")
    function = {key: value for key, value in function.items() if value != _TOOL_DEFAULTS.get(key)}
    return {"type": "function", "function": function}


def chat_tool_choice(choice: Any) -> Any:
    names_tool = isinstance(choice, dict) and choice.get("type") == "function"
    return chat_tool(choice, "tool_choice") if names_tool else choice
