"""Speech to text with Whisper. The windows of all requests share its decoder's steps."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from omni import (
    InvalidRequest,
    PartialTranscription,
    Payload,
    Segment,
    Stage,
    StageContext,
    Task,
    Transcription,
)
from omni.engine import STEP_TOKENS, Feed, choose_kernels
from omni.media import VideoSource, decode_audio, while_wanted
from stages.listening.activity import FPS, RATE, WINDOW, Activity, Samples, windows
from stages.listening.streams import OpenStreams
from stages.whisper import coverage, timing
from stages.whisper.decoding import Hypothesis, Options, Work
from stages.whisper.live import STEP, LiveTranscriber
from stages.whisper.model import Prediction, Step
from stages.whisper.settings import ListenerSettings
from stages.whisper.transcriber import Transcriber

# Short requests pass long ones for this long at a stretch, and then those have a turn.
_PASSING_SECONDS = 1.0
_TURN_SECONDS = 0.25


@dataclass(eq=False)
class _Window:
    start: int  # its first sample in its clip
    samples: Samples
    # While it runs:
    slot: int = -1
    seconds: float = 0  # its share of the steps so far
    work: Work[Any] = field(init=False)
    step: Step | None = None  # what it waits for from the decoder; with none, it is being encoded
    hypotheses: list[Hypothesis] | None = None  # once it has ended


@dataclass
class _Clip:
    kind: str  # of its part: audio or video
    number: int
    duration: float
    windows: deque[_Window]  # those whose text has not been sent
    texts: list[str] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)


@dataclass
class _State:
    options: Options
    clips: deque[_Clip]
    waiting: deque[_Window]  # for a slot
    long: bool  # it has more sound than one window holds
    running: list[_Window] = field(default_factory=list)
    live: LiveTranscriber | None = None  # for `audio`, which has one window at a time and no clips


class Listener(Stage[_State]):
    """Emits each clip's text as `transcript`, and as a one-item list, `transcripts`, which joins into one per clip.

    `audio` is heard as it comes, and its words go to `transcript` one by one.
    `passages` gets each window's text as soon as it and those before it are done.
    The words in `videos` go to `soundtracks` alone, which likewise joins into one per video.
    A step is half a layer of the encoder for one window, or else one token for every window.
    """

    def __init__(self, context: StageContext, folder: Path) -> None:
        super().__init__(context)
        self.kernels = choose_kernels(context)
        self.slots = context.settings(ListenerSettings).max_batch
        self._passing_since = 0.0
        self._free = list(reversed(range(self.slots)))
        with torch.inference_mode():
            self.transcriber = Transcriber(folder, self.kernels, self.slots + 1)  # the last is for `transcribe_now`
            self.transcriber.model.warm_up()
        self._streams = OpenStreams(STEP / FPS, self._time_a_pass())

    @torch.inference_mode()
    def _time_a_pass(self) -> float:
        """About as much work as one: 4 s of sound, and ten steps of the decoder."""
        self.kernels.use_threads(self.context.threads)
        samples = np.zeros(4 * RATE, np.float32)
        Activity.of(samples[:RATE])
        started = time.perf_counter()
        for _ in self.transcriber.model.encode(samples, 0, thinned=self.kernels.device.type == "cpu"):
            pass
        for _ in range(10):
            self.transcriber.model.step([Step(Feed(0, 0, [0], range(4 * FPS)))])
        return time.perf_counter() - started

    def prepare(self, task: Task[_State], inputs: Payload) -> Payload:
        options = self.transcriber.options(task)
        if "videos" in inputs and "soundtracks" not in task.wanted:
            raise InvalidRequest("a transcript is made of audio parts; send the video as one", "messages")
        if task.open or "audio" in inputs:
            if "clips" in inputs or task.sampling.get("timestamps") or options.prefix:
                problem = "audio that is heard as it comes takes no clips, timestamps or prefix"
                raise InvalidRequest(f"{problem}; leave those out, since each TranscriptDelta has its times", "open")
            live = LiveTranscriber(self.transcriber, options, task.restored)
            task.state = _State(options, deque(), deque(), long=False, live=live)
            return {} if task.open else {"audio": inputs["audio"]}
        sounds = [("audio", number, clip.samples) for number, clip in enumerate(inputs.get("clips", ()))]
        for number, video in enumerate(while_wanted(inputs.get("videos", ()))):
            allowed = self.context.limits.max_audio_seconds - sum(len(samples) for *_, samples in sounds) / RATE
            sounds.append(("video", number, self._soundtrack(video, allowed, f"video part {number + 1}", task.warn)))
        clips = deque[_Clip]()
        for kind, number, samples in sounds:
            clips.append(_Clip(kind, number, len(samples) / RATE, deque(_Window(*each) for each in windows(samples))))
        waiting = deque(window for clip in clips for window in clip.windows)
        if options.prefix and (len(waiting) > 1 or task.sampling.get("timestamps")):
            raise InvalidRequest("a prefix is for one clip of up to 30 s, with no timestamps; leave it out", "prefix")
        task.state = _State(options, clips, waiting, long=sum(len(window.samples) for window in waiting) > WINDOW)
        return {}

    def open(self, task: Task[_State]) -> None:
        self._streams.admit(task)

    def ready(self, task: Task[_State]) -> bool:
        state = task.state
        return not state.live or bool(state.running or state.live.has_pass or task.inbox or task.input_ended)

    def _soundtrack(self, video: Any, allowed: float, what: str, warn: Callable[[str], object]) -> Samples:
        """If it cannot be heard, the pictures can still be asked about."""
        if (sound := VideoSource(video, self.context.limits, what).sound) is not None:
            try:
                return decode_audio(sound, RATE, allowed, f"the sound of {what}", warn=warn)
            except InvalidRequest as error:
                warn(f"a video was seen but not heard: {error}")
        return np.zeros(0, np.float32)

    def schedule(self, tasks: Sequence[Task[_State]]) -> list[Task[_State]]:
        """The most urgent that can get on. Among equals, short ones pass long ones, which would only slow them.

        Open audio counts as short and as urgent, since it cannot make up for a wait.
        """
        able = [
            task
            for task in filter(self.ready, tasks)
            if task.state.running or not task.state.waiting or self._has_room(task.state)
        ]
        top = max((task.priority for task in able), default=0)
        short = [task for task in able if (task.priority == top and not task.state.long) or task.open]
        long = [task for task in able if task.priority == top and task.state.long]
        now = time.monotonic()
        if not (short and long) or now > self._passing_since + _PASSING_SECONDS + _TURN_SECONDS:
            self._passing_since = now
        batch = short if short and now < self._passing_since + _PASSING_SECONDS else long
        holds_up_others = any(task.state.waiting and not task.can_wait for task in tasks)
        return [] if all(task.can_wait for task in batch) and not holds_up_others else batch

    def _has_room(self, state: _State) -> bool:
        """Long requests together leave half of the slots to short ones."""
        return len(self._free) > (self.slots // 2 if state.long else 0)

    @torch.inference_mode()
    def step(self, batch: Sequence[Task[_State]]) -> None:
        self.kernels.use_threads(self.context.threads)
        started = time.perf_counter()
        for task in batch:
            self._take_audio(task)
        self._admit([task.state for task in batch])
        running = [(task, window) for task in batch for window in task.state.running]
        if encoding := [(task, window) for task, window in running if window.step is None]:
            running = [min(encoding, key=lambda pair: pair[1].slot)]
            self._advance(*running[0], None)
        elif running:
            self._decode(running)
        for _, window in running:
            window.seconds += (time.perf_counter() - started) / len(running)
        for task in batch:
            try:
                if task.outcome is None and not task.state.live:
                    self._send_what_is_done(task)
            except Exception as error:  # as in `_advance`
                task.fail(error)

    def _take_audio(self, task: Task[_State]) -> None:
        state = task.state
        if state.live and not (state.running or state.waiting):
            state.live.take(task.inbox)
            if state.live.has_pass or task.input_ended:
                state.waiting.append(_Window(0, np.zeros(0, np.float32)))

    def _admit(self, states: Sequence[_State]) -> None:
        while wanting := [state for state in states if state.waiting and self._has_room(state)]:
            state = min(wanting, key=lambda state: len(state.running))
            window = state.waiting.popleft()
            window.slot = self._free.pop()
            if state.live:
                window.work = state.live.hear(window.slot)
            else:
                window.work = self.transcriber.transcribe(window.samples, state.options, window.slot)
            state.running.append(window)

    def _decode(self, running: Sequence[tuple[Task[_State], _Window]]) -> None:
        """One step for as many windows as fit in it. Those with a prompt to read go first, or they might never fit."""
        asked = [(task, window, window.step) for task, window in running if window.step]
        chosen: list[tuple[Task[_State], _Window, Step]] = []
        room = STEP_TOKENS
        for task, window, step in sorted(asked, key=lambda each: -len(each[2].feed.tokens)):
            if len(step.feed.tokens) <= room:
                room -= len(step.feed.tokens)
                chosen.insert(0, (task, window, step))
        predictions = self.transcriber.model.step([step for *_, step in chosen])
        for (task, window, _), prediction in zip(chosen, predictions, strict=True):
            self._advance(task, window, prediction)

    def _advance(self, task: Task[_State], window: _Window, prediction: Prediction | None) -> None:
        try:
            window.step = window.work.send(prediction)
        except StopIteration as end:
            task.state.running.remove(window)
            self._free.append(window.slot)
            if task.state.live:
                self._send_words(task, task.state.live, end.value, window.seconds)
            else:
                window.hypotheses = end.value
        except Exception as error:  # the others have moved on, so the batch must not be run again
            task.fail(error)

    def _send_words(
        self, task: Task[_State], live: LiveTranscriber, words: list[PartialTranscription], seconds: float
    ) -> None:
        for word in words:
            task.emit(transcript=word)
        if words:
            self._streams.pass_seconds.append(seconds)
        if live.finished:
            task.emit(transcript=PartialTranscription("", 0, 0))  # so that silence has a transcript too
            task.finish()
        elif state := live.state:
            task.restart_point(state)

    def _send_what_is_done(self, task: Task[_State]) -> None:
        clips = task.state.clips
        while clips:
            clip = clips[0]
            if not clip.windows and not clip.texts:
                self._add_passage(task, clip, 0, [])  # it has no sound at all
            while clip.windows and (hypotheses := clip.windows[0].hypotheses) is not None:
                self._add_passage(task, clip, clip.windows.popleft().start, hypotheses)
            if clip.windows:
                return
            text = " ".join(filter(None, clip.texts))
            if clip.kind == "audio":
                timed = Transcription(text, tuple(clip.segments), clip.duration)
                task.emit(transcript=timed if task.sampling.get("timestamps") else text, transcripts=[text])
            else:
                task.emit(soundtracks=[text])
            clips.popleft()
        task.finish()

    def _add_passage(self, task: Task[_State], clip: _Clip, start: int, hypotheses: list[Hypothesis]) -> None:
        transcriber = self.transcriber
        for hypothesis in hypotheses:
            offset = start / RATE + hypothesis.start / FPS
            for first, last in coverage.skipped(hypothesis):
                if last - first >= coverage.LOST:  # a shorter one may be a cough
                    where = f"{offset + first / FPS:.1f} s to {offset + last / FPS:.1f} s"
                    task.warn(f"speech in {clip.kind} part {clip.number + 1}, from {where}, gave no words")
            if task.sampling.get("timestamps") and clip.kind == "audio" and transcriber.text([hypothesis]):
                language = transcriber.codes.get(hypothesis.language, "en")
                translated = task.state.options.translate
                clip.segments += timing.segments(hypothesis, transcriber.tokenizer.decode, language, translated, offset)
        clip.texts.append(transcriber.text(hypotheses))
        if "passages" in task.wanted and clip.kind == "audio":
            heard = clip.windows[0].start / RATE if clip.windows else clip.duration
            task.emit(
                passages=[{"part": clip.number, "text": clip.texts[-1], "heard": heard, "duration": clip.duration}]
            )

    def transcribe_now(self, samples: Samples, options: Options) -> str:
        """Within one step, for a clip that is short and seldom comes."""
        hypotheses = []
        for _, part in windows(samples):
            work = self.transcriber.transcribe(part, options, self.slots)
            prediction = None
            try:
                while True:
                    step = work.send(prediction)
                    prediction = self.transcriber.model.step([step])[0] if step else None
            except StopIteration as end:
                hypotheses += end.value
        return self.transcriber.text(hypotheses)

    def drop(self, task: Task[_State]) -> None:
        self._free += [window.slot for window in task.state.running]
        self._streams.release(task)

    def stats(self) -> dict[str, Any]:
        return {
            "device": str(self.kernels.device),
            **self._streams.stats(),
            "kernels": self.kernels.name,
            "kernel_fallbacks": self.kernels.fallbacks,
            "cuda_graphs": self.transcriber.model.decoder.graphs.complete,
        }
