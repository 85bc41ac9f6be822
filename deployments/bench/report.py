"""Results as figures, a table and a plot."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deployments.bench.load import Result
from omni.media.playback import Player

FORMAT_VERSION = 1
_MEASURES = {
    "first_token": "First token, s",
    "first_audio": "First audio, s",
    "real_time_factor": "Real-time factor",
    "gap_seconds": "Gaps in a reply, s",
}


def gaps(arrivals: Sequence[tuple[float, float]]) -> list[float]:
    player = Player()
    return [gap for when, seconds in arrivals if (gap := player.add(when, seconds))]


def summarize(results: Sequence[Result], seconds: float) -> dict[str, Any]:
    """Percentiles are of the requests that succeeded. The others are counted, and their time is in the throughput."""
    rows: list[dict[str, Any]] = []
    for result in results:
        row: dict[str, Any] = {"error": result.error, "total": result.total}
        if not result.error:
            audio = sum(length for _, length in result.arrivals)
            silences = gaps(result.arrivals)
            row |= {"first_token": result.first_text, "first_audio": result.arrivals[0][0], "audio_seconds": audio}
            row |= {"real_time_factor": result.total / audio if audio else None}
            row |= {"gaps": len(silences), "gap_seconds": sum(silences)}
        rows.append(row)
    summary: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "requests": len(rows),
        "failed": sum(bool(row["error"]) for row in rows),
        "errors": dict(Counter(row["error"] for row in rows if row["error"])),
        "seconds": seconds,
        "audio_per_second": sum(row.get("audio_seconds", 0) for row in rows) / seconds,
        "replies_with_gaps": sum(bool(row.get("gaps")) for row in rows),
    }
    for name in _MEASURES:
        values = [row[name] for row in rows if row.get(name) is not None]
        summary[name] = {f"p{part}": float(np.percentile(values, part)) for part in (50, 95)} if values else None
    return summary | {"each": rows}


def table(summary: dict[str, Any]) -> str:
    lines = [f"{'':20}{'p50':>8}{'p95':>8}"]
    for name, label in _MEASURES.items():
        if summary[name]:
            lines.append(f"{label:20}{summary[name]['p50']:8.2f}{summary[name]['p95']:8.2f}")
    lines.append(
        f"{summary['requests']} requests in {summary['seconds']:.1f} s: {summary['failed']} failed, "
        f"{summary['replies_with_gaps']} had gaps; {summary['audio_per_second']:.2f} s of audio per second"
    )
    return "\n".join([*lines, *(f"{count} x {error}" for error, count in list(summary["errors"].items())[:5])])


def plot(summary: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3), layout="constrained")
    for axes, (name, label) in zip(figure.subplots(1, len(_MEASURES), sharey=True), _MEASURES.items(), strict=True):
        values = sorted(row[name] for row in summary["each"] if row.get(name) is not None)
        axes.step(values, np.arange(1, len(values) + 1) / summary["requests"], ".-", where="post")
        axes.set(xlabel=label, ylim=(0, 1.03))
    figure.supylabel("Part of all requests")
    figure.suptitle(f"{summary['requests']} requests, {summary['failed']} failed")
    figure.savefig(path, format="png")
