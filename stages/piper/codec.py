"""Piper latents to sound, in windows that start small and grow."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import soxr

from omni import InvalidRequest, Speech, Stage, StageContext, Task
from stages.piper.model import Vocoder
from stages.piper.voices import VoiceFiles
from stages.speaking.pauses import silence

FIRST_WINDOW = 32
MAX_WINDOW = 160  # frames; 32 are 0.37 s of sound, and an urgent stream waits for one window


@dataclass
class _State:
    frame: int = 0  # within the utterance at the head of the inbox
    window: int = FIRST_WINDOW
    text_end: int = 0
    resampler: soxr.ResampleStream = field(init=False)  # for an utterance in a voice of another rate


class PiperCodec(Stage[_State]):
    """Each chunk of latents is an utterance of its own. Its windows add up to one decode of the whole.

    A chunk may name another `voice` than the request's, whose sound is brought to the request's sample rate.
    """

    def __init__(self, context: StageContext, voices: dict[str, VoiceFiles]) -> None:
        super().__init__(context)
        self.voices = {name: Vocoder(*voice.fetch(), context) for name, voice in voices.items()}
        for voice in self.voices.values():
            voice.samples(np.zeros((FIRST_WINDOW, voice.channels), np.float32), 0, FIRST_WINDOW)

    def stats(self) -> dict[str, Any]:
        return {"kernels": "+".join(sorted({voice.kernels for voice in self.voices.values()}))}

    def open(self, task: Task[_State]) -> None:
        task.state = _State()

    def step(self, batch: Sequence[Task[_State]]) -> None:
        (task,) = batch
        if not task.inbox:
            task.finish()
            return
        state = task.state
        chunk = task.inbox[0]
        name = chunk.get("voice") or str(task.voice)
        rate = self.voices[str(task.voice)].sample_rate
        if (voice := self.voices.get(name)) is None:
            raise InvalidRequest(f"unknown voice {name!r}; there are {', '.join(self.voices)}", "inputs")
        latents = np.asarray(chunk["latents"])
        marks = chunk.get("marks", ())
        if not len(latents) or latents.shape[1] != voice.channels:
            raise InvalidRequest(f"latents must be [frames, {voice.channels}], not {list(latents.shape)}", "inputs")
        stop = state.frame + state.window
        if stop + voice.receptive_field >= len(latents):  # too little would be left for a window of its own
            stop = len(latents)
        samples = voice.samples(latents, state.frame, stop)
        if voice.sample_rate != rate:
            if not state.frame:
                state.resampler = soxr.ResampleStream(voice.sample_rate, rate, 1)
            samples = state.resampler.resample_chunk(samples, last=stop == len(latents))
        if not state.frame and len(pause := silence(chunk, "pause", rate)):
            task.emit(audio=Speech(pause, rate, state.text_end))
        state.text_end = max([state.text_end, *(end for frame, end in marks if frame <= stop)])
        task.emit(audio=Speech(samples, rate, state.text_end))
        state.frame = stop if stop < len(latents) else 0
        state.window = min(2 * state.window, MAX_WINDOW)
        if not state.frame:
            task.inbox.popleft()
