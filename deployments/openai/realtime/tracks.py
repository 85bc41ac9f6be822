"""A WebRTC call's sound, both ways. Each goes by the clock, and never stops."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from fractions import Fraction

import av
import numpy as np
from aiortc import MediaStreamTrack
from aiortc.mediastreams import MediaStreamError

import omni
from deployments.openai.realtime.settings import AudioFormat
from omni.media.encode import Resampler, pcm16
from omni.media.incremental import RATE, decode_raw

INPUT_FORMAT = AudioFormat(rate=16_000)
MAX_UNPLAYED_SECONDS = 900
FRAME_SECONDS = 0.02  # the packets of a longer frame would all get one timestamp
_FRAME = int(FRAME_SECONDS * RATE)
_STALL_SECONDS = 0.4  # with no packet; after a lost one, aiortc holds back 0.32 s
_FILL_SECONDS = 0.1


async def incoming_pcm(track: MediaStreamTrack) -> AsyncIterator[bytes]:
    """In INPUT_FORMAT, with silence for what was lost or never sent, since turn detection counts samples."""
    resampler = av.AudioResampler("s16", "mono", INPUT_FORMAT.rate)
    position = None  # seconds on the sender's clock, up to which there is sound
    patience = _STALL_SECONDS
    while True:
        try:
            frame = await asyncio.wait_for(track.recv(), patience)
        except TimeoutError:
            yield _silence(patience)
            position = position and position + patience
            patience = _FILL_SECONDS
            continue
        except MediaStreamError:
            return
        assert isinstance(frame, av.AudioFrame)
        start = frame.time or 0
        gap = min(max(0, start - (position or start)), _STALL_SECONDS)  # the clock has filled any longer one
        position = start + frame.samples / frame.sample_rate
        patience = _STALL_SECONDS
        frame.pts = None  # or the resampler would mind the gaps too
        yield _silence(gap) + b"".join(each.to_ndarray().tobytes() for each in resampler.resample(frame))


def _silence(seconds: float) -> bytes:
    return bytes(2 * round(seconds * INPUT_FORMAT.rate))


@dataclass
class _Speech:
    """Of one response."""

    format: AudioFormat
    pcm: bytearray = field(default_factory=bytearray)  # at RATE, and not yet played
    resampler: Resampler = field(default_factory=lambda: Resampler(RATE))
    item_id: str | None = None  # once there is sound
    complete: bool = False
    over: asyncio.Event = field(default_factory=asyncio.Event)


class OutputTrack(MediaStreamTrack):
    """The protocol's output audio buffer. It plays responses in turn, and silence between them."""

    kind = "audio"

    def __init__(self, notify: Callable[[str, str], Awaitable[None]]) -> None:
        """`notify` gets started, stopped or cleared, and the response's id."""
        super().__init__()
        self._notify = notify
        self._responses: dict[str, _Speech] = {}
        self._playing: str | None = None
        self._due = 0.0
        self._pts = 0

    @property
    def is_playing(self) -> bool:
        return any(speech.item_id for speech in self._responses.values())

    def begin(self, response_id: str, format: AudioFormat) -> asyncio.Event:
        """The event is set when nothing of that response is left to play."""
        self._responses[response_id] = _Speech(format)
        return self._responses[response_id].over

    def add(self, response_id: str, item_id: str, data: bytes) -> None:
        if sum(len(each.pcm) for each in self._responses.values()) > 2 * RATE * MAX_UNPLAYED_SECONDS:
            raise omni.Overloaded(f"over {MAX_UNPLAYED_SECONDS} s of speech wait to be played; clear them, or wait")
        if speech := self._responses.get(response_id):
            speech.item_id = item_id
            samples = decode_raw(data, speech.format.name)
            speech.pcm += pcm16(speech.resampler.push(samples, speech.format.sample_rate))

    def end(self, response_id: str) -> None:
        if speech := self._responses.get(response_id):
            speech.complete = True
            if not speech.item_id:
                self._responses.pop(response_id).over.set()

    async def clear(self, item_id: str | None = None) -> None:
        """Drop the sound of one item, or of all."""
        for response_id, speech in list(self._responses.items()):
            if speech.item_id and item_id in (None, speech.item_id):
                await self._remove(response_id, "cleared")

    async def _remove(self, response_id: str, event: str) -> None:
        self._responses.pop(response_id).over.set()
        if self._playing == response_id:
            self._playing = None
        await self._notify(event, response_id)

    async def recv(self) -> av.AudioFrame:
        """aiortc calls it in a loop, and leaves the pacing to us."""
        self._due = max(self._due + FRAME_SECONDS, time.monotonic() - _STALL_SECONDS) if self._pts else time.monotonic()
        await asyncio.sleep(self._due - time.monotonic())
        pcm = (await self._next_pcm()).ljust(2 * _FRAME, b"\0")
        frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2")[None], format="s16", layout="mono")
        frame.sample_rate = RATE
        frame.time_base = Fraction(1, RATE)
        frame.pts = self._pts
        self._pts += _FRAME
        return frame

    async def _next_pcm(self) -> bytes:
        response_id = self._playing or next((key for key, each in self._responses.items() if each.item_id), None)
        if response_id is None:
            return b""
        speech = self._responses[response_id]
        pcm = bytes(speech.pcm[: 2 * _FRAME])
        del speech.pcm[: 2 * _FRAME]
        if not self._playing:
            self._playing = response_id
            await self._notify("started", response_id)
        elif speech.complete and not pcm:
            await self._remove(response_id, "stopped")
        return pcm
