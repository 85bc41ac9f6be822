"""What a release promises, and files as it wrote them. In a checkout of that release: python PATH/record.py FOLDER"""

import inspect
import json
import pickle
import shutil
import sys
import tomllib
from pathlib import Path

import pydantic
import typer

import omni
from deployments import app, cli, web
from deployments.batch import parts
from deployments.kserve import grpc
from omni.config import ControllerConfig, Limits, ServerConfig, StageConfig, load_config

PIPELINE = """version: 1
model: tests.toys:graph
system_prompt: Count.
controllers:
  short: {use: budget, limit: 40}
stages:
  talker: {replicas: 2, threads: 1}
server: {dialect: vllm-omni}
limits: {max_requests: 16}
"""


def parameters(function):
    try:
        given = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name + "?" * (each.default is not each.empty) for each in given if each.kind != each.VAR_KEYWORD]


def describe(value):
    """Its parameters in order, and those of each public method."""
    if inspect.isclass(value) and issubclass(value, pydantic.BaseModel):
        return {"": [name + "?" for name in value.model_fields]}
    own = [vars(base) for base in getattr(value, "__mro__", ()) if base.__module__.startswith("omni")]
    members = {name for names in own for name in names if not name.startswith("_")}
    return {"": parameters(value)} | {name: parameters(getattr(value, name)) for name in sorted(members)}


def routes():
    def flat(found):
        for route in found:
            inner = getattr(route, "original_router", None)
            if inner is None:
                yield from (f"{method} {route.path}" for method in getattr(route, "methods", None) or ["WS"])
            else:
                yield from (each.replace(" ", " " + route.include_context.prefix, 1) for each in flat(inner.routes))

    with omni.Pipeline("tests.toys:graph", runtime="local") as pipeline:
        return sorted(set(flat(web.create_app(pipeline).routes)))


def lists():
    project = tomllib.loads((Path(omni.__file__).parents[1] / "pyproject.toml").read_text())["project"]
    commands = typer.main.get_command(cli.app).commands
    return {
        "names": sorted(omni.__all__),
        "controllers": omni.controllers.__all__,
        "entry points": [
            " ".join(each) for each in (project["scripts"] | project["entry-points"]["omni.families"]).items()
        ],
        "flags": [
            f"{name} {flag}" for name, each in commands.items() for option in each.params for flag in option.opts
        ],
        "routes": routes(),
    }


def record(folder):
    values = [getattr(omni, name) for name in omni.__all__ if name != "controllers"]
    values += [StageConfig, ControllerConfig, ServerConfig, Limits, app.build, grpc.add_to_server]
    calls = {f"{value.__module__}:{value.__name__}": describe(value) for value in values}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in (lists() | calls).items())
    (folder / "surface.json").write_text("{\n" + lines + "\n}\n")
    (folder / "pipeline.yaml").write_text(PIPELINE)
    (folder / "config.json").write_text(
        load_config(folder / "pipeline.yaml").model_dump_json(exclude={"served_model_name"})
    )
    with omni.Pipeline("tests.toys:graph", runtime="local") as pipeline:
        reply = pipeline.generate("2", trace=True, taps=["talker->codec"])
    reply.trace.save(folder / "trace.json")
    (folder / "reply.pickle").write_bytes(
        pickle.dumps([reply, omni.Request(messages=[{"role": "user", "content": "2"}])])
    )
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"{n} 0.05"}) + "\n" for n in range(1, 5)))
    shutil.rmtree(folder / "batch", ignore_errors=True)
    parts.PART_SECONDS = 0
    flags = ["--model", "tests.toys:graph", "--runtime", "local", "--concurrency", "1"]
    cli.app(["batch", str(folder / "rows.jsonl"), str(folder / "batch"), *flags], standalone_mode=False)
    for part in sorted((folder / "batch").glob("*.parquet"), key=lambda path: path.stat().st_mtime_ns)[2:]:
        part.unlink()  # as if it had been killed half-way


if __name__ == "__main__":
    record(Path(sys.argv[1]))
