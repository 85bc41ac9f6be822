"""/audio/speech/stream: text comes in pieces, and speech goes out."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from types import MappingProxyType
from typing import Any, Literal

import omni
from deployments import voice
from deployments.http.responses import ending_fields
from deployments.http.sockets import Socket
from deployments.openai.audio import SpeechSettings
from deployments.openai.parameters import warnings_field
from deployments.vllm_omni.video import CONFIG_SECONDS
from omni.media.incremental import Encoder
from omni.media.sentences import first_part
from omni.runtime.front.admission import admit

MAX_UNSPOKEN = 4 * voice.MAX_TEXT  # characters
MAX_QUEUED = 4096  # sentences and ends of utterances


class _Config(SpeechSettings):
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
        self._utterance = self._sentence = 0
        self._queue: deque[tuple[int, Callable[[], Awaitable[None]]]] = deque()  # with their characters
        self._worker: asyncio.Task[None] | None = None
        if (first := await self.receive(CONFIG_SECONDS))["type"] != "session.config":
            raise omni.InvalidRequest("the first message must be session.config")
        await self._configure(first)
        handlers: dict[str, Any] = {
            "session.config": self._configure,
            "input.text": self._add,
            "input.done": self._flush,
        }
        while (message := await self.receive())["type"] != "session.close":
            await self.handle(handlers, message)
        await self.outlast(self._worker)

    @property
    def in_turn(self) -> bool:
        return super().in_turn or bool(self._text or self._sentence)

    async def _configure(self, message: dict[str, Any]) -> None:
        if self._text or self._sentence:
            raise omni.InvalidRequest("session.config comes between utterances; send input.done first")
        config = await _Config.read(message, self.pipeline)
        admit(config.request(self.pipeline, "Test.")[0], self.pipeline.graph, self.pipeline.config)
        self._config = config

    def _add(self, message: dict[str, Any]) -> None:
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

    def _flush(self, _: dict[str, Any]) -> None:
        self._check_room(0)
        self._cut(len(self._text))
        self._enqueue(
            0, partial(self.send, "session.done", utterance_index=self._utterance, total_sentences=self._sentence)
        )
        self._utterance = self._utterance + 1
        self._sentence = 0

    def _check_room(self, more: int) -> None:
        if (
            len(self._queue) > MAX_QUEUED
            or sum(size for size, _ in self._queue) + len(self._text) + more > MAX_UNSPOKEN
        ):
            raise omni.Overloaded("too much text is waiting to be spoken, so this message was dropped; send it later")

    def _cut(self, length: int) -> None:
        text = self._text[:length].strip()
        self._text = self._text[length:]
        if text:
            place = {"utterance_index": self._utterance, "sentence_index": self._sentence}
            self._enqueue(len(text), partial(self._speak, self._config, text, place))
            self._sentence += 1

    def _enqueue(self, size: int, job: Callable[[], Awaitable[None]]) -> None:
        async def work() -> None:
            while self._queue:
                await self._queue.popleft()[1]()

        self._queue.append((size, job))
        if not self._worker or self._worker.done():
            self._worker = self.spawn(work())

    async def _speak(self, config: _Config, text: str, place: dict[str, int]) -> None:
        format = config.response_format or ("pcm" if config.stream_audio else "wav")
        total = 0
        failed = False
        warnings = config.warnings(self.pipeline)
        rate = config.sample_rate
        ending = warnings_field(warnings)
        await self.send("audio.start", **place, sentence_text=text, format=format, sample_rate=rate)
        try:
            request, tempo = config.request(self.pipeline, text)
            if config.stream_audio:
                async with self.pipeline.astream(request) as events:
                    async for piece in voice.encoded(events, Encoder(format, tempo, rate)):
                        if isinstance(piece, bytes):
                            total += len(piece)
                            await self.send_raw(piece)
                        else:
                            ending = ending_fields(piece, warnings)
            else:
                reply = await self.pipeline.agenerate(request, live=True)
                file, _ = await asyncio.to_thread(voice.whole_file, reply.audio, format, tempo, rate)
                total = len(file)
                ending = ending_fields(reply, warnings)
                await self.send_raw(file)
        except omni.OmniError as error:
            failed = True
            await self.send(
                "error", message=str(error), **({"partial_audio": True, "action": "discard"} if total else {})
            )
        await self.send("audio.done", **place, total_bytes=total, error=failed, **ending)
