"""An endpoint's chunks as a thinker's output."""

import secrets
from dataclasses import dataclass
from typing import Any

from omni import Completion, FunctionCall, Payload
from omni.engine import Reasoning, ReasoningSplitter, Release
from stages.endpoint.body import arguments_text

_REASONS = ("stop", "length", "tool_calls", "content_filter")
_IGNORED_BY_OLLAMA = ("top_k", "repetition_penalty", "logit_bias")  # it neither reads nor refuses these


@dataclass
class _PartialCall:
    index: int | None
    id: str | None = None
    name: str = ""
    arguments: str = ""


class RemoteCompletion:
    """One thread writes it. Another may read `pieces`, which only grows, and once `ended` all the rest."""

    def __init__(self, split_reasoning: bool) -> None:
        self.id = secrets.randbits(52)
        self.pieces: list[Payload] = []  # each is one `emit`
        self.ended = False
        self.error: Exception | None = None
        self.reason = "stop"
        self.usage = {"prompt_tokens": 0, "completion_tokens": 0, "cached_tokens": 0, "reasoning_tokens": 0}
        self.warnings: list[str] = []
        self._is_ollama = False
        self._splitter = ReasoningSplitter(False, {}) if split_reasoning else None
        self._calls: list[_PartialCall] = []

    def add_chunk(self, chunk: dict[str, Any]) -> None:
        if not self.pieces:
            self.pieces.append({})  # an empty `emit` accepts the request
        self._is_ollama |= chunk.get("system_fingerprint") == "fp_ollama"
        if usage := chunk.get("usage"):
            given = usage | (usage.get("prompt_tokens_details") or {}) | (usage.get("completion_tokens_details") or {})
            self.usage = {name: int(given.get(name) or 0) for name in self.usage}
        if choices := chunk.get("choices"):
            delta = choices[0].get("delta") or {}
            if thought := delta.get("reasoning_content") or delta.get("reasoning"):
                self._add([Reasoning(thought)])
            if text := delta.get("content") or delta.get("refusal"):
                self._add(self._splitter.push(Release([], text)) if self._splitter else [Release([], text)])
            for piece in delta.get("tool_calls") or ():
                self._add_to_call(piece)
            if choices[0].get("finish_reason") in _REASONS:
                self.reason = choices[0]["finish_reason"]

    def finish(self, body: dict[str, Any]) -> None:
        """Calls come last, since their pieces may alternate."""
        if self._splitter:
            self._add(self._splitter.flush())
        if "cache_salt" in body:  # most servers ignore it, and the count would then tell of other callers' prompts
            self.usage["cached_tokens"] = 0
        self._check_against(body)
        if not self.usage["reasoning_tokens"]:  # servers that do not count them send a piece for each
            thoughts = sum(piece["text"].reasoning is not None for piece in self.pieces if piece)
            self.usage["reasoning_tokens"] = min(thoughts, self.usage["completion_tokens"])
        for call in self._calls:
            (call.name + call.arguments).encode()  # raises for a lone surrogate
            call_id = call.id or f"call_{secrets.token_hex(8)}"
            default = "" if self.reason == "length" else "{}"  # a call that was cut after its name must not look whole
            self.pieces.append({"text": Completion(call=FunctionCall(call_id, call.name, call.arguments or default))})
        if self._calls and self.reason == "stop":
            self.reason = "tool_calls"

    def _check_against(self, body: dict[str, Any]) -> None:
        """Warn of the parts of the request that the server has ignored."""
        ignored = [name for name in _IGNORED_BY_OLLAMA if self._is_ollama and name in body]
        if body.get("tool_choice") == "required" and not self._calls and self.reason == "stop":
            ignored.append("tool_choice")
        self.warnings += [f"{name} was not followed by the endpoint" for name in ignored]
        if body.get("parallel_tool_calls") is False and len(self._calls) > 1:
            self.warnings.append("parallel_tool_calls was not followed by the endpoint, so only its first call is kept")
            del self._calls[1:]
        before, closed, _ = "".join(piece["text"].text for piece in self.pieces if piece).partition("</think>")
        if closed and "<think>" not in before:  # the chat template opened it
            self.warnings.append("the endpoint sent its thinking as text; start it with --reasoning-parser (vLLM)")

    def _add(self, parts: list[Release | Reasoning]) -> None:
        for part in parts:
            part.text.encode()  # raises unless it is text, with no lone surrogate
            if isinstance(part, Reasoning):
                self.pieces.append({"text": Completion(reasoning=part.text)})
            elif part.text:
                self.pieces.append({"text": Completion(part.text)})

    def _add_to_call(self, piece: dict[str, Any]) -> None:
        """Pieces of a call share an index. Some servers give all calls the same one, or none, and differing ids."""
        index = piece.get("index")
        call_id = piece.get("id")
        function = piece.get("function") or {}
        call = next((call for call in reversed(self._calls) if index in (None, call.index)), None)
        if call and function.get("name"):  # which may begin another call
            is_new = call_id != call.id if call_id and call.id else index is None
            call = None if is_new else call
        if call is None:
            call = _PartialCall(index)
            self._calls.append(call)
        call.id = call.id or call_id
        call.name = call.name or function.get("name") or ""
        call.arguments += arguments_text(function.get("arguments") or "")
