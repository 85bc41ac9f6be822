"""The words of what the user said: from the listener, or else from the thinker when it has time."""

import asyncio
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import omni
from deployments import voice
from deployments.http import errors
from deployments.http.responses import ending_fields
from deployments.http.sockets import Socket
from deployments.openai.realtime.input_audio_buffer import RATE
from deployments.openai.realtime.items import Item
from deployments.openai.realtime.settings import Transcription
from omni.types.events import collect

_GRACE_SECONDS = 0.3  # for the `response.create` that may follow a commit
_EVENT = "conversation.item.input_audio_transcription"


@dataclass(frozen=True)
class Words:
    """A transcript that was begun before its turn ended."""

    hints: Transcription | None
    reply: asyncio.Task[omni.Reply | None]  # None if the listener failed


def _request(pipeline: omni.Pipeline, samples: NDArray[np.int16], hints: Transcription | None) -> omni.Request:
    return (hints or Transcription()).request(pipeline, omni.Audio(samples, RATE))  # type: ignore[arg-type]


async def listen(pipeline: omni.Pipeline, samples: NDArray[np.int16], hints: Transcription | None) -> omni.Reply:
    return await pipeline.agenerate(_request(pipeline, samples, hints), live=True)


class Transcripts:
    def __init__(self, socket: Socket) -> None:
        self._socket = socket
        self._calm = asyncio.Event()  # no response is waiting for its first audio
        self._calm.set()
        self._lock = asyncio.Lock()
        self._aside: omni.Stream | None = None  # a transcript that the thinker is making

    def give_way(self) -> None:
        self._calm.clear()
        if aside := self._aside:
            self._aside = None
            aside.close()

    def go_on(self) -> None:
        self._calm.set()

    async def make(self, item: Item, at: int, asked: Transcription | None, early: Words | None) -> None:
        samples = item.media[at]
        pipeline = self._socket.pipeline
        send = self._socket.send
        assert not isinstance(samples, bytes)
        place = {"item_id": item.id, "content_index": at}
        seconds = len(samples) / RATE
        try:
            reply = await early.reply if early else None
            async with self._lock:
                if voice.has_listener(pipeline):
                    if reply is None or (early and early.hints != asked):
                        reply = await listen(pipeline, samples, asked)
                    del item.media[at]  # this thinker reads only the words, so no later turn pays for hearing them
                else:
                    limit = {"max_tokens": 16 + int(12 * seconds)}
                    reply = await self._ask_thinker(_request(pipeline, samples, asked).model_copy(update=limit))
        except omni.OmniError as error:
            if asked:
                await send(f"{_EVENT}.failed", **place, **errors.describe(error)[1])
            return
        item.body["content"][at]["transcript"] = text = voice.transcript_of(reply)
        if asked:
            await send(f"{_EVENT}.delta", **place, delta=text)
            usage = {"type": "duration", "seconds": seconds}
            await send(f"{_EVENT}.completed", **place, transcript=text, usage=usage, **ending_fields(reply))

    async def _ask_thinker(self, request: omni.Request) -> omni.Reply:
        """It gives way to any response that has not spoken yet, and starts over afterwards."""
        await asyncio.sleep(_GRACE_SECONDS)
        while True:
            while not self._calm.is_set():
                await self._calm.wait()
            try:
                self._aside = self._socket.pipeline.astream(request, live=False)
                async with self._aside as events:
                    return collect([event async for event in events])
            except omni.Cancelled:
                if self._aside:
                    raise
