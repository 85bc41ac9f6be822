"""One run, from the input file to the closing summary."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

import omni
from deployments.batch.feed import feed, settings_of
from deployments.batch.parts import Parts
from deployments.batch.rows import OUTPUTS
from deployments.batch.survey import survey

SHOWN_ERRORS = 5


def run_batch(
    source: Path,
    folder: Path,
    config: omni.Config,
    start: Callable[[], omni.Client],
    at_once: int | None,
    note: Callable[[str], None],
    keep: Sequence[str] = (),
    retry_failed: bool = False,
) -> int:
    """Returns how many rows have failed, in this run or an earlier one. `start` is called only if rows are left."""
    keep = sorted(set(keep) - {"id"})
    found = survey(source, keep)
    total = found.count
    stamp = source.stat()
    errors: list[str] = []
    with Parts(folder, found, settings_of(config), retry_failed) as parts, contextlib.ExitStack() as stack:
        before = len(parts.done)
        began = time.monotonic()
        if before < total:
            client = stack.enter_context(start())
            console = Console(stderr=True)
            for name in set(client.signature().outputs) - set(OUTPUTS):
                raise omni.ConfigError(f"the table has no column for this model's output {name}; call it from Python")
            columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
            progress = stack.enter_context(Progress(*columns, console=console, disable=not console.is_terminal))
            bar = progress.add_task("", total=total, completed=before)
            began = time.monotonic()

            def report(result: dict[str, Any]) -> None:
                progress.advance(bar)
                if "error" in result and len(errors) < SHOWN_ERRORS:
                    errors.append(result["error"])

            try:
                asyncio.run(feed(client, source, parts, at_once, report))
            except omni.OmniError as error:
                raise omni.OmniError(f"{error}. The same command will do the rows that are left") from None
        seconds = time.monotonic() - began
    if len(parts.done) != total or source.stat().st_mtime_ns != stamp.st_mtime_ns:
        raise omni.OmniError(f"{source} changed during the run; do it again, into a new folder")
    for problem in errors:
        note(problem)
    earlier = f", {before} done earlier" if before else ""
    note(f"{total} rows in {folder}: {total - before} in {seconds:.1f} s{earlier}, {parts.failed} failed.")
    return parts.failed
