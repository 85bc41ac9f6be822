"""/audio/speech/stream: text comes in chunks, and speech goes out."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from types import MappingProxyType
from typing import Literal

import omni
from deployments import voice
from deployments.http.bodies import Json, without_nulls
from deployments.http.models import speaks
from deployments.http.responses import finish_fields, warnings_field
from deployments.http.sockets import Handlers, Socket
from deployments.openai.audio import PARTIAL_AUDIO, SpeechParams
from deployments.vllm_omni.video import receive_config
from omni.graph.route import speaks_open_text
from omni.media.sentences import first_part
from omni.runtime.front.admission import admit

MAX_UNSPOKEN = 4 * voice.MAX_TEXT  # characters
MAX_QUEUED = 4096  # sentences and ends of utterances
_UNITS_AHEAD = 4  # in the talker; they are too short to make a sender wait
_STALL_SECONDS = 1
_POLL_SECONDS = 0.05
_MAX_BLANK = 16  # characters


class _SpeechConfig(SpeechParams):
    type: Literal["session.config"]
    stream_audio: bool = False
    split_granularity: Literal["none", "sentence", "clause"] = "none"
    word_timestamps: Literal[False] = False


class _Utterance:
    """Its units go into one request whose text stays open, and the speech is dealt out to them again."""

    def __init__(self, pipeline: omni.Pipeline, config: _SpeechConfig) -> None:
        self.config = config
        self.units: deque[str] = deque()  # as the talker gets them; the first is being spoken
        self.complete = False  # no more will come
        self.pipeline = pipeline
        self._stream: omni.Stream | None = None
        self._sent = 0  # of `units`
        self._ended = False  # the request's text
        self._start = 0  # the request's characters before the first unit
        self._spoken = 0

    async def next_speech(self) -> AsyncIterator[omni.Event]:
        """The first unit's, and then a Done. The last unit of a request gets all that is left."""
        event: omni.Event | None = None
        try:
            if not (self._stream or self._sent):
                self._open()
            stop = self._start + len(self.units[0].rstrip())
            await self._send_ahead()
            while self._stream and (self._spoken < stop or (self._ended and self._sent == 1)):
                yield (event := await self._next_event(self._stream))
            if not isinstance(event, omni.Done):
                yield omni.Done("", 0, "stop", omni.Usage(), omni.Timings(None, None, 0), 0)
        except omni.OmniError:
            self.close()
            raise
        finally:
            self._start += len(self.units.popleft())
            self._sent = max(0, self._sent - 1)

    async def rest(self) -> list[omni.Event]:
        """Speech that comes after the last unit's, from a talker that cannot tell exactly how far it has read."""
        events = []
        with contextlib.suppress(omni.OmniError):  # every unit has had its end
            await self._send_ahead()
            while self._stream:
                events.append(await self._next_event(self._stream))
        self.close()
        return events if len(events) > 1 and isinstance(events[-1], omni.Done) else []

    def close(self) -> None:
        """Units that were sent and not spoken go into the next request."""
        if self._stream:
            self._stream.close()
        self._stream = None
        self._sent = 0

    def _open(self) -> None:
        stays_open = speaks_open_text(self.pipeline.graph)
        request = self.config.request(self.pipeline, self.units[0].strip())
        self._stream = self.pipeline.astream(request, **({"inputs": {}, "open": ["text"]} if stays_open else {}))
        self._ended = not stays_open
        self._sent = int(self._ended)
        self._start = self._spoken = 0

    async def _send_ahead(self, stalled: bool = False) -> None:
        if not self._stream or self._ended:
            return
        while self._sent < min(len(self.units), _UNITS_AHEAD):
            await self._stream.send(text=self.units[self._sent])
            self._sent += 1
        if self._sent == len(self.units) and (self.complete or stalled):
            self._ended = True
            await self._stream.end()

    async def _next_event(self, stream: omni.Stream) -> omni.Event:
        """A talker may wait for more text, and the client for its speech. Then the request is ended."""
        since = time.monotonic()
        while not (event := await _within(_POLL_SECONDS, stream)):
            await self._send_ahead(stalled=time.monotonic() - since > _STALL_SECONDS)
        if isinstance(event, omni.AudioDelta):
            self._spoken = event.text_end
        elif isinstance(event, omni.Done):
            self._stream = None
            self._sent = self._sent if event.finish_reason == "stop" else 0
        return event


async def _within(seconds: float, stream: omni.Stream) -> omni.Event | None:
    with contextlib.suppress(TimeoutError):
        return await asyncio.wait_for(anext(stream), seconds)
    return None


async def _replayed(events: list[omni.Event]) -> AsyncIterator[omni.Event]:
    for event in events:
        yield event


class SpeechStream(Socket):
    idle_seconds = 30
    max_message_bytes = 128 << 10
    larger_messages = MappingProxyType({"session.config": 4 << 20})  # it may hold a clip

    async def run(self) -> None:
        self._text = ""  # that is in no unit yet
        self._blank = ""  # the end of what had no words since the last unit, which may be a paragraph's break
        self._sentences = 0  # in the utterance that is coming
        self._index = 0  # of the utterance that is being spoken, and of its next sentence
        self._sentence_index = 0
        self._utterances: deque[_Utterance] = deque()
        self._queue: deque[tuple[int, Callable[[], Awaitable[None]]]] = deque()  # with their characters
        self._worker: asyncio.Task[None] | None = None
        await self._configure(await receive_config(self))
        handlers: Handlers = {"session.config": self._configure, "input.text": self._add, "input.done": self._flush}
        try:
            while (message := await self.receive())["type"] != "session.close":
                await self.handle(handlers, message)
            if self._sentences:
                self._utterances[-1].complete = True
                self._enqueue(0, self._speak_rest)
            await self.drain(self._worker)
        finally:
            for utterance in self._utterances:
                utterance.close()

    @property
    def in_turn(self) -> bool:
        return super().in_turn or bool(self._text or self._sentences)

    async def _configure(self, message: Json) -> None:
        if self._text or self._sentences:
            raise omni.InvalidRequest("session.config comes between utterances; send input.done first")
        pipeline = self.models.choose(message.get("model"), speaks)
        config = await _SpeechConfig.read(without_nulls(message), pipeline)
        admit(config.request(pipeline, "Test."), pipeline.graph, pipeline.config)
        self._pipeline = pipeline
        self._config = config

    async def _add(self, message: Json) -> None:
        text = message.get("text")
        split = self._config.split_granularity
        if not isinstance(text, str):
            raise omni.InvalidRequest("input.text needs a string as its text")
        self._check_room(len(text))
        if split == "none" and len(self._text + text) > voice.MAX_TEXT:
            raise omni.InvalidRequest(f"an utterance has up to {voice.MAX_TEXT} characters; set split_granularity")
        self._text += text
        while split != "none" and (cut := first_part(self._text, split == "clause")):
            self._add_unit(cut)

    async def _flush(self, _: Json) -> None:
        self._check_room(0)
        self._add_unit(len(self._text))
        self._coming().complete = True
        self._enqueue(0, self._finish)
        self._sentences = 0
        self._blank = ""

    def _check_room(self, characters: int) -> None:
        unspoken = sum(size for size, _ in self._queue) + len(self._text) + characters
        if len(self._queue) > MAX_QUEUED or unspoken > MAX_UNSPOKEN:
            raise omni.Overloaded("too much text is waiting to be spoken, so this message was dropped; send it later")

    def _coming(self) -> _Utterance:
        if not self._utterances or self._utterances[-1].complete:
            self._utterances.append(_Utterance(self._pipeline, self._config))
        return self._utterances[-1]

    def _add_unit(self, length: int) -> None:
        written = self._blank + self._text[:length]
        self._text = self._text[length:]
        self._blank = "" if written.strip() else written[-_MAX_BLANK:]
        if text := written.strip():
            # A line's end, unlike a space, tells the talker that it need not wait for the next word.
            self._coming().units.append(written.removesuffix(" ") + "\n" * written.endswith(" "))
            self._enqueue(len(text), lambda: self._speak(text, self._utterances[0].next_speech()))
            self._sentences += 1

    def _enqueue(self, size: int, job: Callable[[], Awaitable[None]]) -> None:
        async def work() -> None:
            while self._queue:
                await self._queue.popleft()[1]()

        self._queue.append((size, job))
        if not self._worker or self._worker.done():
            self._worker = self.spawn(work())

    async def _speak(self, text: str, events: AsyncIterator[omni.Event]) -> None:
        config = self._utterances[0].config
        pipeline = self._utterances[0].pipeline
        format = config.response_format or ("pcm" if config.stream_audio else "wav")
        warnings = config.warnings(pipeline)
        ids = {"utterance_index": self._index, "sentence_index": self._sentence_index}
        self._sentence_index += 1
        result = {"total_bytes": 0, "error": False} | warnings_field(warnings)
        await self.send("audio.start", **ids, sentence_text=text, format=format, sample_rate=config.sample_rate)
        try:
            async for chunk in config.encode(pipeline, events, format, config.stream_audio):
                if isinstance(chunk, bytes):
                    result["total_bytes"] += len(chunk)
                    await self.channel.send(chunk)
                else:
                    result |= finish_fields(chunk, warnings)
        except omni.OmniError as error:
            result["error"] = True
            await self.send("error", message=str(error), **(PARTIAL_AUDIO if result["total_bytes"] else {}))
        await self.send("audio.done", **ids, **result)

    async def _speak_rest(self) -> None:
        if events := await self._utterances[0].rest():
            await self._speak("", _replayed(events))

    async def _finish(self) -> None:
        await self._speak_rest()
        await self.send("session.done", utterance_index=self._index, total_sentences=self._sentence_index)
        self._utterances.popleft()
        self._index += 1
        self._sentence_index = 0
