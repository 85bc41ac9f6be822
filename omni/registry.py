"""The controllers that a config registers. A name from a request is only ever looked up here."""

from collections.abc import Mapping
from typing import Any

from omni import controllers
from omni.config import Config
from omni.control.controller import Controller
from omni.errors import ConfigError, InvalidRequest, quote
from omni.graph.families import import_attribute


def registered(config: Config) -> dict[str, Controller]:
    found = {}
    for name, entry in config.controllers.items():
        if ":" in entry.use:
            target = import_attribute(entry.use)
        elif entry.use in controllers.__all__:
            target = getattr(controllers, entry.use)
        else:
            shipped = ", ".join(controllers.__all__)
            raise ConfigError(f"controllers.{name}.use is {shipped} or module:attribute, not {quote(entry.use)}")
        found[name] = _as_controller(target)(**entry.model_extra or {})
    if config.controller not in (None, *found):
        names = ", ".join(found) or "none"
        raise ConfigError(f"controller is {quote(config.controller)}, but under controllers the config has: {names}")
    return found


def choose(asked: Any, known: Mapping[str, Controller]) -> Controller:
    if not isinstance(asked, str):
        try:
            return _as_controller(asked)
        except ConfigError as error:
            raise InvalidRequest(str(error), "controller") from None
    if asked not in known:
        names = ", ".join(known) or "none"
        raise InvalidRequest(f"unknown controller {quote(asked)}; the config registers: {names}", "controller")
    return known[asked]


def _as_controller(target: Any) -> Controller:
    return target if isinstance(target, Controller) else Controller(target)
