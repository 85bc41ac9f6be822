"""What the commands share."""

import enum
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

import omni
from omni.config import load_config, parse_override
from omni.errors import printable


class Runtime(enum.StrEnum):
    ray = "ray"
    local = "local"


MODEL_HELP = "lite, echo, a hub id or folder, a pipeline YAML file, or module:attribute."
Model = Annotated[str | None, typer.Option(help=MODEL_HELP, show_default="lite")]
App = Annotated[str | None, typer.Option(help="Use this running Serve application rather than start a model.")]
Voice = Annotated[str | None, typer.Option(help="Who speaks; lite has ljspeech and john.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="STAGE.KEY=VALUE", help="Change a setting; may be repeated."),
]
RayAddress = Annotated[str | None, typer.Option(help="Use this Ray cluster rather than start one.")]
Where = Annotated[Runtime, typer.Option(help="local runs the stages in this process.")]


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def check_writable(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise omni.ConfigError(f"cannot write {path}; name a file in a folder that exists")


def check_one_source(model: str | None, app: str | None, settings: list[str] | None) -> None:
    if app and (model or settings):
        raise omni.ConfigError("a running application has its own model and settings; drop --model and --set")


def open_client(
    model: str | None, app: str | None, settings: list[str] | None, ray_address: str | None, runtime: Runtime,
    limits: Mapping[str, float] | None = None,
) -> omni.Client:  # fmt: skip
    """`limits` stand in for the defaults, in a pipeline of our own."""
    check_one_source(model, app, settings)
    if app:
        return omni.connect(app, ray_address=ray_address)
    config = load_config(model or "lite", dict(map(parse_override, settings or ())))
    if limits:
        own = omni.Limits.model_validate({**limits, **config.limits.model_dump(exclude_unset=True)})
        config = config.model_copy(update={"limits": own})
    note(f"Starting {config.served_name} ...")
    return omni.Pipeline(config, runtime=runtime.value, ray_address=ray_address)
