"""The grammar of a reply, in llguidance's Lark: perhaps a <think> block, then text in a format, or tool calls."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from omni.engine.text import reasoning
from omni.engine.text.tool_calls import CallFormat
from omni.errors import InvalidRequest, quote
from omni.types.formats import closed
from omni.types.sampling import TextSampling

MAX_CALLS = 16  # in one reply
# As json.dumps writes it. With no other blank between values, none can run on.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_OBJECT = {"type": "object"}
# llguidance would otherwise follow fixed text to its end within one step, and `(a{1000}){1000}` has a megabyte of it.
_OPTIONS = '%llguidance {"no_forcing": true}'


@dataclass(frozen=True)
class LarkRule:
    """The part of a grammar that a user wrote."""

    lark: str
    param: str  # where in the request
    fallback: str | None = None  # what will do if it does not compile


@dataclass(frozen=True)
class ReplyShape:
    """What a reply may be."""

    format: LarkRule | None
    tools: dict[str, LarkRule]  # by name, the arguments of those that may be called
    must_call: bool
    calls: int  # at most
    strict: bool  # whether the caller was promised valid output

    @property
    def free_text(self) -> bool:
        return not (self.format or self.must_call)


def shape_of(
    settings: TextSampling, tools: Sequence[dict[str, Any]], trained: bool, called: Collection[str] = ()
) -> ReplyShape | None:
    """None if the reply is free. A model that was `trained` on tools writes its own calls unless asked for more.

    `called` are the tools that it has called since the user's last message.
    """
    choice = settings.tool_choice
    functions = {f"tools.{at}": each["function"] for at, each in enumerate(tools)}
    must_call = choice not in ("auto", "none")
    if isinstance(choice, dict):
        functions = {at: each for at, each in functions.items() if each["name"] == choice["function"]["name"]}
    if must_call and not functions:
        wanted = f"the tool {quote(choice['function']['name'])}" if isinstance(choice, dict) else "a tool"
        raise InvalidRequest(f"tool_choice asks for {wanted}, and tools has none such; add it", "tool_choice")
    functions = {} if choice == "none" else functions
    format = None if must_call else _format(settings.response_format or {"type": "text"})
    if format and not trained:  # it would copy its last call for ever, and never open the format
        functions = {at: each for at, each in functions.items() if each["name"] not in called}
    strict = bool(format or must_call or any(each.get("strict") for each in functions.values()))
    if not strict and (trained or not functions):
        return None
    rules = {each["name"]: _arguments(each, f"{at}.function.parameters") for at, each in functions.items()}
    if len(rules) < len(functions):
        raise InvalidRequest("two tools have the same name; rename one", "tools")
    # A model that never learnt to end a run of calls repeats its first one.
    calls = MAX_CALLS if trained and settings.parallel_tool_calls and isinstance(choice, str) else 1
    return ReplyShape(format, rules, must_call, calls, strict)


def check_settings(shape: ReplyShape, settings: TextSampling) -> None:
    """Refuse what would end a reply in the middle of its grammar, or keep it from ending."""
    for name in ("stop", "stop_token_ids", "ignore_eos", "min_tokens", "beam_width"):
        if getattr(settings, name) != TextSampling.model_fields[name].default and (shape.strict or name != "stop"):
            held = "response_format" if shape.format else "these tools"
            raise InvalidRequest(f"{name} cannot be used with {held}; leave out one of them", name)


def _format(format: dict[str, Any]) -> LarkRule | None:
    match format["type"]:
        case "json_object":
            lark = _json(_ANY_OBJECT)
        case "json_schema":
            lark = _json(format["json_schema"]["schema"])
        case "regex":
            pattern = format["regex"]
            if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it
                raise InvalidRequest("the regex ends in a lone backslash; double it or remove it", "response_format")
            lark = f"/{regex_to_lark(pattern)}/"
        case "choice":
            lark = " | ".join(map(_literal, dict.fromkeys(format["choices"])))
        case _:
            return None
    return LarkRule(lark, "response_format")


def _arguments(function: dict[str, Any], param: str) -> LarkRule:
    schema = _ANY_OBJECT | closed(function.get("parameters") or {"properties": {}})
    if schema["type"] != "object":
        raise InvalidRequest(f"{param} must have the type object; make it a property of one", param)
    if function.get("strict"):
        return LarkRule(_json(schema), param)
    return LarkRule(_json(schema, lenient=True, coerce_one_of=True), param, _json(_ANY_OBJECT))


def _json(schema: dict[str, Any], **options: bool) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING | options})


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def to_lark(shape: ReplyShape, thinking: str | None, token_of: Callable[[str], int | None], format: CallFormat) -> str:
    """`thinking` is None, "may" or "open". `token_of` gives the id of a mark that is a control token."""
    rules: list[str] = []

    def mark(text: str) -> str:
        return _literal(text) if (token := token_of(text)) is None else f"<[{token}]>"

    def text_around(name: str, end: str) -> None:
        """Defines `NAME`, any text without the mark, and `name_mark`, such text and then the mark."""
        rules.append(f"{name.upper()}: ANY & ~(ANY {_literal(end)} ANY)")
        if token_of(end) is None:
            rules.append(f"{name}_mark[lazy]: ANY {_literal(end)}")
        else:
            rules.append(f"{name}_mark: {name.upper()} {mark(end)}")

    replies = []
    if shape.format:
        replies.append("format")
        rules.append(f"format: {shape.format.lark}")
    if shape.tools:
        calls = []
        for at, (name, arguments) in enumerate(shape.tools.items()):
            calls.append(_literal(f'{{"name": {_literal(name)}, "arguments": ') + f" arguments_{at}")
            rules.append(f"arguments_{at}: {arguments.lark}")
        rules.append(f'call: ({" | ".join(calls)}) "}}"')
        close = mark(format.close) if format.close else ""
        if format.is_list:
            start, between, end = '" "? "["', '", "', f'"]" {close}'
        else:
            start, between, end = '"\\n"', f'"\\n" {close} "\\n" {mark(format.open)} "\\n"', f'"\\n" {close}'
        more = f"({between} call){{0,{shape.calls - 1}}}" if shape.calls > 1 else ""
        rules.append(f"calls: {start} call {more} {end}")
        if shape.free_text:
            text_around("text", format.open)
            replies += ["TEXT", "text_mark calls"]
        else:
            replies.append(f"{mark(format.open)} calls")
    thought = ""
    if thinking and not (shape.free_text and token_of(reasoning.CLOSE) is None):  # free text has room for the block
        text_around("thought", reasoning.CLOSE)
        thought = 'thought_mark "\\n\\n" '
        thought = thought if thinking == "open" else f"({mark(reasoning.OPEN)} {thought})? "
    return "\n".join([_OPTIONS, f"start: {thought}({' | '.join(replies)})", "ANY: /(?s:.*)/", *rules])
