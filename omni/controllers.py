"""The controllers that ship. Call one to set its options: `budget(limit=50)`."""

import asyncio
from collections import deque
from collections.abc import Iterator
from typing import Annotated
from unicodedata import normalize

import regex
from pydantic import Field

from omni.control.controller import controller
from omni.control.run import MAX_CALLS_AT_ONCE, Run
from omni.types.events import Done, Event, Reply, TextDelta

__all__ = ["best_of", "budget", "guard"]

_Phrase = Annotated[str, Field(max_length=256, pattern=r"[\p{L}\p{N}]")]
_WORD = r"[\p{L}\p{N}\p{M}]"
_SILENT = r"[^\p{L}\p{N}\p{M}]"
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"  # scripts with no word borders


@controller()
async def budget(
    run: Run, every: Annotated[int, Field(ge=1, le=4096)] = 10, limit: Annotated[int, Field(ge=1)] = 100
) -> str | None:
    """Look every `every` tokens, and cancel once there are more than `limit`. What was made is kept and spoken."""
    call, pieces = run.submit("thinker", stream_step=every), 0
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
    call, sent = run.submit("thinker", stream_step=1), 0
    held: deque[Event] = deque()
    async for event in call:
        held.append(event)
        # While text may follow, a match that touches the end is still open: "cat" may become "catalogue".
        growing = not isinstance(event, Done)
        found = forbidden.search(call.text, sent)
        hit = found if found and not (growing and found.end() == len(call.text)) else None
        doubt = hit or (next(_starts(forbidden, call.text, sent), None) if growing else None)
        safe = doubt.start() if doubt else len(call.text)
        while held and sent + (length := len(held[0].text) if isinstance(held[0], TextDelta) else 0) <= safe:
            run.send(held.popleft())
            sent += length
        if hit:
            call.cancel()
            run.say(call.text[sent:safe] + instead)
            return "content_filter"
    return None


def _starts(forbidden: regex.Pattern[str], text: str, start: int) -> Iterator[regex.Match[str]]:
    """Where a phrase lies or may be beginning, earliest first. A search would put whole matches before open ones."""
    return filter(None, (forbidden.match(text, at, partial=True) for at in range(start, len(text))))


def _pattern(phrase: str) -> str:
    """Its letters and digits, with anything that is not spoken between them, and as whole words."""
    letters = regex.findall(_WORD, phrase)
    before = "" if regex.match(_UNSPACED, letters[0]) else f"(?<![{_WORD}--{_UNSPACED}])"
    after = "" if regex.match(_UNSPACED, letters[-1]) else f"(?![{_WORD}--{_UNSPACED}])"
    return before + f"{_SILENT}*".join(map(regex.escape, letters)) + after
