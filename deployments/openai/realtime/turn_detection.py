"""Whose turn it is: when a sound becomes the user's turn, and when that turn ends.

Decisions fall at places in the audio. One that needs the words waits for them there, and the audio behind it waits too,
so a slow machine makes the same decisions later.
"""

import asyncio
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from deployments import voice
from deployments.openai.realtime import semantic_vad
from deployments.openai.realtime.early_start import Draft
from deployments.openai.realtime.input_audio_buffer import FRAME_MS, RATE, InputAudioBuffer
from deployments.openai.realtime.items import Conversation, ends_in_question
from deployments.openai.realtime.pause import Host, Pause
from deployments.openai.realtime.semantic_vad import TurnEnding
from deployments.openai.realtime.settings import SemanticVad, ServerVad, TurnDetection
from deployments.openai.realtime.transcription import Words
from omni.media.decode import file_bytes

MAX_TURN_SECONDS = 280  # a detected turn is ended here, within the 300 s that Qwen2.5 hears
EARLY_SECONDS = 30  # every pause hears the turn anew, so a longer one is only judged, and by its last...
TAIL_SECONDS = 8
PAUSE_MS = 2 * FRAME_MS  # of silence that starts the work
GAP_MS = 4 * FRAME_MS  # of silence after which a sound over a reply is judged; a shorter one may be inside a word
LEAD_MS = 800  # before a long wait runs out, a reply is begun
SURE_MS = 640  # of voice; "mhm" and a cough have less
LOOK_MS = 2560  # the most voice between two hearings of a sound over a reply
QUICK_LOOKS = 3  # pauses of one sound over a reply that are heard at once; music has no end of them
_PLAIN = ServerVad()


class Waits(NamedTuple):
    """The milliseconds of silence that end a turn."""

    finished: int
    unsure: int
    unfinished: int
    unknown: int  # there are no words to go by

    def after(self, ending: TurnEnding | None) -> int:
        return int(getattr(self, ending.name.lower() if ending else "unknown"))


WAITS = {
    "high": Waits(320, 1000, 2000, 600),
    "medium": Waits(500, 1500, 4000, 1000),
    "auto": Waits(500, 1500, 4000, 1000),
    "low": Waits(1000, 3000, 8000, 2000),
}


@dataclass(frozen=True)
class Turn:
    samples: NDArray[np.int16]
    words: Words | None = None
    draft: Draft | None = None


class Owner(Host, Protocol):
    conversation: Conversation

    @property
    def replying(self) -> bool: ...
    async def speech_started(self, ms: int, interrupts: bool) -> None: ...
    async def speech_stopped(self, ms: int, turn: Turn | None, responds: bool) -> None: ...
    async def timed_out(self, start_ms: int, end_ms: int, turn: Turn, responds: bool) -> None: ...


class TurnDetector:
    def __init__(self, session: Owner) -> None:
        self._session = session
        self._hearing = InputAudioBuffer()
        self._pause: Pause | None = None
        self._announced = False  # the client has been told of the present sound
        self._over_reply = False  # the present sound has overlapped a reply
        self._worded = False  # words have been found in it
        self._pauses = 0
        self._next_look = SURE_MS
        self._idle_ms = 0  # of audio since anybody spoke

    @property
    def speaking(self) -> bool:
        return self._hearing.speaking

    async def hear(self, audio: Any) -> None:
        hearing = self._hearing
        settings = self._session.settings.audio.input
        detection = settings.turn_detection
        levels = detection if isinstance(detection, ServerVad) else _PLAIN

        def listen() -> list[float]:
            return hearing.append(file_bytes({"base64": audio}, "audio"), settings.format, bool(detection))

        for chance in await asyncio.to_thread(listen):
            assert detection
            hearing.step(chance, levels.threshold, levels.prefix_padding_ms)
            if not hearing.speaking:
                await self._while_idle(levels)
            elif isinstance(detection, ServerVad):
                await self._by_silence(detection)
            else:
                await self._by_meaning(detection)
        if not detection:
            self.forget()

    def take(self) -> NDArray[np.int16]:
        """All of the buffer, for a client that ends the turn itself."""
        self.forget()
        return self._hearing.take()

    def forget(self) -> None:
        self._drop_pause()
        self._announced = self._over_reply = self._worded = False
        self._pauses = 0
        self._next_look = SURE_MS
        self._idle_ms = 0

    @property
    def _length_ms(self) -> int:
        return self._hearing.now_ms - self._hearing.start_ms

    def _drop_pause(self) -> None:
        if self._pause:
            self._pause.drop()
        self._pause = None

    def _paused(self) -> Pause:
        if not self._pause:
            whole = self._length_ms <= 1000 * EARLY_SECONDS
            self._pause = Pause(self._session, self._hearing.so_far(EARLY_SECONDS if whole else TAIL_SECONDS), whole)
        return self._pause

    async def _announce(self, detection: TurnDetection) -> None:
        if not self._announced:
            self._announced = True
            await self._session.speech_started(self._hearing.start_ms, detection.interrupt_response)

    async def _end(self, detection: TurnDetection, is_turn: bool = True) -> None:
        samples = self._hearing.close()
        pause = self._pause
        announced = self._announced
        turn = None
        if is_turn:
            if pause and pause.whole and isinstance(detection, SemanticVad):
                samples = pause.samples  # the wait may have been long, and a model that hears would pay for it
            turn = Turn(samples, *(pause.hand_over() if pause else ()))
            self._pause = None
        self.forget()
        if announced:
            await self._session.speech_stopped(self._hearing.now_ms, turn, detection.create_response)

    async def _while_idle(self, detection: ServerVad) -> None:
        hearing = self._hearing
        timeout = detection.idle_timeout_ms
        self._idle_ms = self._idle_ms + FRAME_MS if timeout and not self._session.replying else 0
        if timeout and self._idle_ms >= timeout and not hearing.silent_ms:  # which counts a sound's first frames too
            start = hearing.now_ms - self._idle_ms
            self._idle_ms = 0
            turn = Turn(hearing.close()[-RATE:])  # a model that hears learns no more from a longer silence
            await self._session.timed_out(start, hearing.now_ms, turn, detection.create_response)

    async def _by_silence(self, detection: ServerVad) -> None:
        hearing = self._hearing
        session = self._session
        if not self._announced:
            return await self._announce(detection)
        if not hearing.quiet_ms:
            self._drop_pause()
        if hearing.silent_ms >= max(1, detection.silence_duration_ms) or self._length_ms >= 1000 * MAX_TURN_SECONDS:
            return await self._end(detection)
        # A thinker that hears is owed the whole turn with its silence, so only a listener's pipeline starts early.
        early = session.settings.early_start and voice.has_listener(session.pipeline)
        if early and hearing.quiet_ms >= PAUSE_MS and self._length_ms <= 1000 * EARLY_SECONDS:
            self._paused().listen()
            if detection.create_response and hearing.silent_ms >= detection.silence_duration_ms - LEAD_MS:
                self._paused().prepare(lambda _: True)
        return None

    async def _by_meaning(self, detection: SemanticVad) -> None:
        hearing = self._hearing
        waits = WAITS[detection.eagerness]
        if not self._announced and not self._over_reply:
            self._over_reply = self._session.replying
        if not hearing.silent_ms:
            self._drop_pause()
            await self._while_voiced(detection)
        elif hearing.silent_ms >= PAUSE_MS:
            await self._while_silent(detection, waits)
        if hearing.speaking and self._length_ms >= 1000 * MAX_TURN_SECONDS:
            await self._end(detection, self._announced)

    async def _while_voiced(self, detection: SemanticVad) -> None:
        if self._announced or self._hearing.voiced_ms < self._next_look:
            return
        if self._over_reply:
            self._next_look += min(self._next_look // 2, LOOK_MS)
            look = Pause(self._session, self._hearing.so_far(TAIL_SECONDS), False)
            text = await look.text()
            look.drop()
            if text is not None and not semantic_vad.takes_floor(text, cut=True):
                return
        await self._announce(detection)

    async def _while_silent(self, detection: SemanticVad, waits: Waits) -> None:
        pause = self._paused()
        silent = self._hearing.silent_ms
        early = self._session.settings.early_start
        drafts = early and detection.create_response
        if self._over_reply and not self._announced and silent == GAP_MS:
            self._pauses += 1
            if self._pauses <= QUICK_LOOKS and self._is_turn(await pause.text()):
                await self._announce(detection)
        if early and (self._announced or not self._over_reply) and pause.listen():
            pause.judge()
            if drafts and silent >= waits.finished - LEAD_MS:
                # Not waiting for the score saves its time, and costs a few tokens when it says to wait.
                pause.prepare(lambda text: self._is_turn(text) and not semantic_vad.ending(text or ""))
        if silent < waits.finished and voice.has_listener(self._session.pipeline):
            return
        if not self._is_turn(text := await pause.text()):
            if silent >= waits.finished:
                await self._end(detection, False)
            return
        self._worded = bool(text)
        await self._announce(detection)
        wait = waits.after(await pause.ending())
        if silent >= wait:
            await self._end(detection)
        elif drafts and silent >= wait - LEAD_MS:
            pause.prepare(lambda _: True, again=silent < wait - LEAD_MS + FRAME_MS)

    def _is_turn(self, text: str | None) -> bool:
        """With no words to go by, only the length of the sound tells."""
        session = self._session
        if text is None:
            return self._announced or not self._over_reply or self._hearing.voiced_ms >= SURE_MS
        if self._worded or (self._announced and self._pause and not self._pause.whole):
            return True
        asked = ends_in_question(session.conversation.items)
        # A "yes" that overlaps only the end of a question is its answer.
        if self._over_reply and not self._announced and (session.replying or not asked):
            return semantic_vad.takes_floor(text)
        return semantic_vad.is_speech(text, asked)
