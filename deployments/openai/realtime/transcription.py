"""Transcripts of the user's audio: from the listener, or else from the thinker when it has time."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

import omni
from deployments import voice
from deployments.http import errors
from deployments.http.responses import finish_fields
from deployments.openai.realtime import Transport
from deployments.openai.realtime.input_audio_buffer import InputAudioBuffer
from deployments.openai.realtime.items import Item
from deployments.openai.realtime.settings import InputTranscription
from omni.types.events import collect

_GRACE_SECONDS = 0.3  # for the `response.create` that may follow a commit
_CONTEXT_SECONDS = 6  # of settled words, at most, that are heard again at a turn's end
_WINDOW_SECONDS = 30  # that a listener hears in one piece
_EVENT = "conversation.item.input_audio_transcription"

EarlyTranscript = asyncio.Task[omni.Reply | None]  # begun before its turn ended; gives None if that failed
Words = Sequence[omni.TranscriptDelta]


def _joined(words: Words) -> str:
    return "".join(word.text for word in words)


async def transcribe(
    pipeline: omni.Pipeline, audio: omni.Audio, params: InputTranscription | None, settled: Words = ()
) -> omni.Reply:
    """The transcript begins with the `settled` words. Only the last few of them are heard again, as its prefix."""
    params = params or InputTranscription()
    if not settled:
        return await pipeline.agenerate(params.request(pipeline, audio), live=True)
    start, first = _last_pause(settled)
    if audio.duration - start > _WINDOW_SECONDS or not voice.takes(pipeline, "listener", "prefix"):
        start = min(settled[-1].end, audio.duration - 0.1)
        first = len(settled)
    request = params.request(pipeline, omni.Audio(audio.samples[int(start * audio.sample_rate) :], audio.sample_rate))
    prefix = _joined(settled[first:]).strip()
    sampling = {"listener": request.sampling.get("listener", {}) | ({"prefix": prefix} if prefix else {})}
    reply = await pipeline.agenerate(request, sampling=sampling, live=True)
    rest = voice.transcript_of(reply).removeprefix(prefix) if prefix else f" {voice.transcript_of(reply)}".rstrip()
    return replace(reply, transcript=_joined(settled) + rest)


def _last_pause(words: Words) -> tuple[float, int]:
    """The middle of the longest gap before one of the last words, and that word's index. Or else the start."""
    if words[-1].end < _CONTEXT_SECONDS:
        return 0, 0
    recent = [at for at in range(1, len(words)) if words[at].start > words[-1].end - _CONTEXT_SECONDS]
    # A listener with no word times gives spans that overlap, except where it has cut the sound itself.
    cut = max((at for at in range(1, len(words)) if words[at].start >= words[at - 1].end), default=0)
    first = max(recent, key=lambda at: words[at].start - words[at - 1].end, default=cut)
    return ((words[first - 1].end + words[first].start) / 2 if first else 0), first


class LiveTranscript:
    """Sends a turn's words while it is spoken. If the listener refuses or fails, they come at the turn's end."""

    def __init__(
        self, pipeline: omni.Pipeline, transport: Transport, item_id: str, params: InputTranscription,
        buffer: InputAudioBuffer,
    ) -> None:  # fmt: skip
        self.sent: list[omni.TranscriptDelta] = []
        self._transport = transport
        self._item_id = item_id
        self._buffer = buffer
        self._more_audio = asyncio.Event()
        self._released = asyncio.Event()
        self._task = transport.spawn(self._run(pipeline, params))

    def update(self, paused: bool) -> None:
        """The buffer has grown. Words wait while the speaker has `paused`, since the early start builds on `sent`."""
        self._more_audio.set()
        self._released.clear() if paused else self._released.set()

    def close(self) -> None:
        self._task.cancel()

    async def _run(self, pipeline: omni.Pipeline, params: InputTranscription) -> None:
        with contextlib.suppress(omni.OmniError):
            request = params.request(pipeline, b"")
            async with pipeline.astream(request, messages=[], open=["audio"]) as stream:
                feeding = asyncio.create_task(self._feed(stream))
                try:
                    async for event in stream:
                        if isinstance(event, omni.TranscriptDelta):
                            await self._send(event)
                finally:
                    feeding.cancel()

    async def _send(self, word: omni.TranscriptDelta) -> None:
        while not self._released.is_set():
            await self._released.wait()
        self.sent.append(word)
        delta = self._transport.send(f"{_EVENT}.delta", item_id=self._item_id, content_index=0, delta=word.text)
        await asyncio.shield(delta)  # it counts as sent

    async def _feed(self, stream: omni.Stream) -> None:
        fed = 0
        with contextlib.suppress(omni.OmniError):
            while await self._more_audio.wait():
                self._more_audio.clear()
                audio = self._buffer.since(fed)
                fed += len(audio.samples)
                await stream.send(audio=omni.Audio(audio.samples / np.float32(32768), audio.sample_rate))


class Transcriber:
    def __init__(self, pipeline: omni.Pipeline, transport: Transport) -> None:
        self._pipeline = pipeline
        self._transport = transport
        self._lock = asyncio.Lock()
        self._thinker_free = asyncio.Event()  # no response is waiting for its first audio
        self._thinker_free.set()
        self._thinker_stream: omni.Stream | None = None

    def start(self, item: Item, params: InputTranscription | None, early: EarlyTranscript | None = None) -> None:
        """With no `params` the client wants no transcripts, but a listener's thinker needs them all the same."""
        if params or voice.has_listener(self._pipeline):
            item.transcribing = [self._transport.spawn(self._run(item, index, params, early)) for index in item.clips]

    def preempt(self) -> None:
        """Leave the thinker to a response. The transcript that it was making starts over after `resume`."""
        self._thinker_free.clear()
        if self._thinker_stream:
            self._thinker_stream.close()
            self._thinker_stream = None

    def resume(self) -> None:
        self._thinker_free.set()

    async def _run(
        self, item: Item, index: int, params: InputTranscription | None, early: EarlyTranscript | None
    ) -> None:
        audio = item.clips[index]
        send = self._transport.send
        ids = {"item_id": item.id, "content_index": index}
        try:
            reply = await early if early else None
            async with self._lock:
                if params and not voice.has_listener(self._pipeline):
                    reply = await self._ask_thinker(audio, params)
                else:
                    reply = reply or await transcribe(self._pipeline, audio, params, item.settled)
                    del item.clips[index]  # this thinker reads only text, so no later turn transcribes it again
        except omni.OmniError as error:
            if params:
                await send(f"{_EVENT}.failed", **ids, error=errors.describe(error))
            return
        text = voice.transcript_of(reply)
        item.body["content"][index]["transcript"] = text
        if params:
            if (rest := text.removeprefix(_joined(item.settled))) or not item.settled:
                await send(f"{_EVENT}.delta", **ids, delta=rest)
            usage = {"type": "duration", "seconds": audio.duration}
            await send(f"{_EVENT}.completed", **ids, transcript=text, usage=usage, **finish_fields(reply))

    async def _ask_thinker(self, audio: omni.Audio, params: InputTranscription) -> omni.Reply:
        request = params.request(self._pipeline, audio)
        max_tokens = 16 + int(12 * audio.duration)
        await asyncio.sleep(_GRACE_SECONDS)
        while True:
            while not self._thinker_free.is_set():
                await self._thinker_free.wait()
            try:
                self._thinker_stream = self._pipeline.astream(request, max_tokens=max_tokens, live=False)
                async with self._thinker_stream as events:
                    return collect([event async for event in events])
            except omni.Cancelled:
                if self._thinker_stream:  # it was not preempted
                    raise
