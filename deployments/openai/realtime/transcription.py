"""Transcripts of the user's audio: from the listener, or else from the thinker when it has time."""

import asyncio

import omni
from deployments import voice
from deployments.http import errors
from deployments.http.responses import finish_fields
from deployments.openai.realtime import Transport
from deployments.openai.realtime.items import Item
from deployments.openai.realtime.settings import InputTranscription
from omni.types.events import collect

_GRACE_SECONDS = 0.3  # for the `response.create` that may follow a commit
_EVENT = "conversation.item.input_audio_transcription"

EarlyTranscript = asyncio.Task[omni.Reply | None]  # begun before its turn ended; gives None if that failed


async def transcribe(pipeline: omni.Pipeline, audio: omni.Audio, params: InputTranscription | None) -> omni.Reply:
    return await pipeline.agenerate((params or InputTranscription()).request(pipeline, audio), live=True)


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
                    reply = reply or await transcribe(self._pipeline, audio, params)
                    del item.clips[index]  # this thinker reads only text, so no later turn transcribes it again
        except omni.OmniError as error:
            if params:
                await send(f"{_EVENT}.failed", **ids, error=errors.describe(error))
            return
        text = voice.transcript_of(reply)
        item.body["content"][index]["transcript"] = text
        if params:
            await send(f"{_EVENT}.delta", **ids, delta=text)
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
