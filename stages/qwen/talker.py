"""The loop of every Qwen talker: each step takes the last frame of codes with a token of text, and samples the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch

from omni import InvalidRequest, Payload, StageContext, Task, TokenSampling
from omni.engine import AutoregressiveStage, Decoder, Draw, ModelRunner, Piece, Prediction, SequenceState, Weights, Work
from stages.qwen.predictor import CodePredictor

QWEN3_DEFAULTS = {"temperature": 0.9, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.05}  # the reference's
MAX_STEPS = 4096  # the reference's limit. A reply that may take longer is spoken in several utterances
# With no limit of its own, a reply may last this long. Speech takes about 0.3 s a token; numbers take more.
BASE_SECONDS = 3.0
SECONDS_PER_TOKEN = 0.8
CHARS_PER_SECOND = 15  # the talker reads far ahead of its voice, so `text_end` is judged by the clock


@dataclass(eq=False, kw_only=True)
class Utterance(SequenceState):
    """A long reply is spoken in several of these, one after the other, each a sequence of its own."""

    settings: TokenSampling
    frames: list[list[int]]  # the forced ones are here from the start
    first_codes: list[int] = field(init=False)  # of each frame
    limit: int = 0
    index: int = 0  # among the reply's utterances
    start: int = 0  # characters of the earlier ones
    prompt_length: int = 0  # 0 until it is known
    max_frames: int = 0
    sent: int = 0  # frames
    stopped: bool = False  # by sampling an end token

    def __post_init__(self) -> None:
        self.first_codes = [frame[0] for frame in self.frames]

    @property
    def finished(self) -> bool:
        return self.stopped or self.sent >= self.max_frames

    def steps(self, span: range) -> range:
        """The frames that are the input of these positions."""
        return range(max(0, span.start - self.prompt_length), max(0, span.stop - self.prompt_length))


U = TypeVar("U", bound=Utterance)


class QwenTalker(AutoregressiveStage[U]):
    """A subclass makes the prompt, pairs each frame with its text, and moves on from one utterance to the next."""

    groups: int  # codes in a frame
    codes: int  # valid values of each
    frames_per_second: float
    predictor: CodePredictor | None = None  # of a frame's later codes
    min_frames = 0
    penalized: Sequence[int] = ()  # ids that the repetition penalty counts from the start

    def __init__(
        self, context: StageContext, decoder: Decoder, weights: Weights, ends: list[int], defaults: Payload
    ) -> None:
        """Takes the head, which must be all that is left of `weights`."""
        head = weights.take("codec_head.weight")
        weights.check_all_used()
        allowed = torch.arange(len(head)) < self.codes
        allowed[ends] = True
        mask = torch.where(allowed, 0, -torch.inf).to(decoder.device)
        super().__init__(context, ModelRunner(context, decoder, decoder.kernels.linear(head, bias=mask)))
        self.ends = ends
        self.defaults = defaults
        self.capacity = min(decoder.context_length, self.scheduler.capacity)
        if self.predictor:
            self.predictor.warm_up()

    def text_ends(self, state: U, spoken: int) -> list[int]:
        """For the frame just counted in `sent`, the characters [spoken, read]. `spoken` is the clock's estimate."""
        raise NotImplementedError

    def end_utterance(self, task: Task[U]) -> None:
        raise NotImplementedError

    def stats(self) -> dict[str, Any]:
        graphed = self.runner.replay.complete and (self.predictor is None or self.predictor.graphed.complete)
        return super().stats() | {"cuda_graphs": graphed}

    def forced_frames(self, *choices: list[int]) -> list[list[int]]:
        """The longest of these runs of codes, as frames."""
        forced = max(choices, key=len)
        if len(forced) % self.groups or not all(0 <= code < self.codes for code in forced):
            message = f"the talker's forced_tokens must be whole frames of {self.groups} codes below {self.codes}"
            raise InvalidRequest(message, "sampling.talker.forced_tokens")
        return [forced[at : at + self.groups] for at in range(0, len(forced), self.groups)]

    def frames_for(self, tokens: int) -> int:
        """The most that a text of this length may take."""
        return round((BASE_SECONDS + SECONDS_PER_TOKEN * tokens) * self.frames_per_second)

    def cap_frames(self, state: U, tokens: int) -> None:
        """Call it once all of the utterance's text has come. Until then the text is ahead of the speech."""
        if not state.settings.max_tokens:
            needed = max(self.frames_for(tokens), state.settings.min_tokens, len(state.frames))
            state.max_frames = min(state.max_frames, needed)

    def draw(self, work: Work[U]) -> Draw:
        state = work.task.state
        step = work.span.stop - state.prompt_length
        banned = self.ends if step < max(self.min_frames, state.settings.min_tokens) else []
        seed = work.task.seed_at(state.index, step)
        return Draw(state.settings, seed, self.penalized, state.first_codes[:step], banned, state.serial)

    def predict(self, pieces: Sequence[Piece[U]], prediction: Prediction) -> list[list[int]]:
        frames = self.predictor.complete(prediction) if self.predictor else prediction.tokens[:, None]
        return frames.tolist()

    def commit(self, piece: Piece[U], prediction: list[int] | None) -> None:
        if prediction is None:
            return
        task = piece.task
        state = task.state
        step = piece.span.stop - state.prompt_length
        if step == len(state.frames):  # past the forced ones
            # A replay does not ask again whether an utterance ended, if the next one had begun.
            state.stopped = prediction[0] in self.ends or state.index + 1 in task.replay
            if not state.stopped and step < state.max_frames:
                state.frames.append(prediction)
                state.first_codes.append(prediction[0])
        for frame in state.frames[state.sent : step + 1]:
            state.sent += 1
            task.journal[state.index] += frame
            spoken = state.start + int(state.sent / self.frames_per_second * CHARS_PER_SECOND)
            task.emit(codes=np.array([frame], np.int64), text_ends=[self.text_ends(state, spoken)])
        if state.finished:
            self.end_utterance(task)
