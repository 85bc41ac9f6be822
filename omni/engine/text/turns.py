"""Write into a chat's turns what its template has no place for: who speaks, and tools."""

import json
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from omni.engine.text.tool_calls import CLOSE, MARKS, OPEN

Turn = Mapping[str, Any]  # its content is a string, or a list of parts

_TOOLS = """You can call these functions:
{tools}

To call one, answer with its name and arguments in this form, and nothing else:
{example}

If none of them is needed, answer in plain words."""
_AFTER_RESULTS = "\nNow answer the question in plain words."  # or a small model repeats the markup


def with_names(turns: Sequence[Turn]) -> list[Turn]:
    return [
        _around(turn, f"{turn['name']}: ") if turn.get("name") and turn["role"] != "tool" else turn for turn in turns
    ]


def with_tools(turns: Sequence[Turn], tools: Sequence[Any] | None) -> list[Turn]:
    """Tools go in the system turn, calls in the assistant's text, and their results in a turn of the user's."""
    written: list[Turn] = []
    for before, turn, after in zip([None, *turns], turns, [*turns[1:], None], strict=False):
        if turn["role"] != "tool":
            calls = [_call(**call["function"]) for call in turn.get("tool_calls", ())]
            plain = {"role": turn["role"], "content": turn["content"]}
            separator = "\n" if turn["content"] and calls else ""
            written.append(_around(plain, after=separator + "\n".join(calls)))
            continue
        result = _around({"role": "user", "content": turn["content"]}, f"{MARKS[2]}\n", f"\n{MARKS[3]}")
        if before and before["role"] == "tool":  # some templates insist that turns alternate
            result = _around(written.pop(), after="\n" + _text(result["content"]))
        written.append(result if after and after["role"] == "tool" else _around(result, after=_AFTER_RESULTS))
    if not tools:
        return written
    listed = "\n".join(_json({k: v for k, v in tool["function"].items() if k != "strict"}) for tool in tools)
    about = _TOOLS.format(tools=listed, example=_call("NAME", {"KEY": "VALUE"}))
    if written[0]["role"] == "system":
        return [_around(written[0], after=f"\n\n{about}"), *written[1:]]
    return [{"role": "system", "content": about}, *written]


def under_system(turns: Sequence[Turn], prompt: str) -> list[Turn]:
    """With `prompt` as the system turn. The caller's own instructions open the first turn of the user's."""
    system_turns = list(takewhile(lambda turn: turn["role"] == "system", turns))
    instructions = "\n\n".join(
        filter(None, (_text(turn["content"]).removeprefix(prompt).strip() for turn in system_turns))
    )
    rest = list(turns[len(system_turns) :])
    if instructions and rest and rest[0]["role"] == "user":
        rest[0] = _around(rest[0], f"{instructions}\n\n")
    elif instructions:
        rest.insert(0, {"role": "user", "content": instructions})
    return [{"role": "system", "content": prompt}, *rest]


def called_since_user(turns: Sequence[Turn]) -> set[str]:
    latest = takewhile(lambda turn: turn["role"] != "user", reversed(turns))
    return {call["function"]["name"] for turn in latest for call in turn.get("tool_calls", ())}


def _call(name: str, arguments: Any) -> str:
    return f"{OPEN}\n{_json({'name': name, 'arguments': arguments})}\n{CLOSE}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _around(turn: Turn, before: str = "", after: str = "") -> Turn:
    if isinstance(content := turn["content"], str):
        content = before + content + after
    else:
        first, last = ([{"type": "text", "text": text}] if text else [] for text in (before, after))
        content = [*first, *content, *last]
    return {**turn, "content": content}
