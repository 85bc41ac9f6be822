"""A controller, with its options and default sampling."""

import copy
import inspect
import typing
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ConfigDict, ValidationError, create_model

from omni.errors import ConfigError, explain, quote

Steer = Callable[..., Awaitable[str | None]]


@dataclass(frozen=True)
class Controller:
    function: Steer
    sampling: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not inspect.iscoroutinefunction(self.function):
            raise ConfigError(f"a controller is an `async def` that takes an omni.Run, not {quote(self.function)}")

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "controller")

    def __call__(self, /, **options: Any) -> "Controller":
        """The same with these options, checked against the function's parameters and their annotations."""
        hints = typing.get_type_hints(self.function, include_extras=True) if inspect.isfunction(self.function) else {}
        _, *parameters = inspect.signature(self.function).parameters.values()
        fields: dict[str, Any] = {
            each.name: (hints.get(each.name, Any), ... if each.default is each.empty else each.default)
            for each in parameters
            if each.kind is not each.VAR_KEYWORD
        }
        config = ConfigDict(extra="forbid" if len(fields) == len(parameters) else "allow", arbitrary_types_allowed=True)
        model = create_model("Options", __config__=config, **fields)
        try:
            checked = model.model_validate({**self.options, **options})
        except ValidationError as error:
            known = ", ".join(fields) or "none"
            raise ConfigError(f"controller {self.name}: {explain(error)[0]} (its options: {known})") from None
        return replace(self, options={name: getattr(checked, name) for name in checked.model_fields_set})


def controller(*, sampling: Mapping[str, Mapping[str, Any]] | None = None) -> Callable[[Steer], Controller]:
    """Declare `async def steer(run, **options)`. It may return the reply's finish reason.

    `sampling`, by stage, lies over the config's defaults, and under the request's and each call's own.
    """
    return lambda function: Controller(function, copy.deepcopy(sampling or {}))
