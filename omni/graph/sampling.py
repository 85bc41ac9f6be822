"""A request's sampling, from its own fields, the config and the graph."""

from collections.abc import Collection
from typing import Any

from pydantic import ValidationError

from omni.config import Config
from omni.errors import InvalidRequest, explain, quote
from omni.graph.graph import Graph
from omni.types.request import ASKS_NOTHING, PLAIN_FIELDS, Request


def plain_sampling(request: Request) -> dict[str, Any]:
    return {name: value for name in sorted(PLAIN_FIELDS) if (value := getattr(request, name)) is not None}


def effective(values: dict[str, Any], taken: Collection[str] = ()) -> dict[str, Any]:
    """Clients send n=1 and the like unasked, also to stages that have no such setting."""
    return {key: value for key, value in values.items() if key in taken or value not in ASKS_NOTHING.get(key, ())}


def own_sampling(request: Request, graph: Graph) -> dict[str, dict[str, Any]]:
    """By stage, what the request itself sets: `sampling` over the plain fields. A role stands for its stage."""
    plain = plain_sampling(request)
    own = {graph.thinker: plain} if plain else {}
    for given, values in request.sampling.items():
        name = graph.stage_name(given)
        own[name] = own.get(name, {}) | {key: value for key, value in values.items() if value is not None}
    return own


def for_speech(graph: Graph) -> dict[str, Any]:
    """What tells the thinker, if it can be told, that its reply will be spoken."""
    thinker = graph.stages.get(graph.thinker)
    return {"spoken": True} if thinker and "spoken" in thinker.sampling.model_fields else {}


def merge_sampling(request: Request, graph: Graph, config: Config) -> dict[str, dict[str, Any]]:
    """By stage: the request's over the config's. The stage adds its checkpoint's defaults."""
    if unknown := set(map(graph.stage_name, request.sampling)) - graph.stages.keys():
        stages = ", ".join(graph.stages)
        raise InvalidRequest(f"sampling names no stage {quote(min(unknown))}; the stages are: {stages}", "sampling")
    merged = {}
    own = own_sampling(request, graph)
    for name, spec in graph.stages.items():
        values = config.stage(name).sampling | effective(own.get(name, {}), spec.sampling.model_fields)
        try:
            merged[name] = spec.sampling.model_validate(values).model_dump(exclude_unset=True)
        except ValidationError as error:
            message, param = explain(error, f"sampling.{name}.")
            raise InvalidRequest(f"{message} ({name} takes: {', '.join(spec.sampling.model_fields)})", param) from None
    return merged
