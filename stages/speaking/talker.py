"""Text to a vocoder's latents, one phrase a step."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from omni import InvalidRequest, Payload, Stage, Task
from stages.speaking.settings import PhraseSampling
from stages.text.frontend import TextFrontend
from stages.text.phrases import Phrase, Phraser
from stages.text.scripts import likely_languages

MAX_PHONEMES = 400  # in one step; a phrase of long numbers has far more phonemes than characters
FIRST_AUDIO_SECONDS = 0.1  # the longest that a thinker pauses for the first phrase's sound


@dataclass(frozen=True)
class _Utterance:
    voice: str
    phonemes: list[str]
    word_ends: list[tuple[float, int]]  # (fraction of the utterance, offset in the whole text)
    pause: float  # seconds before it


@dataclass
class _State:
    frontend: TextFrontend
    settings: PhraseSampling
    phraser: Phraser
    queue: deque[_Utterance] = field(default_factory=deque)
    may_have_phrase: bool = False  # whether the phraser is worth asking
    num_utterances: int = 0


class PhraseTalker(Stage[_State]):
    """Emits an utterance's `latents` [frames, channels] with `marks`: [frame, characters spoken by then] pairs.

    `pause`, the seconds of silence before it, and `voice`, if not the request's, are there only where they apply.
    Requests take turns and are not padded into a batch, which would change their latents.
    """

    languages: dict[str, str]  # by voice
    sampling = PhraseSampling

    def phraser(self) -> Phraser:
        return Phraser()

    def phonemes(self, voice: str, text: str) -> list[str]:
        raise NotImplementedError

    def synthesize(self, voice: str, phonemes: list[str], seed: int, settings: Any) -> Payload:
        """`latents`, and whatever else the codec needs."""
        raise NotImplementedError

    def open(self, task: Task[_State]) -> None:
        settings = self.sampling(**task.sampling)
        frontend = TextFrontend(str(task.voice), self.languages, settings.normalize)
        task.state = _State(frontend, settings, self.phraser())

    def receive(self, task: Task[_State], payload: Payload) -> None:
        if task.input_ended and not task.open and task.state.settings.refuses_scripts:
            _check_scripts(payload["text"], TextFrontend(str(task.voice), self.languages, normalized=False))
        task.state.phraser.push(payload["text"])
        task.state.may_have_phrase = True

    def ready(self, task: Task[_State]) -> bool:
        return task.state.may_have_phrase or bool(task.state.queue) or task.input_ended

    def step(self, batch: Sequence[Task[_State]]) -> None:
        (task,) = batch
        state = task.state
        if not state.queue:
            phrase = state.phraser.pop(task.input_ended)
            state.may_have_phrase = phrase is not None
            if phrase is not None:
                state.queue.extend(self._utterances(task, phrase))
                if state.queue and not state.num_utterances:
                    task.expect_audio(FIRST_AUDIO_SECONDS)
                    return  # so that the thinker hears of it first
            elif task.input_ended:
                for warning in state.phraser.prose.warnings:
                    task.warn(warning)
                task.finish()
        if state.queue:
            utterance = state.queue.popleft()
            settings = state.settings
            seed = task.seed_at(state.num_utterances)
            chunk = self.synthesize(utterance.voice, utterance.phonemes, seed, settings)
            chunk["marks"] = [[round(fraction * len(chunk["latents"])), end] for fraction, end in utterance.word_ends]
            if utterance.voice != task.voice:
                chunk["voice"] = utterance.voice
            if utterance.pause:
                chunk["pause"] = np.array([utterance.pause / settings.speed], np.float32)
            task.emit(**chunk)
            state.num_utterances += 1

    def _utterances(self, task: Task[_State], phrase: Phrase) -> Iterator[_Utterance]:
        normalized = task.state.frontend.process(phrase)
        for script, words in normalized.skipped:
            if task.state.settings.refuses_scripts:
                raise _no_voice(script, words)
            task.warn(f"text in {script} script was not spoken: no voice of its language is configured")
        parts = [(voice, self.phonemes(voice, text)) for voice, text in normalized.parts]
        total = sum(len(phonemes) for _, phonemes in parts)
        done = 0
        pause = normalized.pause
        word_ends = [(share * total / normalized.word_ends[-1][0], end) for share, end in normalized.word_ends]
        for voice, phonemes in parts:
            for piece in _split_phonemes(phonemes):
                inside = [((at - done) / len(piece), end) for at, end in word_ends if done < at <= done + len(piece)]
                yield _Utterance(voice, piece, inside, pause)
                done += len(piece)
                pause = 0


def _check_scripts(text: str, frontend: TextFrontend) -> None:
    if text.isascii() and "&" not in text:  # an entity may stand for any letter
        return
    phraser = Phraser()
    phraser.push(text)
    while phrase := phraser.pop(ended=True):
        for script, words in frontend.process(phrase).skipped:
            raise _no_voice(script, words)


def _no_voice(script: str, words: str) -> InvalidRequest:
    setting = "voices." + next(iter(likely_languages(words, script)), "NAME")
    return InvalidRequest(
        f"no voice can read the {script} script of {words[:40]!r}; set {setting} to a voice of that "
        "language if the talker is Piper, or set talker.sampling.skip_scripts=true to leave such text out",
        "input",
    )


def _split_phonemes(phonemes: list[str]) -> Iterator[list[str]]:
    start = 0
    while start < len(phonemes):
        stop = min(start + MAX_PHONEMES, len(phonemes))
        if stop < len(phonemes):
            stop = next((at for at in range(stop, start, -1) if phonemes[at - 1] == " "), stop)
        yield phonemes[start:stop]
        start = stop
