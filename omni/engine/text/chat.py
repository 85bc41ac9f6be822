"""A text-only language model, which reads the listener's transcripts in place of the audio."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from omni.engine.model.language_model import read_language_model
from omni.engine.model.weights import Weights
from omni.engine.scheduling.plan import BLOCK_SIZE, Inputs, Paging, common_prefix_length
from omni.engine.text.detokenizer import Release
from omni.engine.text.generation import FamilyState, Generation
from omni.engine.text.thinker import Thinker
from omni.errors import InvalidRequest
from omni.graph.protocol import StageContext, Task
from omni.types.payload import Payload
from omni.types.request import transcribed


class ChatThinker(Thinker[FamilyState]):
    def __init__(self, context: StageContext, folder: Path, system_prompt: str | None = None) -> None:
        config, weights = self.checkpoint(folder, torch.device(context.device))
        super().__init__(context, folder, config, weights)
        self._template_prefix = self._prefill_template_prefix(system_prompt)
        self._strips_first_space = self.tokenizer.leaves_space_to_reply()

    def checkpoint(self, folder: Path, device: torch.device) -> tuple[Any, Weights]:
        """The language model's config and weights."""
        return read_language_model(folder, device)

    @torch.inference_mode()
    def _prefill_template_prefix(self, system_prompt: str | None) -> list[int]:
        """The tokens before a user's first words, whose keys and values the runner then keeps.

        They are most of a short prompt, but seldom fill a block, so the prefix cache cannot share them.
        """
        if self.cache.local or self.decoder.rope.short_length:  # their keys lie elsewhere, or depend on the length
            return []
        system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        try:
            one = self.tokenizer.encode_chat([*system, {"role": "user", "content": "a"}])
            other = self.tokenizer.encode_chat([*system, {"role": "user", "content": "1"}])
        except InvalidRequest:  # a template that takes no system turn tells each request so
            return []
        tokens = one[: min(common_prefix_length(one, other), BLOCK_SIZE - 1)]
        if tokens:
            self.runner.forward(Inputs(np.array(tokens)), Paging.of([(range(len(tokens)), [0])]))
            self.runner.save_prefix(0)
        return tokens

    def open(self, task: Task[Generation]) -> None:
        draft = self.drafter.model
        if not task.state.adapter and not (draft and not draft.is_copy):
            # The last token is always computed, for what it predicts.
            task.state.prefilled = common_prefix_length(self._template_prefix, task.state.prompt[:-1])
        super().open(task)

    def prepare(self, task: Task[Generation], inputs: Payload) -> Payload:
        messages = transcribed(inputs["messages"], inputs.get("transcripts", ()))
        self.begin(task, self.encode(task, messages, inputs.get("tools")), inputs)
        return {}

    def release(self, task: Task[Generation], release: Release, choice: int) -> None:
        """A first space that is the template's is left out, or it would be doubled when the reply comes back."""
        if self._strips_first_space and release.start == 0 and not task.state.outputs[choice].constraint:
            release = replace(release, text=release.text.lstrip(" "))
        super().release(task, release, choice)
