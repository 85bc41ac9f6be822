"""A pipeline's stages and edges, and the way of one request through them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from omni.config import Config
from omni.errors import ConfigError, InvalidRequest, quote
from omni.graph.ports import TEXT_INFO, Port
from omni.graph.protocol import StageSpec
from omni.graph.route import FRONT, Route


@dataclass(frozen=True)
class Signature:
    """A graph as callers see it: the inputs that no edge brings, and the outputs given by default."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]
    edges: dict[str, dict[str, Port]]  # "talker->codec" -> what it carries


class Graph:
    """An edge (source, target) carries each output of the source that the target has an input named for.

    `edges` defaults to a chain. `outputs` are what a request gets when it names none: by default those
    that no edge carries. The first of `voices` is the default voice.
    """

    def __init__(
        self,
        stages: Sequence[StageSpec],
        edges: Sequence[tuple[str, str]] | None = None,
        *,
        outputs: Sequence[str] | None = None,
        voices: Sequence[str] = (),
    ) -> None:
        names = [spec.name for spec in stages]
        if not names or len(set(names)) < len(names) or not all(name.isidentifier() for name in names):
            raise ConfigError(f"a graph needs stages with distinct names that are identifiers, not {names}")
        self.stages = {spec.name: spec for spec in stages}
        self.voices = tuple(voices)
        self.config: Config | None = None  # what omni.load made it with
        self._feeds: dict[str, dict[str, str]] = {name: {} for name in names}  # stage -> input -> source
        for source, target in pairwise(names) if edges is None else edges:
            self._connect(source, target)
        try:
            order = TopologicalSorter({name: feeds.values() for name, feeds in self._feeds.items()})
            self.stages = {name: self.stages[name] for name in order.static_order()}
        except CycleError as error:
            raise ConfigError(f"the edges form a cycle: {' -> '.join(error.args[1])}") from None
        self.outputs = tuple(self._loose_ends() if outputs is None else outputs)
        for output in self.outputs:
            if self._producer(output) is None:
                raise ConfigError(f"no stage has an output {quote(output)}")

    def _connect(self, source: str, target: str) -> None:
        edge = f"edge {source} -> {target}"
        for name in (source, target):
            if name not in self.stages:
                raise ConfigError(f"{edge}: no stage is named {quote(name)}; there are {', '.join(self.stages)}")
        made, taken = self.stages[source].outputs, self.stages[target].inputs
        if not made.keys() & taken.keys():
            raise ConfigError(f"{edge} carries nothing: {source} makes {list(made)}, {target} takes {list(taken)}")
        for port in made.keys() & taken.keys():
            if not taken[port].accepts(made[port]):
                raise ConfigError(f"{edge}: {quote(port)} leaves as {made[port]} but must arrive as {taken[port]}")
            if (other := self._feeds[target].setdefault(port, source)) != source:
                raise ConfigError(f"{edge}: {quote(port)} already comes from {other}; rename one of them")

    def _loose_ends(self) -> list[str]:
        carried = {(source, port) for feeds in self._feeds.values() for port, source in feeds.items()}
        ends = [(name, port) for name, spec in self.stages.items() for port in spec.outputs if port != TEXT_INFO]
        ends = [end for end in ends if end not in carried]
        ports = [port for _, port in ends]
        plain = [end for end in ends if ports.count(end[1]) == 1 and self._producer(end[1]) == end]
        return [port if (name, port) in plain else f"{name}.{port}" for name, port in ends]

    def _producer(self, output: str) -> tuple[str, str] | None:
        """`stage.port`, or a bare port, which means the last stage that has it."""
        wanted, _, port = output.rpartition(".")
        for name in reversed(self.stages):
            if port in self.stages[name].outputs and wanted in ("", name):
                return name, port
        return None

    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(port for spec in self.stages.values() for port in spec.inputs))

    @property
    def signature(self) -> Signature:
        inputs: dict[str, Port] = {}
        for name, spec in self.stages.items():
            for port, kind in spec.inputs.items():
                if port not in self._feeds[name] and (port not in inputs or inputs[port].optional):
                    inputs[port] = kind
        producers = {output: self._producer(output) for output in self.outputs}
        outputs = {name: self.stages[at[0]].outputs[at[1]] for name, at in producers.items() if at}
        edges: dict[str, dict[str, Port]] = {}
        for target in self.stages:
            for port, source in sorted(self._feeds[target].items()):
                edges.setdefault(f"{source}->{target}", {})[port] = self.stages[source].outputs[port]
        return Signature(inputs, outputs, edges)

    def replacing(self, spec: StageSpec) -> "Graph":
        """The same with `spec` for the stage of its name, its edges checked anew."""
        edges = {(source, target) for target, feeds in self._feeds.items() for source in feeds.values()}
        stages = list((self.stages | {spec.name: spec}).values())
        return Graph(stages, sorted(edges), outputs=self.outputs, voices=self.voices)

    def route_alone(self, stage: str, wanted: Sequence[str] | None) -> Route:
        """Through one stage, with all of its input from the request."""
        usual = self.outputs_of(stage)
        spec, names = self.stages[stage], {name.removeprefix(f"{stage}."): name for name in wanted or usual}
        for port in names.keys() - spec.outputs.keys():
            raise InvalidRequest(
                f"stage {stage} has no output {quote(port)}; it has: {', '.join(spec.outputs)}", "modalities"
            )
        beside = {TEXT_INFO} & spec.outputs.keys() if names.get("text") == "text" else set()
        edges = {(FRONT, stage): frozenset(spec.inputs), (stage, FRONT): frozenset(names) | beside}
        return Route((stage,), edges, {(stage, port): name for port, name in names.items()}, frozenset([stage]))

    def outputs_of(self, stage: str) -> list[str]:
        """The names to ask for a stage's work by: the graph's own outputs if it makes any, or else all of its."""
        if stage not in self.stages:
            raise InvalidRequest(f"no stage is named {quote(stage)}; there are {', '.join(self.stages)}")
        ports = [port for port in self.stages[stage].outputs if port != TEXT_INFO]
        names = [port if self._producer(port) == (stage, port) else f"{stage}.{port}" for port in ports]
        return [name for name in names if name in self.outputs] or names

    def route(self, given: Collection[str], wanted: Sequence[str] | None = None) -> Route:
        """The stages that turn the `given` inputs into the `wanted` outputs, and no others.

        An input comes from upstream when that stage can run, and else from the request.
        So a request enters wherever its inputs fit.
        """
        runnable: dict[str, dict[str, str]] = {}  # stage -> input -> source
        for name, spec in self.stages.items():
            feeds = {port: FRONT for port in spec.inputs if port in given}
            feeds |= {port: source for port, source in self._feeds[name].items() if source in runnable}
            if feeds and all(port in feeds or kind.optional for port, kind in spec.inputs.items()):
                runnable[name] = feeds

        outputs: dict[tuple[str, str], str] = {}
        for output in self.outputs if wanted is None else wanted:
            producer = self._producer(output)
            if producer is None:
                raise InvalidRequest(
                    f"this pipeline has no output {quote(output)}; it makes: {', '.join(self.outputs)}",
                    "modalities",
                )
            if producer[0] in runnable:
                if outputs.setdefault(producer, output) != output:
                    raise InvalidRequest(f"{outputs[producer]} and {output} are one output; ask once", "modalities")
            elif wanted is not None:
                raise self._missing(output, producer[0], given, runnable)
        if not outputs:
            raise self._missing("a reply", next(reversed(self.stages)), given, runnable)

        edges: dict[tuple[str, str], frozenset[str]] = {}
        needed = {name for name, _ in outputs}
        for name in reversed(self.stages):
            for port, source in runnable[name].items() if name in needed else ():
                edges[source, name] = edges.get((source, name), frozenset()) | {port}
                needed.add(source)
        for name, port in outputs:
            beside = {TEXT_INFO} & self.stages[name].outputs.keys() if outputs[name, port] == "text" else set()
            edges[name, FRONT] = edges.get((name, FRONT), frozenset()) | {port} | beside
        stages = tuple(name for name in self.stages if name in needed)
        gates = frozenset(name for name in stages if (FRONT, name) in edges or self.stages[name].checks_prompt)
        return Route(stages, edges, outputs, gates)

    def _missing(self, goal: str, stage: str, given: Collection[str], runnable: Collection[str]) -> InvalidRequest:
        """Follow the first unmet input upstream, to the one that the request should have brought."""
        inputs, feeds = self.stages[stage].inputs, self._feeds[stage]
        unmet = [port for port in inputs if port not in given and feeds.get(port) not in runnable]
        port = min(unmet, key=lambda port: inputs[port].optional, default="")
        if port in feeds:
            return self._missing(goal, feeds[port], given, runnable)
        return InvalidRequest(f"to make {goal}, stage {stage} needs the input {quote(port)}", "inputs")
