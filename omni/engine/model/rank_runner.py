"""One rank's decoder with its cache and graphs. With one rank, that is the whole decoder."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from omni.engine.cuda_graphs import Graphed, Step
from omni.engine.model.cache import BlockTables, KVCache
from omni.engine.model.decoder import Decoder
from omni.engine.model.linear import Adapter
from omni.engine.scheduling.plan import BLOCK_SIZE, GRAPHED_TOKENS, Indices, Inputs, Paging, buckets
from omni.engine.transfer import Transfer, to_device
from omni.models.settings import MAX_ADAPTERS

_GRAPHED_ADAPTERS = 8


class States(NamedTuple):
    """Each [tokens, ...], with any padding at its end."""

    x: Tensor  # the input
    hidden: Tensor  # final and normed
    layer_outputs: dict[int, Tensor]  # n -> after n layers
    slots: Tensor  # in the cache


class RankRunner:
    """On the first rank, each method that touches the cache has the other ranks call the same; see `follower`."""

    def __init__(self, decoder: Decoder, batch_slots: int, table: Tensor | None, output_layers: Sequence[int]) -> None:
        self.decoder = decoder
        self.kernels = decoder.kernels
        self.table = table
        self.output_layers = output_layers
        self._batch_slots = batch_slots
        self._followers = decoder.ranks if decoder.ranks and decoder.ranks.rank == 0 else None
        self._adapters: dict[bytes, Adapter] = {}  # the same keys on every rank

    def together(self, name: str, *arguments: Any) -> contextlib.AbstractContextManager[None]:
        return self._followers.together(name, *arguments) if self._followers else contextlib.nullcontext()

    def use_cache(self, blocks: int, state_width: int = 0, graphs: bool = True, local_blocks: int = 0) -> None:
        with self.together("use_cache", blocks, 0, graphs, local_blocks):
            self.attach(self.decoder.new_cache(blocks, state_width, local_blocks))
            self.replay.enabled &= graphs

    def attach(self, cache: KVCache) -> None:
        decoder = self.decoder
        self.cache = cache
        self._resident = []
        for paged in (cache, cache.local):
            if self.kernels.reads_tables and isinstance(paged, KVCache):
                width = min(cache.blocks, -(-decoder.context_length // BLOCK_SIZE))
                paged.tables = paged.tables or BlockTables(self._batch_slots, width, decoder.device)
                self._resident.append(paged.tables.data)
        self.replay = self._graphed(decoder.recorded(cache, self.output_layers))
        self._replay_adapted = decoder.recorded_with_adapters(cache, self.output_layers)
        self._adapted_graphs: LRUCache[bytes, Graphed] = LRUCache(_GRAPHED_ADAPTERS)

    def _graphed(self, step: Step) -> Graphed:
        """Takes positions in place of the step's cos and sin, so that RoPE's tables are made within the graph."""
        rotary = self.decoder.rotary
        return Graphed(lambda x, at, *rest: step(x, *rotary(at), *rest), self.decoder.device, self._resident)

    def drop_cache(self) -> None:
        with self.together("drop_cache"):
            del self.cache, self.replay, self._replay_adapted

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Where graphs depend on the token count alone, capture all now, largest first so the rest reuse its memory."""
        complete = self.replay.enabled and self.kernels.reads_tables
        most = max(self._batch_slots, GRAPHED_TOKENS)
        sizes = [min(size, most) for size in buckets(most)] if complete else []
        for count in sizes:
            zeros = np.zeros(count, np.int64)
            starts = np.arange(count).clip(max=self._batch_slots - 1)
            self.forward(self._blank(count), Paging(zeros, zeros + 1, starts, zeros[: self._batch_slots]))
        for span in (range(8), range(8, 9)):
            self.forward(self._blank(len(span)), Paging.of([(span, [0])]))
        if complete:
            self.stop_capturing()

    def _blank(self, tokens: int) -> Inputs:
        return Inputs(x=torch.zeros(tokens, self.decoder.width, device=self.decoder.device))

    def stop_capturing(self) -> None:
        with self.together("stop_capturing"):
            self.replay.capturing = False

    def forget_adapters(self) -> None:
        """Those still in use are captured, and sent to the other ranks, anew."""
        with self.together("forget_adapters"):
            self._adapters = {}
            self._adapted_graphs.clear()

    def copy_blocks(self, sources: list[int], targets: list[int], local: bool = False) -> None:
        with self.together("copy_blocks", sources, targets, local):
            (self.cache.local if local and self.cache.local else self.cache).copy(sources, targets)

    def save_prefix(self, block: int) -> None:
        """Keep a copy of the block that most sequences start with; see `SequenceState.prefilled`."""
        with self.together("save_prefix", block):
            self._prefix = self.cache.block(block).clone()

    def restore_prefix(self, blocks: list[int]) -> None:
        with self.together("restore_prefix", blocks):
            for block in blocks:
                self.cache.block(block).copy_(self._prefix)

    def lookup(self, tokens: Indices | Tensor) -> Tensor:
        assert self.table is not None
        rows = self.table.index_select(0, to_device(torch.as_tensor(tokens), self.table.device)).to(self.decoder.dtype)
        return rows if self.decoder.embedding_scale == 1 else rows.mul_(self.decoder.embedding_scale)

    def forward(self, inputs: Inputs, paging: Paging) -> States:
        with Transfer(self.decoder.device) as transfer:
            compute = self._upload(inputs, paging, transfer)
        return compute()

    def follow(self, paging: Paging, position_ids: np.ndarray, depth: int, keys: list[bytes | None]) -> None:
        """Another rank's part in `forward`. The first sends the values of the input and of `depth` deepstack layers."""
        x = torch.empty(len(position_ids), self.decoder.width, dtype=self.decoder.dtype, device=self.decoder.device)
        deepstack = x.new_empty(depth, 0, x.shape[1]) if depth else None
        at = x.new_empty(0, dtype=torch.long) if depth else None
        adapters = [self._adapters[key] if key else None for key in keys]
        self.forward(Inputs(None, x, at, position_ids, deepstack, adapters=adapters), paging)

    def follow_adapters(self, updates: dict[bytes, Any]) -> None:
        """Another rank's part in `_send_adapters`."""
        self._adapters = {key: self._adapters.get(key) or self.decoder.adapter(key, updates[key]) for key in updates}

    def _send_adapters(self, adapters: Sequence[Adapter | None]) -> None:
        """If the other ranks lack one of these, send the keys of all that they are to keep, and the new updates."""
        used = {adapter.key: adapter for adapter in adapters if adapter}
        known = self._adapters
        if used.keys() <= known.keys():
            return
        kept = dict(list(known.items())[-MAX_ADAPTERS:]) | used
        with self.together("follow_adapters", {key: None if key in known else kept[key].updates for key in kept}):
            self._adapters = kept

    def _upload(self, inputs: Inputs, paging: Paging, transfer: Transfer) -> Callable[[], States]:
        """Returns the decoder's part of the step, to be called once the transfer has been made."""
        decoder = self.decoder
        past = decoder.lay_out(self.cache, paging, transfer)
        layout = past.layout
        tensors = (*layout.tensors, *past.local.tensors)
        size = len(layout.slots)
        padding = size - len(paging.slots)
        position_ids = paging.lengths - 1 if inputs.positions is None else np.asarray(inputs.positions)
        if self.replay.enabled and position_ids.ndim == 1:  # so that one graph serves both kinds
            position_ids = position_ids[:, None].repeat(3, 1).astype(np.float32)
        positions = transfer.add(_padded(position_ids, size))
        parts = [transfer.add(part) for part in inputs.parts]
        tokens = None if inputs.tokens is None else transfer.add(_padded(inputs.tokens, size))
        adapters = self.kernels.assign([*inputs.adapters, *[None] * padding], transfer) if inputs.adapters else None

        def compute() -> States:
            x = self._embed(inputs, tokens, parts)
            x = torch.nn.functional.pad(x, (0, 0, 0, size - len(x))) if len(x) < size else x
            deepstack: Sequence[Tensor] = ()
            if inputs.deepstack is not None and inputs.at is not None:
                added = x.new_zeros(len(inputs.deepstack), *x.shape).index_copy_(1, inputs.at, inputs.deepstack)
                deepstack = added.unbind()
            if not decoder.ranks:
                return decode(x, deepstack)
            keys = [each.key if each else None for each in inputs.adapters]
            self._send_adapters(inputs.adapters)
            with self.together("follow", paging, position_ids, len(deepstack), keys):
                x = x.contiguous()
                for tensor in (x, *deepstack):
                    decoder.ranks.broadcast(tensor)
                return decode(x, deepstack)

        def decode(x: Tensor, deepstack: Sequence[Tensor]) -> States:
            if deepstack or layout.contexts or (isinstance(adapters, dict) and len(adapters) > 1):
                cos, sin = decoder.rotary(positions)
                hidden, *inner = decoder(x, cos, sin, past, self.output_layers, deepstack, adapters)
            elif adapters is None:
                hidden, *inner = self.replay(x, positions, *tensors)
            elif isinstance(adapters, dict):
                ((adapter, others),) = adapters.items()
                hidden, *inner = self._graphs_with(adapter)(x, positions, others, *tensors)
            else:
                hidden, *inner = self._replay_adapted(x, *decoder.rotary(positions), adapters, *tensors)
            return States(x, hidden, dict(zip(self.output_layers, inner, strict=True)), layout.slots)

        return compute

    def _graphs_with(self, adapter: Adapter) -> Graphed:
        """A graph holds its adapter's weights, so these are captured when first needed, by all ranks alike."""
        if adapter.key not in self._adapted_graphs:
            replay = self._replay_adapted

            def step(x: Tensor, cos: Tensor, sin: Tensor, others: Tensor, *layout: Tensor) -> Sequence[Tensor]:
                return replay(x, cos, sin, {adapter: others}, *layout)

            graphed = self._adapted_graphs[adapter.key] = self._graphed(step)
            graphed.share_memory(self.replay)
        return self._adapted_graphs[adapter.key]

    def _embed(self, inputs: Inputs, tokens: Tensor | None, parts: Sequence[Tensor]) -> Tensor:
        x = inputs.build(*parts) if inputs.build else inputs.x
        if tokens is None:
            assert x is not None
            return x.to(self.decoder.dtype)
        looked_up = self.lookup(tokens)
        return looked_up if x is None or inputs.at is None else looked_up.index_copy_(0, inputs.at, x)


def _padded(values: np.ndarray, size: int) -> np.ndarray:
    padding = size - len(values)
    return np.concatenate([values, np.zeros((padding, *values.shape[1:]), values.dtype)]) if padding else values
