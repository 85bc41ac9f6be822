"""Runs a `StepPlan`: the weights, the cache and the device are here, and no request is."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from omni.engine.cuda_graphs import Graphed, to_device
from omni.engine.decoder import Decoder
from omni.engine.linear import Linear
from omni.engine.plan import Indices, Inputs, Paging, StepPlan
from omni.engine.sampler import sample
from omni.graph.protocol import StageContext
from omni.models import gpu

CPU_CACHE_MB = 512


class States(NamedTuple):
    """Each [rows, width], with any padding at its end."""

    x: Tensor  # the input
    hidden: Tensor  # final and normed
    layer_outputs: dict[int, Tensor]  # n -> after n layers


class Prediction(NamedTuple):
    """For each of a plan's `last` rows, still on the device."""

    hidden: Tensor
    logits: Tensor
    tokens: Tensor


class ModelRunner:
    def __init__(
        self,
        context: StageContext,
        decoder: Decoder,
        head: Linear,
        table: Tensor | None = None,
        output_layers: Sequence[int] = (),
        keeps_states: bool = False,
    ) -> None:
        """Make it once all weights are loaded, since on a GPU the cache takes what they leave."""
        self.decoder, self.kernels = decoder, decoder.kernels
        self.head, self.table, self.output_layers = head, table, output_layers
        megabytes, state_width = context.config.kv_cache_mb or self._spare_mb(context), decoder.width * keeps_states
        self.cache = decoder.new_cache(decoder.blocks_in(megabytes, state_width), state_width)
        self.replay = Graphed(decoder.recorded(self.cache, output_layers), decoder.device)
        with torch.inference_mode():
            for rows in (range(8), range(8, 9)):
                x = torch.zeros(len(rows), decoder.width, device=decoder.device)
                self.forward(Inputs(x=x), Paging.of([(rows, [0])]))

    def _spare_mb(self, context: StageContext) -> float:
        if self.decoder.device.type != "cuda":
            return CPU_CACHE_MB
        free, total = torch.cuda.mem_get_info(self.decoder.device)
        spare = gpu.spare_bytes(context.size, context.gpu_share, total)
        return min(spare, 0.9 * free) / 2**20  # others may hold memory that Ray does not know of

    def run(self, plan: StepPlan) -> tuple[States, Prediction | None]:
        states = self.forward(plan.inputs, plan.paging)
        if not len(plan.last):
            return states, None
        hidden = states.hidden.index_select(0, self._upload(plan.last))
        logits = self.logits(hidden)
        return states, Prediction(hidden, logits, sample(logits, plan.draws))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.product(hidden, self.head)

    def lookup(self, tokens: Indices) -> Tensor:
        assert self.table is not None
        return self.table.index_select(0, self._upload(tokens)).to(self.decoder.dtype)

    def forward(self, inputs: Inputs, paging: Paging) -> States:
        decoder, layout = self.decoder, self.kernels.lay_out(self.cache, paging)
        x = self._embed(inputs)
        positions = torch.from_numpy(paging.lengths - 1) if inputs.positions is None else inputs.positions
        if padding := len(layout.slots) - len(x):
            x, positions = (torch.cat([each, each.new_zeros(padding, *each.shape[1:])]) for each in (x, positions))
        cos, sin = decoder.rotary(to_device(positions, x.device))
        if inputs.deepstack is not None and inputs.at is not None:
            deepstack = x.new_zeros(len(inputs.deepstack), *x.shape).index_copy_(1, inputs.at, inputs.deepstack)
            hidden, *inner = decoder(x, cos, sin, (self.cache, layout), self.output_layers, deepstack.unbind())
        elif layout.contexts:
            hidden, *inner = decoder(x, cos, sin, (self.cache, layout), self.output_layers)
        else:
            hidden, *inner = self.replay(x, cos, sin, *layout.tensors)
        return States(x, hidden, dict(zip(self.output_layers, inner, strict=True)))

    def _embed(self, inputs: Inputs) -> Tensor:
        if inputs.tokens is None:
            assert inputs.x is not None
            return inputs.x.to(self.decoder.dtype)
        x = self.lookup(inputs.tokens)
        return x if inputs.x is None or inputs.at is None else x.index_copy_(0, inputs.at, inputs.x)

    def _upload(self, indices: Indices) -> Tensor:
        return to_device(torch.from_numpy(indices), self.decoder.device)
