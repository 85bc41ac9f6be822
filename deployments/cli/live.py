"""The commands that listen while somebody speaks: `omni transcribe --live` and `omni chat --talk`."""

import asyncio
import base64
import contextlib
import json
from collections.abc import Coroutine, Iterator
from typing import Any

import av

import omni
from deployments import voice
from deployments.cli.options import note, sending
from deployments.cli.transcribe import TranscribeOptions
from deployments.http.bodies import Json
from deployments.http.models import is_duplex
from deployments.http.sockets import race
from deployments.openai.realtime.session import Session
from deployments.openai.realtime.settings import SessionSettings
from omni.errors import printable
from omni.media import devices
from omni.media.encode import pcm16
from omni.media.incremental import RATE, decode_raw
from omni.types.values import CLIP_RATE

_SENTENCE_ENDS = tuple(".?!。？！")
# So that FFmpeg begins at once, and goes on past the length that a recorder wrote before it knew one.
_AS_IT_COMES = {"probesize": "4096", "analyzeduration": "1", "ignore_length": "1"}


def microphone() -> Iterator[omni.Audio]:
    note("Listening; Ctrl-C stops it.")
    return (omni.Audio(*block) for block in devices.record())


def piped() -> Iterator[omni.Audio]:
    mono = av.AudioResampler("flt", "mono", CLIP_RATE)
    try:
        with av.open("pipe:0", options=_AS_IT_COMES) as container:
            for frame in container.decode(audio=0):
                yield from (omni.Audio(each.to_ndarray()[0], CLIP_RATE) for each in mono.resample(frame))
    except (av.FFmpegError, IndexError, ValueError):
        fix = "send WAV, as from `arecord -f S16_LE -r 16000` or `ffmpeg -i SOURCE -f wav -`"
        raise omni.InvalidRequest(f"the standard input cannot be decoded as sound; {fix}") from None


def transcribe_live(client: omni.Client, sound: Iterator[omni.Audio], options: TranscribeOptions) -> None:
    """Prints a line for each sentence, or in JSON for each word. After Ctrl-C the last words still come."""
    sampling = voice.listener_hints([options.language or ""], options.prompt, options.translate)
    line_is_open = False
    with (
        client.stream(open=["audio"], modalities=["transcript"], sampling=sampling) as call,
        sending(call, ({"audio": audio} for audio in sound)) as events,
    ):
        for event in events:
            if not isinstance(event, omni.TranscriptDelta):
                continue
            if options.format == "json":
                print(json.dumps({"text": event.text, "start": event.start, "end": event.end}), flush=True)
                continue
            text = event.text if line_is_open else event.text.lstrip()
            line_is_open = not text.endswith(_SENTENCE_ENDS)
            print(printable(text), end="" if line_is_open else "\n", flush=True)
    if line_is_open:
        print(flush=True)


class _Terminal:
    """A realtime session's transport: it prints the call, and plays it."""

    def __init__(self, tasks: asyncio.TaskGroup, speaker: devices.Speaker) -> None:
        self._tasks = tasks
        self._speaker = speaker
        self._who = ""

    def spawn(self, work: Coroutine[Any, Any, Any], /) -> asyncio.Task[Any]:
        return self._tasks.create_task(work)

    def extra_request(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    async def send(self, kind: str, /, **fields: Any) -> None:
        if kind == "conversation.item.input_audio_transcription.delta":
            self._show("> ", fields["delta"])
        elif kind in ("response.output_audio_transcript.delta", "response.output_text.delta"):
            self._show("  ", fields["delta"])
        elif kind == "response.output_audio.delta":
            self._speaker.play(decode_raw(base64.b64decode(fields["delta"]), "pcm"), RATE)
        elif kind == "response.done":
            self._show("", "")
            fields = fields["response"].get("status_details") or {}
        if error := fields.get("error"):
            note(f"error: {error['message']}")

    def _show(self, who: str, text: str) -> None:
        if who != self._who:
            print("\n" * bool(self._who) + who, end="")
            text = text.lstrip()
        self._who = who
        print(printable(text), end="", flush=True)


async def talk(pipeline: omni.Pipeline, system: str | None, speaker_name: str | None, speaks: bool) -> None:
    """A spoken call. The microphone is muted during a reply, which it would otherwise hear and answer."""
    if is_duplex(pipeline.graph):
        return await _talk_duplex(pipeline, voice.duplex_call(pipeline, system, voice=speaker_name), speaks)
    settings: Json = {"instructions": system or "", "output_modalities": ["audio" if speaks else "text"]}
    sound = microphone()
    with contextlib.closing(devices.Speaker()) as speaker:
        async with asyncio.TaskGroup() as tasks:
            session = Session(pipeline, _Terminal(tasks, speaker), SessionSettings(), trace=False)
            try:
                audio = await asyncio.to_thread(next, sound)
                heard = {"format": {"rate": audio.sample_rate}, "turn_detection": {"type": "semantic_vad"}}
                settings["audio"] = {"input": heard | {"transcription": {}}, "output": {"voice": speaker_name}}
                await session.handlers["session.update"]({"session": settings})
                while True:
                    pcm = pcm16(audio.samples * (not session.replying))
                    await session.handlers["input_audio_buffer.append"]({"audio": base64.b64encode(pcm).decode()})
                    audio = await asyncio.to_thread(next, sound)
            except omni.OmniError as error:
                failure = error  # raised outside, or the task group would wrap it
            finally:
                session.close()
    raise failure


async def _talk_duplex(pipeline: omni.Pipeline, request: omni.Request, speaks: bool) -> None:
    """The model listens while it speaks, so nothing is muted."""
    note("Wear headphones, or the model will hear itself.")
    sound = microphone()

    async def listen(call: omni.Stream) -> None:
        while True:
            await call.send(audio=await asyncio.to_thread(next, sound))

    async def answer(call: omni.Stream, speaker: devices.Speaker) -> None:
        async for event in call:
            if isinstance(event, omni.TextDelta):
                print(printable(event.text), end="", flush=True)
            elif isinstance(event, omni.AudioDelta) and speaks:
                speaker.play(event.samples, event.sample_rate)

    with contextlib.closing(devices.Speaker()) as speaker:
        async with pipeline.astream(request) as call:
            await race(listen(call), answer(call, speaker))
