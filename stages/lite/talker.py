"""Text to Piper latents, one phrase a step."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from omni import Payload, Stage, StageContext, Task
from stages.lite.halves import TalkerHalf
from stages.lite.phrases import Phrase, Phraser, speakable
from stages.lite.sampling import SpeechSampling
from stages.lite.voices import Voice

MAX_PHONEMES = 400  # in one step; a phrase of long numbers has far more phonemes than characters


@dataclass(frozen=True)
class _Utterance:
    phonemes: list[str]
    word_ends: list[tuple[float, int]]  # (part of the utterance, offset in the whole text)


@dataclass
class _State:
    voice: TalkerHalf
    settings: SpeechSampling
    phraser: Phraser = field(default_factory=Phraser)
    queue: deque[_Utterance] = field(default_factory=deque)
    has_news: bool = False  # whether the phraser may hold a phrase
    spoken: int = 0  # utterances


class Talker(Stage):
    """Emits an utterance's `latents` [frames, channels] with `marks`: [frame, characters spoken by then] pairs.

    Requests take turns and are not padded into a batch, which would change their latents.
    """

    def __init__(self, context: StageContext, voices: dict[str, Voice]) -> None:
        super().__init__(context)
        self.voices = {name: TalkerHalf(*voice.fetch(), context) for name, voice in voices.items()}
        for voice in self.voices.values():
            voice.latents(voice.phonemes("Hello there.")[0], seed=0, temperature=1, speed=1)

    def open(self, task: Task) -> None:
        task.state = _State(self.voices[str(task.voice)], SpeechSampling(**task.sampling))

    def receive(self, task: Task, payload: Payload) -> None:
        task.state.phraser.push(payload["text"])
        task.state.has_news = True

    def ready(self, task: Task) -> bool:
        return task.state.has_news or bool(task.state.queue) or task.input_ended

    def step(self, batch: Sequence[Task]) -> None:
        (task,) = batch
        state: _State = task.state
        if not state.queue:
            phrase = state.phraser.pop(task.input_ended)
            state.has_news = phrase is not None
            if phrase is not None:
                state.queue.extend(_utterances(phrase, state.voice))
            elif task.input_ended:
                task.finish()
        if state.queue:
            utterance, settings = state.queue.popleft(), state.settings
            seed = task.seed_at(state.spoken)
            latents = state.voice.latents(utterance.phonemes, seed, settings.temperature, settings.speed)
            task.emit(
                latents=latents,
                marks=[[round(part * len(latents)), end] for part, end in utterance.word_ends],
            )
            state.spoken += 1


def _utterances(phrase: Phrase, voice: TalkerHalf) -> Iterator[_Utterance]:
    text = speakable(phrase)
    if not text:
        return
    phonemes: list[str] = []
    for sentence in voice.phonemes(text):  # espeak's own cuts, as after "Dr.", are undone
        phonemes += [" ", *sentence] if phonemes and phonemes[-1] != " " else sentence
    # Words are placed in time by their share of the phrase's characters.
    ends = [word.end() for word in re.finditer(r"\S+(?=\s+\S)", phrase.text)] + [len(phrase.text)]
    places = [(end * len(phonemes) / len(phrase.text), phrase.start + end) for end in ends]
    start = 0
    while start < len(phonemes):
        stop = min(start + MAX_PHONEMES, len(phonemes))
        if stop < len(phonemes):
            stop = next((at for at in range(stop, start, -1) if phonemes[at - 1] == " "), stop)
        inside = [((at - start) / (stop - start), end) for at, end in places if start < at <= stop]
        yield _Utterance(phonemes[start:stop], inside)
        start = stop
