"""The controllers that ship. Call one to set its options: `budget(limit=50)`."""

import asyncio
import json
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated
from unicodedata import normalize

import regex
from pydantic import Field

from omni.control.controller import controller
from omni.control.run import MAX_CALLS_AT_ONCE, Run
from omni.types.events import Done, ReasoningDelta, Reply, TensorDelta, TextDelta, ToolCall

__all__ = ["best_of", "budget", "guard"]

_Phrase = Annotated[str, Field(max_length=256, pattern=r"[\p{L}\p{N}]")]
_WORD = r"[\p{L}\p{N}\p{M}]"
_SILENT = r"[^\p{L}\p{N}\p{M}]"
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"  # scripts with no word borders
_ESCAPES = regex.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


@controller()
async def budget(
    run: Run, every: Annotated[int, Field(ge=1, le=4096)] = 10, limit: Annotated[int, Field(ge=1)] = 100
) -> str | None:
    """Look every `every` tokens, and cancel once there are more than `limit`. What was made is kept and spoken."""
    call = run.submit("thinker", stream_step=every)
    pieces = 0
    async for event in call:
        run.send(event)
        pieces += every * (isinstance(event, TextDelta) and not call.tokens)  # of a thinker that tells no tokens
        # A short step is the text's last, and the reply's own end follows.
        if pieces > limit or (isinstance(event, TextDelta) and len(event.tokens) >= every and len(call.tokens) > limit):
            call.cancel()
            return "length"
    return None


@controller(sampling={"thinker": {"temperature": 0.8}})
async def best_of(run: Run, n: Annotated[int, Field(ge=1, le=MAX_CALLS_AT_ONCE)] = 4) -> None:
    """Draw `n` replies together, and say the one with the highest mean log-probability."""

    def merit(reply: Reply) -> float:
        return (reply.cumulative_logprob or 0) / max(1, reply.usage.completion_tokens)

    replies = await asyncio.gather(*(run.submit("thinker", logprobs=True) for _ in range(n)))
    run.send(max(replies, key=merit))


@controller()
async def guard(
    run: Run, phrases: Annotated[list[_Phrase], Field(min_length=1, max_length=1024)], instead: str = ""
) -> str | None:
    """End the reply before any of `phrases`, in any case, spacing or punctuation, and say `instead`."""
    spellings = sorted({spelt for phrase in phrases for spelt in (normalize("NFC", phrase), normalize("NFD", phrase))})
    forbidden = regex.compile("|".join(map(_pattern, spellings)), regex.IGNORECASE | regex.V1)
    call = run.submit("thinker", stream_step=1)
    reasoning = _Held(forbidden, run)
    answer = _Held(forbidden, run)
    async for event in call:
        if isinstance(event, ReasoningDelta):
            reasoning.add(event)
        elif isinstance(event, TextDelta):
            answer.add(_without_alternatives(event, forbidden))
        thinks = isinstance(event, ReasoningDelta)
        ended = isinstance(event, Done)
        if reasoning.release(growing=thinks or not (answer.text or ended or isinstance(event, ToolCall))) is not None:
            kept: str | None = ""
        elif isinstance(event, ToolCall) and forbidden.search(f"{event.name} {_unescaped(event.arguments)}"):
            kept = ""
        else:
            kept = answer.release(growing=not ended)
        if kept is not None:
            call.cancel()
            run.say(kept + instead)
            return "content_filter"
        spells_text = isinstance(event, TensorDelta) and event.name.rpartition(".")[2] == "tokens"
        if not (spells_text or isinstance(event, TextDelta | ReasoningDelta)):
            run.send(event)
    return None


class _Held:
    """The deltas of one text, each passed on once no forbidden phrase can include it."""

    def __init__(self, forbidden: regex.Pattern[str], run: Run) -> None:
        self.text = ""
        self._sent = 0  # characters
        self._deltas: deque[TextDelta | ReasoningDelta] = deque()
        self._forbidden = forbidden
        self._run = run

    def add(self, delta: TextDelta | ReasoningDelta) -> None:
        self.text += delta.text
        self._deltas.append(delta)

    def release(self, growing: bool) -> str | None:
        """Send what is safe. If a phrase has come, returns the text before it that is still unsent."""
        found = self._forbidden.search(self.text, self._sent)
        # While text may follow, a match that touches the end is still open: "cat" may become "catalogue".
        hit = found if found and not (growing and found.end() == len(self.text)) else None
        doubt = hit or (next(_starts(self._forbidden, self.text, self._sent), None) if growing else None)
        safe = doubt.start() if doubt else len(self.text)
        while self._deltas and self._sent + len(self._deltas[0].text) <= safe:
            self._sent += len(self._deltas[0].text)
            self._run.send(self._deltas.popleft())
        return self.text[self._sent : safe] if hit else None


def _without_alternatives(delta: TextDelta, forbidden: regex.Pattern[str]) -> TextDelta:
    """Those among the likeliest tokens that are a phrase by themselves."""
    logprobs = (
        replace(each, top=tuple(other for other in each.top if not forbidden.search(other.text)))
        for each in delta.logprobs
    )
    return replace(delta, logprobs=tuple(logprobs))


def _unescaped(arguments: str) -> str:
    """JSON's escapes as the characters that a reader gets. The arguments may be cut off, and so no JSON."""
    return str(_ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), arguments))


def _starts(forbidden: regex.Pattern[str], text: str, start: int) -> Iterator[regex.Match[str]]:
    """Where a phrase lies or may be beginning, earliest first. A search would put whole matches before open ones."""
    return filter(None, (forbidden.match(text, at, partial=True) for at in range(start, len(text))))


def _pattern(phrase: str) -> str:
    """Its letters and digits, with anything that is not spoken between them, and as whole words."""
    letters = regex.findall(_WORD, phrase)
    before = "" if regex.match(_UNSPACED, letters[0]) else f"(?<![{_WORD}--{_UNSPACED}])"
    after = "" if regex.match(_UNSPACED, letters[-1]) else f"(?![{_WORD}--{_UNSPACED}])"
    return before + f"{_SILENT}*".join(map(regex.escape, letters)) + after
