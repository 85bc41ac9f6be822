"""A listener that also writes down the clip of a voice to clone."""

from collections.abc import Sequence
from pathlib import Path

from cachetools import LRUCache

from omni import Payload, StageContext, Task
from omni.media import decode_voice, voice_digest
from stages.lite.hearing.activity import RATE, windows
from stages.lite.hearing.listener import Listener
from stages.lite.hearing.reading import Hints

_KEPT = 1024  # transcripts


class ReferenceListener(Listener):
    def __init__(self, context: StageContext, folder: Path, max_seconds: float) -> None:
        super().__init__(context, folder, max_seconds)
        self._known: LRUCache[bytes, str] = LRUCache(_KEPT)
        # Not the request's hints, which are about what the user says.
        self._hints = Hints(self._tokens_of(self._languages), [], True, False)

    def prepare(self, task: Task, inputs: Payload) -> Payload:
        super().prepare(task, {"clips": inputs.get("clips", [])})
        if "voice_reference_clip" not in inputs:
            return {}
        source = inputs["voice_reference_clip"].get("audio")
        key = voice_digest(source)
        return {"key": key, "source": source} | ({} if key in self._known else {"samples": decode_voice(source, RATE)})

    def step(self, batch: Sequence[Task]) -> None:
        (task,) = batch
        if not task.inbox:
            super().step(batch)
            return
        clip = task.inbox[0]
        if clip["key"] not in self._known:
            samples = clip["samples"] if "samples" in clip else decode_voice(clip["source"], RATE)
            readings = [each for _, part in windows(samples) for each in self._transcribe(part, self._hints)]
            self._known[clip["key"]] = " ".join(filter(None, map(self._text, readings)))
        task.emit(reference_text=self._known[clip["key"]])
        task.inbox.clear()
