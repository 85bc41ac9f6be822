"""The base of every thinker and talker: a scheduler, a cache and a decoder behind the stage protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omni import gpu, queues
from omni.engine import scheduler
from omni.engine.attention import paged_attention
from omni.engine.cache import BLOCK_SIZE, Layout, Pages
from omni.engine.decoder import Decoder
from omni.engine.graphs import Graphed, to_device
from omni.protocol import Stage, StageContext, Task

CPU_CACHE_MB = 512
SMALL_MODEL_BYTES, FEW_ROWS = 500_000_000, 96


@dataclass(frozen=True)
class Rows:
    """The decoder's input for some rows of one request."""

    x: Tensor  # [rows, width]
    positions: Tensor | None = None  # [rows, 3], on the CPU; by default the rows' numbers
    deepstack: Tensor | None = None  # [layers, rows, width]


@dataclass(frozen=True)
class Piece:
    """What one step computed for one request: in its first lane, but for `last`."""

    task: Task
    rows: range
    x: Tensor  # [rows, width], the input
    hidden: Tensor  # [rows, width], final and normed
    taps: dict[int, Tensor]  # n -> [rows, width] after n layers
    lanes: list[int]
    last: Tensor  # [lanes, width], each lane's last hidden state

    @property
    def caught_up(self) -> bool:
        """Whether its last row is the last one known, and so predicts what comes next."""
        return bool(self.rows.stop == self.task.state.known)


def set_up_torch(context: StageContext) -> tuple[torch.device, torch.dtype]:
    """Call it first, on the stage's thread: it also gives that thread its share of the cores, and its GPU."""
    device = torch.device(context.device)
    torch.set_num_threads(context.threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device, getattr(torch, context.config.dtype or ("float32" if device.type == "cpu" else "bfloat16"))


class AutoregressiveStage(Stage):
    """`task.state` is a scheduler.Sequence, which a subclass passes to `self.scheduler.add`.

    It raises `state.known` as input rows become available: a thinker after each token it samples,
    a talker once it has both its last codes and the next row of text. In between, the sequence waits.
    """

    taps: tuple[int, ...] = ()
    keeps_states = False  # whether `keep` fills `cache.states`

    def __init__(self, context: StageContext, decoder: Decoder) -> None:
        """Call this once all weights are loaded, since on a GPU the cache takes what they leave."""
        super().__init__(context)
        config = context.config
        self.decoder = decoder
        self.cache = decoder.new_cache(
            config.kv_cache_mb or self._default_cache_mb(), decoder.width * self.keeps_states
        )
        overcommit = config.scheduler_policy == "max_utilization"
        self.scheduler = scheduler.Scheduler(
            self.cache.blocks, BLOCK_SIZE, config.max_batch, config.prefill_chunk, overcommit, config.prefix_cache
        )
        self._owners: dict[scheduler.Sequence, Task] = {}
        self._tokens = self._step_tokens = 0
        self.bucketed = decoder.device.type != "cpu"
        self._decode = Graphed(self._decode_step, decoder.device)
        self._warm_up()

    def _default_cache_mb(self) -> float:
        device = self.decoder.device
        if device.type != "cuda":
            return CPU_CACHE_MB
        free, total = torch.cuda.mem_get_info(device)
        spare = gpu.spare_bytes(self.context.size, self.context.gpu_share, total)
        return min(spare, 0.9 * free) / 2**20  # others may hold memory that Ray does not know of

    def embed(self, task: Task, rows: range, lane: int) -> Rows:
        """May be asked for the same rows again, after a pause, and never for rows from the prefix cache."""
        raise NotImplementedError

    def keep(self, piece: Piece) -> None:
        """Write to `cache.states`, before others can share the piece's blocks."""

    def predict(self, pieces: Sequence[Piece]) -> Sequence[Any]:
        """For pieces that have caught up, what each predicts. Changes no state, since it may be run again."""
        raise NotImplementedError

    def commit(self, piece: Piece, prediction: Any) -> None:
        """Record and emit. `prediction` is None for a piece that has not caught up."""
        raise NotImplementedError

    def schedule(self, tasks: Sequence[Task]) -> list[Task]:
        for task in queues.changed(tasks):
            self._owners[task.state], task.state.priority = task, task.priority
            self.scheduler.update(task.state)
        batch = [self._owners[sequence] for sequence in self.scheduler.schedule()]
        # Those that wait for blocks get them only when the others end.
        waiting = self.scheduler.most_urgent_waiting
        pressed = waiting is not None and not self._owners[waiting].can_wait
        return batch if pressed or not all(task.can_wait for task in batch) else []

    @torch.inference_mode()
    def step(self, batch: Sequence[Task]) -> None:
        spans = sorted(((task, self.scheduler.span(task.state)) for task in batch), key=lambda s: len(s[1]) > 1)
        self._choose_threads(batch, [len(rows) for _, rows in spans])
        work = [(task, rows, task.state.tables(rows)) for task, rows in spans]
        inputs = [self.embed(task, rows, lane) for task, rows, tables in work for lane in tables]
        x, hidden, taps = self.forward([(rows, table) for _, rows, tables in work for table in tables.values()], inputs)

        pieces, start = [], 0
        for task, rows, tables in work:
            own, start = slice(start, start + len(rows)), start + len(rows) * len(tables)
            tapped, last = {n: states[own] for n, states in taps.items()}, hidden[own.stop - 1 : start : len(rows)]
            pieces.append(Piece(task, rows, x[own], hidden[own], tapped, list(tables), last))
            self.keep(pieces[-1])
        due = [piece for piece in pieces if piece.caught_up]
        predictions = dict(zip((piece.task for piece in due), self.predict(due) if due else (), strict=True))
        self._tokens, self._step_tokens = self._tokens + start, start
        for piece in pieces:
            try:
                self.scheduler.advance(piece.task.state, piece.rows)
                self.commit(piece, predictions.get(piece.task))
            except Exception as error:  # the others have committed, so the batch must not be retried
                piece.task.fail(error)

    def _choose_threads(self, batch: Sequence[Task], lengths: list[int]) -> None:
        """A small model's decode step is hundreds of short parallel runs, and each waits for its slowest thread.

        While the next stage takes one of its cores, half the threads are as fast, at half the cost.
        """
        context, decoding = self.context, 1 in lengths and sum(lengths) <= FEW_ROWS
        shares = decoding and any(task.crowded and task.feeds for task in batch)
        halve = shares and context.size < SMALL_MODEL_BYTES and not context.config.threads
        if (threads := max(1, context.threads // 2) if halve else context.threads) != torch.get_num_threads():
            torch.set_num_threads(threads)

    def forward(
        self, spans: Sequence[tuple[range, list[int]]], inputs: Sequence[Rows]
    ) -> tuple[Tensor, Tensor, dict[int, Tensor]]:
        """The step's input, hidden states and taps, any padding at their ends."""
        layout = self.cache.lay_out(spans, self.bucketed)
        x = torch.cat([rows.x for rows in inputs]).to(self.decoder.dtype)
        padding = (0, 0, 0, len(layout.slots) - len(x))
        places = [
            torch.arange(span.start, span.stop).float()[:, None].expand(-1, 3)
            if rows.positions is None
            else rows.positions
            for (span, _), rows in zip(spans, inputs, strict=True)
        ]
        x, positions = F.pad(x, padding), to_device(F.pad(torch.cat(places), padding), x.device)
        depth = max((len(rows.deepstack) for rows in inputs if rows.deepstack is not None), default=0)
        if layout.pages and not (layout.contexts or depth):
            pages = layout.pages
            hidden, *taps = self._decode(x, positions, layout.slots, pages.blocks, pages.owner, pages.bias)
            return x, hidden, dict(zip(self.taps, taps, strict=True))
        deepstack: Sequence[Tensor] = ()
        if depth:
            layers = [
                x.new_zeros(depth, *rows.x.shape) if rows.deepstack is None else rows.deepstack for rows in inputs
            ]
            deepstack = F.pad(torch.cat(layers, 1), padding).unbind()
        return x, *self.decoder(x, positions, partial(paged_attention, self.cache, layout), self.taps, deepstack)

    def _decode_step(
        self, x: Tensor, positions: Tensor, slots: Tensor, blocks: Tensor, owner: Tensor, bias: Tensor
    ) -> list[Tensor]:
        layout = Layout(slots, Pages(blocks, owner, bias, x.shape[0]), ())
        hidden, taps = self.decoder(x, positions, partial(paged_attention, self.cache, layout), self.taps)
        return [hidden, *(taps[n] for n in self.taps)]

    def drop(self, task: Task) -> None:
        self.scheduler.remove(task.state)
        self._owners.pop(task.state, None)

    def stats(self) -> dict[str, Any]:
        paused = len(self.scheduler.paused)
        return {
            "device": str(self.decoder.device),
            "cuda_graphs": self._decode.enabled,
            "queued": len(self.scheduler.waiting) - paused,
            "paused": paused,
            "pauses": self.scheduler.pauses,
            "tokens": self._tokens,
            "step_tokens": self._step_tokens,
            "kv_blocks_cached": self.scheduler.pool.kept,
            "kv_blocks_used": self.scheduler.blocks_used,
            "kv_blocks_total": self.scheduler.blocks,
        }

    @torch.inference_mode()
    def _warm_up(self) -> None:
        for rows in (range(8), range(8, 9)):
            self.forward([(rows, [0])], [Rows(torch.zeros(len(rows), self.decoder.width, device=self.decoder.device))])
