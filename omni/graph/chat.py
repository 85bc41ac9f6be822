"""A request's messages as the inputs of a graph's stages."""

import contextlib
import json
from typing import Any

from omni.config import Config
from omni.errors import InvalidRequest
from omni.graph.graph import Graph
from omni.types.payload import Payload, pack
from omni.types.request import MEDIA_INPUTS, Request, Turn


def chat_inputs(request: Request, graph: Graph, config: Config) -> Payload:
    """`messages` with a bare {"type": KIND} for each media part, and the media in lists of their own.

    A pipeline that takes no `messages` gets the last message's media, or else says its text.
    """
    last = request.messages[-1]
    if "messages" not in graph.inputs:
        return _media([last], graph, config) or _text_to_say(last, graph, config)
    if last.role != "tool" and all(part["type"] == "text" and not part["text"].strip() for part in last.content):
        raise InvalidRequest("the last message is empty; give it text or audio", "messages")
    uses_tools = request.tools or any(turn.tool_calls or turn.role == "tool" for turn in request.messages)
    if uses_tools and "tools" not in graph.inputs:
        raise InvalidRequest(f"{config.served_name} takes no tools; leave them out", "tools", "unsupported_parameter")

    messages = [_message(turn) for turn in request.messages]
    if config.system_prompt is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": [{"type": "text", "text": config.system_prompt}]})
    inputs = {"messages": messages} | _media(request.messages, graph, config)
    if request.tools:
        inputs["tools"] = [tool.model_dump(exclude_none=True) for tool in request.tools]
    return inputs


def _message(turn: Turn) -> dict[str, Any]:
    fields = turn.model_dump(include={"tool_calls", "tool_call_id", "name"}, exclude_none=True)
    for call in fields["tool_calls"]:
        # Templates write arguments as JSON themselves. What is not JSON stays as the model wrote it.
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            arguments = pack(json.loads(call["function"]["arguments"]), depth=8)
            json.dumps(arguments, ensure_ascii=False).encode()
            call["function"]["arguments"] = arguments
    role = "system" if turn.role == "developer" else turn.role
    parts = [part if part["type"] == "text" else {"type": part["type"]} for part in turn.content]
    return {"role": role, "content": parts} | {key: value for key, value in fields.items() if value}


def _media(turns: list[Turn], graph: Graph, config: Config) -> Payload:
    inputs: Payload = {}
    for turn in turns:
        for part in turn.content:
            if (kind := part["type"]) == "text":
                continue
            if MEDIA_INPUTS[kind] not in graph.inputs:
                problem = f"{config.served_name} does not take {kind} input; send only {_taken(graph)}"
                raise InvalidRequest(problem + graph.hint(MEDIA_INPUTS[kind]), "messages", "unsupported_modality")
            if turn.role != "user":
                raise InvalidRequest(f"{kind} belongs in a user message, not the {turn.role}'s", "messages")
            inputs.setdefault(MEDIA_INPUTS[kind], []).append(part[kind])
            if kind == "image" and "details" in graph.inputs:
                inputs.setdefault("details", []).append(part.get("detail", "auto"))
    return inputs


def _text_to_say(turn: Turn, graph: Graph, config: Config) -> Payload:
    talker = graph.stages.get(graph.roles["talker"])
    if not (talker and "text" in talker.inputs):
        raise InvalidRequest(f"{config.served_name} takes no messages of text, but {_taken(graph)}", "messages")
    text = "\n".join(part["text"] for part in turn.content).strip()
    if not text:
        raise InvalidRequest("the last message is empty; give it a text to say", "messages")
    return {"text": text}


def _taken(graph: Graph) -> str:
    """For an error: what the graph does take."""
    kinds = [kind for kind, port in MEDIA_INPUTS.items() if port in graph.inputs]
    if "messages" in graph.inputs or graph.roles["talker"] in graph.stages:
        kinds.insert(0, "text")
    return " and ".join(kinds) or f"inputs: {', '.join(graph.signature.inputs)}"
