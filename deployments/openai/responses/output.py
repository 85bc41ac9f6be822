"""A reply's events as a response's. The last of them holds the whole response."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

import omni
from deployments.http import errors
from deployments.openai.chat import logprobs_of

Json = dict[str, Any]
CUT_SHORT = {"length": "max_output_tokens", "content_filter": "content_filter"}


class Output:
    """An event shares its values with the response, so each must be written out before the next is taken."""

    def __init__(self, settings: Json) -> None:
        self.items: list[Json] = []
        self.warnings: list[str] = []
        head: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
        }
        self.response: Json = head | settings | dict.fromkeys(["error", "incomplete_details", "usage"])
        self.response |= {"output": self.items, "warnings": self.warnings}
        self._open: Json | None = None  # the last item, while it may grow
        self._events = self._tokens = 0

    def begin(self) -> Iterator[Json]:
        yield self._event("created", response=self.response)
        yield self._event("in_progress", response=self.response)

    def take(self, event: omni.Event) -> Iterator[Json]:
        if isinstance(event, omni.TextDelta):
            self._tokens += len(event.tokens)
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            logprobs = logprobs_of(event.logprobs)["content"]
            yield from self._write("message", {"role": "assistant"}, part, event.text, logprobs=logprobs)
        elif isinstance(event, omni.ReasoningDelta):
            yield from self._write("reasoning", {"summary": []}, {"type": "reasoning_text", "text": ""}, event.text)
        elif isinstance(event, omni.ToolCall):
            yield from self._add("function_call", call_id=event.id, name=event.name, arguments="")
            self.items[-1]["arguments"] = event.arguments
            yield self._event("function_call_arguments.delta", **self._place(), delta=event.arguments)
            yield self._event(
                "function_call_arguments.done", **self._place(), name=event.name, arguments=event.arguments
            )
        elif isinstance(event, omni.Done):
            yield from self._end(event)

    def fail(self, error: omni.OmniError) -> Iterator[Json]:
        status, body = errors.describe(error)
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(
            status, "server_error"
        )  # the SDK knows no others
        yield from self._close("incomplete")
        self.response |= {"status": "failed", "error": {"code": code, "message": body["error"]["message"]}}
        yield self._event("failed", response=self.response)

    def _end(self, done: omni.Done) -> Iterator[Json]:
        reason = CUT_SHORT.get(done.finish_reason)
        used = done.usage
        self.warnings += done.warnings
        status = "incomplete" if reason else "completed"
        yield from self._close(status)
        kinds = {item["type"] for item in self.items}
        # Where the thinker does not count them, the tokens of thinking and of calls are not told apart.
        thought = used.completion_tokens - self._tokens if "reasoning" in kinds and "function_call" not in kinds else 0
        usage = {
            "input_tokens": used.prompt_tokens,
            "input_tokens_details": {"cached_tokens": used.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": used.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": used.reasoning_tokens or thought},
            "total_tokens": used.total_tokens,
        }
        self.response |= {"status": status, "incomplete_details": reason and {"reason": reason}, "usage": usage}
        yield self._event(status, response=self.response)

    def _write(self, kind: str, fields: Json, empty: Json, text: str, **lists: list[Any]) -> Iterator[Json]:
        if not (self._open and self._open["type"] == kind):
            yield from self._add(kind, **fields, content=[])
            self.items[-1]["content"].append(empty)
            yield self._event("content_part.added", **self._place(), content_index=0, part=empty)
        part = self.items[-1]["content"][0]
        for key, more in {"text": text, **lists}.items():
            part[key] += more
        yield self._event(f"{part['type']}.delta", **self._place(), content_index=0, delta=text, **lists)

    def _add(self, kind: str, **fields: Any) -> Iterator[Json]:
        yield from self._close("completed")
        prefix = {"message": "msg", "reasoning": "rs", "function_call": "fc"}[kind]
        self._open = {"id": _new_id(prefix), "type": kind, "status": "in_progress", **fields}
        self.items.append(self._open)
        yield self._event("output_item.added", output_index=len(self.items) - 1, item=self._open)

    def _close(self, status: str) -> Iterator[Json]:
        if item := self._open:
            for part in item.get("content", ()):
                whole = {key: part[key] for key in ("text", "logprobs") if key in part}
                yield self._event(f"{part['type']}.done", **self._place(), content_index=0, **whole)
                yield self._event("content_part.done", **self._place(), content_index=0, part=part)
            item["status"] = status
            self._open = None
            yield self._event("output_item.done", output_index=len(self.items) - 1, item=item)

    def _place(self) -> Json:
        return {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1}

    def _event(self, kind: str, **fields: Any) -> Json:
        self._events += 1
        return {"type": f"response.{kind}", "sequence_number": self._events - 1, **fields}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"  # not from the request's id, since a response's id gives its conversation
