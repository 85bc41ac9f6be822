"""Speculative decoding: guess a reply's next tokens, so that one step can check several.

A draft token is kept only if it is the very token that the step samples there, so drafts change no reply.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle, islice

import numpy as np
import torch.nn.functional as F

from omni.engine.autoregressive import Work
from omni.engine.model.decoder import Decoder
from omni.engine.model.language_model import LanguageModel
from omni.engine.model.rank_runner import RankRunner
from omni.engine.runner import ModelRunner, batch_slots_for
from omni.engine.scheduling.plan import DRAFT_ROWS, Draw, Inputs, Paging, StepPlan
from omni.engine.text.generation import Generation
from omni.graph.protocol import Task
from omni.models.settings import ThinkerSettings

_LEAST_MATCH = 3  # tokens that must have been seen before, for what followed them to be a draft
_LONGEST_MATCH = 8
# A draft model's step costs a third of the thinker's, so it goes on only while all its tokens are this likely right.
_LEAST_CHANCE = 0.7
_SURENESS = 2.5  # the log-odds that the thinker agrees, for each unit by which a draft token leads the next best


def draft_rows(settings: ThinkerSettings, decoder: Decoder) -> int:
    """How many rows a step may have with its drafts. `auto` drafts only where a further row is nearly free."""
    kernels = decoder.kernels
    in_one_pass = kernels.name == "numba" or kernels.reads_tables  # torch's attend to a draft as to a prompt
    reads_more = bool(decoder.dimensions.experts)  # each row has experts of its own
    if (
        settings.draft == "off"
        or decoder.is_recurrent
        or (settings.draft == "auto" and (reads_more or not in_one_pass))
    ):
        return 0
    return min(DRAFT_ROWS, batch_slots_for(settings))


class DraftModel:
    """A small model, or a low-bit copy of the thinker. The copy needs no prefill, since it reads the thinker's cache.

    What it writes there lies past the computed tokens, where the step that checks the draft writes again.
    """

    def __init__(self, model: LanguageModel, thinker: ModelRunner, settings: ThinkerSettings) -> None:
        self.is_copy = model.table is thinker.table
        self._thinker = thinker
        self._head = model.head
        self._runner = RankRunner(model.decoder, batch_slots_for(settings), model.table, ())
        self._runner.attach(thinker.cache if self.is_copy else model.decoder.new_cache(thinker.cache.blocks))
        self._runner.replay.share_memory(thinker.replay)
        self._runner.warm_up()

    @property
    def cuda_graphs(self) -> bool:
        return self._runner.replay.complete

    def follow(self, plan: StepPlan) -> None:
        """A model with a cache of its own computes each of the thinker's steps too, in blocks of the same numbers."""
        if not self.is_copy:
            self._runner.forward(Inputs(plan.inputs.tokens), replace(plan.paging, local=None))

    def next_token(self, inputs: Inputs, span: range, state: Generation, draw: Draw) -> tuple[int, float]:
        """With the thinker's own noise and penalties. Also the chance that the thinker agrees."""
        local = self._thinker.local_blocks if self.is_copy else None
        paging = Paging.of([(span, state.blocks)], [local.table_of(state, span, 0)] if local else ())
        states = self._runner.forward(inputs if self.is_copy else Inputs(inputs.tokens), paging)
        logits = self._runner.kernels.matmul(states.hidden[len(span) - 1 : len(span)], self._head)
        logits = F.pad(logits, (0, self._thinker.head.outputs - logits.shape[1]), value=-np.inf)
        scores = self._thinker.sampling_batch([draw]).scores(logits)[0].cpu().numpy()
        token = int(scores.argmax())
        best = scores[token]
        scores[token] = -np.inf
        margin = float(best - scores.max())
        return token, 1 / (1 + np.exp(-_SURENESS * margin))


class Drafter:
    """Drafts from the cheapest source that has a token: the grammar, then the text so far, then a model."""

    def __init__(
        self,
        model: DraftModel | None,
        embed: Callable[[Sequence[Work[Generation]]], Inputs],
        draw: Callable[[Work[Generation]], Draw],
    ) -> None:
        self.model = model
        self._embed = embed
        self._draw = draw

    def propose(self, task: Task[Generation], most: int, alone: bool) -> None:
        """Fill its `draft`. A model drafts only for a sequence that is `alone` in its step."""
        state = task.state
        output = state.outputs[0]
        computed = state.computed  # by the draft model
        chance = 1.0
        while len(state.draft) < most and chance >= _LEAST_CHANCE:
            reply = [*output.tokens, *state.draft]
            tokens = output.constraint.forced(reply) if output.constraint else []
            if not tokens and chance == 1:
                tokens = look_up([*state.prompt, *reply])
                tokens = output.constraint.fitting(reply, tokens) if output.constraint else tokens
                chance = 0 if tokens else 1
            if not tokens and alone and self.model:
                task.make_way_for_audio()
                work = Work(task, range(computed, state.known + len(state.draft)), 0)
                token, sure = self.model.next_token(self._embed([work]), work.span, state, self._draw(work))
                tokens = [token]
                computed = work.span.stop
                chance *= sure
            state.draft += tokens[: most - len(state.draft)]
            if not tokens or tokens[-1] in output.end_tokens:
                break
        if ends := [at for at, token in enumerate(state.draft) if token in output.end_tokens]:
            del state.draft[ends[0] :]  # nothing is sampled after it


def look_up(tokens: Sequence[int]) -> list[int]:
    """What followed when the last tokens were last seen. The longer the match, the more of it."""
    text = np.array(tokens, np.uint32).tobytes()
    for match in range(_LONGEST_MATCH, _LEAST_MATCH - 1, -1):
        found = text.rfind(text[-4 * match :], 0, -4)
        if found >= 0 and found % 4 == 0:
            following = cycle(tokens[found // 4 + match :])  # a text that loops goes on looping
            return list(islice(following, 2 * match - _LEAST_MATCH))
    return []
