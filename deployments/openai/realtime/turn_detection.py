"""Whose turn it is: when a sound becomes the user's turn, and when that turn ends.

Decisions fall at places in the audio. One that needs a transcript waits for it there, and the audio behind it waits
too, so a slow machine makes the same decisions later.
"""

import asyncio
from dataclasses import dataclass
from typing import Protocol

import omni
from deployments import voice
from deployments.openai.items import new_id
from deployments.openai.realtime import Transport, semantic_vad
from deployments.openai.realtime.conversation import Conversation
from deployments.openai.realtime.early_start import EarlyReply, Pause
from deployments.openai.realtime.input_audio_buffer import FRAME_MS, InputAudioBuffer
from deployments.openai.realtime.items import Item
from deployments.openai.realtime.semantic_vad import SILENCE_MS, TurnEnding
from deployments.openai.realtime.settings import AudioFormat, SemanticVad, ServerVad, SessionSettings, TurnDetection
from deployments.openai.realtime.transcription import EarlyTranscript, LiveTranscript, Words

MAX_TURN_MS = 280_000  # a detected turn is ended here, within the 300 s that Qwen2.5 takes
MAX_EARLY_MS = 30_000  # every pause transcribes the turn anew, so a longer turn gets no early start
TAIL_MS = 8000  # that are transcribed to classify such a turn, or a sound over a reply
PAUSE_MS = 2 * FRAME_MS  # of silence that starts the early work
GAP_MS = 4 * FRAME_MS  # of silence after which a sound over a reply is checked; a shorter one may be inside a word
LEAD_MS = 800  # before a turn is due to end, its reply is begun
SURE_MS = 640  # of voice; "mhm" and a cough have less
MAX_CHECK_INTERVAL_MS = 2560  # of voice, between two checks of a sound over a reply
MAX_GAP_CHECKS = 3  # of one sound over a reply; music has no end of gaps
_DEFAULT_VAD = ServerVad()


class TurnHandler(Protocol):
    @property
    def replying(self) -> bool: ...
    async def on_speech(self, interrupts: bool) -> None: ...
    async def on_turn(self, item: Item, responds: bool, transcript: EarlyTranscript | None) -> None: ...
    def reply_early(self, item: Item) -> EarlyReply | None: ...


@dataclass
class _Sound:
    """What is known of the present sound, which may turn out to be a turn."""

    announced: bool = False  # `speech_started` has been sent
    over_reply: bool = False  # it has overlapped a reply
    has_words: bool = False
    gaps: int = 0
    next_check_ms: int = SURE_MS  # of voice


class TurnDetector:
    def __init__(self, transport: Transport, conversation: Conversation, handler: TurnHandler) -> None:
        self._transport = transport
        self._conversation = conversation
        self._handler = handler
        self._buffer = InputAudioBuffer()
        self._item_id = new_id("item")  # that the buffer will become
        self._sound = _Sound()
        self._pause: Pause | None = None
        self._live: LiveTranscript | None = None
        self._idle_ms = 0  # of audio since anybody spoke

    @property
    def speaking(self) -> bool:
        return self._buffer.speaking

    async def append(self, data: bytes, format: AudioFormat, settings: SessionSettings) -> None:
        self._settings = settings
        vad = settings.audio.input.turn_detection
        if vad and not self._sound.announced and self._live:  # detection was off until now, and will drop silence
            self._item_id = new_id("item")
            self.reset()
        server_vad = vad if isinstance(vad, ServerVad) else _DEFAULT_VAD
        for probability in await asyncio.to_thread(self._buffer.append, data, format, bool(vad)):
            self._buffer.step(probability, server_vad.threshold, server_vad.prefix_padding_ms)
            if not self.speaking:
                await self._step_idle(server_vad)
            elif isinstance(vad, SemanticVad):
                await self._step_semantic_vad(vad)
            else:
                await self._step_server_vad(server_vad)
        if not vad:
            self._forget_sound()
        if self._sound.announced or not vad:
            self._transcribe_live()

    def _transcribe_live(self) -> None:
        pipeline = self._conversation.pipeline
        params = self._settings.transcription
        if not self._live and params and pipeline.graph.can_stay_open("audio"):
            self._live = LiveTranscript(pipeline, self._transport, self._item_id, params, self._buffer)
        if self._live:
            self._live.update(paused=self._pause is not None)

    @property
    def _settled(self) -> Words:
        return tuple(self._live.sent) if self._live else ()

    def _turn(self, audio: omni.Audio) -> Item:
        item = Item.spoken(self._item_id, audio)
        item.settled = self._settled
        return item

    def commit(self) -> Item:
        """All of the buffer, for a client that ends the turn itself."""
        try:
            item = self._turn(self._buffer.commit())
        finally:
            self.reset()
        self._item_id = new_id("item")
        return item

    def clear(self) -> None:
        if self._settled:  # those words stay with the id that they were sent under
            self._item_id = new_id("item")
        self.reset()
        self._buffer.clear()

    def reset(self) -> None:
        if self._live:
            self._live.close()
        self._live = None
        self._forget_sound()

    def _forget_sound(self) -> None:
        self._cancel_pause()
        self._sound = _Sound()
        self._idle_ms = 0

    async def _step_idle(self, vad: ServerVad) -> None:
        if not vad.idle_timeout_ms or self._handler.replying:
            self._idle_ms = 0
            return
        self._idle_ms += FRAME_MS
        if self._idle_ms >= vad.idle_timeout_ms and not self._buffer.voiced_ms:  # no sound is about to begin
            now = self._buffer.now_ms
            await self._send("timeout_triggered", audio_start_ms=now - self._idle_ms, audio_end_ms=now)
            item = Item.spoken(self._item_id, self._buffer.tail(1000))  # a model learns no more from a longer silence
            await self._end_sound()
            await self._handler.on_turn(item, vad.create_response, None)

    async def _step_server_vad(self, vad: ServerVad) -> None:
        buffer = self._buffer
        if not self._sound.announced:
            await self._announce(vad)
            return
        if not buffer.quiet_ms:
            self._cancel_pause()
        if buffer.silent_ms >= max(1, vad.silence_duration_ms) or buffer.length_ms >= MAX_TURN_MS:
            await self._end_turn(vad)
        elif self._starts_early and buffer.quiet_ms >= PAUSE_MS and buffer.length_ms <= MAX_EARLY_MS:
            self._current_pause().transcribe()
            if vad.create_response and buffer.silent_ms >= vad.silence_duration_ms - LEAD_MS:
                self._current_pause().reply(self._reply_early)

    async def _step_semantic_vad(self, vad: SemanticVad) -> None:
        if not self._sound.announced and self._handler.replying:
            self._sound.over_reply = True
        if not self._buffer.silent_ms:
            self._cancel_pause()
            await self._step_voiced(vad)
        elif self._buffer.silent_ms >= PAUSE_MS:
            await self._step_silent(vad)
        if self.speaking and self._buffer.length_ms >= MAX_TURN_MS:
            if self._sound.announced:
                await self._end_turn(vad)
            else:
                await self._end_sound()

    async def _step_voiced(self, vad: SemanticVad) -> None:
        sound = self._sound
        if sound.announced or self._buffer.voiced_ms < sound.next_check_ms:
            return
        if sound.over_reply:
            sound.next_check_ms += min(sound.next_check_ms // 2, MAX_CHECK_INTERVAL_MS)
            check = self._new_pause(whole=False)
            text = await check.text()
            check.cancel()
            if text is not None and not semantic_vad.is_interruption(text, mid_word=True):
                return
        await self._announce(vad)

    async def _step_silent(self, vad: SemanticVad) -> None:
        sound = self._sound
        pause = self._current_pause()
        silent_ms = self._buffer.silent_ms
        shortest_ms = SILENCE_MS[TurnEnding.FINISHED][vad.eagerness]
        replies_early = self._settings.early_start and vad.create_response
        if sound.over_reply and not sound.announced and silent_ms == GAP_MS:
            sound.gaps += 1
            if sound.gaps <= MAX_GAP_CHECKS and self._is_turn(await pause.text()):
                await self._announce(vad)
        if self._starts_early and (sound.announced or not sound.over_reply):
            pause.classify()
            if replies_early and silent_ms >= shortest_ms - LEAD_MS:
                pause.reply(self._reply_early_if_finished)
        if silent_ms < shortest_ms and voice.has_listener(self._conversation.pipeline):
            return
        text = await pause.text()
        if not self._is_turn(text):
            if silent_ms >= shortest_ms:
                await self._end_sound()
            return
        sound.has_words = bool(text)
        await self._announce(vad)
        remaining_ms = SILENCE_MS[await pause.ending()][vad.eagerness] - silent_ms
        if remaining_ms <= 0:
            await self._end_turn(vad)
        elif replies_early and remaining_ms <= LEAD_MS:
            pause.reply(self._reply_early, retry=remaining_ms > LEAD_MS - FRAME_MS)  # on the first such frame

    def _is_turn(self, text: str | None) -> bool:
        sound = self._sound
        if text is None:  # only the length of the sound tells
            return sound.announced or not sound.over_reply or self._buffer.voiced_ms >= SURE_MS
        if sound.has_words or (sound.announced and self._pause and not self._pause.whole):
            return True
        after_question = self._conversation.ends_in_question
        # A "yes" that overlaps only the end of a question is its answer.
        if sound.over_reply and not sound.announced and (self._handler.replying or not after_question):
            return semantic_vad.is_interruption(text)
        return semantic_vad.is_speech(text, after_question)

    async def _announce(self, vad: TurnDetection) -> None:
        if not self._sound.announced:
            self._sound.announced = True
            await self._send("speech_started", audio_start_ms=self._buffer.start_ms)
            await self._handler.on_speech(vad.interrupt_response)

    async def _end_turn(self, vad: TurnDetection) -> None:
        pause = self._pause
        audio = self._buffer.tail()
        if pause and pause.whole and isinstance(vad, SemanticVad):
            audio = pause.audio  # the silence may have been long, and a thinker that takes audio would pay for it
        item = self._turn(audio)
        transcript = pause.end_turn(self._settings.transcription) if pause else None
        await self._end_sound()
        await self._handler.on_turn(item, vad.create_response, transcript)

    async def _end_sound(self) -> None:
        announced = self._sound.announced
        self.reset()
        if announced:
            await self._send("speech_stopped", audio_end_ms=self._buffer.now_ms)
        self._buffer.end_sound()
        self._item_id = new_id("item")

    async def _send(self, kind: str, **times: int) -> None:
        await self._transport.send(f"input_audio_buffer.{kind}", **times, item_id=self._item_id)

    # The early start

    @property
    def _starts_early(self) -> bool:
        """A thinker that takes audio is owed the whole turn with its silence, so this needs a listener."""
        return self._settings.early_start and voice.has_listener(self._conversation.pipeline)

    def _new_pause(self, whole: bool) -> Pause:
        audio = self._buffer.tail(None if whole else TAIL_MS)
        if self._live and whole:
            self._live.update(paused=True)
        return Pause(self._conversation, self._settings, audio, whole, self._settled if whole else ())

    def _current_pause(self) -> Pause:
        self._pause = self._pause or self._new_pause(whole=self._buffer.length_ms <= MAX_EARLY_MS)
        return self._pause

    def _cancel_pause(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._pause = None

    def _reply_early(self, audio: omni.Audio, text: str | None) -> EarlyReply | None:
        return self._handler.reply_early(Item.spoken(self._item_id, audio, text))

    def _reply_early_if_finished(self, audio: omni.Audio, text: str | None) -> EarlyReply | None:
        """Not waiting for the thinker's score saves its time, and costs a few tokens when it says to wait."""
        if self._is_turn(text) and not semantic_vad.ending(text or ""):
            return self._reply_early(audio, text)
        return None
