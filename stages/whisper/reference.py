"""A listener that also writes down the clip of a voice to clone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from omni import Payload, StageContext, Task
from omni.media import VoiceCache
from stages.listening.activity import RATE
from stages.whisper.listener import Listener


class ReferenceListener(Listener):
    def __init__(self, context: StageContext, folder: Path) -> None:
        super().__init__(context, folder)
        # Not the request's options, which are about what the user says.
        options = replace(self.transcriber.defaults, exact=True)
        self._voices = VoiceCache(RATE, partial(self.transcribe_now, options=options))

    def prepare(self, task: Task, inputs: Payload) -> Payload:
        heard = super().prepare(task, inputs)
        clip = inputs.get("voice_reference_clip")
        return heard if clip is None else self._voices.prepare(clip.get("audio"), task.cache_salt)

    @torch.inference_mode()
    def step(self, batch: Sequence[Task]) -> None:
        task = next((task for task in batch if task.inbox and "audio" not in task.inbox[0]), None)
        if task is None:
            super().step(batch)
        else:
            task.emit(reference_text=self._voices.get(task.inbox[0]))
            task.inbox.popleft()
