"""Take tool calls out of a reply as it comes, so that no part of their markup is shown or spoken."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from omni.engine.text.detokenizer import HeldText, Release, may_start

_LOOSE_CALL = re.compile(r'[\s,\[]*\{\s*"name"\s*:\s*"([\w.-]*)"\s*(?:,\s*"arguments"\s*:\s*)?')
_NAMED_CALL = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", re.DOTALL)  # of Mistral's newer models
_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]*)>")
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]*)>\n?(.*?)\n?</parameter>", re.DOTALL)
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as Qwen3.5's template writes earlier calls


@dataclass(frozen=True)
class CallFormat:
    """How a model marks its calls: each by itself, or all as one JSON list that ends the reply."""

    open: str
    close: str = ""
    is_list: bool = False
    other_marks: tuple[str, ...] = ()

    @property
    def marks(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.open, self.close, *self.other_marks)))

    def written(self, calls: Sequence[Mapping[str, Any]]) -> str:
        texts = [json.dumps({key: call[key] for key in ("name", "arguments")}, ensure_ascii=False) for call in calls]
        if self.is_list and texts:
            return f"{self.open}[{', '.join(texts)}]{self.close}"
        return "\n".join(f"{self.open}\n{text}\n{self.close}" for text in texts)


HERMES = CallFormat("<tool_call>", "</tool_call>", other_marks=("<tool_response>", "</tool_response>"))
MISTRAL = CallFormat("[TOOL_CALLS]", is_list=True, other_marks=("[CALL_ID]", "[ARGS]"))
PHI = CallFormat("<|tool_call|>", "<|/tool_call|>", is_list=True, other_marks=("<|tool|>", "<|/tool|>"))
GRANITE = CallFormat("<|tool_call|>", is_list=True)


def format_of(template: str) -> CallFormat | None:
    """None for a model that was not trained on tools."""
    signs = {MISTRAL.open: MISTRAL, "<|/tool|>": PHI, GRANITE.open: GRANITE, HERMES.open: HERMES}
    return next((format for sign, format in signs.items() if sign in template and "tools" in template), None)


@dataclass(frozen=True)
class ParsedCall:
    name: str
    arguments: str  # JSON, unless the model wrote something else or was cut off


class CallSplitter:
    """A token that is partly markup gives up its text and is itself withheld. Blank tokens beside a call go with it."""

    def __init__(
        self,
        well_formed: bool = False,
        only_first: bool = False,
        format: CallFormat = HERMES,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """A grammar may make calls `well_formed`, and allow them `only_first`. A mark within JSON is then text."""
        self._format = format
        self._schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        self._well_formed = well_formed
        self._only_first = only_first
        self._held = HeldText()  # blank, or perhaps the start of markup
        self._body: str | None = None  # of the open call
        self._after_call = self._is_text = False

    @property
    def in_call(self) -> bool:
        return self._body is not None

    def push(self, release: Release) -> list[Release | ParsedCall]:
        format = self._format
        if self._body is not None and format.is_list:
            self._body += release.text
            return []
        if self._body is not None:
            end = f"}}\n{format.close}" if self._well_formed else format.close  # a JSON string has no bare line break
            body, closed, rest = (self._body + release.text).partition(end)
            self._body = None if closed else body
            self._after_call = True
            parse = _parse_loosely if self._well_formed else self._parse
            return [parse(body), *self.push(Release([], rest))] if closed else []
        if self._only_first and not self._after_call:
            self._is_text |= not may_start(format.open, self._held.text + release.text)
            if self._is_text:
                return [*self._held.take_all(), release]
        if release.text in format.marks[1:] or (self._after_call and not release.text.strip()):
            return []
        self._after_call = False
        self._held.releases.append(release)
        text = self._held.text
        at, opened = self._held.find(format.open)
        out: list[Release | ParsedCall] = []
        before = text[:at]
        while before.strip() and before.startswith(self._held.releases[0].text):  # blanks at the end stay held
            first = self._held.releases.pop(0)
            before = before[len(first.text) :]
            out.append(first)
        if not opened:
            return out
        held = self._held.take_all()
        if before.strip():
            out.append(replace(held[0], tokens=[], text=before))
        self._body = ""
        return out + self.push(Release([], text[at + len(format.open) :]))

    def flush(self) -> list[Release | ParsedCall]:
        held = self._held.take_all()
        body = self._body
        self._body = None
        if body is None:
            return [*held]
        return [*self._parse_list(body)] if self._format.is_list else [self._parse(body)]

    def _parse(self, body: str) -> ParsedCall:
        if function := _XML_FUNCTION.match(body):
            return _parse_xml(function[1], body, self._schemas.get(function[1], {}))
        try:
            return _from_json(json.loads(body))
        except _MALFORMED:
            return _parse_loosely(body)

    def _parse_list(self, body: str) -> Iterator[ParsedCall]:
        """If it is cut off, the calls before the last are still whole."""
        if _NAMED_CALL.match(body):
            for part in body.split(self._format.open):
                named = _NAMED_CALL.match(part)
                yield ParsedCall(named[1], named[2].strip()) if named else _parse_loosely(part)
            return
        close, open = map(re.escape, (self._format.close, self._format.open))
        opening = re.compile(rf"[\s,]*+(?:\]?\s*+(?:{close})?\s*+{open}\s*+)?\[?\s*+")  # also of a further list
        rest = body
        while (rest := opening.sub("", rest, count=1)) and not rest.startswith("]"):
            try:
                value, end = json.JSONDecoder().raw_decode(rest)
                yield _from_json(value)
            except _MALFORMED:
                yield _parse_loosely(rest)
                return
            rest = rest[end:]
            if rest.strip() == self._format.close:
                return


def _from_json(call: Any) -> ParsedCall:
    name = call["name"]
    arguments = call.get("arguments", {})
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    (name + arguments).encode()  # raises unless both are text, with no lone surrogate
    return ParsedCall(name, arguments)


def _parse_xml(name: str, body: str, schema: Mapping[str, Any]) -> ParsedCall:
    """Qwen3.5 writes bare values, so only the schema tells the string 1 from the number."""
    arguments = {}
    for key, text in _XML_PARAMETER.findall(body):
        arguments[key] = text
        properties = schema.get("properties")
        if not _takes_text(properties.get(key) if isinstance(properties, dict) else None, text, schema):
            with contextlib.suppress(*_MALFORMED):
                value = _PYTHON_WORDS[text] if text in _PYTHON_WORDS else json.loads(text)
                json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
                arguments[key] = value
    written = json.dumps(arguments, ensure_ascii=False)
    return ParsedCall(name, written if "</function>" in body else written[:-1])  # one that was cut off is no JSON


def _takes_text(schema: Any, text: str, root: Mapping[str, Any]) -> bool:
    options = list(_alternatives(schema, root))
    kinds = str([option.get("type") for option in options])
    if text in ("null", "None") and "null" in kinds:
        return False
    return "string" in kinds or any(text in (option.get("enum") or [option.get("const")]) for option in options)


def _alternatives(schema: Any, root: Mapping[str, Any], depth: int = 3) -> Iterator[Mapping[str, Any]]:
    """With those that it refers to, as pydantic writes an enum."""
    if not (isinstance(schema, dict) and depth):
        return
    yield schema
    _, section, name = ["", "", *str(schema.get("$ref")).split("/")][-3:]
    referred = [root[section].get(name)] if isinstance(root.get(section), dict) else []
    for each in [*referred, *(each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key) or ())]:
        yield from _alternatives(each, root, depth - 1)


def _parse_loosely(body: str) -> ParsedCall:
    loose = _LOOSE_CALL.match(body)
    return ParsedCall(loose[1], body[loose.end() :].strip()) if loose else ParsedCall("", body.strip())
