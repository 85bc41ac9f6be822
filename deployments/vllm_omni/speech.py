"""/audio/speech/stream: text comes in chunks, and speech goes out."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from types import MappingProxyType
from typing import Literal

import omni
from deployments import voice
from deployments.http.bodies import Json, without_nulls
from deployments.http.responses import finish_fields, warnings_field
from deployments.http.sockets import Handlers, Socket
from deployments.openai.audio import PARTIAL_AUDIO, SpeechParams
from deployments.vllm_omni.video import receive_config
from omni.media.sentences import first_part
from omni.runtime.front.admission import admit

MAX_UNSPOKEN = 4 * voice.MAX_TEXT  # characters
MAX_QUEUED = 4096  # sentences and ends of utterances


class _SpeechConfig(SpeechParams):
    type: Literal["session.config"]
    stream_audio: bool = False
    split_granularity: Literal["none", "sentence", "clause"] = "none"
    word_timestamps: Literal[False] = False


class SpeechStream(Socket):
    idle_seconds = 30
    max_message_bytes = 128 << 10
    larger_messages = MappingProxyType({"session.config": 4 << 20})  # it may hold a clip

    async def run(self) -> None:
        self._text = ""
        self._utterance = 0
        self._sentence = 0
        self._queue: deque[tuple[int, Callable[[], Awaitable[None]]]] = deque()  # with their characters
        self._worker: asyncio.Task[None] | None = None
        await self._configure(await receive_config(self))
        handlers: Handlers = {"session.config": self._configure, "input.text": self._add, "input.done": self._flush}
        while (message := await self.receive())["type"] != "session.close":
            await self.handle(handlers, message)
        await self.drain(self._worker)

    @property
    def in_turn(self) -> bool:
        return super().in_turn or bool(self._text or self._sentence)

    async def _configure(self, message: Json) -> None:
        if self._text or self._sentence:
            raise omni.InvalidRequest("session.config comes between utterances; send input.done first")
        config = await _SpeechConfig.read(without_nulls(message), self.pipeline)
        admit(config.request(self.pipeline, "Test."), self.pipeline.graph, self.pipeline.config)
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
            self._cut(cut)

    async def _flush(self, _: Json) -> None:
        self._check_room(0)
        self._cut(len(self._text))
        done = partial(self.send, "session.done", utterance_index=self._utterance, total_sentences=self._sentence)
        self._enqueue(0, done)
        self._utterance += 1
        self._sentence = 0

    def _check_room(self, characters: int) -> None:
        unspoken = sum(size for size, _ in self._queue) + len(self._text) + characters
        if len(self._queue) > MAX_QUEUED or unspoken > MAX_UNSPOKEN:
            raise omni.Overloaded("too much text is waiting to be spoken, so this message was dropped; send it later")

    def _cut(self, length: int) -> None:
        text = self._text[:length].strip()
        self._text = self._text[length:]
        if text:
            ids = {"utterance_index": self._utterance, "sentence_index": self._sentence}
            self._enqueue(len(text), partial(self._speak, self._config, text, ids))
            self._sentence += 1

    def _enqueue(self, size: int, job: Callable[[], Awaitable[None]]) -> None:
        async def work() -> None:
            while self._queue:
                await self._queue.popleft()[1]()

        self._queue.append((size, job))
        if not self._worker or self._worker.done():
            self._worker = self.spawn(work())

    async def _speak(self, config: _SpeechConfig, text: str, ids: Json) -> None:
        format = config.response_format or ("pcm" if config.stream_audio else "wav")
        warnings = config.warnings(self.pipeline)
        result = {"total_bytes": 0, "error": False} | warnings_field(warnings)
        await self.send("audio.start", **ids, sentence_text=text, format=format, sample_rate=config.sample_rate)
        try:
            async with self.pipeline.astream(config.request(self.pipeline, text)) as events:
                async for chunk in config.encode(self.pipeline, events, format, config.stream_audio):
                    if isinstance(chunk, bytes):
                        result["total_bytes"] += len(chunk)
                        await self.send_raw(chunk)
                    else:
                        result |= finish_fields(chunk, warnings)
        except omni.OmniError as error:
            result["error"] = True
            await self.send("error", message=str(error), **(PARTIAL_AUDIO if result["total_bytes"] else {}))
        await self.send("audio.done", **ids, **result)
