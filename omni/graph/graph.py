"""A pipeline's stages and edges, and the way of one request through them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise, product
from typing import Any

from omni.config import Config
from omni.errors import ConfigError, InvalidRequest, quote
from omni.graph.functions import check_parameters, in_place_of
from omni.graph.ports import Port
from omni.graph.protocol import StageSpec
from omni.graph.route import FRONT, Route


@dataclass(frozen=True)
class Signature:
    """A graph as callers see it: the inputs that no edge brings, and the outputs given by default."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]
    edges: dict[str, dict[str, Port]]  # "talker->codec" -> what it carries
    offered: frozenset[str] = frozenset()  # every output that a request may name


ROLES = ("listener", "thinker", "talker")

StageLike = StageSpec | Callable[..., Any]


class Graph:
    """An edge (source, target) carries each output of the source that the target has an input named for.

    `edges` defaults to a chain. `outputs` are what a request gets when it names none: by default those
    that no edge carries. The first of `voices` is the default voice; by default they are the stages' own.

    `roles` names the stage that hears (`listener`), the one that takes plain sampling fields and counts usage
    (`thinker`), and the one where text to speak enters (`talker`). By default a stage of that name fills each.
    """

    def __init__(
        self,
        stages: Sequence[StageSpec],
        edges: Sequence[tuple[str, str]] | None = None,
        *,
        outputs: Sequence[str] | None = None,
        voices: Sequence[str] = (),
        roles: Mapping[str, str] | None = None,
    ) -> None:
        for other in (spec for spec in stages if not isinstance(spec, StageSpec)):
            raise ConfigError(f"{quote(other)} is not a stage; declare it with @omni.stage(inputs=..., outputs=...)")
        names = [spec.name for spec in stages]
        if not names or len(set(names)) < len(names) or not all(name.isidentifier() for name in names):
            raise ConfigError(f"a graph needs stages with distinct names that are identifiers, not {names}")
        self.stages = {spec.name: spec for spec in stages}
        self.voices = self._checked_voices(voices)
        self.roles = self._checked_roles(roles or {})
        self.config: Config | None = None  # what omni.load made it with
        self._feeds: dict[str, dict[str, str]] = {name: {} for name in names}  # stage -> input -> source
        self._connect(list(map(tuple, pairwise(names) if edges is None else edges)))
        try:
            order = TopologicalSorter({name: feeds.values() for name, feeds in self._feeds.items()})
            self.stages = {name: self.stages[name] for name in order.static_order()}
        except CycleError as error:
            raise ConfigError(f"the edges form a cycle: {' -> '.join(error.args[1])}") from None
        self.outputs = tuple(self._loose_ends() if outputs is None else outputs)
        for output in self.outputs:
            if self._producer(output) is None:
                raise ConfigError(f"no stage has an output {quote(output)}; give one an output of that name")
        self._check_spoken()

    def _checked_voices(self, given: Sequence[str]) -> tuple[str, ...]:
        speaking = [spec for spec in self.stages.values() if spec.voices]
        voices = tuple(given or (speaking[0].voices if speaking else ()))
        for spec, voice in product(speaking, voices):
            if voice not in spec.voices:
                raise ConfigError(f"stage {spec.name} has no voice {quote(voice)}; give voices from {spec.voices}")
        return voices

    def _checked_roles(self, given: Mapping[str, str]) -> dict[str, str]:
        for role, name in given.items():
            if role not in ROLES:
                raise ConfigError(f"{quote(role)} is not a role; those are {', '.join(ROLES)}")
            if self[name].name != role and role in self.stages:
                raise ConfigError(f"stage {name} has the role {role}, so give the stage named {role} another name")
        return {role: given.get(role, role) for role in ROLES}

    def _connect(self, edges: Sequence[tuple[str, ...]]) -> None:
        offers: defaultdict[tuple[str, str], list[str]] = defaultdict(list)  # (target, port) -> sources
        for source, target in dict.fromkeys(edges):
            edge = f"edge {source} -> {target}"
            made = self[source].outputs
            taken = self[target].inputs
            if not made.keys() & taken.keys():
                problem = f"{edge} carries nothing: {source} makes {list(made)}, {target} takes {list(taken)}"
                raise ConfigError(f"{problem}; give an output and an input the same name")
            for port in made.keys() & taken.keys():
                offers[target, port].append(source)
        for (target, port), sources in offers.items():
            # Of two, one that takes the value from the other and hands on its own is a filter, and is meant.
            takers = [name for name in sources if port in self.stages[name].inputs]
            source, *others = [a for a in sources if not any((a, b) in edges for b in takers)] or sources
            if others:
                problem = f"edge {others[0]} -> {target}: {quote(port)} already comes from {source}"
                raise ConfigError(f"{problem}; rename one of them")
            leaving = self.stages[source].outputs[port]
            arriving = self.stages[target].inputs[port]
            if not arriving.accepts(leaving):
                edge = f"edge {source} -> {target}"
                raise ConfigError(f"{edge}: {quote(port)} leaves as {leaving} but must arrive as {arriving}")
            self._feeds[target][port] = source

    def __getitem__(self, name: str) -> StageSpec:
        if name not in self.stages:
            raise ConfigError(f"no stage is named {quote(name)}; there are {', '.join(self.stages)}")
        return self.stages[name]

    def stage_name(self, name: str) -> str:
        """For a role, the stage that fills it."""
        return self.roles.get(name, name)

    @property
    def _edges(self) -> list[tuple[str, str]]:
        return sorted({(source, target) for target, feeds in self._feeds.items() for source in feeds.values()})

    def replace(self, old: str | StageSpec | Sequence[str | StageSpec], new: StageLike) -> "Graph":
        """A graph with `new` in the place of a stage, or of a run of them. It takes over their edges and roles.

        A plain function or Stage subclass also takes over their name and ports, and any stage their sampling fields.
        """
        given = [old] if isinstance(old, str | StageSpec) else old
        gone = {self[each if isinstance(each, str) else each.name].name for each in given}
        if not (run := [spec for name, spec in self.stages.items() if name in gone]):
            raise ConfigError(f"name the stages to replace; there are {', '.join(self.stages)}")
        spec = in_place_of(run, new)
        rename = dict.fromkeys(gone, spec.name)
        stages = [
            spec if each is run[0] else each for each in self.stages.values() if each is run[0] or each.name not in gone
        ]
        edges = [(rename.get(a, a), rename.get(b, b)) for a, b in self._edges if not {a, b} <= gone]
        split = (output.rpartition(".") for output in self.outputs)
        outputs = [rename.get(stage, stage) + dot + port for stage, dot, port in split]
        graph = self._edited(stages, edges, outputs, rename, spec)
        if self.config:
            kept = {name: stage for name, stage in self.config.stages.items() if name not in gone}  # and theirs go
            graph.config = self.config.model_copy(update={"stages": kept})
        return graph

    def insert(
        self, new: StageSpec, after: str | StageSpec | None = None, *, before: str | StageSpec | None = None
    ) -> "Graph":
        """A graph with `new` behind a stage, or in front of one.

        It reads the stage it is behind, or what the stage it is in front of read. What it makes, the next stages
        and the caller now get from it.
        """
        (spec,) = Graph([new]).stages.values()
        if (anchor := after or before) is None or (after and before):
            raise ConfigError(f"say where stage {spec.name} goes, with one of after= and before=")
        name = self[anchor if isinstance(anchor, str) else anchor.name].name
        if after:
            sources = [name]
            targets = [b for a, b in self._edges if a == name and spec.outputs.keys() & self[b].inputs.keys()]
        else:
            sources = [source for port, source in self._feeds[name].items() if port in spec.inputs]
            targets = [name]
        stages = list(self.stages.values())
        stages.insert(list(self.stages).index(name) + bool(after), spec)
        edges = self._edges + [(source, spec.name) for source in sources] + [(spec.name, target) for target in targets]
        taken = set(self.outputs).union(*(self[target].inputs for target in targets))
        outputs = [*self.outputs, *(port for port in spec.outputs if port not in taken)]
        return self._edited(stages, edges, outputs, {}, spec)

    def _edited(
        self, stages: list[StageSpec], edges: list[tuple[str, str]], outputs: list[str], rename: dict[str, str],
        new: StageSpec,
    ) -> "Graph":  # fmt: skip
        roles = {role: rename.get(name, name) for role, name in self.roles.items() if name in self.stages}
        graph = Graph(stages, edges, outputs=outputs, voices=() if new.voices else self.voices, roles=roles)
        check_parameters(new)
        graph.config = self.config
        brought = self.signature.inputs
        for name, spec in graph.stages.items():
            for port, kind in spec.inputs.items():
                if not (kind.optional or port in graph._feeds[name] or port in brought):
                    raise ConfigError(f"stage {name} needs the input {quote(port)}, which no stage before it makes")
        return graph

    def _check_spoken(self) -> None:
        """Refuse a filter of the text that the speech would go round, as it does if the talker reads hidden states."""
        writer = self._producer("text")
        voice = self._producer("audio")
        if not (writer and voice and {"text", "audio"} <= set(self.outputs)):
            return
        before_voice = self._upstream(voice[0])
        if writer[0] not in before_voice and self._text_source(writer[0]) in before_voice:
            raise ConfigError(
                f"stage {writer[0]} changes the text, but the speech is not made from its text, so the unfiltered "
                "words would be spoken; filter with a controller, or give its output another name"
            )

    def _text_source(self, stage: str) -> str:
        """The stage whose text this one filters, through any others."""
        source = self._feeds[stage].get("text")
        return self._text_source(source) if source else stage

    def _upstream(self, stage: str) -> set[str]:
        """With the stage itself."""
        return {stage}.union(*map(self._upstream, set(self._feeds[stage].values())))

    def _loose_ends(self) -> list[str]:
        carried = {(source, port) for feeds in self._feeds.values() for port, source in feeds.items()}
        ends = [(name, port) for name, spec in self.stages.items() for port in spec.outputs]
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

    def hint(self, port: str) -> str:
        """For the end of an error about an input that no stage takes."""
        return next((f"; {spec.hints[port]}" for spec in self.stages.values() if port in spec.hints), "")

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
        offered = frozenset(port for spec in self.stages.values() for port in spec.outputs)
        return Signature(inputs, outputs, edges, offered)

    def replacing(self, spec: StageSpec) -> "Graph":
        """The same with `spec` for the stage of its name, its edges checked anew."""
        stages = list((self.stages | {spec.name: spec}).values())
        roles = {role: name for role, name in self.roles.items() if name in self.stages}
        return Graph(stages, self._edges, outputs=self.outputs, voices=self.voices, roles=roles)

    def route_alone(self, stage: str, wanted: Sequence[str] | None) -> Route:
        """Through one stage, with all of its input from the request."""
        usual = self.outputs_of(stage)
        spec = self.stages[stage]
        names = {name.removeprefix(f"{stage}."): name for name in wanted or usual}
        for port in names.keys() - spec.outputs.keys():
            raise InvalidRequest(
                f"stage {stage} has no output {quote(port)}; it has: {', '.join(spec.outputs)}", "modalities"
            )
        edges = {(FRONT, stage): frozenset(spec.inputs), (stage, FRONT): frozenset(names)}
        return Route(
            (stage,),
            edges,
            {(stage, port): name for port, name in names.items()},
            frozenset([stage]),
            self.roles["thinker"],
        )

    def outputs_of(self, stage: str) -> list[str]:
        """The names to ask for a stage's work by: the graph's own outputs if it makes any, or else all of its."""
        if stage not in self.stages:
            raise InvalidRequest(f"no stage is named {quote(stage)}; there are {', '.join(self.stages)}")
        ports = self.stages[stage].outputs
        # A thinker's text is the graph's, whatever filters lie after it.
        bare = {"text"} if stage == self.roles["thinker"] else set()
        names = [port if port in bare or self._producer(port) == (stage, port) else f"{stage}.{port}" for port in ports]
        return [name for name in names if name in self.outputs] or names

    def route(self, given: Collection[str], wanted: Sequence[str] | None = None) -> Route:
        """The stages that turn the `given` inputs into the `wanted` outputs, and no others.

        An input comes from upstream when that stage can run, and else from the request.
        So a request enters wherever its inputs fit.
        """
        runnable: dict[str, dict[str, str]] = {}  # stage -> input -> source
        talker = self.stages.get(self.roles["talker"])
        # A text to speak skips the filters between thinker and talker, since a controller's has been through them.
        spoken = "text" in given and wanted == ["audio"] and talker and "text" in self._feeds[talker.name]
        spoken = spoken and "text" not in self.signature.inputs
        for name, spec in self.stages.items():
            skipped = {"text"} if spoken and spec is not talker else set()
            feeds = {port: FRONT for port in spec.inputs.keys() - skipped if port in given}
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
        sent = list(outputs)
        thinker = self.roles["thinker"]
        if "text" in outputs.values() and thinker in needed and self[thinker].outputs.get("text", Port()).detailed:
            sent.append((thinker, "text"))  # for its tokens and tool calls, also when a filter makes the text
        for name, port in sent:
            edges[name, FRONT] = edges.get((name, FRONT), frozenset()) | {port}
        stages = tuple(name for name in self.stages if name in needed)
        gates = frozenset(name for name in stages if (FRONT, name) in edges or self.stages[name].checks_prompt)
        return Route(stages, edges, outputs, gates, self.roles["thinker"])

    def _missing(self, goal: str, stage: str, given: Collection[str], runnable: Collection[str]) -> InvalidRequest:
        """Follow the first unmet input upstream, to the one that the request should have brought."""
        inputs = self.stages[stage].inputs
        feeds = self._feeds[stage]
        unmet = [port for port in inputs if port not in given and feeds.get(port) not in runnable]
        port = min(unmet, key=lambda port: inputs[port].optional, default="")
        if port in feeds:
            return self._missing(goal, feeds[port], given, runnable)
        return InvalidRequest(f"to make {goal}, stage {stage} needs the input {quote(port)}", "inputs")
