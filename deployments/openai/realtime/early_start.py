"""The work that begins when the speaker pauses: the transcript so far, how it ends, and a reply to it."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

import omni
from deployments import voice
from deployments.http.bodies import Json
from deployments.openai.realtime import semantic_vad
from deployments.openai.realtime.conversation import Conversation
from deployments.openai.realtime.semantic_vad import TurnEnding
from deployments.openai.realtime.settings import InputTranscription, SessionSettings
from deployments.openai.realtime.transcription import EarlyTranscript, Words, transcribe

HOLD_SECONDS = 15  # of an early reply, since a client that stops sending audio never ends its turn
WAIT_SECONDS = 10  # the longest that turn detection waits for a transcript or a score; then it goes by the sound alone
# The thinker's log-probability that a message ends, with no closing mark. SmolLM2 gives whole sentences -7 to -20,
# and most broken ones less. A thinker that scores higher leaves the decision to the wording.
_UNLIKELY_LOGPROB = -20.0
_SCORED_CHARACTERS = 400

T = TypeVar("T")


class EarlyReply:
    """Nobody reads its events unless a response makes the very same request, so it can never be out of date."""

    def __init__(self, pipeline: omni.Pipeline, request: Json) -> None:
        self._request = request
        self._stream: omni.Stream | None = pipeline.astream(**request)
        self._expiry = asyncio.get_running_loop().call_later(HOLD_SECONDS, self.cancel)

    def take(self, request: Json) -> omni.Stream | None:
        stream = None
        if request == self._request:  # clips are compared by identity
            stream = self._stream
            self._stream = None
        self.cancel()
        return stream

    def cancel(self) -> None:
        self._expiry.cancel()
        if self._stream:
            self._stream.close()
        self._stream = None
        self._request = {}


class Pause:
    """Each task is started once, when it is first asked for. Nothing here reaches the client or the conversation."""

    def __init__(
        self,
        conversation: Conversation,
        settings: SessionSettings,
        audio: omni.Audio,
        whole: bool,
        settled: Words,
    ) -> None:
        """Unless `whole`, the audio is only the end of the turn: enough to classify it, but not to reply."""
        self.audio = audio
        self.whole = whole
        self._pipeline = conversation.pipeline
        self._spawn = conversation.transport.spawn
        self._params = settings.transcription
        self._cache_salt = settings.cache_salt
        self._settled = settled
        self._transcribing: EarlyTranscript | None = None
        self._classifying: asyncio.Task[TurnEnding | None] | None = None
        self._replying: asyncio.Task[None] | None = None
        self._reply: EarlyReply | None = None
        self._timed_out = False

    def transcribe(self) -> EarlyTranscript:
        self._transcribing = self._transcribing or self._spawn(self._transcribe())
        return self._transcribing

    def classify(self) -> asyncio.Task[TurnEnding | None]:
        self._classifying = self._classifying or self._spawn(self._classify())
        return self._classifying

    def reply(self, start: Callable[[omni.Audio, str | None], EarlyReply | None], retry: bool = False) -> None:
        """Call `start` as soon as the transcript is there. With `retry`, do so again if no reply came of that."""
        if not self.whole or self._reply:
            return
        if not self._replying or (retry and self._replying.done()):
            self._replying = self._spawn(self._start_reply(start))

    async def text(self) -> str | None:
        """None if there is no listener, or it fails or is too slow."""
        reply = await self._in_time(self.transcribe())
        return voice.transcript_of(reply) if reply else None

    async def ending(self) -> TurnEnding | None:
        return await self._in_time(self.classify())

    def end_turn(self, params: InputTranscription | None) -> EarlyTranscript | None:
        """Spare what the turn can use from `cancel`: the reply, and the transcript if it was made with these params."""
        self._reply = None
        if not self.whole or params != self._params:
            return None
        transcript = self._transcribing
        self._transcribing = None
        return transcript

    def cancel(self) -> None:
        for work in (self._replying, self._classifying, self._transcribing, self._reply):
            if work:
                work.cancel()

    async def _in_time(self, task: asyncio.Task[T]) -> T | None:
        if not (task.done() or self._timed_out):
            await asyncio.wait([task], timeout=WAIT_SECONDS)
            self._timed_out = not task.done()
        return task.result() if task.done() else None

    async def _transcribe(self) -> omni.Reply | None:
        if not voice.has_listener(self._pipeline):
            return None
        try:
            return await transcribe(self._pipeline, self.audio, self._params, self._settled)
        except omni.OmniError:  # the turn's own transcript tries again, and reports it
            return None

    async def _classify(self) -> TurnEnding | None:
        transcript = await asyncio.shield(self.transcribe())  # the turn may go on to use it
        if transcript is None:
            return None
        text = voice.transcript_of(transcript)
        if ending := semantic_vad.ending(text):
            return ending
        sentence = semantic_vad.last_sentence(text)[-_SCORED_CHARACTERS:]
        if not sentence or not voice.takes(self._pipeline, "thinker", "score_turn_end"):
            return TurnEnding.FINISHED
        try:
            sampling = {"thinker": {"score_turn_end": True}}
            score = await self._pipeline.agenerate(
                sentence, modalities=["text"], sampling=sampling, live=True, cache_salt=self._cache_salt
            )
        except omni.OmniError:
            return TurnEnding.FINISHED
        return TurnEnding.UNSURE if (score.cumulative_logprob or 0) < _UNLIKELY_LOGPROB else TurnEnding.FINISHED

    async def _start_reply(self, start: Callable[[omni.Audio, str | None], EarlyReply | None]) -> None:
        if not voice.has_listener(self._pipeline):
            self._reply = start(self.audio, None)
        elif transcript := await asyncio.shield(self.transcribe()):
            self._reply = start(self.audio, voice.transcript_of(transcript))
