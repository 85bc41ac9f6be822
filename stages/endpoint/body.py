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
from stages.endpoint.spec import FORWARDED, TOOL_SETTINGS
from stages.endpoint.turns import in_order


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
    effort = {False: "none", True: "medium"}[reasoning] if isinstance(reasoning, bool) else reasoning
    return {"reasoning_effort": effort, "chat_template_kwargs": {"enable_thinking": effort not in ("none", "minimal")}}


def _message(turn: dict[str, Any], images: Iterator[dict[str, Any]], transcripts: Iterator[str]) -> dict[str, Any]:
    def text(parts: list[dict[str, Any]]) -> str:
        return str(transcribed([{"content": parts}], transcripts)[0]["content"])

    content: Any = turn["content"]
    if any(part["type"] == "image" for part in content):
        content = [next(images, None) if p["type"] == "image" else {"type": "text", "text": text([p])} for p in content]
        if None in content:
            raise InvalidRequest("give media as parts of the request's `messages`, not among its inputs", "inputs")
    else:
        content = text(content)  # a string is what every server takes
    calls = [_call(**call["function"]) | {"id": call["id"]} for call in turn.get("tool_calls", ())]
    return turn | {"content": content} | ({"tool_calls": calls} if calls else {})


def _call(name: str, arguments: Any) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"type": "function", "function": {"name": name, "arguments": text}}


def _image_part(source: Any, detail: str, limits: Limits, at: int) -> dict[str, Any]:
    """JPEG and PNG go as they came, since all servers read those."""
    pixels = decode_image(source, limits, what := f"image part {at + 1}")
    data = b"" if isinstance(source, dict) and "pixels" in source else file_bytes(source, what)
    if not data.startswith((b"\xff\xd8", b"\x89PNG")):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        data = file.getvalue()
    url = f"data:image/{'jpeg' if data[0] == 0xFF else 'png'};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url} | ({} if detail == "auto" else {"detail": detail})}
