"""A pipeline's stages and edges."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise, product
from typing import Any

from omni.config import Config
from omni.errors import ConfigError, InvalidRequest, quote
from omni.graph.functions import check_parameters, in_place_of
from omni.graph.ports import Port
from omni.graph.protocol import StageSpec

ROLES = ("listener", "thinker", "talker")

Edge = tuple[str, str]  # source, target


@dataclass(frozen=True)
class Signature:
    """A graph as callers see it: the inputs that no edge brings, and the outputs given by default."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]
    edges: dict[str, dict[str, Port]]  # "talker->codec" -> what it carries
    offered: frozenset[str]  # every output that a request may name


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
        edges: Sequence[Edge] | None = None,
        *,
        outputs: Sequence[str] | None = None,
        voices: Sequence[str] = (),
        roles: Mapping[str, str] | None = None,
    ) -> None:
        names = [_declared(spec).name for spec in stages]
        if not names or len(set(names)) < len(names) or not all(name.isidentifier() for name in names):
            raise ConfigError(f"a graph needs stages with distinct names that are identifiers, not {names}")
        self.stages = {spec.name: spec for spec in stages}
        self.voices = self._checked_voices(voices)
        self.roles = self._checked_roles(roles or {})
        self.config: Config | None = None  # what omni.load made it with
        self.sources = self._connect(list(pairwise(names)) if edges is None else [(a, b) for a, b in edges])
        try:
            order = TopologicalSorter({name: sources.values() for name, sources in self.sources.items()})
            self.stages = {name: self.stages[name] for name in order.static_order()}
        except CycleError as error:
            raise ConfigError(f"the edges form a cycle: {' -> '.join(error.args[1])}") from None
        self.outputs = tuple(self._loose_ends() if outputs is None else outputs)
        for output in self.outputs:
            if self.producer(output) is None:
                raise ConfigError(f"no stage has an output {quote(output)}; give one an output of that name")
        self._check_speech_is_filtered()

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

    def _connect(self, edges: Sequence[Edge]) -> dict[str, dict[str, str]]:
        """For each stage and each of its inputs that an edge brings, the stage that it comes from."""
        offers: defaultdict[tuple[str, str], list[str]] = defaultdict(list)  # (target, port) -> sources
        for source, target in dict.fromkeys(edges):
            made = self[source].outputs
            taken = self[target].inputs
            if not made.keys() & taken.keys():
                problem = f"carries nothing: {source} makes {list(made)}, {target} takes {list(taken)}"
                raise ConfigError(f"edge {source} -> {target} {problem}; give an output and an input the same name")
            for port in made.keys() & taken.keys():
                offers[target, port].append(source)

        sources: dict[str, dict[str, str]] = {name: {} for name in self.stages}
        for (target, port), offering in offers.items():
            # Of two, one that takes the value from the other and hands on its own is a filter, and is meant.
            filters = [name for name in offering if port in self[name].inputs]
            filtered = {a for a, b in edges if b in filters}
            source, *others = [name for name in offering if name not in filtered] or offering
            if others:
                problem = f"edge {others[0]} -> {target}: {quote(port)} already comes from {source}"
                raise ConfigError(f"{problem}; rename one of them")
            leaving = self[source].outputs[port]
            arriving = self[target].inputs[port]
            if not arriving.accepts(leaving):
                problem = f"{quote(port)} leaves as {leaving} but must arrive as {arriving}"
                raise ConfigError(f"edge {source} -> {target}: {problem}")
            sources[target][port] = source
        return sources

    def _loose_ends(self) -> list[str]:
        carried = {(source, port) for sources in self.sources.values() for port, source in sources.items()}
        ends = [(name, port) for name, spec in self.stages.items() for port in spec.outputs]
        ends = [end for end in ends if end not in carried]
        ports = [port for _, port in ends]
        return [self._output_name(name, port) if ports.count(port) == 1 else f"{name}.{port}" for name, port in ends]

    def _check_speech_is_filtered(self) -> None:
        """Refuse a filter of the text that the speech would go round, as it does if the talker reads hidden states."""
        text = self.producer("text")
        audio = self.producer("audio")
        if not (text and audio and {"text", "audio"} <= set(self.outputs)):
            return
        last_filter = writer = text[0]
        while "text" in self.sources[writer]:
            writer = self.sources[writer]["text"]
        before_audio = self._upstream(audio[0])
        if writer in before_audio and last_filter not in before_audio:
            raise ConfigError(
                f"stage {last_filter} changes the text, but the speech is not made from its text, so the unfiltered "
                "words would be spoken; filter with a controller, or give its output another name"
            )

    def _upstream(self, stage: str) -> set[str]:
        """With the stage itself."""
        return {stage}.union(*map(self._upstream, set(self.sources[stage].values())))

    def __getitem__(self, stage: str | StageSpec) -> StageSpec:
        name = stage.name if isinstance(stage, StageSpec) else stage
        if name not in self.stages:
            raise ConfigError(f"no stage is named {quote(name)}; there are {', '.join(self.stages)}")
        return self.stages[name]

    @property
    def thinker(self) -> str:
        """The name of the stage with that role, whether or not there is one."""
        return self.roles["thinker"]

    def stage_name(self, name: str) -> str:
        """For a role, the stage that fills it."""
        return self.roles.get(name, name)

    def producer(self, output: str) -> tuple[str, str] | None:
        """The stage and port of `stage.port`, or of a bare port, which means the last stage that has it."""
        wanted, _, port = output.rpartition(".")
        for name in reversed(self.stages):
            if port in self.stages[name].outputs and wanted in ("", name):
                return name, port
        return None

    def _output_name(self, stage: str, port: str) -> str:
        return port if self.producer(port) == (stage, port) else f"{stage}.{port}"

    def outputs_of(self, stage: str) -> list[str]:
        """The names to ask for a stage's work by: the graph's own outputs if it makes any, or else all of its."""
        if stage not in self.stages:
            raise InvalidRequest(f"no stage is named {quote(stage)}; there are {', '.join(self.stages)}")
        names = [self._output_name(stage, port) for port in self[stage].outputs]
        if stage == self.thinker:  # its text is the graph's, whatever filters lie after it
            names = ["text" if name == f"{stage}.text" else name for name in names]
        return [name for name in names if name in self.outputs] or names

    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(port for spec in self.stages.values() for port in spec.inputs))

    def can_stay_open(self, port: str) -> bool:
        return any(spec.inputs[port].stream for spec in self.stages.values() if port in spec.inputs)

    def hint(self, port: str) -> str:
        """For the end of an error about an input that no stage takes."""
        return next((f"; {spec.hints[port]}" for spec in self.stages.values() if port in spec.hints), "")

    @property
    def signature(self) -> Signature:
        inputs: dict[str, Port] = {}
        edges: dict[str, dict[str, Port]] = {}
        for name, spec in self.stages.items():
            for port, kind in spec.inputs.items():
                if port not in self.sources[name] and (port not in inputs or inputs[port].optional):
                    inputs[port] = kind
            for port, source in sorted(self.sources[name].items()):
                edges.setdefault(f"{source}->{name}", {})[port] = self[source].outputs[port]
        producers = {output: self.producer(output) for output in self.outputs}
        outputs = {name: self[at[0]].outputs[at[1]] for name, at in producers.items() if at}
        offered = frozenset(port for spec in self.stages.values() for port in spec.outputs)
        return Signature(inputs, outputs, edges, offered)

    @property
    def _edges(self) -> list[Edge]:
        return sorted({(source, target) for target, sources in self.sources.items() for source in sources.values()})

    def replace(self, old: str | StageSpec | Sequence[str | StageSpec], new: StageSpec | Callable[..., Any]) -> "Graph":
        """A graph with `new` in the place of a stage, or of a run of them. It takes over their edges and roles.

        A plain function or Stage subclass also takes over their name and ports, and any stage their sampling fields.
        """
        gone = {self[stage].name for stage in ([old] if isinstance(old, str | StageSpec) else old)}
        if not gone:
            raise ConfigError(f"name the stages to replace; there are {', '.join(self.stages)}")
        run = [spec for name, spec in self.stages.items() if name in gone]
        spec = in_place_of(run, new)
        stages = [stage for stage in self.stages.values() if stage.name not in gone]
        stages.insert(list(self.stages).index(run[0].name), spec)
        rename = dict.fromkeys(gone, spec.name)
        edges = [(rename.get(a, a), rename.get(b, b)) for a, b in self._edges if not {a, b} <= gone]
        split = (output.rpartition(".") for output in self.outputs)
        outputs = [rename.get(stage, stage) + dot + port for stage, dot, port in split]
        graph = self._edited(stages, edges, outputs, rename, spec)
        if self.config:  # the settings of the old stages go with them
            kept = {name: stage for name, stage in self.config.stages.items() if name not in gone}
            graph.config = self.config.model_copy(update={"stages": kept})
        return graph

    def insert(
        self, new: StageSpec, after: str | StageSpec | None = None, *, before: str | StageSpec | None = None
    ) -> "Graph":
        """A graph with `new` behind a stage, or in front of one.

        It reads the stage it is behind, or what the stage it is in front of read. What it makes, the next stages
        and the caller now get from it.
        """
        made = _declared(new).outputs.keys()
        stages = list(self.stages.values())
        if after and not before:
            sources = [self[after].name]
            targets = [b for a, b in self._edges if a in sources and made & self[b].inputs.keys()]
            stages.insert(stages.index(self[after]) + 1, new)
        elif before and not after:
            targets = [self[before].name]
            sources = [source for port, source in self.sources[targets[0]].items() if port in new.inputs]
            stages.insert(stages.index(self[before]), new)
        else:
            raise ConfigError(f"say where stage {new.name} goes, with one of after= and before=")
        edges = self._edges + [(source, new.name) for source in sources] + [(new.name, target) for target in targets]
        taken = set(self.outputs).union(*(self[target].inputs for target in targets))
        outputs = [*self.outputs, *(port for port in made if port not in taken)]
        return self._edited(stages, edges, outputs, {}, new)

    def _edited(
        self, stages: list[StageSpec], edges: list[Edge], outputs: list[str], rename: dict[str, str], new: StageSpec
    ) -> "Graph":
        roles = {role: rename.get(name, name) for role, name in self.roles.items() if name in self.stages}
        graph = Graph(stages, edges, outputs=outputs, voices=() if new.voices else self.voices, roles=roles)
        graph.config = self.config
        check_parameters(new)
        from_request = self.signature.inputs
        for name, spec in graph.stages.items():
            for port, kind in spec.inputs.items():
                if not (kind.optional or port in graph.sources[name] or port in from_request):
                    raise ConfigError(f"stage {name} needs the input {quote(port)}, which no stage before it makes")
        return graph

    def put(self, spec: StageSpec) -> None:
        """Change this very graph, for a running pipeline: `spec` becomes the stage of its name, if the edges allow."""
        stages = list((self.stages | {spec.name: spec}).values())
        roles = {role: name for role, name in self.roles.items() if name in self.stages}
        checked = Graph(stages, self._edges, outputs=self.outputs, voices=self.voices, roles=roles)
        self.stages = checked.stages
        self.sources = checked.sources
        self.voices = checked.voices


def _declared(spec: StageSpec) -> StageSpec:
    if not isinstance(spec, StageSpec):
        raise ConfigError(f"{quote(spec)} is not a stage; declare it with @omni.stage(inputs=..., outputs=...)")
    return spec
