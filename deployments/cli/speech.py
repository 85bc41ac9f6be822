"""The commands that transcribe, speak and chat."""

import contextlib
import enum
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

import omni
from deployments.cli.options import (
    App,
    Model,
    RayAddress,
    Runtime,
    Settings,
    Voice,
    Where,
    check_writable,
    note,
    open_client,
)
from omni.media.encode import format_of


class Format(enum.StrEnum):
    text = "text"
    srt = "srt"
    vtt = "vtt"
    json = "json"


def transcribe(
    files: Annotated[list[Path], typer.Argument(help="Recordings, or videos with sound.", readable=False)],
    format: Annotated[Format, typer.Option(help="json has the times of segments and words.")] = Format.text,
    output_dir: Annotated[
        Path | None, typer.Option("--output-dir", "-o", help="Write a file for each here, rather than print it.")
    ] = None,
    language: Annotated[str | None, typer.Option(help="A code such as de.", show_default="recognised")] = None,
    prompt: Annotated[str | None, typer.Option(help="Names to spell right.")] = None,
    translate: Annotated[bool, typer.Option("--translate", help="Write English, whatever is spoken.")] = False,
    model: Model = None,
    app: App = None,
    settings: Settings = None,
    ray_address: RayAddress = None,
    runtime: Where = Runtime.ray,
) -> None:
    """Write down what is said. A bad file is reported, the others are done, and the exit status is then 1."""
    from deployments.cli.transcribe import LIMITS, Options, targets, transcribe_all

    missing = [file for file in files if not os.path.isfile(file)]
    for file in missing:
        note(f"error: {file}: there is no such file")
    failed = len(missing)
    if files := [file for file in dict.fromkeys(files) if file not in missing]:
        outputs = targets(files, output_dir, format) if output_dir else {}
        with open_client(model, app, settings, ray_address, runtime, LIMITS) as client:
            failed += transcribe_all(client, files, outputs, Options(format, language, prompt, translate))
    raise typer.Exit(1 if failed else 0)


def speak(
    text: Annotated[str | None, typer.Argument(help="What to say.", show_default="standard input")] = None,
    file: Annotated[Path | None, typer.Option(help="A text file to say, such as a book.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .wav, .flac, .mp3, .opus or .aac.")] = Path(
        "speech.wav"
    ),
    voice: Voice = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same speech.")] = None,
    model: Model = None,
    app: App = None,
    settings: Settings = None,
    ray_address: RayAddress = None,
    runtime: Where = Runtime.ray,
    ref_audio: Annotated[Path | None, typer.Option(help="A clip of a voice to clone, 1 to 30 s long.")] = None,
    ref_text: Annotated[str | None, typer.Option(help="What the clip says.")] = None,
    instructions: Annotated[str | None, typer.Option(help="How to speak, for a model that can be told.")] = None,
    language: Annotated[str | None, typer.Option(help="Such as German, for a model that can be told.")] = None,
) -> None:
    """Say a text of any length into a file."""
    from deployments.cli.speak import read_text, speak_to_file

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
    elif text == "-" or (text is None and not sys.stdin.isatty()):
        text = read_text(sys.stdin.buffer, "the standard input")
    if not (text and text.strip()):
        raise omni.InvalidRequest('there is nothing to say; try: omni speak "Good morning." -o morning.mp3')
    told = {name: value for name, value in [("instructions", instructions), ("language", language)] if value}
    clip = omni.Request(ref_audio=ref_audio).ref_audio  # read once, and before the wait
    fields = {"voice": voice, "seed": seed, "ref_audio": clip, "ref_text": ref_text}
    with open_client(model, app, settings, ray_address, runtime) as client:
        seconds = speak_to_file(client, text, output, fields | ({"sampling": {"talker": told}} if told else {}))
    note(f"Wrote {output} ({seconds:.1f} s of speech).")


def chat(
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    voice: Voice = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Do not speak the replies.")] = False,
    model: Model = None,
    app: App = None,
    settings: Settings = None,
    ray_address: RayAddress = None,
    runtime: Where = Runtime.ray,
) -> None:
    """Take turns in the terminal. Replies are spoken where there is a player."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` editing and a history)

    with open_client(model, app, settings, ray_address, runtime) as client:
        client.chat(speak=not quiet, voice=voice, messages=[{"role": "system", "content": system}] if system else [])
