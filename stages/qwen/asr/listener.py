"""Speech to text with Qwen3-ASR. Each request has one pass at a time on the engine, where all share its steps."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig

from omni import InvalidRequest, Payload, StageContext, Task, TokenSampling
from omni.engine import (
    AutoregressiveStage,
    Decoder,
    Draw,
    Inputs,
    ModelRunner,
    Paging,
    Piece,
    Prediction,
    SequenceState,
    Weights,
    Work,
    choose_kernels,
    to_device,
)
from omni.media import decode_voice
from stages.listening.activity import FPS, RATE, WINDOW
from stages.listening.streams import OpenStreams
from stages.qwen.asr.model import Encoder, Prompter
from stages.qwen.asr.transcriber import STEP, Pass, Passes, Transcriber

_GREEDY = Draw(TokenSampling(temperature=0), seed=0)


@dataclass(eq=False, kw_only=True)
class _State(SequenceState):
    passes: Passes[None]
    waits: bool = False  # for input
    reply: list[int] | None = None  # of the last pass
    # While a pass runs:
    tokens: list[int] = field(default_factory=list)
    reply_start: int = 0
    audio: range = range(0)  # its places among the tokens
    features: Tensor = field(init=False)  # [those, width]
    seconds: float = 0  # its share of the steps so far


class Listener(AutoregressiveStage[_State]):
    """A step is the encoder for one request, or else the decoder for all that are past it."""

    def __init__(self, context: StageContext, folder: Path) -> None:
        kernels = choose_kernels(context)
        config = AutoConfig.from_pretrained(folder)
        weights = Weights(folder, kernels.device)
        self.encoder = Encoder(folder, config, weights, kernels.dtype)
        self.prompter = Prompter(folder, config)
        self._end_tokens = np.ravel(config.eos_token_id).tolist()
        table = weights.take("model.language_model.embed_tokens.weight")
        head = kernels.linear(weights.take("lm_head.weight") if "lm_head.weight" in weights else table)
        decoder = Decoder(config.text_config, weights, kernels, "model.language_model.")
        weights.check_all_used()
        longest = np.zeros(WINDOW, np.float32)
        runner = ModelRunner(context, decoder, head, table, profile_run=lambda: self.encoder.encode(longest))
        super().__init__(context, runner)
        self._streams = OpenStreams(STEP / FPS, self._time_a_pass())

    @torch.inference_mode()
    def _encode(self, samples: np.ndarray) -> Tensor:
        torch.set_num_threads(self.context.threads)  # the compiled kernels leave it one
        return self.encoder.encode(samples)

    @torch.inference_mode()
    def _time_a_pass(self) -> float:
        """About as much work as one: 6 s of sound, and ten steps of the decoder."""
        started = time.perf_counter()
        self._encode(np.zeros(6 * RATE, np.float32))
        self.runner.kernels.use_threads(self.context.threads)
        for count in [32] * 3 + [1] * 10:
            states = self.runner.forward(Inputs(np.zeros(count, np.int64)), Paging.of([(range(count), [0])]))
            self.runner.logits(states.hidden[:1]).max().item()
        return time.perf_counter() - started

    def prepare(self, task: Task[_State], inputs: Payload) -> Payload:
        transcriber = Transcriber(self.prompter, task)
        clips = inputs.get("clips", ())
        live = bool(task.open) or "audio" in inputs
        transcriber.check(clips, live)
        reference = inputs.get("voice_reference_clip")
        voice = None if reference is None else decode_voice(reference.get("audio"), RATE)

        def passes() -> Passes[None]:
            if voice is not None:
                yield from transcriber.hear_voice(voice)
            yield from transcriber.hear_live() if live else transcriber.hear_clips(clips)

        task.state = _State(limit=0, passes=passes())
        return {"audio": inputs["audio"]} if "audio" in inputs else {}

    def open(self, task: Task[_State]) -> None:
        self._streams.admit(task)

    def ready(self, task: Task[_State]) -> bool:
        return not task.state.waits or super().ready(task)

    def schedule(self, tasks: Sequence[Task[_State]]) -> list[Task[_State]]:
        decoding = super().schedule(tasks)
        between = [task for task in tasks if not task.state.tokens and self.ready(task) and not task.can_wait]
        return between[:1] if between and not (decoding and self.scheduler.waiting) else decoding

    def step(self, batch: Sequence[Task[_State]]) -> None:
        started = time.perf_counter()
        if batch[0].state.tokens:
            super().step(batch)
        else:
            self._advance(batch[0])
        for task in batch:
            task.state.seconds += (time.perf_counter() - started) / len(batch)

    def _advance(self, task: Task[_State]) -> None:
        state = task.state
        try:
            following = next(state.passes) if state.reply is None else state.passes.send(state.reply)
        except StopIteration:
            task.finish()
            return
        state.waits = following is None
        if following:
            self._begin(task, following)

    def _begin(self, task: Task[_State], following: Pass) -> None:
        state = task.state
        state.features = self._encode(following.samples)
        prompt = following.prompt
        at = prompt.index(self.prompter.audio_token)
        state.audio = range(at, at + len(state.features))
        state.tokens = [*prompt[:at], *[prompt[at]] * len(state.audio), *prompt[at + 1 :], *following.forced]
        state.reply_start = len(state.tokens) - len(following.forced)
        state.known = len(state.tokens)
        state.limit = state.known + following.max_tokens
        state.reached = 0
        state.seconds = 0
        if not self.scheduler.can_hold(state):
            problem = f"the sound and the prompt need {state.limit} tokens, more than the KV cache holds"
            raise InvalidRequest(f"{problem}; shorten the prompt, or raise {task.stage}.kv_cache_mb", "prompt")
        self.enqueue(task)

    def embed(self, work: Sequence[Work[_State]]) -> Inputs:
        tokens: list[int] = []
        at: list[int] = []
        features = []
        for task, span, _ in work:
            audio = task.state.audio
            if heard := range(max(span.start, audio.start), min(span.stop, audio.stop)):
                at += [len(tokens) + position - span.start for position in heard]
                features.append(task.state.features[heard.start - audio.start : heard.stop - audio.start])
            tokens += task.state.tokens[span.start : span.stop]
        if not at:
            return Inputs(np.array(tokens))
        return Inputs(np.array(tokens), torch.cat(features), to_device(torch.tensor(at), self.decoder.device))

    def draw(self, work: Work[_State]) -> Draw:
        return _GREEDY

    def predict(self, pieces: Sequence[Piece[_State]], prediction: Prediction) -> list[int]:
        return prediction.tokens.tolist()

    def commit(self, piece: Piece[_State], prediction: int | None) -> None:
        state = piece.task.state
        if prediction is None:
            return
        if prediction not in self._end_tokens:
            state.tokens.append(prediction)
            state.known += 1
        if prediction in self._end_tokens or state.known == state.limit:
            self.scheduler.remove(state)
            state.reply = state.tokens[state.reply_start :]
            state.tokens = []
            if piece.task.open:
                self._streams.pass_seconds.append(state.seconds)

    def drop(self, task: Task[_State]) -> None:
        super().drop(task)
        task.state.passes.close()  # it holds the task, and so the request's sound until the collector runs
        self._streams.release(task)

    def stats(self) -> dict[str, Any]:
        return super().stats() | self._streams.stats()
