"""The base of every thinker and talker: it turns tasks into plans, and the runner's results into chunks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import TypeVar

from omni.engine.model.rank_runner import States
from omni.engine.runner import ModelRunner, Prediction
from omni.engine.scheduling.plan import BLOCK_SIZE, Draw, Inputs, Paging, StepPlan
from omni.engine.scheduling.scheduler import Scheduler
from omni.engine.scheduling.sequence import UNLIMITED, SequenceState
from omni.graph import queues
from omni.graph.protocol import Stage, StageContext, Task
from omni.models.settings import EngineSettings

# By `scheduler_policy`, the tokens reserved beyond a prompt. Most replies end within 512, and so never cause a pause.
RESERVED_TOKENS = {"max_utilization": 0, "auto": 512, "guaranteed_no_evict": UNLIMITED}
CPU_STEP_COST = 8  # a CPU computes about this many tokens of a prompt in the time that it takes to read the weights

S = TypeVar("S", bound=SequenceState, default=Any)


class Work(NamedTuple, Generic[S]):
    """The tokens that a step computes in one branch of one request."""

    task: Task[S]
    span: range
    branch: int


@dataclass(frozen=True)
class Piece(Generic[S]):
    """What one step computed for one request, in its first branch."""

    task: Task[S]
    span: range
    branches: list[int]
    states: States  # the whole step's
    start: int  # where its own are among those

    @property
    def hidden(self) -> Tensor:
        """[tokens, width], final and normed."""
        return self.states.hidden[self.start : self.start + len(self.span)]


class AutoregressiveStage(Stage[S]):
    """`task.state` is a `SequenceState`, and a subclass calls `enqueue` once that is set up.

    It raises `state.known` as input tokens become available: a thinker after each one that it samples,
    a talker once it has both its last codes and the next token of text. In between, the sequence waits.
    """

    def __init__(self, context: StageContext, runner: ModelRunner) -> None:
        super().__init__(context)
        config = context.settings(EngineSettings)
        self.runner = runner
        self.decoder = runner.decoder
        self.cache = runner.cache
        reserve = RESERVED_TOKENS[config.scheduler_policy]
        self.scheduler = Scheduler(
            self.cache.blocks, BLOCK_SIZE, config.max_batch, runner.prefill_chunk, reserve, config.prefix_cache
        )
        self.scheduler.local = runner.local_blocks
        if self.decoder.device.type == "cpu":
            self.scheduler.step_cost = CPU_STEP_COST
            chunk = runner.prefill_chunk
            self.scheduler.whole_chunks = chunk * max(1, self.decoder.attention_parity // 3 // chunk)
        self._owners: dict[SequenceState, Task[S]] = {}
        self._tokens = self._step_tokens = 0

    def enqueue(self, task: Task[S]) -> None:
        task.state.salt = task.cache_salt
        self.scheduler.add(task.state)

    def embed(self, work: Sequence[Work[S]]) -> Inputs:
        """The whole step's input. A span may be asked for again after a pause, but never one in the prefix cache."""
        raise NotImplementedError

    def spans(self, batch: Sequence[Task[S]]) -> dict[Task[S], range]:
        """The tokens of each one's step. Any past the known ones are a draft, and a token is sampled after each."""
        return {task: self.scheduler.span(task.state) for task in batch}

    def predicts(self, task: Task[S], span: range) -> bool:
        """Whether a token is to be sampled after this span."""
        return bool(span.stop >= task.state.known)

    def draw(self, work: Work[S]) -> Draw:
        """How to choose the token after the span."""
        raise NotImplementedError

    def run(self, plan: StepPlan) -> tuple[States, Prediction | None]:
        return self.runner.run(plan)

    def keep(self, inputs: Inputs, states: States) -> None:
        """Write the step's rows of `cache.states`, before others can share their blocks."""

    def predict(self, pieces: Sequence[Piece[S]], prediction: Prediction) -> Sequence[Any]:
        """What each piece that has caught up predicts. Changes no state, since it may be run again.

        `prediction` has a row for each of their branches, and one more for each token of a draft.
        A piece with a draft predicts a list: the draft's tokens that were right, and the one after those.
        """
        raise NotImplementedError

    def commit(self, piece: Piece[S], prediction: Any) -> None:
        """Record and emit. `prediction` is None for a piece that has not caught up."""
        raise NotImplementedError

    def schedule(self, tasks: Sequence[Task[S]]) -> list[Task[S]]:
        for task in queues.changed_tasks(tasks):
            self._owners[task.state] = task
            task.state.priority = task.priority
            self.scheduler.update(task.state)
        # After a failed `schedule` the host offers the tasks one by one, so some may be unknown yet.
        batch = [self._owners[sequence] for sequence in self.scheduler.schedule() if sequence in self._owners]
        for sequence in self.scheduler.failed.keys() & self._owners.keys():
            self._owners[sequence].fail(self.scheduler.failed[sequence])
        batch = [task for task in batch if task.outcome is None]
        # Those that wait for blocks get them only when the others end.
        first = self.scheduler.most_urgent_waiting
        waiting = [self._owners[first]] if first in self._owners else []
        return [] if all(task.can_wait for task in [*batch, *waiting]) else batch

    @torch.inference_mode()
    def step(self, batch: Sequence[Task[S]]) -> None:
        self.runner.kernels.use_threads(self.context.threads)
        spans = self.spans(batch)
        batch = sorted(batch, key=lambda task: len(spans[task]) > 1)  # decodes first; see `Paging`
        tables = {task: task.state.tables(spans[task]) for task in batch}
        plan = self._plan_step([Work(task, spans[task], branch) for task in batch for branch in tables[task]], tables)
        self.runner.kernels.use_threads(self.context.threads)  # again, since `embed` may have run an encoder
        for task in batch:
            if task.state.prefilled and not task.state.computed:
                self.runner.restore_prefix([table[0] for table in tables[task].values()])
        states, prediction = self.run(plan)
        self.keep(plan.inputs, states)

        pieces = []
        start = 0
        for task in batch:
            pieces.append(Piece(task, spans[task], list(tables[task]), states, start))
            start += len(spans[task]) * len(tables[task])
        sampling = [piece for piece in pieces if self.predicts(piece.task, piece.span)]
        results = self.predict(sampling, prediction) if prediction else ()
        predicted = {piece.task: result for piece, result in zip(sampling, results, strict=True)}
        self._tokens += start
        self._step_tokens = start
        for piece in pieces:
            if piece.span.stop > piece.task.state.known:
                piece = replace(piece, span=piece.span[: len(predicted[piece.task])])
            try:
                self.scheduler.advance(piece.task.state, piece.span)
                self.commit(piece, predicted.get(piece.task))
            except Exception as error:  # the others have committed, so the batch must not be retried
                piece.task.fail(error)

    def _plan_step(self, work: Sequence[Work[S]], tables: dict[Task[S], dict[int, list[int]]]) -> StepPlan:
        last = []
        draws = []
        start = 0
        for task, span, branch in work:
            if self.predicts(task, span):
                for length in range(task.state.known - span.start, len(span) + 1):
                    last.append(start + length - 1)
                    draws.append(self.draw(Work(task, span[:length], branch)))
            start += len(span)
        local = self.scheduler.local
        local_tables = [local.table_of(task.state, span, branch) for task, span, branch in work] if local else ()
        paging = Paging.of([(span, tables[task][branch]) for task, span, branch in work], local_tables)
        return StepPlan(self.embed(work), paging, np.array(last, np.int64), draws)

    def drop(self, task: Task[S]) -> None:
        self.scheduler.remove(task.state)
        self._owners.pop(task.state, None)

    def stats(self) -> dict[str, Any]:
        paused = len(self.scheduler.paused)
        pools = [self.scheduler.pool] if self.cache.layers else []  # with windows in all layers, it takes no memory
        pools += [self.scheduler.local.pool] if self.scheduler.local else []
        return {
            "device": str(self.decoder.device),
            "kernels": self.runner.kernels.name,
            "kernel_fallbacks": self.runner.kernels.fallbacks,
            "cuda_graphs": self.runner.replay.complete,
            "queued": len(self.scheduler.waiting) - paused,
            "paused": paused,
            "pauses": self.scheduler.pauses,
            "tokens": self._tokens,
            "step_tokens": self._step_tokens,
            "kv_blocks_cached": sum(pool.kept for pool in pools),
            "kv_blocks_used": sum(pool.count - pool.available for pool in pools),
            "kv_blocks_total": sum(pool.count for pool in pools),
        }
