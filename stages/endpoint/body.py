"""A request as the body of a streamed chat completion."""

import base64
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from PIL import Image

from omni import InvalidRequest, Limits, Payload, Task, transcribed
from omni.media import decode_image, file_bytes
from stages.endpoint.settings import FORWARDED, TOOL_SETTINGS
from stages.endpoint.turns import in_order

_EFFORTS: dict[bool | str, str] = {False: "none", True: "medium"}


def request_body(task: Task, inputs: Payload, model: str, limits: Limits) -> dict[str, Any]:
    """It has only the settings that were given, so the endpoint's own defaults hold."""
    sources = inputs.get("images", ())
    details = dict(enumerate(inputs.get("details", ())))
    images = (_image_part(source, details.get(at, "auto"), limits, at) for at, source in enumerate(sources))
    transcripts = iter(inputs.get("transcripts", ()))
    body = {name: task.sampling[name] for name in FORWARDED if task.sampling.get(name) not in (None, [], {})}
    if "repetition_penalty" in body:
        body["repeat_penalty"] = body["repetition_penalty"]  # llama.cpp's name
    if "response_format" in body:
        body["response_format"] = _format(body["response_format"])
    if task.seed_given:
        body["seed"] = task.seed % 2**31  # some take no more bits
    if task.cache_salt:
        body["cache_salt"] = task.cache_salt.hex()
    body |= _tools(inputs.get("tools") or [], task.sampling) | _thinking(task.sampling.get("reasoning"))
    return body | {
        "model": model,
        "messages": in_order([_message(turn, images, transcripts) for turn in inputs["messages"]]),
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def _format(format: dict[str, Any]) -> dict[str, Any]:
    if (kind := format["type"]) in ("regex", "choice"):  # Ollama would answer with free text
        problem = f"an endpoint cannot be held to a {kind}; give a JSON schema with a pattern or an enum"
        raise InvalidRequest(problem, "response_format", "unsupported_parameter")
    if kind != "json_schema":
        return format
    name = re.sub(r"[^A-Za-z0-9_-]", "_", format[kind].get("name") or "reply")[:64]  # OpenAI needs one like this
    return format | {kind: format[kind] | {"name": name}}


def _tools(tools: list[dict[str, Any]], sampling: dict[str, Any]) -> dict[str, Any]:
    """Only those that may be called, since Ollama reads no `tool_choice`, and llama.cpp none that names a tool."""
    settings = {name: sampling[name] for name in TOOL_SETTINGS if name in sampling}
    if isinstance(choice := settings.get("tool_choice"), dict):
        tools = [tool for tool in tools if tool["function"]["name"] == choice["function"]["name"]]
        choice = settings["tool_choice"] = "required"
    if choice == "required" and not tools:
        raise InvalidRequest("tool_choice asks for a tool that is not among tools; add it", "tool_choice")
    return settings | {"tools": tools} if tools and choice != "none" else {}  # OpenAI refuses the settings alone


def _thinking(reasoning: bool | str | None) -> dict[str, Any]:
    """OpenAI and Ollama read the level, and a chat template the switch."""
    if reasoning is None:
        return {}
    effort = _EFFORTS.get(reasoning, reasoning)
    return {"reasoning_effort": effort, "chat_template_kwargs": {"enable_thinking": effort not in ("none", "minimal")}}


def _message(turn: dict[str, Any], images: Iterator[dict[str, Any]], transcripts: Iterator[str]) -> dict[str, Any]:
    def text(parts: list[dict[str, Any]]) -> str:
        return transcribed([{"content": parts}], transcripts)[0]["content"]

    def converted(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] != "image":
            return {"type": "text", "text": text([part])}
        if (image := next(images, None)) is None:
            raise InvalidRequest("give media as parts of the request's `messages`, not among its inputs", "inputs")
        return image

    parts = turn["content"]
    has_image = any(part["type"] == "image" for part in parts)
    message = turn | {"content": list(map(converted, parts)) if has_image else text(parts)}  # all servers take a string
    if calls := turn.get("tool_calls"):
        message["tool_calls"] = [_tool_call(call["id"], **call["function"]) for call in calls]
    return message


def _tool_call(call_id: str, name: str, arguments: object) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments_text(arguments)}, "id": call_id}


def arguments_text(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _image_part(source: Any, detail: str, limits: Limits, at: int) -> dict[str, Any]:
    """JPEG and PNG go as they came, since all servers read those."""
    what = f"image part {at + 1}"
    pixels = decode_image(source, limits, what)
    data = b"" if isinstance(source, dict) and "pixels" in source else file_bytes(source, what)
    if not data.startswith((b"\xff\xd8", b"\x89PNG")):
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "PNG")
        data = file.getvalue()
    url = f"data:image/{'jpeg' if data[0] == 0xFF else 'png'};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url} | ({} if detail == "auto" else {"detail": detail})}
