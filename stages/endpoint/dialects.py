"""The fields that some servers need and others refuse, and how to ask without them."""

import re
from collections.abc import Set
from typing import Any

# By field, what a refusal of it says. Ollama's of a level is that the model "does not support thinking".
_REFUSALS = {
    "max_tokens": r'"param":\s*"max_tokens"',
    "chat_template_kwargs": "chat_template_kwargs",
    "repeat_penalty": "repeat_penalty",
    "reasoning_effort": "reasoning|think",
    "cache_salt": "cache_salt",
    "seed": r"\bseed\b",
}
# The reply is the same without these, so a refusal is remembered, and gets no warning.
DISPENSABLE = frozenset({"max_tokens", "chat_template_kwargs", "repeat_penalty", "cache_salt"})


def refused_field(body: dict[str, Any], refusal: str) -> str | None:
    """The field without which the request is worth another try."""
    return next((name for name, sign in _REFUSALS.items() if name in body and re.search(sign, refusal)), None)


def without(body: dict[str, Any], refused: Set[str]) -> dict[str, Any]:
    kept = {name: value for name, value in body.items() if name not in refused}
    if "max_tokens" in refused & body.keys():
        kept["max_completion_tokens"] = body["max_tokens"]
    return kept
