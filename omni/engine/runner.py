"""Runs a `StepPlan`: the weights, the cache and the device are here, and no request is."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni.config import MAX_WIDTH
from omni.engine import device_sampler, memory
from omni.engine.cache import BlockTables
from omni.engine.cuda_graphs import Graphed
from omni.engine.decoder import Decoder
from omni.engine.linear import Linear
from omni.engine.plan import BLOCK_SIZE, GRAPHED_ROWS, Draw, Draws, Indices, Inputs, Paging, StepPlan, buckets
from omni.engine.sampler import sample
from omni.engine.transfer import Transfer, to_device
from omni.graph.protocol import StageContext
from omni.types.sampling import TokenSampling

CPU_CACHE_MB = 512
GPU_PREFILL_CHUNK = (
    2048  # any chunk reads nearly every expert, so few large ones cost less; torch's masks would be too large
)


class States(NamedTuple):
    """Each [rows, ...], with any padding at its end."""

    x: Tensor  # the input
    hidden: Tensor  # final and normed
    layer_outputs: dict[int, Tensor]  # n -> after n layers
    slots: Tensor  # in the cache


class Prediction(NamedTuple):
    """For each of a plan's `last` rows, still on the device."""

    hidden: Tensor
    logits: Tensor
    tokens: Tensor
    rows: Tensor  # which of the step's they are
    # On a GPU: shape -> [rows, *shape] of further Gumbel noise from the same seeds, or zero where they are greedy.
    noise: Callable[[Sequence[int]], Tensor] | None = None


class ModelRunner:
    def __init__(
        self,
        context: StageContext,
        decoder: Decoder,
        head: Linear,
        table: Tensor | None = None,
        output_layers: Sequence[int] = (),
        keeps_states: bool = False,
        trial: Callable[[], object] = lambda: None,
    ) -> None:
        """Make it once all weights are loaded, since on a GPU the cache takes what they and the largest step leave.

        `trial` does the most that a step may do beside the decoder, such as encoding the largest picture.
        """
        config, on_cpu = context.config, decoder.device.type == "cpu"
        self.decoder, self.kernels = decoder, decoder.kernels
        self.head, self.table, self.output_layers = head, table, output_layers
        stated = on_cpu or "prefill_chunk" in config.model_fields_set or not self.kernels.reads_tables
        self.prefill_chunk = config.prefill_chunk if stated else GPU_PREFILL_CHUNK
        self._seats, self._state_width = max(config.max_batch, MAX_WIDTH), decoder.width * keeps_states
        self._sampler = None if on_cpu else device_sampler.DeviceSampler(self._seats, head.outputs, decoder.device)
        megabytes = config.kv_cache_mb or CPU_CACHE_MB
        if memory.is_measured(decoder.device):
            with torch.inference_mode():
                megabytes = memory.cache_mb(context, decoder.device, [trial, self._largest_step])
        self._use_cache(decoder.blocks_in(megabytes, self._state_width))
        self._warm_up()

    def _use_cache(self, blocks: int) -> None:
        decoder = self.decoder
        self.cache = cache = decoder.new_cache(blocks, self._state_width)
        if self.kernels.reads_tables:
            width = min(blocks, -(-decoder.context_length // BLOCK_SIZE))
            cache.tables = BlockTables(self._seats, width, decoder.device)
        resident = [cache.tables.data] if cache.tables else []
        self.replay = Graphed(decoder.recorded(cache, self.output_layers), decoder.device, resident)
        self._replay_adapted = decoder.recorded_with_adapters(cache, self.output_layers)

    def _largest_step(self) -> None:
        """A whole chunk of prefill beside a full batch, all sampling in the costliest way, on a stand-in cache."""
        rows = min(self.prefill_chunk, self.decoder.context_length)
        self._use_cache(blocks := -(-rows // BLOCK_SIZE))
        self.replay.enabled = False
        paging = Paging.of([(range(1), [0])] * (self._seats - 1) + [(range(rows), list(range(blocks)))])
        costly = TokenSampling(temperature=1, top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.1)
        draws = Draws.of([Draw(costly, 0)] * self._seats)
        self.run(StepPlan(self._blank(len(paging.slots)), paging, np.arange(self._seats), draws))
        del self.cache, self.replay, self._replay_adapted

    @torch.inference_mode()
    def _warm_up(self) -> None:
        """Where graphs depend on rows alone, capture all now: the largest first, so that the rest reuse its memory."""
        complete = self.replay.enabled and self.kernels.reads_tables
        most = max(self._seats, GRAPHED_ROWS)
        for count in (min(rows, most) for rows in buckets(most) if complete):
            zeros, starts = np.zeros(count, np.int64), np.arange(count).clip(max=self._seats - 1)
            self.forward(self._blank(count), Paging(zeros, zeros + 1, starts, zeros[: self._seats]))
        for rows in (range(8), range(8, 9)):
            self.forward(self._blank(len(rows)), Paging.of([(rows, [0])]))
        self.replay.capturing = not complete

    def _blank(self, rows: int) -> Inputs:
        return Inputs(x=torch.zeros(rows, self.decoder.width, device=self.decoder.device))

    def run(self, plan: StepPlan) -> tuple[States, Prediction | None]:
        with Transfer(self.decoder.device) as transfer:
            compute, last = self._upload(plan.inputs, plan.paging, transfer), transfer.add(plan.last)
            uploaded = self._sampler.upload(plan.draws, transfer) if self._sampler and len(last) else None
        states = compute()
        if not len(last):
            return states, None
        hidden = states.hidden.index_select(0, last)
        logits = self.logits(hidden)
        if not (self._sampler and uploaded):
            return states, Prediction(hidden, logits, sample(logits, plan.draws), last)
        tokens = self._sampler.sample(logits, plan.draws, uploaded)
        return states, Prediction(hidden, logits, tokens, last, partial(device_sampler.noise, uploaded, stream=1))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.product(hidden, self.head)

    def lookup(self, tokens: Indices | Tensor) -> Tensor:
        assert self.table is not None
        return self.table.index_select(0, to_device(torch.as_tensor(tokens), self.table.device)).to(self.decoder.dtype)

    def forward(self, inputs: Inputs, paging: Paging) -> States:
        with Transfer(self.decoder.device) as transfer:
            compute = self._upload(inputs, paging, transfer)
        return compute()

    def _upload(self, inputs: Inputs, paging: Paging, transfer: Transfer) -> Callable[[], States]:
        """Returns the decoder's part of the step, to be called once the transfer has been made."""
        decoder, layout = self.decoder, self.kernels.lay_out(self.cache, paging, transfer)
        rows = len(layout.slots)
        places = paging.lengths - 1 if inputs.positions is None else np.asarray(inputs.positions)
        positions, parts = transfer.add(_padded(places, rows)), [transfer.add(part) for part in inputs.parts]
        tokens = None if inputs.tokens is None else transfer.add(_padded(inputs.tokens, rows))
        adapters = self.kernels.assign(inputs.adapters, transfer) if inputs.adapters else None

        def compute() -> States:
            x = self._embed(inputs, tokens, parts)
            x = torch.nn.functional.pad(x, (0, 0, 0, rows - len(x))) if len(x) < rows else x
            cos, sin = decoder.rotary(positions)
            deepstack: Sequence[Tensor] = ()
            if inputs.deepstack is not None and inputs.at is not None:
                added = x.new_zeros(len(inputs.deepstack), *x.shape).index_copy_(1, inputs.at, inputs.deepstack)
                deepstack = added.unbind()
            if deepstack or layout.contexts or not isinstance(adapters, Tensor | None):
                hidden, *inner = decoder(x, cos, sin, (self.cache, layout), self.output_layers, deepstack, adapters)
            elif adapters is None:
                hidden, *inner = self.replay(x, cos, sin, *layout.tensors)
            else:
                hidden, *inner = self._replay_adapted(x, cos, sin, adapters, *layout.tensors)
            return States(x, hidden, dict(zip(self.output_layers, inner, strict=True)), layout.slots)

        return compute

    def _embed(self, inputs: Inputs, tokens: Tensor | None, parts: Sequence[Tensor]) -> Tensor:
        x = inputs.build(*parts) if inputs.build else inputs.x
        if tokens is None:
            assert x is not None
            return x.to(self.decoder.dtype)
        looked_up = self.lookup(tokens)
        return looked_up if x is None or inputs.at is None else looked_up.index_copy_(0, inputs.at, x)


def _padded(values: np.ndarray, rows: int) -> np.ndarray:
    spare = rows - len(values)
    return np.concatenate([values, np.zeros((spare, *values.shape[1:]), values.dtype)]) if spare else values
