"""The `omni` command. Ray, torch and the media libraries are imported only by the commands that need them."""

import asyncio
import contextlib
import importlib.util
import json
import os
import signal
import stat
import sys
import time
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import omni
from deployments.cli.options import (
    MODEL_HELP,
    Overrides,
    PipelineOptions,
    RayAddress,
    Voice,
    check_writable,
    given,
    note,
    with_pipeline_options,
)
from deployments.settings import model_configs
from omni.errors import printable
from omni.graph.voices import REFERENCE, REFERENCE_CLIP
from omni.media.devices import check_device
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

Model = Annotated[str, typer.Argument(help=MODEL_HELP)]
Format = Literal["text", "srt", "vtt", "json"]
Dialect = Literal["openai", "vllm-omni"]
SoundFile = Annotated[Path, typer.Option("--output", "-o", help="For the speech: a .wav, .flac, .mp3, .opus or .aac.")]


@app.command()
@with_pipeline_options
def run(
    options: PipelineOptions,
    text: Annotated[str | None, typer.Argument(help="What to ask.")] = None,
    audio: Annotated[list[Path] | None, typer.Option(help="A recording to send.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="A picture, for models that see.")] = None,
    video: Annotated[list[Path] | None, typer.Option(help="A video, for models that see.")] = None,
    voice: Voice = None,
    output: SoundFile = Path("reply.wav"),
) -> None:
    """Ask one question: print the answer as it comes, and save its speech."""
    media = {"audio": audio, "image": image, "video": video}
    parts: list[Any] = [{"type": kind, kind: path} for kind, paths in media.items() for path in paths or ()]
    if not (text or parts):
        raise omni.InvalidRequest('there is nothing to ask; try: omni run "Why is the sky blue?"')
    if text:
        parts.append(text)
    request = omni.Request(messages=[{"role": "user", "content": parts}], voice=voice)
    format_of(output)
    check_writable(output)
    if not options.app:
        graph, config = options.load()
        admit(request, graph, config)  # refuse what can be refused before the wait
        if not options.ray_address:
            prefetch(graph, config)

    started = time.monotonic()
    events = []
    with options.open() as client:
        ready = time.monotonic() - started
        writes_text = "text" in client.signature().outputs
        with client.stream(request) as stream:
            for event in stream:
                events.append(event)
                if isinstance(event, omni.Transcript) and writes_text:
                    note(f"Heard: {event.text or '(no speech)'}")
                elif isinstance(event, omni.TextDelta | omni.Transcript):  # a listener's answer is its transcript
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


@app.command()
@with_pipeline_options
def transcribe(
    options: PipelineOptions,
    files: Annotated[
        list[Path] | None, typer.Argument(help="Recordings, or videos with sound.", readable=False)
    ] = None,
    live: Annotated[bool, typer.Option("--live", help="Listen to the microphone, or to a pipe.")] = False,
    format: Annotated[Format, typer.Option(help="json has the times of segments and words.")] = "text",
    output_dir: Annotated[
        Path | None, typer.Option("--output-dir", "-o", help="Write a file for each here, rather than print it.")
    ] = None,
    language: Annotated[str | None, typer.Option(help="A code such as de.", show_default="recognised")] = None,
    prompt: Annotated[str | None, typer.Option(help="Names to spell right.")] = None,
    translate: Annotated[bool, typer.Option("--translate", help="Write English, whatever is spoken.")] = False,
) -> None:
    """Write down what is said. A bad file is reported, the others are done, and the exit status is then 1."""
    from deployments.cli.transcribe import LIMITS, TranscribeOptions, targets, transcribe_all

    wanted = TranscribeOptions(format, language, prompt, translate)
    if live:
        from deployments.cli.live import microphone, piped, transcribe_live

        if output_dir or format in ("srt", "vtt") or files not in (None, [], [Path("-")]):
            raise omni.ConfigError("--live prints text or json from the microphone or a pipe; drop the files and -o")
        from_pipe = files or stat.S_IFMT(os.fstat(0).st_mode) in (stat.S_IFIFO, stat.S_IFREG)
        if not from_pipe:
            _need_device("input", "pipe the sound in")
        with options.open(["audio"], ["transcript"], **LIMITS) as client:
            transcribe_live(client, piped() if from_pipe else microphone(), wanted)
        return
    if not files:
        raise omni.InvalidRequest("name a recording, or say --live for the microphone")
    missing = [file for file in files if not os.path.isfile(file)]
    for file in missing:
        note(f"error: {file}: there is no such file")
    failed = len(missing)
    if files := [file for file in dict.fromkeys(files) if file not in missing]:
        outputs = targets(files, output_dir, format) if output_dir else {}
        with options.open(["messages", "clips"], ["transcript", "text"], **LIMITS) as client:
            failed += transcribe_all(client, files, outputs, wanted)
    raise typer.Exit(1 if failed else 0)


def _need_device(kind: Literal["input", "output"], instead: str) -> None:
    try:
        check_device(kind)
    except omni.ConfigError as advice:
        raise omni.ConfigError(f"there is no sound {kind}; {advice}, or {instead}") from None


@app.command()
@with_pipeline_options
def speak(
    options: PipelineOptions,
    text: Annotated[
        str | None, typer.Argument(help="What to say; - for a pipe, as it comes.", show_default="standard input")
    ] = None,
    file: Annotated[Path | None, typer.Option(help="A text file to say, such as a book.")] = None,
    output: SoundFile = Path("speech.wav"),
    play: Annotated[bool, typer.Option("--play", help="Also play it, as it is made.")] = False,
    voice: Voice = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same speech.")] = None,
    ref_audio: Annotated[Path | None, typer.Option(help="A clip of a voice to clone, 1 to 30 s long.")] = None,
    ref_text: Annotated[str | None, typer.Option(help="What the clip says.")] = None,
    instructions: Annotated[str | None, typer.Option(help="How to speak, for a model that can be told.")] = None,
    language: Annotated[str | None, typer.Option(help="Such as German, for a model that can be told.")] = None,
) -> None:
    """Say a text of any length into a file."""
    from deployments.cli.speak import piped_text, read_text, speak_to_file
    from deployments.cli.transcribe import LIMITS

    format_of(output)
    check_writable(output)
    if text is not None and file:
        raise omni.InvalidRequest("give a text or --file, not both")
    if file:
        try:
            with file.open("rb") as source:
                text = read_text(source, str(file))
        except OSError as error:
            raise omni.InvalidRequest(f"cannot read {file}: {error.strerror}") from None
    elif text is None and not sys.stdin.isatty():
        text = read_text(sys.stdin.buffer, "the standard input")
    if not (text and text.strip()):
        raise omni.InvalidRequest('there is nothing to say; try: omni speak "Good morning." -o morning.mp3')
    if play:
        _need_device("output", "drop --play")
    clip = omni.Request(ref_audio=ref_audio).ref_audio  # read once, and before the wait
    fields = given(voice=voice, seed=seed, ref_audio=clip, ref_text=ref_text)
    if instructions or language:
        fields["sampling"] = {"talker": given(instructions=instructions, language=language)}
    # A voice's clip that comes without its words needs the listener.
    inputs = ["text", REFERENCE] if ref_text else ["text", REFERENCE, REFERENCE_CLIP]
    with options.open(inputs, ["audio"], idle_timeout=LIMITS["idle_timeout"]) as client:
        seconds = speak_to_file(client, piped_text() if text == "-" and not file else text, output, fields, play)
    note(f"Wrote {output} ({seconds:.1f} s of speech).")


@app.command()
@with_pipeline_options
def chat(
    options: PipelineOptions,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    voice: Voice = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Do not speak the replies.")] = False,
    talk: Annotated[bool, typer.Option("--talk", help="Speak your turns, in place of typing them.")] = False,
) -> None:
    """Take turns in the terminal. Replies are spoken where there is a sound device."""
    if talk:
        from deployments.cli import live
        from omni.client.chat import can_play

        if options.app:
            raise omni.ConfigError("--talk starts a pipeline of its own; drop --app, or talk to that server's page")
        _need_device("input", "drop --talk")
        speaks = not quiet and can_play()
        with options.open() as pipeline, contextlib.suppress(KeyboardInterrupt):
            assert isinstance(pipeline, omni.Pipeline)
            asyncio.run(live.talk(pipeline, system, voice, speaks and "audio" in pipeline.graph.outputs))
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` editing and a history)

    with options.open() as client:
        client.chat(speak=not quiet, voice=voice, messages=[{"role": "system", "content": system}] if system else [])


@app.command()
def plan(
    model: Model = "lite",
    gpus: Annotated[
        str | None,
        typer.Option(metavar="GB,GB", help="Each card's memory, such as 24,24.", show_default="this machine's"),
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Say where each stage would go and how many can speak at once, or what would fit. No weights are downloaded."""
    from deployments.cli.plan import print_plan

    print_plan(PipelineOptions(model, overrides=overrides), gpus)


@app.command()
def serve(
    model: Model = "lite",
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    api_key: Annotated[str | None, typer.Option(help="Ask clients for this key; OMNI_API_KEY sets it too.")] = None,
    ssl_certfile: Annotated[Path | None, typer.Option(help="A PEM certificate, to serve HTTPS.")] = None,
    ssl_keyfile: Annotated[Path | None, typer.Option(help="The certificate's key.")] = None,
    dialect: Annotated[Dialect | None, typer.Option(help="Whose defaults and stream shape /v1 has.")] = None,
    grpc_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Also serve gRPC, on every interface.")
    ] = None,
    metrics_port: Annotated[int | None, typer.Option(min=1, max=65535, help="Where Prometheus can scrape.")] = None,
    name: Annotated[str, typer.Option(help="The Serve application's name.")] = "omni",
    route_prefix: Annotated[str, typer.Option(help="The path that the routes lie under.")] = "/",
    served_model_name: Annotated[str | None, typer.Option(help="The model's name in requests.")] = None,
    overrides: Overrides = None,
    ray_address: RayAddress = None,
) -> None:
    """Serve the OpenAI API, the Open Inference Protocol and Serve handles, until Ctrl-C."""
    flags = {"served_model_name": served_model_name, "server.api_key": api_key, "server.dialect": dialect}
    graph, config = PipelineOptions(model, overrides=overrides).load(given(**flags))
    configs = model_configs(config)
    for each in configs:
        its_graph = graph if each is config else build_graph(each)
        registered(each)
        if not ray_address:
            prefetch(its_graph, settle(each, its_graph))  # the replica would do it out of sight
    names = ", ".join(each.served_name for each in configs)
    note(f"Starting {names} ...")
    with starting_up():
        from deployments.server import ServeOptions, serving, watch_proxy

    options = ServeOptions(host, port, grpc_port, name, route_prefix, metrics_port, ssl_certfile, ssl_keyfile)
    with serving(config, options, ray_address, note) as url:
        note(f"Serving {names} at {where_to_call(graph, url)} (Ctrl-C stops it)")
        watch_proxy(note)


def where_to_call(graph: omni.Graph, url: str) -> str:
    from deployments.http.models import is_duplex

    if is_duplex(graph):
        return f"{url}/v1/live/sessions and {url}/api/chat, with a page to talk to at {url}/"
    if "messages" in graph.inputs:
        return f"{url}/v1, with a page to talk to at {url}/"
    if "text" in graph.inputs and "audio" in graph.outputs:
        return f"{url}/v1/audio/speech"
    return f"{url}/v1/audio/transcriptions" if "clips" in graph.inputs else f"{url}/v2"


@app.command()
@with_pipeline_options
def batch(
    options: PipelineOptions,
    source: Annotated[Path, typer.Argument(metavar="IN", help="CSV, TSV, JSON Lines or Parquet; a request a row.")],
    folder: Annotated[Path, typer.Argument(metavar="OUT_DIR", help="Where the Parquet parts go.")],
    concurrency: Annotated[int | None, typer.Option(min=1, max=4096, show_default="32 for each pipeline")] = None,
    keep: Annotated[list[str] | None, typer.Option(help="A column to copy to the output; may be repeated.")] = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Do the failed rows again.")] = False,
    wav: Annotated[bool, typer.Option("--wav", help="Also write each row's speech to OUT_DIR/_audio/ID.wav.")] = False,
) -> None:
    """Answer every row of a file. Run it again to do what is left. The exit status is 3 if some rows failed."""
    from deployments.cli.batch import run_batch

    failed = run_batch(options, source, folder, concurrency, keep or [], retry_failed, wav)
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
    fields = given(model=model, max_tokens=max_tokens)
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
