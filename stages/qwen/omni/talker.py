"""An Omni model's talker, whose prompt and text come from the thinker as embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni import InvalidRequest, Payload, Task, TokenSampling, changed_tasks
from omni.engine import Inputs, Work
from stages.qwen.codec import MAX_FRAMES
from stages.qwen.omni import checks
from stages.qwen.omni.checks import TalkerPrompt
from stages.qwen.omni.prompt import mrope_positions
from stages.qwen.talker import MAX_STEPS, QwenTalker, Utterance

_USUAL_SECONDS_PER_TOKEN = 0.4  # by which an utterance is judged full


class _TextToken(NamedTuple):
    embeds: Tensor  # [1, thinker's width], on the host
    text_end: int  # the reply's characters so far
    starts_sentence: bool


@dataclass(eq=False, kw_only=True)
class OmniUtterance(Utterance):
    prompt: TalkerPrompt | None = None  # the same for all of a reply's utterances
    early_prefill: int = 0  # how much of the prompt is computed without waiting for the first token
    text: list[_TextToken] = field(default_factory=list)
    overflow: list[_TextToken] = field(default_factory=list)  # for later utterances, once this one is full
    finish_reason: str = "stop"  # of the reply, so far


class OmniTalker(QwenTalker[OmniUtterance]):
    """The prompt ends with the first token of text. Input k after it is frame k plus token k + 1, then plus the
    text's end, then plus padding. A token that has not come is waited for: padding early changes the speech.
    """

    text_width: int  # the thinker's
    opening_tokens: int  # that it puts after the thinker's prompt
    special_tokens: int  # in the prompt's `special_embeds`
    lost_steps = 0  # the last steps of a limit that yield no frame
    prefills_early = False  # whether its thinker sends a prompt of text alone before its own prefill
    from_highest = False  # see `mrope_positions`

    def embed_prompt(self, task: Task[OmniUtterance], prompt: TalkerPrompt, span: range) -> Tensor:
        """[tokens, width]"""
        raise NotImplementedError

    def embed_frames(self, frames: Tensor, text: Tensor) -> Tensor:
        """frames [tokens, groups] and text [tokens, thinker's width] -> [tokens, width]"""
        raise NotImplementedError

    def open(self, task: Task[OmniUtterance]) -> None:
        settings = TokenSampling(**self.defaults | task.sampling)
        frames = self.forced_frames(settings.forced_tokens, task.replay.get(0, []))
        task.state = OmniUtterance(settings=settings, frames=frames)

    def receive(self, task: Task[OmniUtterance], payload: Payload) -> None:
        state = task.state
        if "lengths" in payload:
            if state.prompt_length:
                raise checks.refusal("lengths must come once")
            state.prompt_length = checks.count("lengths.prompt", payload["lengths"].get("prompt"), least=1)
            self._set_limit(state, checks.count("lengths.max_tokens", payload["lengths"].get("max_tokens")))
        if "prompt" in payload:
            if state.prompt or not state.prompt_length:
                raise checks.refusal("prompt must come once, after its lengths")
            shape = (state.prompt_length, self.opening_tokens, self.special_tokens, self.text_width)
            state.prompt = checks.prompt(payload["prompt"], *shape, self.decoder.dtype)
            state.content = state.prompt.content
            # Decided by its content and never by what has come, since a step's rounding depends on its tokens.
            if self.prefills_early and not state.prompt.is_media.any():
                state.early_prefill = state.prompt_length - 1
            self.enqueue(task)  # only now, so that a request that waits for the thinker holds no room here
        if "token_embeds" in payload:
            if not (state.prompt and payload.get("text_end")):
                raise checks.refusal("token_embeds must come after its prompt, each with its text_end")
            embeds = checks.tensor("token_embeds", payload["token_embeds"], (1, self.text_width), floating=True)
            text_end = checks.count("text_end", payload["text_end"][-1])
            starts_sentence = bool(payload.get("starts_sentence"))
            self._add_token(state, _TextToken(embeds.to(self.decoder.dtype), text_end, starts_sentence))

    @property
    def _utterance_tokens(self) -> range:
        """An utterance ends at a sentence within these counts, or else after them."""
        full = round(MAX_STEPS / self.frames_per_second / _USUAL_SECONDS_PER_TOKEN)
        return range(full, full * 3 // 2)

    def _add_token(self, state: OmniUtterance, token: _TextToken) -> None:
        """With a max_tokens of its own, a reply is one utterance."""
        most = self._utterance_tokens.start if token.starts_sentence else self._utterance_tokens.stop
        if state.overflow or (len(state.text) >= most and not state.settings.max_tokens):
            state.overflow.append(token)
        else:
            state.text.append(token)

    def _set_limit(self, state: OmniUtterance, max_text_tokens: int) -> None:
        settings = state.settings
        room = self.capacity - state.prompt_length
        least = max(settings.min_tokens, len(state.frames) + self.lost_steps, 1)
        usual = self.frames_for(min(max_text_tokens, self._utterance_tokens.stop))
        allowed = max(room, self.capacity // 4) if settings.keep_room else room
        steps = settings.max_tokens or max(least, min(usual, allowed))
        if least > steps:
            raise InvalidRequest("the talker's min_tokens or forced_tokens pass its max_tokens", "sampling.talker")
        if steps > room:
            raise InvalidRequest(
                f"the talker's prompt has {state.prompt_length} tokens and it needs {steps} more, but it holds "
                f"{self.capacity}; shorten the prompt, lower the talker's max_tokens, ask for text alone, or raise "
                "talker.kv_cache_mb",
                "messages",
                "context_length_exceeded",
            )
        state.limit = state.prompt_length + steps
        state.max_frames = steps - self.lost_steps

    def schedule(self, tasks: Sequence[Task[OmniUtterance]]) -> list[Task[OmniUtterance]]:
        for task in changed_tasks(tasks):
            state = task.state
            if task.input_ended and not state.text:  # a reply with no token
                task.finish()
            elif state.reached < state.early_prefill:  # a pause resets `computed`
                state.known = state.early_prefill
            elif task.input_ended or state.overflow:
                self.cap_frames(state, len(state.text))
                state.known = state.prompt_length + len(state.frames)
            elif state.text:
                state.known = state.prompt_length + min(len(state.frames), len(state.text) - 1)
        return super().schedule(tasks)

    def predicts(self, task: Task[OmniUtterance], span: range) -> bool:
        return span.stop >= task.state.prompt_length and super().predicts(task, span)

    def embed(self, work: Sequence[Work[OmniUtterance]]) -> Inputs:
        frames = []
        text = []
        positions = []
        for task, span, _ in work:
            state = task.state
            assert state.prompt
            positions.append(mrope_positions(state.prompt.positions, span, self.from_highest))
            for step in state.steps(span):
                frames.append(state.frames[step])
                if step + 1 < len(state.text):
                    text.append(state.text[step + 1].embeds)
                else:
                    text.append(state.prompt.end if step + 1 == len(state.text) else state.prompt.pad)

        def build(*uploaded: Tensor) -> Tensor:
            x = self.embed_frames(*uploaded) if frames else None
            if x is not None and len(x) == sum(map(len, positions)):  # no request is in its prefill
                return x
            parts = []
            start = 0
            for task, span, _ in work:
                count = len(task.state.steps(span))
                if task.state.prompt and count < len(span):
                    parts.append(self.embed_prompt(task, task.state.prompt, span[: len(span) - count]))
                if x is not None:
                    parts.append(x[start : start + count])
                start += count
            return torch.cat(parts)

        parts = (np.array(frames, np.int64), torch.cat(text)) if frames else ()
        return Inputs(positions=np.concatenate(positions), parts=parts, build=build)

    def text_ends(self, state: OmniUtterance, spoken: int) -> list[int]:
        read = state.text[min(state.sent, len(state.text)) - 1].text_end
        return [min(spoken, read), read]

    def end_utterance(self, task: Task[OmniUtterance]) -> None:
        done = task.state
        reason = done.finish_reason if done.stopped else "length"
        max_frames = done.limit - done.prompt_length - self.lost_steps
        # A talker may stop before it has read all of its text, and what it then knows of the rest is down to timing.
        if not done.overflow or done.computed < done.prompt_length + len(done.text):
            task.finish(reason=reason)
        elif sum(map(len, task.journal.values())) // self.groups + max_frames > MAX_FRAMES:
            task.finish(reason="length")
        else:
            self.drop(task)
            task.state = OmniUtterance(
                settings=done.settings.model_copy(update={"min_tokens": 0}),
                frames=self.forced_frames(task.replay.get(done.index + 1, [])),
                index=done.index + 1,
                start=done.text[-1].text_end,
                prompt=done.prompt,
                prompt_length=done.prompt_length,
                content=done.content,
                limit=done.limit,
                max_frames=max_frames,
                finish_reason=reason,
            )
            for token in done.overflow:
                self._add_token(task.state, token)
            self.enqueue(task)
