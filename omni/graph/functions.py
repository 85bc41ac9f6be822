"""Turn a function, a generator or a Stage subclass into a stage of a graph."""

import dataclasses
import inspect
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from omni.config import Settings
from omni.errors import ConfigError
from omni.graph.ports import Port
from omni.graph.protocol import Stage, StageContext, StageSpec, Task
from omni.types.payload import Payload, join
from omni.types.sampling import Sampling
from omni.types.values import Completion, Usage


def stage(
    *,
    inputs: Mapping[str, Port | str],
    outputs: Mapping[str, Port | str],
    name: str | None = None,
    per_chunk: bool = False,
    size: int = 0,
    sampling: type[Sampling] = Sampling,
    settings: type[Settings] = Settings,
) -> Callable[[Callable[..., Any]], StageSpec]:
    """Declare a stage.

    A function gets its inputs as keyword arguments: whole, or as each chunk arrives with `per_chunk`.
    A required input is None when its source has sent nothing, or the chunk came from another source.
    It returns or yields a dict of outputs, or the bare value if there is one output; None sends nothing.
    A thinker reports its tokens by yielding an omni.Usage. A required parameter `task` that is no input gets the
    omni.Task, with the seed, the voice, and the fields of `sampling` that the request or the config has set.
    A class reads its `settings` with `context.settings`. `size` is the bytes of its weights, which get it a GPU.
    """

    def declare(target: Callable[..., Any]) -> StageSpec:
        is_stage = inspect.isclass(target) and issubclass(target, Stage)
        return StageSpec(
            name=name or target.__name__.lower(),
            load=target if is_stage else _Function(target, _ports(inputs), per_chunk),
            inputs=_ports(inputs),
            outputs=_ports(outputs),
            size=size,
            sampling=sampling,
            settings=settings,
        )

    return declare


def in_place_of(run: Sequence[StageSpec], new: StageSpec | Callable[..., Any], per_chunk: bool = False) -> StageSpec:
    """`new` as a stage. If it is not declared, it gets the first one's name and inputs, and the last one's outputs."""
    if not isinstance(new, StageSpec):
        inputs = run[0].inputs
        outputs = run[-1].outputs
        if not callable(new):
            raise ConfigError(f"give a stage, or a function with the parameters {', '.join(inputs)}")
        if not inspect.isclass(new):  # a function reports no tokens or times, and may do without an input
            outputs = {name: dataclasses.replace(port, detailed=False) for name, port in outputs.items()}
            if _needed_parameters(new) & inputs.keys():
                kept = (
                    name for name, port in inputs.items() if (port.optional and not port.stream) or _takes(new, name)
                )
                inputs = {name: inputs[name] for name in kept}
            inputs = {
                name: dataclasses.replace(port, stream=port.stream and per_chunk) for name, port in inputs.items()
            }
        new = stage(name=run[0].name, inputs=inputs, outputs=outputs, per_chunk=per_chunk)(new)
        check_parameters(new)
    inherits_sampling = new.sampling is Sampling and len(run) == 1
    return dataclasses.replace(new, sampling=run[0].sampling) if inherits_sampling else new


def check_parameters(spec: StageSpec) -> None:
    """Refuse a function that no request could call."""
    if isinstance(spec.load, _Function):
        try:
            inspect.signature(spec.load.function).bind(**spec.load.arguments({}, None))
        except (TypeError, ValueError) as error:
            wanted = f"stage {spec.name} must be a function with the parameters {', '.join(spec.inputs)}"
            raise ConfigError(f"{wanted}: {error}") from None


def _takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _needed_parameters(function: Callable[..., Any]) -> set[str]:
    """Those with no default."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some built-ins have none
        return set()
    return {p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _ports(declared: Mapping[str, Port | str]) -> dict[str, Port]:
    return {name: port if isinstance(port, Port) else Port(port) for name, port in declared.items()}


class _Function:
    """A user's function, as a spec's `load`."""

    def __init__(self, function: Callable[..., Any], inputs: Mapping[str, Port], per_chunk: bool) -> None:
        self.function = function
        self.per_chunk = per_chunk
        needed = _needed_parameters(function)
        self._required = [name for name, port in inputs.items() if not port.optional or name in needed]
        self._takes_task = "task" in needed and "task" not in inputs

    def __call__(self, context: StageContext) -> Stage:
        return _FunctionStage(context, self)

    def arguments(self, inputs: Payload, task: Task | None) -> dict[str, Any]:
        given = dict.fromkeys(self._required) | inputs
        return given | {"task": task} if self._takes_task else given


class _FunctionStage(Stage[Generator[Any, None, None] | None]):
    """One step is one call or one yield. `task.state` is the generator in progress, if any."""

    def __init__(self, context: StageContext, target: _Function) -> None:
        super().__init__(context)
        self.target = target
        self.usage: dict[Task, Usage] = {}

    def ready(self, task: Task) -> bool:
        return task.state is not None or task.input_ended or (self.target.per_chunk and bool(task.inbox))

    def step(self, batch: Sequence[Task]) -> None:
        (task,) = batch
        result = None
        if task.state is None and task.inbox:
            count = 1 if self.target.per_chunk else len(task.inbox)
            inputs = join(task.inbox.popleft() for _ in range(count))
            result = self.target.function(**self.target.arguments(inputs, task))
            if isinstance(result, Generator):
                task.state = result
        if task.state is not None:
            try:
                result = next(task.state)
            except StopIteration:
                task.state = result = None
        if isinstance(result, Usage):
            self.usage[task] = result
        elif result is not None:
            task.emit(**self._named(task, result))
        if task.state is None and task.input_ended and not task.inbox and task.outcome is None:
            task.finish(**vars(self.usage.get(task, Usage())))

    def drop(self, task: Task) -> None:
        self.usage.pop(task, None)
        if task.state is not None:
            task.state.close()

    @staticmethod
    def _named(task: Task, result: Any) -> dict[str, Any]:
        if isinstance(result, str | Completion) and "text" in task.declared:
            return {"text": result}
        if len(task.declared) == 1 and not (isinstance(result, dict) and result.keys() == task.declared.keys()):
            return dict.fromkeys(task.declared, result)
        if not isinstance(result, dict):
            raise TypeError(f"return a dict of the outputs {', '.join(task.declared)}, not {type(result).__name__}")
        return result
