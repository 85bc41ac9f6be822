"""What the commands share: their options, the pipeline that those name, and messages on the standard error."""

import contextlib
import inspect
import itertools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from tqdm import tqdm

import omni
from omni.config import load_config, parse_override
from omni.errors import printable
from omni.graph.route import find_route
from omni.models.loading import build_graph, settle

MODEL_HELP = "lite, plus, echo, a hub id or folder, a Piper voice, a pipeline YAML file, or module:attribute."
Voice = Annotated[str | None, typer.Option(help="Who speaks; lite has ljspeech and john.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="STAGE.KEY=VALUE", help="Change a setting; may be repeated.")
]
RayAddress = Annotated[str | None, typer.Option(help="Use this Ray cluster rather than start one.")]


@dataclass(frozen=True)
class PipelineOptions:
    """A pipeline to start, or a running application."""

    model: Annotated[str | None, typer.Option(help=MODEL_HELP, show_default="lite")] = None
    app: Annotated[str | None, typer.Option(help="Use this running Serve application in place of a model.")] = None
    overrides: Overrides = None
    ray_address: RayAddress = None
    runtime: Annotated[Literal["ray", "local"], typer.Option(help="local runs the stages in this process.")] = "ray"

    def __post_init__(self) -> None:
        if self.app and (self.model or self.overrides):
            raise omni.ConfigError("a running application has its own model and settings; drop --model and --set")

    def config(self, flags: dict[str, Any] | None = None) -> omni.Config:
        """`flags` are settings that have a flag of their own, which wins over --set."""
        return load_config(self.model or "lite", dict(map(parse_override, self.overrides or ())) | (flags or {}))

    def load(self, flags: dict[str, Any] | None = None) -> tuple[omni.Graph, omni.Config]:
        config = self.config(flags)
        graph = build_graph(config)
        return graph, settle(config, graph)

    def open(self, inputs: Sequence[str] = (), outputs: Sequence[str] = (), **limits: float) -> omni.Client:
        """With `outputs`, only the stages start that turn `inputs` into the first of them that the model has.

        `limits` stand in for the default ones.
        """
        if self.app:
            return omni.connect(self.app, ray_address=self.ray_address)
        graph, config = self.load()
        settings = config.model_dump(exclude_unset=True)
        settings["limits"] = limits | settings.get("limits", {})
        if outputs and not config.controller:  # a controller may call any stage
            output = next((name for name in outputs if name in graph.outputs), outputs[0])
            graph = _subgraph(graph, inputs, output)
            settings["stages"] = {
                name: stage for name, stage in settings.get("stages", {}).items() if name in graph.stages
            }
            if output != "audio":
                settings |= {"voice": None, "voices": {}}
        note(f"Starting {config.served_name} ...")
        return omni.Pipeline(graph, overrides=settings, runtime=self.runtime, ray_address=self.ray_address)


def _subgraph(graph: omni.Graph, inputs: Sequence[str], output: str) -> omni.Graph:
    route = find_route(graph, inputs, [output])
    hints = {port: hint for spec in graph.stages.values() for port, hint in spec.hints.items()}
    stages = [replace(graph[name], hints=hints) for name in route.stages]
    edges = [edge for edge in route.edges if set(edge) <= set(route.stages)]
    roles = {role: name for role, name in graph.roles.items() if name in route.stages}
    return omni.Graph(stages, edges, outputs=[output], voices=graph.voices, roles=roles)


def with_pipeline_options(command: Callable[..., None]) -> Callable[..., None]:
    """Typer has no groups of options. This shows it the fields of a command's first parameter, a PipelineOptions."""
    shared = inspect.signature(PipelineOptions).parameters
    _, *parameters = inspect.signature(command).parameters.values()

    def wrapper(**values: Any) -> None:
        options = PipelineOptions(**{name: values.pop(name) for name in shared})
        command(options, **values)

    wrapper.__name__ = command.__name__
    wrapper.__doc__ = command.__doc__
    wrapper.__signature__ = inspect.Signature([*parameters, *shared.values()])  # type: ignore[attr-defined]
    return wrapper


@contextlib.contextmanager
def sending(
    call: omni.Stream, pieces: Iterable[dict[str, Any]], ends_on_interrupt: bool = True
) -> Iterator[Iterator[omni.Event]]:
    """The call's events, while a thread sends it its open input. What goes wrong there is raised among them.

    With `ends_on_interrupt`, the first Ctrl-C ends the input, so that the rest of the reply still comes.
    """
    stopped = threading.Event()
    failures: list[Exception] = []

    def send() -> None:
        try:
            for piece in itertools.takewhile(lambda _: not stopped.is_set(), pieces):
                call.send(**piece)
        except Exception as error:
            failures.append(error)
        with contextlib.suppress(omni.OmniError):  # the events have it too
            call.end()

    def events() -> Iterator[omni.Event]:
        done = None
        for done in call:
            yield done
        if failures and not stopped.is_set() and getattr(done, "finish_reason", None) == "stop":
            raise failures[0]

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, before)
        stopped.set()
        threading.Thread(target=call.end, daemon=True).start()  # a handler must not take the locks that it interrupts

    before = signal.signal(signal.SIGINT, interrupt) if ends_on_interrupt else None
    threading.Thread(target=send, name="omni-send", daemon=True).start()
    try:
        yield events()
    finally:
        stopped.set()
        if ends_on_interrupt:
            signal.signal(signal.SIGINT, before)


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def progress_bar(name: object, **options: Any) -> tqdm:
    seconds = 0.1 if sys.stderr.isatty() else 30  # between updates, which pile up in a log
    return tqdm(desc=printable(str(name)), leave=False, delay=seconds, mininterval=seconds, **options)


def check_writable(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise omni.ConfigError(f"cannot write {path}; name a file in a folder that exists")
