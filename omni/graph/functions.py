"""Turn a function, a generator or a Stage subclass into a stage of a graph."""

import inspect
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from typing import Any

from omni.graph.ports import Port
from omni.graph.protocol import Stage, StageContext, StageSpec, Task
from omni.types.payload import join


def stage(
    *,
    inputs: Mapping[str, Port | str],
    outputs: Mapping[str, Port | str],
    name: str | None = None,
    per_chunk: bool = False,
    size: int = 0,
) -> Callable[[Callable[..., Any]], StageSpec]:
    """Declare a stage.

    A function gets its inputs as keyword arguments: whole, or as each chunk arrives with `per_chunk`.
    A required input is None when its source has sent nothing, or the chunk came from another source.
    It returns or yields a dict of outputs, or the bare value if there is one output; None sends nothing.
    """

    def declare(target: Callable[..., Any]) -> StageSpec:
        is_stage = inspect.isclass(target) and issubclass(target, Stage)
        required = [name for name, port in _ports(inputs).items() if not port.optional]
        return StageSpec(
            name=name or target.__name__.lower(),
            load=target
            if is_stage
            else partial(_FunctionStage, function=target, per_chunk=per_chunk, required=required),
            inputs=_ports(inputs),
            outputs=_ports(outputs),
            size=size,
        )

    return declare


def _ports(declared: Mapping[str, Port | str]) -> dict[str, Port]:
    return {name: port if isinstance(port, Port) else Port(port) for name, port in declared.items()}


class _FunctionStage(Stage):
    """One step is one call or one yield. `task.state` is the generator in progress, if any."""

    def __init__(
        self, context: StageContext, function: Callable[..., Any], per_chunk: bool, required: list[str]
    ) -> None:
        super().__init__(context)
        self.function = function
        self.per_chunk = per_chunk
        self.absent = dict.fromkeys(required)

    def ready(self, task: Task) -> bool:
        return task.state is not None or task.input_ended or (self.per_chunk and bool(task.inbox))

    def step(self, batch: Sequence[Task]) -> None:
        (task,) = batch
        result = None
        if task.state is None and task.inbox:
            count = 1 if self.per_chunk else len(task.inbox)
            result = self.function(**self.absent | join(task.inbox.popleft() for _ in range(count)))
            if isinstance(result, Generator):
                task.state = result
        if task.state is not None:
            try:
                result = next(task.state)
            except StopIteration:
                task.state = result = None
        if result is not None:
            task.emit(**self._named(task, result))
        if task.state is None and task.input_ended and not task.inbox:
            task.finish()

    def drop(self, task: Task) -> None:
        if task.state is not None:
            task.state.close()

    @staticmethod
    def _named(task: Task, result: Any) -> dict[str, Any]:
        if len(task.declared) == 1 and not (isinstance(result, dict) and result.keys() == task.declared.keys()):
            return dict.fromkeys(task.declared, result)
        if not isinstance(result, dict):
            raise TypeError(f"a stage with several outputs returns a dict of them, not {type(result).__name__}")
        return result
