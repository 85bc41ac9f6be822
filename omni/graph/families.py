"""Families and users' modules: where graphs come from. And whether a config suits one."""

import importlib
import importlib.machinery
import os
import sys
from collections.abc import Iterable
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from omni.config import Config, Placement, VoiceClip
from omni.errors import ConfigError, InvalidRequest, printable, quote
from omni.graph.graph import Graph
from omni.graph.sampling import merge_sampling
from omni.graph.voices import REFERENCE, read_clip, resolve_voice, uploads
from omni.types.request import Request

GROUP = "omni.families"  # each entry is a Graph, or a function from a Config to one
# For checkpoints with no config.json: under a family's name, a function that says whether MODEL is one of its own.
DETECTORS = "omni.detectors"
PACKAGES = ("omni", "stages", "deployments")

user_folders: list[str] = []


def installed(group: str = GROUP) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=group)}


def load_family(entry: EntryPoint) -> Any:
    if entry.module.startswith("stages."):
        loaded = getattr(sys.modules.get("stages"), "__file__", None)
        clash = loaded if loaded and not _is_ours(loaded) else shadowing_file(sys.path, ["stages"])
        if clash:
            raise ConfigError(f"{clash} hides ray-omni's own `stages` package; rename it, or run from another folder")
    return entry.load()


def shadowing_file(folders: Iterable[str], packages: Iterable[str] = PACKAGES) -> str | None:
    """A user's module that an import from `folders` would find in place of one of our packages."""
    for package in packages:
        spec = importlib.machinery.PathFinder.find_spec(package, list(folders))
        if spec and spec.origin and not _is_ours(spec.origin):
            return spec.origin
    return None


def _is_ours(file: str) -> bool:
    return Path(file).resolve().parent.parent == Path(__file__).resolve().parents[2]


def search_in(folders: Iterable[str]) -> None:
    """Let `module:attribute` be found in these, here and in the processes that this one starts stages in."""
    for folder in folders:
        user_folders.extend({folder} - set(user_folders))
        sys.path.extend({folder} - set(sys.path))  # last, so that it hides nothing


def import_attribute(model: str) -> Any:
    module, _, attribute = model.partition(":")
    package = module.partition(".")[0]
    if package in PACKAGES and (clash := shadowing_file([os.getcwd()], [package])):
        raise ConfigError(f"{clash} has the name of ray-omni's own `{package}` package; rename it")
    search_in([os.getcwd()])
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise ConfigError(f"cannot load {quote(model)} as module:attribute: {error}") from error


def check_config(graph: Graph, config: Config) -> None:
    if config.controller and graph.thinker not in graph.stages:
        raise ConfigError("controller runs on a thinker's replies, and this graph has none; name one in its roles")
    for name, stage in config.stages.items():
        if name not in graph.stages:
            raise ConfigError(f"{config.served_name} has no stage {quote(name)}; it has: {', '.join(graph.stages)}")
        allowed = Placement.model_fields.keys() | graph[name].settings.model_fields.keys()
        if unknown := stage.model_fields_set - allowed:
            raise ConfigError(
                f"stage {name} has no setting {printable(min(unknown))}; it has: {', '.join(sorted(allowed))}"
            )
        stage.read(graph[name].settings, name)
        if "seed" in stage.sampling:
            raise ConfigError(f"a seed belongs to a request, so that its reply can be replayed; remove {name}'s")
    try:
        merge_sampling(Request(), graph, config)
        if not uploads(graph, config):  # else a name may yet be uploaded
            for voice in (None, *config.voices):
                resolve_voice(voice, graph, config)
        for name, clip in config.voices.items():
            if isinstance(clip, VoiceClip):
                if REFERENCE not in graph.inputs:
                    problem = f"voices.{name} is a clip, and {config.served_name} does not clone"
                    raise InvalidRequest(problem + graph.hint(REFERENCE))
                read_clip(clip)
    except InvalidRequest as error:
        raise ConfigError(f"bad configuration: {error}") from None
