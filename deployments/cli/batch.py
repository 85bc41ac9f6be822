"""`omni batch`, from the input file to the closing summary."""

import asyncio
import contextlib
import time
from pathlib import Path

import omni
from deployments.batch.feed import feed, settings_of
from deployments.batch.parts import Parts
from deployments.batch.rows import OUTPUTS
from deployments.batch.survey import survey
from deployments.batch.wav import AUDIO_FOLDER, write_wav_files
from deployments.cli.options import PipelineOptions, note, progress_bar


def run_batch(
    options: PipelineOptions,
    path: Path,
    folder: Path,
    concurrency: int | None,
    keep: list[str],
    retry_failed: bool,
    wav: bool,
) -> int:
    """Returns how many rows have failed, in this run or an earlier one. A pipeline starts only if rows are left."""
    source = survey(path, sorted(set(keep) - {"id"}))
    modified = path.stat().st_mtime_ns
    with contextlib.ExitStack() as stack:
        remote = stack.enter_context(options.open()) if options.app else None
        config = remote.config if remote else options.config()
        parts = stack.enter_context(Parts(folder, source, settings_of(config), retry_failed))
        before = len(parts.done)
        seconds = 0.0
        if before < source.count:
            seconds = _run_rows(remote or stack.enter_context(options.open()), parts, concurrency)
    if len(parts.done) != source.count or path.stat().st_mtime_ns != modified:
        raise omni.OmniError(f"{path} changed during the run; do it again, into a new folder")
    for error in parts.first_errors:
        note(error)
    earlier = f", {before} done earlier" if before else ""
    note(
        f"{source.count} rows in {folder}: {source.count - before} in {seconds:.1f} s{earlier}, {parts.failed} failed."
    )
    if wav:
        note(f"{write_wav_files(folder)} WAV files in {folder / AUDIO_FOLDER}.")
    return parts.failed


def _run_rows(client: omni.Client, parts: Parts, concurrency: int | None) -> float:
    """Returns the seconds that they took."""
    if others := set(client.signature().outputs) - set(OUTPUTS):
        raise omni.ConfigError(f"the table has no column for this model's output {min(others)}; call it from Python")
    began = time.monotonic()
    try:
        with progress_bar(parts.source.path, total=parts.source.count, initial=len(parts.done), unit="row") as bar:
            asyncio.run(feed(client, parts, concurrency, lambda _: bar.update()))
    except omni.OmniError as error:
        raise omni.OmniError(f"{error}. The same command will do the rows that are left") from None
    return time.monotonic() - began
