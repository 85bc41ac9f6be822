"""Write into a chat's turns what its template has no place for: who speaks, and tools; and mend their order."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from omni.engine.text.tool_calls import HERMES, MISTRAL, PHI, CallFormat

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
            written.append(_with_written_calls(turn, HERMES))
            continue
        result = _around({"role": "user", "content": turn["content"]}, "<tool_response>\n", "\n</tool_response>")
        if before and before["role"] == "tool":  # some templates insist that turns alternate
            result = _around(written.pop(), after="\n" + _text(result["content"]))
        written.append(result if after and after["role"] == "tool" else _around(result, after=_AFTER_RESULTS))
    if not tools:
        return written
    listed = "\n".join(_json({k: v for k, v in tool["function"].items() if k != "strict"}) for tool in tools)
    about = _TOOLS.format(tools=listed, example=HERMES.written([{"name": "NAME", "arguments": {"KEY": "VALUE"}}]))
    if written[0]["role"] == "system":
        return [_around(written[0], after=f"\n\n{about}"), *written[1:]]
    return [{"role": "system", "content": about}, *written]


def for_trained(turns: Sequence[Turn], tools: Sequence[Any] | None, format: CallFormat, template: str) -> list[Turn]:
    """For a model that was trained on tools, in the form that its template reads."""
    written = list(turns) if "tool_calls" in template else [_with_written_calls(turn, format) for turn in turns]
    if format == MISTRAL:
        drops_system = "loop.last and system_message" in template and written[-1]["role"] != "user"
        return [_with_short_ids(turn) for turn in (_system_in_last_question(written) if drops_system else written)]
    if format == PHI and tools:
        if written[0]["role"] != "system":
            written.insert(0, {"role": "system", "content": "You are a helpful assistant with some tools."})
        written[0] = {**written[0], "tools": _json([tool["function"] for tool in tools])}
    return written


def _with_written_calls(turn: Turn, format: CallFormat) -> Turn:
    calls = format.written([call["function"] for call in turn.get("tool_calls", ())])
    separator = "\n" if turn["content"] and calls else ""
    return _around({"role": turn["role"], "content": turn["content"]}, after=separator + calls)


def _system_in_last_question(turns: list[Turn]) -> list[Turn]:
    """Where Mistral Nemo's template puts it, but only if nothing follows that turn."""
    system, *rest = turns
    questions = [at for at, turn in enumerate(rest) if turn["role"] == "user"]
    if system["role"] != "system" or not questions:
        return turns
    rest[questions[-1]] = _around(rest[questions[-1]], _text(system["content"]) + "\n\n")
    return rest


def _with_short_ids(turn: Turn) -> Turn:
    """Mistral's template takes only ids of nine letters and digits."""

    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if "tool_calls" in turn:
        return {**turn, "tool_calls": [call | {"id": short(call["id"])} for call in turn["tool_calls"]]}
    return {**turn, "tool_call_id": short(turn.get("tool_call_id", ""))} if turn["role"] == "tool" else turn


def alternating(turns: Sequence[Turn]) -> list[Turn]:
    """For a strict template: one system turn at most, and then the user and the assistant in turn.

    A call has neither, as when the assistant opens it, or the user speaks twice.
    """
    mended: list[Turn] = []
    for turn in turns:
        is_first = all(each["role"] == "system" for each in mended)
        if turn["role"] == "system" and not is_first:
            turn = {**turn, "role": "user"}
        if turn["role"] == "assistant" and is_first:
            mended.append({"role": "user", "content": ""})
        if turn["role"] == "user" and mended and mended[-1]["role"] == "tool":
            mended.append({"role": "assistant", "content": "..."})  # calls and results count as no turn
        last = mended[-1] if mended else {}
        if last.get("role") == turn["role"] != "tool" and "tool_calls" not in last:
            turn = {**last, **_around(turn, before=_text(mended.pop()["content"]) + "\n\n")}
        mended.append(turn)
    return mended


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
