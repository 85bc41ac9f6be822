"""The work that begins when the speaker pauses: the words so far, how they end, and a reply to them."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

import omni
from deployments import voice
from deployments.openai.realtime import semantic_vad
from deployments.openai.realtime.early_start import Draft
from deployments.openai.realtime.semantic_vad import TurnEnding
from deployments.openai.realtime.settings import SessionSettings, Transcription
from deployments.openai.realtime.transcription import Words, listen

JUDGE_SECONDS = 10  # the longest that the socket waits for words or for a score; then it goes by the sound alone
# The thinker's log-probability that a message ends, with no closing mark. SmolLM2 gives whole sentences -7 to -20,
# and most broken ones less. A thinker that scores higher leaves the decision to the wording.
_UNLIKELY = -20.0
_SCORED = 400  # characters

T = TypeVar("T")


class Host(Protocol):
    """What a pause uses of its session."""

    pipeline: omni.Pipeline
    settings: SessionSettings

    def spawn(self, work: Coroutine[Any, Any, Any], /) -> asyncio.Task[Any]: ...
    def draft(self, samples: NDArray[np.int16], words: str | None) -> Draft | None: ...


class Pause:
    """Each piece of work is begun once, when it is first asked for. Nothing here sends or keeps anything."""

    def __init__(self, host: Host, samples: NDArray[np.int16], whole: bool) -> None:
        """Unless `whole`, the samples are only the end of the turn: enough to judge it, but not to reply."""
        self.samples = samples
        self.whole = whole
        self._host = host
        self._words: Words | None = None
        self._ending: asyncio.Task[TurnEnding | None] | None = None
        self._drafting: asyncio.Task[None] | None = None
        self._draft: Draft | None = None
        self._given_up = False

    def listen(self) -> Words | None:
        if not self._words and voice.has_listener(self._host.pipeline):
            hints = self._host.settings.transcription
            self._words = Words(hints, self._host.spawn(self._listen(hints)))
        return self._words

    def judge(self) -> asyncio.Task[TurnEnding | None]:
        self._ending = self._ending or self._host.spawn(self._judge())
        return self._ending

    def prepare(self, wanted: Callable[[str | None], bool], again: bool = False) -> None:
        """Begin a reply as soon as the words are there, if they are `wanted`."""
        if self.whole and not self._draft and (not self._drafting or (again and self._drafting.done())):
            self._drafting = self._host.spawn(self._prepare(wanted))

    async def text(self) -> str | None:
        """None if there is no telling."""
        words = self.listen()
        reply = await self._in_time(words.reply) if words else None
        return voice.transcript_of(reply) if reply else None

    async def ending(self) -> TurnEnding | None:
        return await self._in_time(self.judge())

    def hand_over(self) -> tuple[Words | None, Draft | None]:
        """What the turn can use. The rest is dropped."""
        kept = (self._words, self._draft) if self.whole else (None, None)
        if self.whole:
            self._words = self._draft = None
        self.drop()
        return kept

    def drop(self) -> None:
        for task in (self._drafting, self._ending, self._words and self._words.reply):
            if task:
                task.cancel()
        if self._draft:
            self._draft.drop()

    async def _in_time(self, task: asyncio.Task[T]) -> T | None:
        if not (task.done() or self._given_up):
            self._given_up = not (await asyncio.wait([task], timeout=JUDGE_SECONDS))[0]
        return task.result() if task.done() else None

    async def _heard(self) -> str | None:
        words = self.listen()
        reply = await asyncio.shield(words.reply) if words else None  # the turn may go on to use them
        return voice.transcript_of(reply) if reply else None

    async def _listen(self, hints: Transcription | None) -> omni.Reply | None:
        try:
            return await listen(self._host.pipeline, self.samples, hints)
        except omni.OmniError:  # the turn's own transcript tries again, and reports it
            return None

    async def _judge(self) -> TurnEnding | None:
        if (text := await self._heard()) is None:
            return None
        pipeline = self._host.pipeline
        sentence = semantic_vad.last_sentence(text)[-_SCORED:]
        plain = semantic_vad.ending(text)
        if plain or not (sentence and voice.takes(pipeline, "thinker", "score_turn_end")):
            return plain or TurnEnding.FINISHED
        try:
            reply = await pipeline.agenerate(
                sentence, modalities=["text"], sampling={"thinker": {"score_turn_end": True}}, live=True
            )
        except omni.OmniError:
            return TurnEnding.FINISHED
        return TurnEnding.UNSURE if (reply.cumulative_logprob or 0) < _UNLIKELY else TurnEnding.FINISHED

    async def _prepare(self, wanted: Callable[[str | None], bool]) -> None:
        text = await self._heard()
        if (text is not None or not self._words) and wanted(text):
            self._draft = self._host.draft(self.samples, text)
