"""The base of every thinker and talker: a scheduler, a cache and a decoder behind the stage protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from omni.engine import scheduler
from omni.engine.cache import BLOCK_SIZE
from omni.engine.decoder import Decoder
from omni.protocol import Stage, StageContext, Task


@dataclass(frozen=True)
class Piece:
    """What one step computed for one request."""

    task: Task
    rows: range
    hidden: Tensor  # [rows, width], final and normed
    taps: dict[int, Tensor]  # n -> [rows, width] after n layers

    @property
    def caught_up(self) -> bool:
        """Whether its last row is the last one known, and so predicts what comes next."""
        return bool(self.rows.stop == self.task.state.known)


def device_and_dtype(context: StageContext) -> tuple[torch.device, torch.dtype]:
    device = torch.device(context.device)
    return device, getattr(torch, context.config.dtype or ("float32" if device.type == "cpu" else "bfloat16"))


class AutoregressiveStage(Stage):
    """`task.state` is a scheduler.Sequence, passed to `self.scheduler.add` in `open`.

    A subclass raises `state.known` as input rows become available: a thinker after each token it samples,
    a talker once it has both its last codes and the next row of text. In between, the sequence waits.
    """

    taps: tuple[int, ...] = ()

    def __init__(self, context: StageContext, decoder: Decoder) -> None:
        super().__init__(context)
        config = context.config
        self.decoder = decoder
        self.cache = decoder.new_cache(config.kv_cache_mb)
        self.scheduler = scheduler.Scheduler(self.cache.blocks, BLOCK_SIZE, config.max_batch, config.prefill_chunk)
        self.bucketed = decoder.device.type == "cuda"
        self._warm_up()

    def embed(self, task: Task, rows: range) -> Tensor:
        """The decoder's input for these rows: [rows, width]."""
        raise NotImplementedError

    def predict(self, pieces: Sequence[Piece]) -> Sequence[Any]:
        """For pieces that have caught up, what each predicts. Changes no state, since it may be run again."""
        raise NotImplementedError

    def commit(self, piece: Piece, prediction: Any) -> None:
        """Record and emit. `prediction` is None for a piece that has not caught up."""
        raise NotImplementedError

    def schedule(self, tasks: Sequence[Task]) -> list[Task]:
        owners = {task.state: task for task in tasks}
        return [owners[sequence] for sequence in self.scheduler.schedule()]

    @torch.inference_mode()
    def step(self, batch: Sequence[Task]) -> None:
        spans = sorted(((task, self.scheduler.span(task.state)) for task in batch), key=lambda s: len(s[1]) > 1)
        layout = self.cache.lay_out([(rows, task.state.blocks) for task, rows in spans], self.bucketed)
        padding = len(layout.slots) - sum(len(rows) for _, rows in spans)
        x = torch.cat([self.embed(task, rows) for task, rows in spans]).to(self.decoder.dtype)
        positions = torch.tensor([row for _, rows in spans for row in rows] + [0] * padding, device=x.device)
        x = torch.nn.functional.pad(x, (0, 0, 0, padding))
        hidden, taps = self.decoder(x, positions, self.cache, layout, self.taps)

        pieces, start = [], 0
        for task, rows in spans:
            own = slice(start, start := start + len(rows))
            pieces.append(Piece(task, rows, hidden[own], {n: states[own] for n, states in taps.items()}))
        due = [piece for piece in pieces if piece.caught_up]
        predictions = dict(zip((piece.task for piece in due), self.predict(due) if due else (), strict=True))
        for piece in pieces:
            piece.task.state.computed = piece.rows.stop
            try:
                self.commit(piece, predictions.get(piece.task))
            except Exception as error:  # the others have committed, so the batch must not be retried
                piece.task.fail(error)

    def drop(self, task: Task) -> None:
        self.scheduler.remove(task.state)

    def stats(self) -> dict[str, Any]:
        return {
            "device": str(self.decoder.device),
            "queued": len(self.scheduler.waiting),
            "kv_blocks_used": self.scheduler.blocks_used,
            "kv_blocks_total": self.scheduler.blocks,
        }

    @torch.inference_mode()
    def _warm_up(self) -> None:
        for rows in (range(8), range(8, 9)):
            x = torch.zeros(len(rows), self.decoder.width, dtype=self.decoder.dtype, device=self.decoder.device)
            self.decoder(x, torch.tensor(rows, device=x.device), self.cache, self.cache.lay_out([(rows, [0])]))
