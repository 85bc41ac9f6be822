"""The `omni` command. Ray and torch are imported only by the commands that need them."""

import asyncio
import contextlib
import enum
import importlib.util
import json
import signal
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

import omni
from deployments.cli import plan, speech
from deployments.cli.options import (
    MODEL_HELP,
    App,
    Model,
    RayAddress,
    Runtime,
    Settings,
    Voice,
    Where,
    check_one_source,
    check_writable,
    note,
)
from omni.config import load_config, parse_override
from omni.errors import printable
from omni.media.encode import format_of
from omni.models.loading import build_graph, settle
from omni.registry import registered
from omni.runtime.collector import starting_up
from omni.runtime.front.admission import admit
from omni.runtime.local import prefetch
from omni.types.events import collect

app = typer.Typer(
    help="Serve models that listen, think and speak.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Dialect(enum.StrEnum):
    openai = "openai"
    vllm_omni = "vllm-omni"


@app.command()
def run(
    text: Annotated[str | None, typer.Argument(help="What to ask.")] = None,
    audio: Annotated[list[Path] | None, typer.Option(help="A recording to send.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="A picture, for models that see.")] = None,
    video: Annotated[list[Path] | None, typer.Option(help="A video, for models that see.")] = None,
    model: Annotated[str, typer.Option(help=MODEL_HELP)] = "lite",
    voice: Voice = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="Where the speech goes.")] = Path("reply.wav"),
    settings: Settings = None,
    ray_address: RayAddress = None,
    runtime: Where = Runtime.ray,
) -> None:
    """Ask one question: print the answer as it comes, and save its speech."""
    media = {"audio": audio, "image": image, "video": video}
    parts: list[Any] = [{"type": kind, kind: path} for kind, paths in media.items() for path in paths or ()]
    if not (text or parts):
        raise omni.InvalidRequest('there is nothing to ask; try: omni run "Why is the sky blue?"')
    request = omni.Request(messages=[{"role": "user", "content": parts + ([text] if text else [])}], voice=voice)
    format_of(output)
    check_writable(output)
    config = load_config(model, dict(map(parse_override, settings or ())))
    config = settle(config, graph := build_graph(config))
    admit(request, graph, config)  # refuse what can be refused before the wait
    if not ray_address:
        prefetch(graph, config)

    note(f"Starting {config.served_name} ...")
    started = time.monotonic()
    events = []
    with omni.Pipeline(config, runtime=runtime.value, ray_address=ray_address) as pipeline:
        ready = time.monotonic() - started
        with pipeline.stream(request) as stream:
            for event in stream:
                events.append(event)
                if isinstance(event, omni.Transcript):
                    note(f"Heard: {event.text or '(no speech)'}")
                elif isinstance(event, omni.TextDelta):
                    print(printable(event.text), end="", flush=True)
        print(flush=True)
        _report(collect(events), output, ready)


def _report(reply: omni.Reply, output: Path, ready: float) -> None:
    times = {"ready": ready, "first text": reply.timings.first_text, "first audio": reply.timings.first_audio}
    figures = [f"{name} {seconds:.2f} s" for name, seconds in times.items() if seconds is not None]
    cut = " (cut off by the token limit)" if reply.finish_reason == "length" else ""
    note(", ".join([*figures, f"total {reply.timings.total:.2f} s", f"{reply.usage.completion_tokens} tokens{cut}"]))
    for warning in reply.warnings:
        note(f"warning: {warning}")
    if reply.audio is None:
        note(f"The reply has no speech, so {output} was not written.")
        return
    try:
        reply.audio.save(output)
    except OSError as error:
        raise omni.OmniError(f"cannot write {output}: {error.strerror}") from None
    note(f"Wrote {output} ({reply.audio.duration:.1f} s of speech).")


app.command()(speech.transcribe)
app.command()(speech.speak)
app.command()(speech.chat)
app.command()(plan.plan)


@app.command()
def serve(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)] = "lite",
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    api_key: Annotated[str | None, typer.Option(help="Ask clients for this key; OMNI_API_KEY sets it too.")] = None,
    dialect: Annotated[Dialect | None, typer.Option(help="Whose defaults and stream shape /v1 has.")] = None,
    grpc_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Also serve gRPC, on every interface.")
    ] = None,
    metrics_port: Annotated[int | None, typer.Option(min=1, max=65535, help="Where Prometheus can scrape.")] = None,
    name: Annotated[str, typer.Option(help="The Serve application's name.")] = "omni",
    route_prefix: Annotated[str, typer.Option(help="The path that the routes lie under.")] = "/",
    served_model_name: Annotated[str | None, typer.Option(help="The model's name in requests.")] = None,
    settings: Settings = None,
    ray_address: RayAddress = None,
) -> None:
    """Serve the OpenAI API, the Open Inference Protocol and Serve handles, until Ctrl-C."""
    flags = {
        "served_model_name": served_model_name,
        "server.api_key": api_key,
        "server.dialect": dialect and dialect.value,
    }
    overrides = dict(map(parse_override, settings or ()))
    config = load_config(model, overrides | {key: value for key, value in flags.items() if value is not None})
    registered(config)
    config = settle(config, graph := build_graph(config))
    if not ray_address:
        prefetch(graph, config)  # the replica would do it out of sight
    note(f"Starting {config.served_name} ...")
    with starting_up():
        from deployments.server import Place, serving, watch_proxy

    with serving(config, Place(host, port, grpc_port, name, route_prefix, metrics_port), ray_address, note) as url:
        note(f"Serving {config.served_name} at {where_to_call(graph, url)} (Ctrl-C stops it)")
        watch_proxy(note)


def where_to_call(graph: omni.Graph, url: str) -> str:
    if "messages" in graph.inputs:
        return f"{url}/v1, with a page to talk to at {url}/"
    return f"{url}/v1/audio/speech" if "text" in graph.inputs and "audio" in graph.outputs else f"{url}/v2"


@app.command()
def batch(
    source: Annotated[Path, typer.Argument(metavar="IN", help="CSV, TSV, JSON Lines or Parquet; a request a row.")],
    folder: Annotated[Path, typer.Argument(metavar="OUT_DIR", help="Where the Parquet parts go.")],
    model: Model = None,
    app: App = None,
    concurrency: Annotated[int | None, typer.Option(min=1, max=4096, show_default="32 for each pipeline")] = None,
    settings: Settings = None,
    ray_address: RayAddress = None,
    runtime: Where = Runtime.ray,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Copy it to the output; may be repeated.")
    ] = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Do the failed rows again.")] = False,
) -> None:
    """Answer every row of a file. Run it again to do what is left. The exit status is 3 if some rows failed."""
    from deployments.batch.command import run_batch

    check_one_source(model, app, settings)
    with omni.connect(app, ray_address=ray_address) if app else contextlib.nullcontext() as remote:
        config = remote.config if remote else load_config(model or "lite", dict(map(parse_override, settings or ())))

        def start() -> omni.Client:
            return remote or omni.Pipeline(config, runtime=runtime.value, ray_address=ray_address)

        failed = run_batch(source, folder, config, start, concurrency, note, keep or (), retry_failed)
    raise typer.Exit(3 if failed else 0)


@app.command()
def bench(
    url: Annotated[str, typer.Option(help="The server, such as http://127.0.0.1:8000.")],
    requests: Annotated[int, typer.Option(min=1, max=100_000)] = 16,
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=4096, help="Requests at a time.", show_default="1")
    ] = None,
    rate: Annotated[float | None, typer.Option(min=0.001, max=1000, help="Or: requests started each second.")] = None,
    prompt: Annotated[list[str] | None, typer.Option(help="A question; may be repeated.")] = None,
    audio: Annotated[list[Path] | None, typer.Option(help="A spoken one; may be repeated.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1)] = None,
    model: Annotated[str | None, typer.Option(show_default="the server's first")] = None,
    api_key: Annotated[str | None, typer.Option(help="The server's key.")] = None,
    timeout: Annotated[float, typer.Option(min=0.001, max=86_400, help="Seconds for one request.")] = 300,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write all figures here.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw their distributions into this PNG file.")] = None,
) -> None:
    """Load a speech server and report what its users would notice. The exit status is 3 if some requests failed."""
    from deployments.bench import command, report

    if rate and concurrency:
        raise omni.ConfigError("give --rate or --concurrency, not both")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise omni.ConfigError("--plot needs matplotlib; install ray-omni with the extra [notebook]")
    for path in filter(None, [json_file, plot]):
        check_writable(path)
    prompts = command.contents(prompt or (), audio or ())
    fields = {key: value for key, value in [("model", model), ("max_tokens", max_tokens)] if value}
    summary = asyncio.run(command.run_bench(url, api_key, prompts, fields, requests, concurrency or 1, rate, timeout))
    print(printable(report.table(summary)))
    if json_file:
        json_file.write_text(json.dumps(summary, indent=1))
    if plot:
        report.plot(summary, plot)
    raise typer.Exit(3 if summary["failed"] else 0)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinds, so that everything is stopped
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app()
    except omni.OmniError as error:
        note(f"error: {error}")
        sys.exit(1)
