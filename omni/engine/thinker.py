"""A language model as a stage: prompt tokens in, text out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from omni import hub
from omni.engine import scheduler
from omni.engine.autoregressive import AutoregressiveStage, Piece, Rows, set_up_torch
from omni.engine.decoder import Decoder
from omni.engine.graphs import to_device
from omni.engine.layers import linear
from omni.engine.prompt import ChatTokenizer
from omni.engine.sampler import sample
from omni.engine.text import Detokenizer, Release
from omni.engine.weights import Weights
from omni.errors import InvalidRequest
from omni.protocol import StageContext, Task
from omni.sampling import TextSampling


@dataclass(eq=False, kw_only=True)
class Generation(scheduler.Sequence):
    prompt: list[int]
    settings: TextSampling
    max_tokens: int
    detokenizer: Detokenizer
    reply: list[int] = field(default_factory=list)
    ending: str | None = None  # why the reply is over
    family: Any = None  # a subclass's own


class Thinker(AutoregressiveStage):
    """Emits `text` and `tokens`. A family's `prepare` makes the prompt and passes it to `begin`."""

    default_max_tokens = 512

    def __init__(
        self, context: StageContext, folder: Path, config: Any, weights: Weights, **decoder_flags: bool
    ) -> None:
        """Takes all that is left of `weights`."""
        _, dtype = set_up_torch(context)
        self.table = weights.take("model.embed_tokens.weight")
        tied = getattr(config, "tie_word_embeddings", False) and "lm_head.weight" not in weights
        self.head = linear(self.table if tied else weights.take("lm_head.weight"), None, dtype)
        decoder = Decoder(config, weights, dtype, "model.", **decoder_flags)
        weights.check_all_used()
        super().__init__(context, decoder)

        tokenizer = AutoTokenizer.from_pretrained(folder)
        # Multimodal checkpoints keep their template with the processor's files.
        tokenizer.chat_template = hub.read_json(folder / "chat_template.json").get(
            "chat_template", tokenizer.chat_template
        )
        self.tokenizer = ChatTokenizer(tokenizer)
        self.context_length: int = config.max_position_embeddings
        self.capacity = min(self.context_length, self.scheduler.capacity)
        generation = hub.read_json(folder / "generation_config.json")
        self.defaults = _sampling_defaults(generation)
        sources = (generation.get("eos_token_id"), getattr(config, "eos_token_id", None), tokenizer.eos_token_id)
        ends = next((ends for ends in sources if ends is not None), ())
        self.end_tokens: list[int] = [ends] if isinstance(ends, int) else list(ends)
        self.tokenizer.encode_chat([{"role": "user", "content": "Hello"}])  # compiles the template

    def encode(self, messages: Sequence[dict[str, Any]]) -> list[int]:
        parts = [part for turn in messages for part in _as_parts(turn["content"])]
        length = sum(len(part.get("text", "")) for part in parts)
        if length > self.context_length * self.tokenizer.longest_token:  # too long to be worth tokenising
            raise self.too_long(f"the prompt has {length} characters", "shorten it")
        return self.tokenizer.encode_chat(messages)

    def begin(self, task: Task, prompt: list[int], settings: type[TextSampling] = TextSampling) -> Generation:
        """Check that prompt and reply fit, and set the task's state."""
        chosen = settings(**self.defaults | task.sampling)
        forced = chosen.forced_tokens
        room = self.capacity - len(prompt)
        if room < 1:
            raise self.too_long(f"the prompt has {len(prompt)} tokens", "shorten it")
        max_tokens = chosen.max_tokens or min(room, max(self.default_max_tokens, len(forced), chosen.min_tokens))
        if max_tokens > room:
            asked = f"the prompt has {len(prompt)} tokens and max_tokens is {max_tokens}"
            raise self.too_long(asked, f"lower max_tokens to {room}")
        if chosen.min_tokens > max_tokens:
            raise InvalidRequest(f"min_tokens must be at most {max_tokens}", f"sampling.{task.stage}.min_tokens")
        if len(forced) > max_tokens or any(token >= len(self.table) for token in forced):
            message = f"forced_tokens must be at most {max_tokens} ids below {len(self.table)}"
            raise InvalidRequest(message, f"sampling.{task.stage}.forced_tokens")
        task.state = state = Generation(
            limit=len(prompt) + max_tokens,
            known=len(prompt) + len(forced),
            prompt=prompt,
            settings=chosen,
            max_tokens=max_tokens,
            detokenizer=Detokenizer(self.tokenizer.decode, chosen.stop),
        )
        return state

    def too_long(self, problem: str, fix: str) -> InvalidRequest:
        limit = f"the model's context is {self.context_length} tokens; {fix}"
        if self.capacity < self.context_length:
            limit = f"the KV cache holds {self.capacity} tokens; {fix} or raise {self.context.name}.kv_cache_mb"
        return InvalidRequest(f"{problem}, but {limit}", "messages", "context_length_exceeded")

    def open(self, task: Task) -> None:
        self.scheduler.add(task.state)

    def lookup(self, tokens: Sequence[int]) -> torch.Tensor:
        ids = to_device(torch.tensor(tokens, dtype=torch.long), self.table.device)
        return F.embedding(ids, self.table).to(self.decoder.dtype)

    def embed(self, task: Task, rows: range) -> Rows:
        prompt, reply = task.state.prompt, task.state.reply or task.state.settings.forced_tokens
        return Rows(self.lookup([prompt[row] if row < len(prompt) else reply[row - len(prompt)] for row in rows]))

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
        task, state = piece.task, piece.task.state
        if prediction is not None:
            for token in [prediction] if state.reply else [*state.settings.forced_tokens, prediction]:
                if not state.ending:
                    self._append(task, token)
            state.known = len(state.prompt) + len(state.reply)
        if self.hand_on(piece) and state.ending:
            task.finish(reason=state.ending, prompt_tokens=len(state.prompt), completion_tokens=len(state.reply))

    def _append(self, task: Task, token: int) -> None:
        state = task.state
        state.reply.append(token)
        releases = [] if token in self.end_tokens else state.detokenizer.push(token)
        if token in self.end_tokens or state.detokenizer.stopped:
            state.ending = "stop"
        elif len(state.reply) == state.max_tokens:
            state.ending = "length"
        for release in releases + (state.detokenizer.flush() if state.ending else []):
            self.release(task, release)

    def release(self, task: Task, release: Release) -> None:
        task.emit(**{port: value for port, value in vars(release).items() if value})

    def hand_on(self, piece: Piece) -> bool:
        """Send a talker what this piece gives it. False asks for one more step, over the reply's last token."""
        return True


def _as_parts(content: Any) -> Sequence[dict[str, Any]]:
    return [{"text": content}] if isinstance(content, str) else content


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    """What transformers' `generate` would do with this checkpoint."""
    defaults = {"temperature": 1.0, "top_k": 50} if generation.get("do_sample") else {}
    names = ["repetition_penalty", *(["temperature", "top_k", "top_p"] if defaults else [])]
    return defaults | {name: generation[name] for name in names if generation.get(name) is not None}
