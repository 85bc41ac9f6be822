"""Runs a `StepPlan`: the weights, the cache and the device are here, and no request is."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni.config import MAX_WIDTH
from omni.engine import memory
from omni.engine.model.decoder import Decoder
from omni.engine.model.linear import Linear
from omni.engine.model.rank_runner import RankRunner, States
from omni.engine.sampler import Sampler, SamplingBatch
from omni.engine.scheduling.plan import BLOCK_SIZE, Draw, Paging, StepPlan
from omni.engine.transfer import Transfer
from omni.graph.protocol import StageContext
from omni.models.settings import ThinkerSettings
from omni.types.sampling import TokenSampling

CPU_CACHE_MB = 512
# Any chunk reads nearly every expert, so few large ones cost less. torch's masks would be too large.
GPU_PREFILL_CHUNK = 2048


class Prediction(NamedTuple):
    """For each of a plan's `last` positions, still on the device."""

    hidden: Tensor
    logits: Tensor
    tokens: Tensor
    rows: Tensor  # which of the step's they are
    noise: Callable[[Sequence[int]], Tensor]  # see `SamplingBatch.noise`


def batch_slots_for(settings: ThinkerSettings) -> int:
    """The most sequences in a step."""
    return max(settings.max_batch, MAX_WIDTH)


class ModelRunner(RankRunner):
    def __init__(
        self,
        context: StageContext,
        decoder: Decoder,
        head: Linear,
        table: Tensor | None = None,
        output_layers: Sequence[int] = (),
        keeps_states: bool = False,
        profile_run: Callable[[], object] = lambda: None,
        draft_width: int = 0,
    ) -> None:
        """Make it once all weights are loaded, since on a GPU the cache takes what they and the largest step leave.

        `profile_run` does the most that a step may do beside the decoder, such as encoding the largest picture.
        Room is left for a draft model's cache of as many blocks, with `draft_width` values for each token.
        """
        config = context.settings(ThinkerSettings)
        on_cpu = decoder.device.type == "cpu"
        super().__init__(decoder, batch_slots_for(config), table, output_layers)
        self.head = head
        self._state_width = decoder.width if keeps_states else 0
        self._more_width = self._state_width + draft_width
        stated = on_cpu or "prefill_chunk" in config.model_fields_set or not self.kernels.reads_tables
        self.prefill_chunk = config.prefill_chunk if stated else GPU_PREFILL_CHUNK
        self.sampler = Sampler(self._batch_slots, head.outputs, self.kernels)
        measured = memory.is_measured(decoder.device)
        megabytes = self._measured_mb(context, profile_run) if measured else config.kv_cache_mb or CPU_CACHE_MB
        blocks, local = decoder.blocks_in(megabytes, self._more_width, config.max_sequences, self.prefill_chunk)
        if measured and not config.kv_cache_mb:  # no more than a full batch of the longest sequences can fill
            most = config.max_sequences * -(-decoder.context_length // BLOCK_SIZE)
            blocks = min(blocks, most)
            local = min(local, most)
        self.local_blocks = decoder.local_blocks(local)
        self.use_cache(blocks, self._state_width, local_blocks=local)
        self.warm_up()

    @torch.inference_mode()
    def _measured_mb(self, context: StageContext, profile_run: Callable[[], object]) -> float:
        """What every rank has room for."""
        with self.together("measure"):
            megabytes = memory.cache_mb(context, self.decoder.device, [profile_run, self._largest_step])
        with self.together("measured"):
            return self.decoder.ranks.least(megabytes) if self.decoder.ranks else megabytes

    def _largest_step(self) -> None:
        """A whole chunk of prefill beside a full batch, all sampling in the costliest way, on a stand-in cache."""
        tokens = min(self.prefill_chunk, self.decoder.context_length)
        blocks = -(-tokens // BLOCK_SIZE)
        self.use_cache(blocks, self._state_width, graphs=False)
        paging = Paging.of([(range(1), [0])] * (self._batch_slots - 1) + [(range(tokens), list(range(blocks)))])
        settings = TokenSampling(temperature=1, top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.1)
        draws = [Draw(settings, 0, prompt=[0])] * self._batch_slots
        self.run(StepPlan(self._blank(len(paging.slots)), paging, np.arange(self._batch_slots), draws))
        self.drop_cache()

    def run(self, plan: StepPlan) -> tuple[States, Prediction | None]:
        with Transfer(self.decoder.device) as transfer:
            compute = self._upload(plan.inputs, plan.paging, transfer)
            last = transfer.add(plan.last)
            batch = SamplingBatch(self.sampler, plan.draws, transfer)
        states = compute()
        if not len(last):
            return states, None
        hidden = states.hidden.index_select(0, last)
        logits = self.logits(hidden)
        return states, Prediction(hidden, logits, batch.sample(logits), last, batch.noise)

    def sampling_batch(self, draws: Sequence[Draw]) -> SamplingBatch:
        """Outside a step, as beam search and a draft model need it."""
        with Transfer(self.decoder.device) as transfer:
            return SamplingBatch(self.sampler, draws, transfer)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.matmul(hidden, self.head)
