"""A text-only language model, which reads the listener's transcripts in place of the audio."""

import contextlib
import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig

from omni.engine.model.weights import Weights
from omni.engine.scheduling.plan import BLOCK_SIZE, Inputs, Paging
from omni.engine.text.detokenizer import Release
from omni.engine.text.generation import Family, Generation
from omni.engine.text.thinker import Thinker
from omni.errors import InvalidRequest
from omni.graph.protocol import StageContext, Task
from omni.types.payload import Payload
from omni.types.request import transcribed


class ChatThinker(Thinker[Family]):
    def __init__(self, context: StageContext, folder: Path, system_prompt: str | None = None) -> None:
        config, weights = self.checkpoint(folder, torch.device(context.device))
        super().__init__(context, folder, config, weights, qk_norm=config.model_type == "qwen3")
        self._opening, self._opening_block = self._read_opening(system_prompt)
        self._spaced = self.tokenizer.leaves_space_to_reply()

    def checkpoint(self, folder: Path, device: torch.device) -> tuple[Any, Weights]:
        """The language model's config and weights."""
        return AutoConfig.from_pretrained(folder), Weights(folder, device)

    @torch.inference_mode()
    def _read_opening(self, system_prompt: str | None) -> tuple[list[int], torch.Tensor]:
        """The tokens before a user's first words, and their block of the cache.

        They are most of a short prompt, but seldom fill a block, so the prefix cache cannot share them.
        """
        system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        tokens = list[int]()
        with contextlib.suppress(InvalidRequest):  # a template that takes no system turn tells each request so
            chats = [self.tokenizer.encode_chat([*system, {"role": "user", "content": text}]) for text in "a1"]
            tokens = chats[0][: min(_shared(*chats), BLOCK_SIZE - 1)]
        tokens = [] if self.decoder.ranks else tokens  # the other ranks would need their copy of the block
        block = self.cache.data[:, :, :BLOCK_SIZE].zero_()
        if tokens:
            self.runner.forward(Inputs(np.array(tokens)), Paging.of([(range(len(tokens)), [0])]))
        return tokens, block.clone()

    @torch.inference_mode()
    def step(self, batch: Sequence[Task[Generation[Family]]]) -> None:
        for state in (task.state for task in batch if task.state.blocks and not task.state.computed):
            most = min(self.scheduler.span(state).stop, len(state.prompt)) - 1  # the last row predicts
            if not state.adapter and (shared := _shared(self._opening, state.prompt[:most])):
                self.cache.data.narrow(2, state.blocks[0] * BLOCK_SIZE, BLOCK_SIZE).copy_(self._opening_block)
                state.computed, state.reached = shared, max(state.reached, shared)
        super().step(batch)

    def prepare(self, task: Task[Generation[Family]], inputs: Payload) -> Payload:
        messages = transcribed(inputs["messages"], inputs.get("transcripts", ()))
        self.begin(task, self.encode(task, messages, inputs.get("tools")), inputs)
        return {}

    def release(self, task: Task[Generation[Family]], release: Release, choice: int) -> None:
        """A first space that is the template's is left out, or it would be doubled when the reply comes back."""
        if self._spaced and release.start == 0 and not task.state.outputs[choice].constraint:
            release = replace(release, text=release.text.lstrip(" "))
        super().release(task, release, choice)


def _shared(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(takewhile(bool, map(operator.eq, one, other)))
