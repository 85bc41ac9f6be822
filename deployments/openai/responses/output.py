"""A reply's events as a response's. The last of them holds the whole response."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import omni
from deployments.http import errors
from deployments.http.bodies import Json
from deployments.http.responses import token_usage
from deployments.openai.chat import logprobs_of
from deployments.openai.items import INCOMPLETE_REASONS, new_id

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}


class ResponseWriter:
    """An event shares its values with the response, so each must be written out before the next is taken."""

    def __init__(self, settings: Json, warnings: list[str]) -> None:
        self.items: list[Json] = []
        self.warnings = warnings
        # Its id gives its conversation to whoever names it, so it is not the request's, which others could guess.
        self.response: Json = {"id": new_id("resp", 32), "object": "response", "created_at": int(time.time())}
        self.response |= settings | {"status": "in_progress", "error": None, "incomplete_details": None, "usage": None}
        self.response |= {"output": self.items, "warnings": self.warnings}
        self._open: Json | None = None  # the last item, while it may grow
        self._sequence_numbers = itertools.count()
        self._text_tokens = 0

    def begin(self) -> Iterator[Json]:
        yield self._event("created", response=self.response)
        yield self._event("in_progress", response=self.response)

    def on_event(self, event: omni.Event) -> Iterator[Json]:
        if isinstance(event, omni.TextDelta):
            self._text_tokens += len(event.tokens)
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            logprobs = logprobs_of(event.logprobs)["content"]
            yield from self._write("message", {"role": "assistant"}, part, event.text, logprobs=logprobs)
        elif isinstance(event, omni.ReasoningDelta):
            yield from self._write("reasoning", {"summary": []}, {"type": "reasoning_text", "text": ""}, event.text)
        elif isinstance(event, omni.ToolCall):
            yield from self._add("function_call", call_id=event.id, name=event.name, arguments="")
            self.items[-1]["arguments"] = event.arguments
            ids = self._position()
            yield self._event("function_call_arguments.delta", **ids, delta=event.arguments)
            yield self._event("function_call_arguments.done", **ids, name=event.name, arguments=event.arguments)
        elif isinstance(event, omni.Done):
            yield from self._end(event)

    def fail(self, error: omni.OmniError) -> Iterator[Json]:
        codes = {400: "invalid_prompt", 429: "rate_limit_exceeded"}  # the SDK knows no others
        code = codes.get(errors.status_of(error), "server_error")
        yield from self._close("incomplete")
        self.response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        yield self._event("failed", response=self.response)

    def _end(self, done: omni.Done) -> Iterator[Json]:
        reason = INCOMPLETE_REASONS.get(done.finish_reason)
        self.warnings += done.warnings
        status = "incomplete" if reason else "completed"
        yield from self._close(status)
        reasoning_tokens = done.usage.reasoning_tokens
        kinds = {item["type"] for item in self.items}
        # Where the thinker does not count them, the tokens of thinking and of calls are not told apart.
        if not reasoning_tokens and "reasoning" in kinds and "function_call" not in kinds:
            reasoning_tokens = done.usage.completion_tokens - self._text_tokens
        usage = token_usage(done.usage) | {
            "input_tokens_details": {"cached_tokens": done.usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }
        self.response |= {"status": status, "incomplete_details": reason and {"reason": reason}, "usage": usage}
        yield self._event(status, response=self.response)

    def _write(self, kind: str, fields: Json, empty: Json, text: str, **lists: list[Any]) -> Iterator[Json]:
        if not (self._open and self._open["type"] == kind):
            yield from self._add(kind, **fields, content=[])
            self.items[-1]["content"].append(empty)
            yield self._event("content_part.added", **self._position(), content_index=0, part=empty)
        part = self.items[-1]["content"][0]
        for key, more in {"text": text, **lists}.items():
            part[key] += more
        yield self._event(f"{part['type']}.delta", **self._position(), content_index=0, delta=text, **lists)

    def _add(self, kind: str, **fields: Any) -> Iterator[Json]:
        yield from self._close("completed")
        self._open = {"id": new_id(_ID_PREFIXES[kind], 32), "type": kind, "status": "in_progress", **fields}
        self.items.append(self._open)
        yield self._event("output_item.added", output_index=len(self.items) - 1, item=self._open)

    def _close(self, status: str) -> Iterator[Json]:
        if item := self._open:
            for part in item.get("content", ()):
                whole = {key: part[key] for key in ("text", "logprobs") if key in part}
                yield self._event(f"{part['type']}.done", **self._position(), content_index=0, **whole)
                yield self._event("content_part.done", **self._position(), content_index=0, part=part)
            item["status"] = status
            self._open = None
            yield self._event("output_item.done", output_index=len(self.items) - 1, item=item)

    def _position(self) -> Json:
        return {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}
