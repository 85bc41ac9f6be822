"""A talker: one row of the thinker's in, and one frame of codes out, each step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni import InvalidRequest, Payload, StageContext, Task, TokenSampling, changed_tasks
from omni.engine import (
    AutoregressiveStage,
    Decoder,
    Draw,
    Inputs,
    ModelRunner,
    Piece,
    Prediction,
    SequenceState,
    Work,
)
from stages.qwen.codec import MAX_FRAMES
from stages.qwen.omni import checks
from stages.qwen.omni.prompt import places
from stages.qwen.predictor import CodePredictor

_PLAN = [("rows", 1), ("max_tokens", 0)]  # with the least of each
MAX_STEPS = 4096  # the reference's limit. A reply that may take longer is spoken in pieces
_USUAL_SECONDS_PER_TOKEN = 0.4  # by which a piece is judged full
# With no limit of its own, a reply may last this long. OmniUtterance takes about 0.3 s a token; numbers take more.
BASE_SECONDS = 3.0
SECONDS_PER_TOKEN = 0.8
CHARS_PER_SECOND = 15  # the talker reads far ahead of its voice, so `text_end` is judged by the clock


@dataclass(eq=False, kw_only=True)
class OmniUtterance(SequenceState):
    settings: TokenSampling
    frames: list[list[int]]  # the forced ones are here from the start
    firsts: list[int]  # each frame's first code
    length: int = 0  # of the prompt, in rows
    ahead: int = 0  # those of its rows that are read before the first token's
    max_frames: int = 0
    sent: int = 0  # frames
    prompt: Payload | None = None  # as the thinker sent it. All of these stay on the host
    closing: Sequence[Tensor] = ()  # the rows of the text's end and of its padding
    text: list[Tensor] = field(default_factory=list)  # a row for each token, [1, thinker's width]
    chars: list[int] = field(default_factory=list)
    # A long reply is spoken in pieces, each a sequence of its own after the same prompt.
    number: int = 0
    start: int = 0  # characters of the earlier pieces
    earlier_frames: int = 0
    later: list[tuple[Tensor, list[int], bool]] = field(default_factory=list)  # for `_add_row`, once this one is full
    reason: str = "stop"

    def position(self, rows: range) -> int:
        """Of the frame that these rows predict, in the whole reply."""
        return self.earlier_frames + rows.stop - self.length


class QwenTalker(AutoregressiveStage):
    """What all talkers do, wherever their text comes from."""

    groups: int  # codes in a frame
    codes: int  # valid values of each
    frames_per_second: float
    predictor: CodePredictor | None = None  # of a frame's later codes

    def __init__(
        self, context: StageContext, decoder: Decoder, config: Any, head: Tensor, ends: list[int], defaults: Payload
    ) -> None:
        """`head` is the weight [ids, width] that predicts a frame's first code."""
        allowed = torch.arange(config.vocab_size) < self.codes
        allowed[ends] = True
        mask = torch.where(allowed, 0, -torch.inf).to(decoder.device)
        super().__init__(context, ModelRunner(context, decoder, decoder.kernels.linear(head, bias=mask)))
        self.ends = ends
        self.defaults = defaults
        self.capacity = min(decoder.context_length, self.scheduler.capacity)

    def stats(self) -> dict[str, Any]:
        graphed = self.runner.replay.complete and (self.predictor is None or self.predictor.graphed.complete)
        return super().stats() | {"cuda_graphs": graphed}

    def complete(self, pieces: Sequence[Piece], prediction: Prediction) -> Tensor:
        """Each piece's frame [pieces, groups], from its first code."""
        return prediction.tokens[:, None]

    def predict(self, pieces: Sequence[Piece], prediction: Prediction) -> list[list[int]]:
        return self.complete(pieces, prediction).tolist()

    def forced_frames(self, *choices: list[int]) -> list[list[int]]:
        """The longest of these runs of codes, as frames."""
        forced = max(choices, key=len)
        if len(forced) % self.groups or not all(0 <= code < self.codes for code in forced):
            message = f"the talker's forced_tokens must be whole frames of {self.groups} codes below {self.codes}"
            raise InvalidRequest(message, "sampling.talker.forced_tokens")
        return [forced[at : at + self.groups] for at in range(0, len(forced), self.groups)]

    def _in_proportion(self, tokens: int) -> int:
        return round((BASE_SECONDS + SECONDS_PER_TOKEN * tokens) * self.frames_per_second)


class OmniTalker(QwenTalker):
    """The prompt ends with the first token's row. Input row k after it is frame k plus the row of token k + 1,
    then of the text's end, then of padding. A row that has not come is waited for: padding early changes the speech.

    The last two of the prompt's `extras` are the embeddings of the text's end and of its padding.
    """

    text_width: int  # the thinker's
    opening_rows: int  # that it puts after the thinker's
    extras: int  # rows
    lost_steps = 0  # the last steps of a limit that yield no frame
    reads_ahead = False  # whether its thinker sends a prompt of text alone before reading it
    from_highest = False  # see `places`
    penalized: Sequence[int] = ()  # ids that the repetition penalty counts from the start

    def prompt_rows(self, task: Task, rows: range) -> Tensor:
        """[rows, width]"""
        raise NotImplementedError

    def frame_rows(self, frames: Tensor, text: Tensor) -> Tensor:
        """frames [rows, groups] and text [rows, thinker's width] -> [rows, width]"""
        raise NotImplementedError

    def open(self, task: Task) -> None:
        settings = TokenSampling(**self.defaults | task.sampling)
        frames = self.forced_frames(settings.forced_tokens, task.replay.get(0, []))
        task.state = OmniUtterance(limit=0, settings=settings, frames=frames, firsts=[frame[0] for frame in frames])

    def receive(self, task: Task, payload: Payload) -> None:
        state: OmniUtterance = task.state
        dtype = self.decoder.dtype
        if "plan" in payload:
            if state.length:
                raise checks.refusal("plan must come once")
            self._plan(state, *(checks.count(f"plan.{key}", payload["plan"].get(key), least) for key, least in _PLAN))
        if "prompt" in payload:
            if state.prompt or not state.length:
                raise checks.refusal("prompt must come once, after its plan")
            prompt = checks.prompt(payload["prompt"], state.length, self.opening_rows, self.extras, self.text_width)
            state.prompt = prompt | {
                "extras": prompt["extras"].to(dtype),
                "positions": prompt["positions"].float().numpy(),
            }
            state.closing = state.prompt["extras"][-2:].split(1)
            # By its content and never by what has come, since the rounding of a step depends on its rows.
            state.ahead = state.length - 1 if self.reads_ahead and not prompt["is_media"].any() else 0
            state.content = partial(_content, prompt)
            self.scheduler.add(state)  # only now, so that a request that waits for the thinker holds no room here
        if "row" in payload:
            if not (state.prompt and payload.get("chars")):
                raise checks.refusal("rows must come after its prompt, each with its chars")
            row = checks.tensor("row", payload["row"], (1, self.text_width), floating=True)
            chars = [checks.count("chars", each) for each in payload["chars"]]
            self._add_row(state, row.to(dtype), chars, bool(payload.get("starts_sentence")))

    @property
    def _utterance_tokens(self) -> range:
        """A piece ends at a sentence within these counts, or else after them."""
        full = round(MAX_STEPS / self.frames_per_second / _USUAL_SECONDS_PER_TOKEN)
        return range(full, full * 3 // 2)

    def _add_row(self, state: OmniUtterance, row: Tensor, chars: list[int], starts_sentence: bool) -> None:
        """With a max_tokens of its own, a reply is one piece."""
        most = self._utterance_tokens.start if starts_sentence else self._utterance_tokens.stop
        if state.later or (len(state.text) >= most and not state.settings.max_tokens):
            state.later.append((row, chars, starts_sentence))
        else:
            state.text.append(row)
            state.chars += chars

    def _next_utterance(self, task: Task) -> None:
        done: OmniUtterance = task.state
        self.drop(task)
        frames = self.forced_frames(task.replay.get(done.number + 1, []))
        task.state = state = OmniUtterance(
            limit=done.limit,
            content=done.content,
            settings=done.settings.model_copy(update={"min_tokens": 0}),
            frames=frames,
            firsts=[frame[0] for frame in frames],
            length=done.length,
            max_frames=done.max_frames,
            prompt=done.prompt,
            closing=done.closing,
            number=done.number + 1,
            start=done.chars[-1],
            earlier_frames=done.earlier_frames + done.sent,
            reason=done.reason,
        )
        for waiting in done.later:
            self._add_row(state, *waiting)
        self.scheduler.add(state)

    def _plan(self, state: OmniUtterance, rows: int, max_tokens: int) -> None:
        settings = state.settings
        room = self.capacity - rows
        least = max(settings.min_tokens, len(state.frames) + self.lost_steps, 1)
        usual = self._in_proportion(min(max_tokens, self._utterance_tokens.stop))
        steps = settings.max_tokens or max(least, min(usual, max(room, self.capacity // 4 * settings.keep_room)))
        if least > steps:
            raise InvalidRequest("the talker's min_tokens or forced_tokens pass its max_tokens", "sampling.talker")
        if steps > room:
            raise InvalidRequest(
                f"the talker's prompt has {rows} rows and it needs {steps} more, but it holds {self.capacity}; shorten "
                "the prompt, lower the talker's max_tokens, ask for text alone, or raise talker.kv_cache_mb",
                "messages",
                "context_length_exceeded",
            )
        state.length = rows
        state.limit = rows + steps
        state.max_frames = steps - self.lost_steps

    def schedule(self, tasks: Sequence[Task]) -> list[Task]:
        for task in changed_tasks(tasks):
            state: OmniUtterance = task.state
            if task.input_ended and not state.text:  # a reply with no token
                task.finish()
            elif state.reached < state.ahead:  # a pause resets `computed`
                state.known = state.ahead
            elif state.text:
                has_all_text = task.input_ended or state.later
                rows = len(state.frames) if has_all_text else min(len(state.frames), len(state.text) - 1)
                state.known = state.length + rows
        return super().schedule(tasks)

    def predicts(self, task: Task, rows: range) -> bool:
        return rows.stop >= task.state.length and super().predicts(task, rows)

    def embed(self, work: Sequence[Work]) -> Inputs:
        frames = []
        text = []
        counts = []
        for task, rows, _ in work:
            state = task.state
            end, pad = state.closing
            steps = range(max(rows.start, state.length) - state.length, rows.stop - state.length)
            count = len(state.text)
            text += [state.text[k + 1] if k + 1 < count else end if k + 1 == count else pad for k in steps]
            frames += [state.frames[k] for k in steps]
            counts.append(len(steps))
        positions = [places(task.state.prompt["positions"], rows, self.from_highest) for task, rows, _ in work]

        def build(*uploaded: Tensor) -> Tensor:
            framed = self.frame_rows(*uploaded) if frames else None
            if framed is not None and len(framed) == sum(len(each.span) for each in work):
                return framed
            parts = []
            done = 0
            for (task, rows, _), count in zip(work, counts, strict=True):
                parts += [self.prompt_rows(task, inside)] if (inside := rows[: len(rows) - count]) else []
                parts += [framed[done : (done := done + count)]] if framed is not None else []
            return torch.cat(parts)

        parts = (np.array(frames, np.int64), torch.cat(text)) if frames else ()
        return Inputs(positions=np.concatenate(positions), parts=parts, build=build)

    def draw(self, work: Work) -> Draw:
        state: OmniUtterance = work.task.state
        step = work.span.stop - state.length
        banned = self.ends * (step < state.settings.min_tokens)
        seed = work.task.seed_at(state.position(work.span))
        return Draw(state.settings, seed, self.penalized, state.firsts[:step], banned, state.serial)

    def commit(self, piece: Piece, prediction: list[int] | None) -> None:
        if prediction is None:
            return
        task = piece.task
        state = piece.task.state
        step = piece.span.stop - state.length
        limit = state.max_frames
        if (task.input_ended or state.later) and not state.settings.max_tokens:  # until then, the text is always ahead
            limit = min(limit, max(self._in_proportion(len(state.text)), state.settings.min_tokens, len(state.frames)))
        # A replay does not ask again whether a piece ended, if the next one had begun.
        stopped = step == len(state.frames) and (prediction[0] in self.ends or state.number + 1 in task.replay)
        if step == len(state.frames) < limit and not stopped:
            state.frames.append(prediction)
            state.firsts.append(prediction[0])
        for frame in state.frames[state.sent : step + 1]:
            read = state.chars[min(state.sent, len(state.chars) - 1)]
            state.sent += 1
            task.journal[state.number] += frame
            by_clock = state.start + int(state.sent / self.frames_per_second * CHARS_PER_SECOND)
            task.emit(codes=np.array([frame], np.int64), text_ends=[[min(read, by_clock), read]])
        if not (stopped or state.sent >= limit):
            return
        state.reason = state.reason if stopped else "length"
        # A talker may stop before it has read all of its text, and what it then knows of the rest is down to timing.
        if not state.later or step < len(state.text):
            task.finish(reason=state.reason)
        elif state.earlier_frames + state.sent + state.max_frames > MAX_FRAMES:
            task.finish(reason="length")
        else:
            self._next_utterance(task)


def _content(prompt: Payload, rows: range) -> bytes | None:
    """The prefix cache knows the thinker's rows by their bits. What follows them belongs to this reply alone."""
    if rows.stop > len(prompt["rows"]):
        return None
    parts = (prompt[name][rows.start : rows.stop] for name in ("rows", "is_media", "positions"))
    return b"".join(part.contiguous().view(torch.uint8).numpy().tobytes() for part in parts)
