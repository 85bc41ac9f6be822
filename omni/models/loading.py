"""The graph that MODEL names."""

import copy
import inspect
import os
from collections.abc import Mapping
from typing import Any

from omni.config import DEFAULT_MODEL, Config, load_config, merged
from omni.errors import ConfigError, quote
from omni.graph.families import DETECTORS, check_config, import_attribute, installed, load_family
from omni.graph.graph import Graph
from omni.models import hub


def load(model: str | os.PathLike[str] = DEFAULT_MODEL, overrides: Mapping[str, Any] | Config | None = None) -> Graph:
    """The graph of any MODEL, not started. It keeps `overrides`, which are as a Pipeline's.

    A function from the config to a graph passes that config, so that settings such as `thinker.model` take effect.
    """
    if isinstance(overrides, Config):  # it may name stages that the function has yet to add
        config = load_config(model, overrides.model_dump(exclude_unset=True, exclude={"model"}))
        graph = make_graph(config)
    else:
        config = load_config(model, overrides)
        graph = build_graph(config)
    graph = copy.copy(graph)
    # It has an entry for each stage that was loaded, and for no other.
    config = settle(config, graph)
    graph.config = config.model_copy(update={"stages": {name: config.stage(name) for name in graph.stages}})
    return graph


def build_graph(config: Config) -> Graph:
    graph = make_graph(config)
    check_config(graph, settle(config, graph))
    return graph


def settle(config: Config, graph: Graph) -> Config:
    """`config` over the settings that the graph was loaded with."""
    if graph.config is None:
        return config
    for name in config.stages.keys() & graph.config.stages.keys():
        for key in config.stages[name].model_fields_set & {"model", "revision"}:
            if getattr(config.stages[name], key) != getattr(graph.config.stage(name), key):
                raise ConfigError(f"{name}.{key} is read when the graph is made, so give it to omni.load")
    loaded = graph.config.model_dump(exclude_unset=True, exclude={"model"})
    return merged(loaded, config)


def make_graph(config: Config) -> Graph:
    found = _find(config.model)
    graph = found(config) if _takes_one_argument(found) else found
    if not isinstance(graph, Graph):
        raise ConfigError(f"{config.model} must be an omni.Graph, or a function from the config to one")
    return graph


def _takes_one_argument(found: Any) -> bool:
    try:
        inspect.signature(found).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def _find(model: str) -> Any:
    families = installed()
    if model in families:
        return load_family(families[model])
    if ":" in model and not os.path.isdir(model):
        return import_attribute(model)
    for entry in installed(DETECTORS).values():
        if load_family(entry)(model):
            return load_family(families[entry.name])
    known = ", ".join(sorted(families))
    if "/" not in model and not os.path.isdir(model):
        forms = "a hub id, a folder, a YAML file, module:attribute"
        raise ConfigError(f"unknown model {quote(model)}; give {forms}, or one of: {known}")
    model_type = hub.read_config(model).get("model_type")
    if model_type not in families:
        raise ConfigError(f"{model} has the architecture {quote(model_type)}; the families are: {known}")
    return load_family(families[model_type])
