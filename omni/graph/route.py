"""The stages and edges that one request needs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from omni.errors import InvalidRequest, quote
from omni.graph.graph import Edge, Graph
from omni.graph.ports import Port
from omni.graph.voices import REFERENCE

FRONT = ""  # stands for the caller's side wherever a stage's name could


@dataclass(frozen=True)
class Route:
    """The part of the graph that one request uses."""

    stages: tuple[str, ...]
    edges: dict[Edge, frozenset[str]]  # the ports that each carries
    outputs: dict[tuple[str, str], str]  # (stage, port) -> the name the caller asked for it by
    must_accept: frozenset[str]  # the stages that must accept before the caller hears anything
    thinker: str  # the stage that counts usage, whether or not it is among them

    def sources(self, stage: str) -> list[str]:
        return [source for source, target in self.edges if target == stage]

    def targets(self, stage: str) -> dict[str, frozenset[str]]:
        return {target: ports for (source, target), ports in self.edges.items() if source == stage}

    def open_stages(self, ports: Collection[str]) -> list[str]:
        """Those that take one of these inputs from the request."""
        return [stage for stage, taken in self.targets(FRONT).items() if not taken.isdisjoint(ports)]

    def downstream(self, stage: str) -> set[str]:
        """With the stage itself."""
        return {stage}.union(*(self.downstream(target) for target in self.targets(stage) if target != FRONT))


def find_route(graph: Graph, given: Collection[str], wanted: Sequence[str] | None = None) -> Route:
    """The stages that turn the `given` inputs into the `wanted` outputs, and no others."""
    runnable = _runnable(graph, given, wanted)
    outputs: dict[tuple[str, str], str] = {}
    for output in graph.outputs if wanted is None else wanted:
        producer = graph.producer(output)
        if producer is None:
            problem = f"this pipeline has no output {quote(output)}; it makes: {', '.join(graph.outputs)}"
            raise InvalidRequest(problem, "modalities")
        if producer[0] in runnable:
            if outputs.setdefault(producer, output) != output:
                raise InvalidRequest(f"{outputs[producer]} and {output} are one output; ask once", "modalities")
        elif wanted is not None:
            raise _missing_input(graph, output, producer[0], given, runnable)
    if not outputs:
        raise _missing_input(graph, "a reply", list(graph.stages)[-1], given, runnable)

    carried = []  # source, target, port
    needed = {name for name, _ in outputs}
    for name in reversed(graph.stages):
        if name in needed:
            carried += [(source, name, port) for port, source in runnable[name].items()]
            needed.update(runnable[name].values())
    carried += [(name, FRONT, port) for name, port in outputs]
    thinker = graph.thinker
    if "text" in outputs.values() and thinker in needed and graph[thinker].outputs.get("text", Port()).detailed:
        carried.append((thinker, FRONT, "text"))  # for its tokens and tool calls, also when a filter makes the text
    edges: dict[Edge, frozenset[str]] = {}
    for source, target, port in carried:
        edges[source, target] = edges.get((source, target), frozenset()) | {port}
    stages = tuple(name for name in graph.stages if name in needed)
    must_accept = frozenset(name for name in stages if (FRONT, name) in edges or graph[name].checks_prompt)
    return Route(stages, edges, outputs, must_accept, thinker)


def speaks_open_text(graph: Graph) -> bool:
    """Whether the stage at which a text to say enters can take it as it comes."""
    try:
        route = find_route(graph, ["text", REFERENCE], ["audio"])
    except InvalidRequest:
        return False
    return all(graph[stage].inputs["text"].stream for stage in route.open_stages(["text"]))


def _runnable(graph: Graph, given: Collection[str], wanted: Sequence[str] | None) -> dict[str, dict[str, str]]:
    """The stages whose inputs can be had, each with the source of each input.

    An input comes from upstream when that stage can run, and else from the request, so a request enters wherever its
    inputs fit. A text to speak skips the filters before the talker, since a controller's has been through them.
    """
    talker = graph.roles["talker"]
    only_speaks = "text" in given and wanted == ["audio"] and "text" in graph.sources.get(talker, ())
    skips_filters = only_speaks and "text" not in graph.signature.inputs
    runnable: dict[str, dict[str, str]] = {}
    for name, spec in graph.stages.items():
        sources = {port: FRONT for port in spec.inputs if port in given}
        if skips_filters and name != talker:
            sources.pop("text", None)
        sources |= {port: source for port, source in graph.sources[name].items() if source in runnable}
        if sources and all(port in sources or kind.optional for port, kind in spec.inputs.items()):
            runnable[name] = sources
    return runnable


def _missing_input(
    graph: Graph, goal: str, stage: str, given: Collection[str], runnable: Collection[str]
) -> InvalidRequest:
    """Follow the first unmet input upstream, to the one that the request should have brought."""
    inputs = graph[stage].inputs
    sources = graph.sources[stage]
    unmet = [port for port in inputs if port not in given and sources.get(port) not in runnable]
    port = min(unmet, key=lambda port: inputs[port].optional, default="")
    if port in sources:
        return _missing_input(graph, goal, sources[port], given, runnable)
    return InvalidRequest(f"to make {goal}, stage {stage} needs the input {quote(port)}", "inputs")


def route_alone(graph: Graph, stage: str, wanted: Sequence[str] | None) -> Route:
    """Through one stage, with all of its input from the request."""
    usual = graph.outputs_of(stage)
    spec = graph[stage]
    names = {name.removeprefix(f"{stage}."): name for name in wanted or usual}
    if unknown := names.keys() - spec.outputs.keys():
        problem = f"stage {stage} has no output {quote(min(unknown))}; it has: {', '.join(spec.outputs)}"
        raise InvalidRequest(problem, "modalities")
    edges = {(FRONT, stage): frozenset(spec.inputs), (stage, FRONT): frozenset(names)}
    outputs = {(stage, port): name for port, name in names.items()}
    return Route((stage,), edges, outputs, frozenset([stage]), graph.thinker)
