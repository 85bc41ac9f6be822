"""A request as the body of a streamed chat completion."""

import base64
import io
import json
from collections.abc import Iterator
from typing import Any

from PIL import Image

from omni import InvalidRequest, Limits, Payload, Task, transcribed
from omni.media import decode_image, file_bytes
from stages.lite.sampling import SENT_ON


def body_of(task: Task, inputs: Payload, model: str, limits: Limits) -> dict[str, Any]:
    """It has only the settings that were given, so the endpoint's own defaults hold."""
    sources, details = inputs.get("images", ()), dict(enumerate(inputs.get("details", ())))
    pictures = (_picture(source, details.get(at, "auto"), limits, at) for at, source in enumerate(sources))
    heard = iter(inputs.get("transcripts", ()))
    body = {name: task.sampling[name] for name in SENT_ON if task.sampling.get(name) not in (None, [], {})}
    if inputs.get("tools"):
        body["tools"] = inputs["tools"]
    else:  # OpenAI refuses these without tools, and clients send them unasked
        body.pop("parallel_tool_calls", None)
        if body.get("tool_choice") in ("auto", "none"):
            del body["tool_choice"]
    if (thinks := task.sampling.get("reasoning")) is not None:
        body["chat_template_kwargs"] = {"enable_thinking": thinks}
    return body | {
        "model": model,
        "messages": [_message(turn, pictures, heard) for turn in inputs["messages"]],
        "seed": task.seed % 2**31,  # some take no more bits
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def _message(turn: dict[str, Any], pictures: Iterator[dict[str, Any]], heard: Iterator[str]) -> dict[str, Any]:
    def text(parts: list[dict[str, Any]]) -> str:
        return str(transcribed([{"content": parts}], heard)[0]["content"])

    content: Any = turn["content"]
    if any(part["type"] == "image" for part in content):
        content = [
            next(pictures, None) if p["type"] == "image" else {"type": "text", "text": text([p])} for p in content
        ]
        if None in content:
            raise InvalidRequest("give media as parts of the request's `messages`, not among its inputs", "inputs")
    else:
        content = text(content)  # a string is what every server takes
    calls = [_call(**call["function"]) | {"id": call["id"]} for call in turn.get("tool_calls", ())]
    return turn | {"content": content} | ({"tool_calls": calls} if calls else {})


def _call(name: str, arguments: Any) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"type": "function", "function": {"name": name, "arguments": text}}


def _picture(source: Any, detail: str, limits: Limits, at: int) -> dict[str, Any]:
    """JPEG and PNG go as they came, since all servers read those."""
    pixels = decode_image(source, limits, what := f"image part {at + 1}")
    data = b"" if isinstance(source, dict) and "pixels" in source else file_bytes(source, what)
    if not data.startswith((b"\xff\xd8", b"\x89PNG")):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        data = file.getvalue()
    url = f"data:image/{'jpeg' if data[0] == 0xFF else 'png'};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url} | ({} if detail == "auto" else {"detail": detail})}
