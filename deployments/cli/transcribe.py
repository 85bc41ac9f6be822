"""Recordings to text or subtitles, one after the other."""

import json
import shutil
import tempfile
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import omni
from deployments import transcripts, voice
from deployments.cli.options import check_writable, note, progress_bar
from omni.errors import printable
from omni.types.events import collect

# For a pipeline of the command's own, which has no other users to protect. Four hours of sound take 0.9 GB.
LIMITS = {"max_audio_seconds": 4 * 3600, "max_input_mb": 2048, "request_timeout": 86_400, "idle_timeout": 86_400}
_OF_THE_COMMAND = ("timestamps", "language", "translate")  # what would be wrong with every file


@dataclass(frozen=True)
class TranscribeOptions:
    format: str
    language: str | None
    prompt: str | None
    translate: bool


def targets(files: Sequence[Path], folder: Path, format: str) -> dict[Path, Path]:
    """The file in `folder` for each recording."""
    found = {file: folder / f"{file.stem}.{'txt' if format == 'text' else format}" for file in files}
    taken = {file.resolve(): file for file in files}
    for file, target in found.items():
        if other := taken.get(target.resolve()):
            raise omni.ConfigError(f"the result of {file} would overwrite {other} or its result; rename one of them")
        taken[target.resolve()] = file
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(b"\n")  # a full disk still takes an empty file
    except OSError as error:
        raise omni.ConfigError(f"cannot write in {folder}: {error.strerror}; name another folder") from None
    for target in found.values():
        check_writable(target)
    return found


def transcribe_all(
    client: omni.Client, files: Sequence[Path], outputs: dict[Path, Path], options: TranscribeOptions
) -> int:
    """Returns how many failed. What has no place in `outputs` is printed."""
    failed = 0
    for file in files:
        try:
            reply = _transcribe(client, file, options)
            result = _formatted(reply, file, options)
            if file in outputs:
                _save(result, outputs[file])
        except (omni.OmniError, OSError) as error:
            if getattr(error, "param", None) in _OF_THE_COMMAND:
                raise
            note(f"error: {file}: {error}")
            failed += 1
            continue
        for warning in reply.warnings:
            note(f"warning: {file}: {warning}")
        if reply.finish_reason == "length":
            note(f"warning: {file}: a token limit cut the text short")
        if not voice.transcript_of(reply):
            note(f"warning: {file}: no speech was heard")
        if file in outputs:
            note(f"Wrote {outputs[file]}.")
        else:
            heading = f"==> {file} <==\n" if len(files) > 1 and options.format != "json" else ""
            print(printable(heading + result), end="", flush=True)
    return failed


def _save(result: str, target: Path) -> None:
    """An earlier file stays until the new one is whole."""
    target = target.resolve()  # so that a link stays one
    unfinished = target.with_name(f".{uuid.uuid4().hex}.unfinished")
    try:
        unfinished.write_text(result, "utf-8", "replace")
        if target.exists():
            shutil.copymode(target, unfinished)
        unfinished.replace(target)
    except OSError as error:
        raise omni.OmniError(f"cannot write {target}: {error.strerror}") from None
    finally:
        unfinished.unlink(missing_ok=True)


def _transcribe(client: omni.Client, file: Path, options: TranscribeOptions) -> omni.Reply:
    request = voice.transcription_request(client, file, options.language, options.prompt, options.translate)
    timed = options.format in ("srt", "vtt") or (options.format == "json" and voice.has_listener(client))
    events = []
    with progress_bar(file, unit="s") as bar, transcripts.follow(client, request, timestamps=timed) as stream:
        for event in stream:
            if isinstance(event, omni.TensorDelta):
                bar.total = round(event.value[-1]["duration"])
                bar.update(round(event.value[-1]["heard"]) - bar.n)
            else:
                events.append(event)
    return collect(events)


def _formatted(reply: omni.Reply, file: Path, options: TranscribeOptions) -> str:
    if options.format == "text":
        return voice.transcript_of(reply) + "\n"
    if options.format == "json":
        body = {"file": str(file), "text": voice.transcript_of(reply)}
        times = transcripts.verbose(reply.transcripts[0], options.translate, True) if reply.transcripts else {}
        return json.dumps(body | times) + "\n"
    return (transcripts.srt if options.format == "srt" else transcripts.vtt)(reply.transcripts[0].segments)
