"""Take tool calls out of a reply as it comes, so that no part of their markup is shown or spoken."""

import json
import re
from dataclasses import dataclass, replace

from omni.engine.text.detokenizer import HeldText, Release, may_start

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
MARKS = (OPEN, CLOSE, "<tool_response>", "</tool_response>")
_WELL_FORMED_END = "}\n" + CLOSE  # a JSON string has no bare line break
_LOOSE_CALL = re.compile(r'\s*\{\s*"name"\s*:\s*"([\w.-]*)"\s*(?:,\s*"arguments"\s*:\s*)?')


@dataclass(frozen=True)
class ParsedCall:
    name: str
    arguments: str  # JSON, unless the model wrote something else or was cut off


class CallSplitter:
    """A token that is partly markup gives up its text and is itself withheld. Blank tokens beside a call go with it."""

    def __init__(self, well_formed: bool = False, only_first: bool = False) -> None:
        """A grammar may make calls `well_formed`, and allow them `only_first`. A mark within JSON is then text."""
        self._well_formed = well_formed
        self._only_first = only_first
        self._held = HeldText()  # blank, or perhaps the start of markup
        self._body: str | None = None  # of the open call
        self._after_call = self._is_text = False

    @property
    def in_call(self) -> bool:
        return self._body is not None

    def push(self, release: Release) -> list[Release | ParsedCall]:
        if self._body is not None:
            end = _WELL_FORMED_END if self._well_formed else CLOSE
            body, closed, rest = (self._body + release.text).partition(end)
            self._body = None if closed else body
            self._after_call = True
            parse = _parse_loosely if self._well_formed else _parse
            return [parse(body), *self.push(Release([], rest))] if closed else []
        if self._only_first and not self._after_call:
            self._is_text |= not may_start(OPEN, self._held.text + release.text)
            if self._is_text:
                return [*self._held.take_all(), release]
        if release.text in MARKS[1:] or (self._after_call and not release.text.strip()):
            return []
        self._after_call = False
        self._held.releases.append(release)
        text = self._held.text
        at, opened = self._held.find(OPEN)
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
        return out + self.push(Release([], text[at + len(OPEN) :]))

    def flush(self) -> list[Release | ParsedCall]:
        held = self._held.take_all()
        body = self._body
        self._body = None
        return [*held] if body is None else [_parse(body)]


def _parse(body: str) -> ParsedCall:
    try:
        call = json.loads(body)
        name = call["name"]
        arguments = call.get("arguments", {})
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        (name + arguments).encode()  # raises unless both are text, with no lone surrogate
        return ParsedCall(name, arguments)
    except (ValueError, KeyError, TypeError, RecursionError):
        return _parse_loosely(body)


def _parse_loosely(body: str) -> ParsedCall:
    loose = _LOOSE_CALL.match(body)
    return ParsedCall(loose[1], body[loose.end() :].strip()) if loose else ParsedCall("", body.strip())
