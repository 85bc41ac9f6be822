"""A listener that also writes down the clip of a voice to clone."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from omni import Payload, StageContext, Task
from omni.media import VoiceCache
from stages.whisper.activity import RATE, windows
from stages.whisper.decoding import Hints
from stages.whisper.listener import Listener


class ReferenceListener(Listener):
    def __init__(self, context: StageContext, folder: Path) -> None:
        super().__init__(context, folder)
        self._voices = VoiceCache(RATE, self._words)
        # Not the request's hints, which are about what the user says.
        self._hints = Hints(self._tokens_of(self._usual_languages), [], True, False)

    def prepare(self, task: Task, inputs: Payload) -> Payload:
        super().prepare(task, inputs)
        clip = inputs.get("voice_reference_clip")
        return {} if clip is None else self._voices.prepare(clip.get("audio"))

    def step(self, batch: Sequence[Task]) -> None:
        (task,) = batch
        if not task.inbox:
            super().step(batch)
            return
        task.emit(reference_text=self._voices.get(task.inbox[0]))
        task.inbox.clear()

    def _words(self, samples: NDArray[np.float32]) -> str:
        readings = [each for _, part in windows(samples) for each in self._transcribe(part, self._hints)]
        return " ".join(filter(None, map(self._text, readings)))
