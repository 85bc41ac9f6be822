"""The way of one request through a graph."""

from dataclasses import dataclass

FRONT = ""  # stands for the caller's side wherever a stage's name could


@dataclass(frozen=True)
class Route:
    """The part of the graph that one request uses."""

    stages: tuple[str, ...]
    edges: dict[tuple[str, str], frozenset[str]]  # (source, target) -> the ports it carries
    outputs: dict[tuple[str, str], str]  # (stage, port) -> the name the caller asked for it by
    gates: frozenset[str]  # the stages that must accept before the caller hears anything
    thinker: str  # the stage that counts usage, whether or not it is among them

    def sources(self, stage: str) -> list[str]:
        return [source for source, target in self.edges if target == stage]

    def targets(self, stage: str) -> dict[str, frozenset[str]]:
        return {target: ports for (source, target), ports in self.edges.items() if source == stage}
