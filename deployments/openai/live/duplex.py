"""A duplex model behind a Live session: one open request, as long as the session."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import omni
from deployments import voice
from deployments.openai.live import Client, ContextKind
from deployments.openai.live.settings import LiveSettings


class DuplexBackend:
    in_turn = False

    def __init__(self, client: Client, call: omni.Stream) -> None:
        self._client = client
        self._call = call

    async def speak(self) -> None:
        start_ms = end_ms = 0  # of the last frame
        async for event in self._call:
            if isinstance(event, omni.AudioDelta):
                start_ms = end_ms
                end_ms = 1000 * (event.offset + len(event.samples)) // event.sample_rate
                await self._client.play(omni.Audio(event.samples, event.sample_rate))
            elif isinstance(event, omni.TextDelta):  # it comes just before its own frame
                await self._client.transcript("output", event.text, end_ms, 2 * end_ms - start_ms)
        await self._client.end_speech()

    async def hear(self, audio: omni.Audio) -> None:
        await self._call.send(audio=audio)

    async def finish(self) -> None:
        """`speak` ends the session, once all that was heard has its answer."""
        await self._call.end()
        await asyncio.Future()

    async def add_context(self, kind: ContextKind, text: str) -> None:
        raise _unsupported("text during a call", "type")


@contextlib.asynccontextmanager
async def duplex_backend(
    client: Client, pipeline: omni.Pipeline, settings: LiveSettings
) -> AsyncIterator[DuplexBackend]:
    for name in ("input", "speech_eagerness"):
        if getattr(settings, name):
            raise _unsupported(name, f"session.{name}")
    request = voice.duplex_call(pipeline, settings.instructions, voice=settings.audio.output.voice, seed=settings.seed)
    sampling = settings.sampling | {"thinker": settings.sampling.get("thinker", {}) | request.sampling["thinker"]}
    async with pipeline.astream(request, sampling=sampling) as call:
        yield DuplexBackend(client, call)


def _unsupported(what: str, param: str) -> omni.InvalidRequest:
    return omni.InvalidRequest(f"a duplex model takes no {what}; leave it out", param, "unsupported_parameter")
