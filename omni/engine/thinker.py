"""A language model as a stage: prompt tokens in, text out."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from omni.engine import scheduler
from omni.engine.autoregressive import AutoregressiveStage, Piece, device_and_dtype
from omni.engine.decoder import Decoder
from omni.engine.layers import linear
from omni.engine.prompt import ChatTokenizer
from omni.engine.sampler import sample
from omni.engine.text import Detokenizer, Release
from omni.engine.weights import Weights
from omni.errors import InvalidRequest
from omni.payload import Payload
from omni.protocol import StageContext, Task
from omni.sampling import TextSampling

DEFAULT_MAX_TOKENS = 512


@dataclass(eq=False, kw_only=True)
class Generation(scheduler.Sequence):
    prompt: list[int]
    settings: TextSampling
    max_tokens: int
    detokenizer: Detokenizer
    reply: list[int] = field(default_factory=list)


class Thinker(AutoregressiveStage):
    """Emits `text` and `tokens`. A family's `prepare` makes the prompt and passes it to `begin`."""

    def __init__(self, context: StageContext, folder: Path) -> None:
        config = AutoConfig.from_pretrained(folder)
        device, dtype = device_and_dtype(context)
        weights = Weights(folder, device)
        self.table = weights.take("model.embed_tokens.weight")
        tied = config.tie_word_embeddings and "lm_head.weight" not in weights
        self.head = linear(self.table if tied else weights.take("lm_head.weight"), None, dtype)
        decoder = Decoder(config, weights, dtype)
        weights.check_all_used()
        super().__init__(context, decoder)

        tokenizer = AutoTokenizer.from_pretrained(folder)
        self.tokenizer = ChatTokenizer(tokenizer)
        self.context_length: int = config.max_position_embeddings
        generation = _read_json(folder / "generation_config.json")
        self.defaults = _sampling_defaults(generation)
        ends = generation.get("eos_token_id", config.eos_token_id)
        ends = tokenizer.eos_token_id if ends is None else ends
        self.end_tokens: list[int] = [ends] if isinstance(ends, int) else list(ends or ())
        self.tokenizer.encode_chat([{"role": "user", "content": "Hello"}])  # compiles the template

    def encode(self, messages: Sequence[dict[str, Any]]) -> list[int]:
        length = sum(len(message["content"]) for message in messages)
        if length > self.context_length * self.tokenizer.longest_token:  # too long to be worth tokenising
            raise self._too_long(f"the prompt has {length} characters", "shorten it")
        return self.tokenizer.encode_chat(messages)

    def begin(self, task: Task, prompt: list[int]) -> Payload:
        """Check that prompt and reply fit, and set the task's state. Meant to end `prepare`."""
        settings = TextSampling(**self.defaults | task.sampling)
        forced = settings.forced_tokens
        room = min(self.context_length, self.scheduler.capacity) - len(prompt)
        if room < 1:
            raise self._too_long(f"the prompt has {len(prompt)} tokens", "shorten it")
        max_tokens = settings.max_tokens or min(room, max(DEFAULT_MAX_TOKENS, len(forced), settings.min_tokens))
        if max_tokens > room:
            asked = f"the prompt has {len(prompt)} tokens and max_tokens is {max_tokens}"
            raise self._too_long(asked, f"lower max_tokens to {room}")
        if settings.min_tokens > max_tokens:
            raise InvalidRequest(f"min_tokens must be at most {max_tokens}", f"sampling.{task.stage}.min_tokens")
        if len(forced) > max_tokens or any(token >= len(self.table) for token in forced):
            message = f"forced_tokens must be at most {max_tokens} ids below {len(self.table)}"
            raise InvalidRequest(message, f"sampling.{task.stage}.forced_tokens")
        task.state = Generation(
            limit=len(prompt) + max_tokens,
            known=len(prompt) + len(forced),
            prompt=prompt,
            settings=settings,
            max_tokens=max_tokens,
            detokenizer=Detokenizer(self.tokenizer.decode, settings.stop),
        )
        return {}

    def _too_long(self, problem: str, fix: str) -> InvalidRequest:
        limit = f"the model's context is {self.context_length} tokens; {fix}"
        if self.scheduler.capacity < self.context_length:
            limit = (
                f"the KV cache holds {self.scheduler.capacity} tokens; {fix} or raise {self.context.name}.kv_cache_mb"
            )
        return InvalidRequest(f"{problem}, but {limit}", "messages", "context_length_exceeded")

    def open(self, task: Task) -> None:
        self.scheduler.add(task.state)

    def embed(self, task: Task, rows: range) -> Tensor:
        prompt, reply = task.state.prompt, task.state.reply or task.state.settings.forced_tokens
        tokens = [prompt[row] if row < len(prompt) else reply[row - len(prompt)] for row in rows]
        return F.embedding(torch.tensor(tokens, device=self.table.device), self.table)

    def predict(self, pieces: Sequence[Piece]) -> list[int]:
        tokens = []
        for piece, logits in zip(pieces, self.head(torch.stack([p.hidden[-1] for p in pieces])), strict=True):
            state = piece.task.state
            reply = state.reply or state.settings.forced_tokens
            if len(reply) < state.settings.min_tokens:
                logits[self.end_tokens] = -torch.inf
            tokens.append(sample(logits, state.settings, piece.task.seed_at(len(reply)), state.prompt, reply))
        return torch.stack(tokens).tolist()

    def commit(self, piece: Piece, prediction: int | None) -> None:
        if prediction is None:
            return
        task, state = piece.task, piece.task.state
        for token in [prediction] if state.reply else [*state.settings.forced_tokens, prediction]:
            state.reply.append(token)
            ended = token in self.end_tokens
            if not ended:
                self._release(task, state.detokenizer.push(token))
            stopped = ended or state.detokenizer.stopped
            if stopped or len(state.reply) == state.max_tokens:
                self._release(task, state.detokenizer.flush())
                counts = {"prompt_tokens": len(state.prompt), "completion_tokens": len(state.reply)}
                task.finish(reason="stop" if stopped else "length", **counts)
                return
        state.known = len(state.prompt) + len(state.reply)

    def _release(self, task: Task, releases: list[Release]) -> None:
        for release in releases:
            task.emit(**{port: value for port, value in vars(release).items() if value})


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    """What transformers' `generate` would do with this checkpoint."""
    defaults = {"temperature": 1.0, "top_k": 50} if generation.get("do_sample") else {}
    names = ["repetition_penalty", *(["temperature", "top_k", "top_p"] if defaults else [])]
    return defaults | {name: generation[name] for name in names if generation.get(name) is not None}
