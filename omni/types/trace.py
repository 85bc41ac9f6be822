"""Where one request's time went."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from omni.errors import ConfigError

FORMAT_VERSION = 1
MAX_SPANS = 100_000  # of one request in one stage; later ones are left out
KINDS = {"queue": "#cbd5e1", "prepare": "#f59e0b", "step": "#2563eb", "handoff": "#16a34a"}  # with their colours


class Span(NamedTuple):
    stage: str  # for a handoff the receiver, which may be "front"
    kind: str
    start: float  # seconds since the request was submitted
    end: float
    size: int = 0  # the requests in a step, or the bytes of a handoff


@dataclass(frozen=True, repr=False)
class Trace:
    request_id: str
    spans: tuple[Span, ...]  # by start

    def __repr__(self) -> str:
        return f"<Trace of {len(self.spans)} spans: see table(), plot() and save()>"

    @property
    def stages(self) -> list[str]:
        return sorted(dict.fromkeys(span.stage for span in self.spans), key="front".__eq__)

    def table(self) -> Any:
        """A pyarrow.Table with a row for each span."""
        import pyarrow as pa

        types = [pa.string(), pa.string(), pa.float64(), pa.float64(), pa.int64()]
        schema = pa.schema(list(zip(Span._fields, types, strict=True)), {"ray_omni.trace": str(FORMAT_VERSION)})
        return pa.Table.from_pylist([span._asdict() for span in self.spans], schema)

    def plot(self) -> Any:
        """A timeline with a row for each stage. Returns matplotlib's axes."""
        try:
            from matplotlib import patches, pyplot
        except ImportError:
            raise ConfigError("plotting needs matplotlib; install ray-omni with the extra [notebook]") from None
        stages = self.stages
        _, axes = pyplot.subplots(figsize=(9, 1.2 + 0.5 * len(stages)), layout="constrained")
        for row, stage in enumerate(stages):
            for kind, colour in KINDS.items():
                bars = [(span.start, span.end - span.start) for span in self.spans if span[:2] == (stage, kind)]
                place = (row - 0.42, 0.1) if kind == "handoff" else (row - 0.3, 0.6)
                axes.broken_barh(bars, place, color=colour, linewidth=0.5 if kind == "handoff" else 0)
        axes.set(yticks=range(len(stages)), yticklabels=stages, ylim=(len(stages) - 0.5, -0.6), xlabel="seconds")
        key = [patches.Patch(color=colour, label=kind) for kind, colour in KINDS.items()]
        axes.legend(handles=key, ncols=len(key), loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
        return axes

    def save(self, path: str | os.PathLike[str]) -> None:
        """In Chrome's trace format, which Perfetto opens. Each stage is a process, and each kind of span a thread."""
        stages = self.stages
        kinds = list(KINDS)
        events: list[dict[str, Any]] = []
        for pid, stage in enumerate(stages, 1):
            events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": stage}})
        for number, span in enumerate(self.spans):
            pid = stages.index(span.stage) + 1
            event = {"name": span.kind, "cat": span.stage, "pid": pid, "tid": 10 * pid + kinds.index(span.kind)}
            event |= {"ts": 1e6 * span.start, "args": span._asdict()}
            if span.kind == "handoff":  # they overlap, which only asynchronous events may
                ident = {"id2": {"local": hex(number)}}
                events += [event | ident | {"ph": "b"}, event | ident | {"ph": "e", "ts": 1e6 * span.end, "args": {}}]
            else:
                events.append(event | {"ph": "X", "dur": 1e6 * (span.end - span.start)})
        about = {"ray_omni.trace": FORMAT_VERSION, "request_id": self.request_id}
        Path(path).write_text(json.dumps({"traceEvents": events, "otherData": about}))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Trace":
        try:
            data = json.loads(Path(path).read_bytes())
            if data["otherData"]["ray_omni.trace"] != FORMAT_VERSION:
                raise ConfigError(f"{path} is not in trace format {FORMAT_VERSION}; upgrade ray-omni to read it")
            spans = tuple(Span(**event["args"]) for event in data["traceEvents"] if event["ph"] in "Xb")
            return cls(data["otherData"]["request_id"], spans)
        except (ValueError, KeyError, TypeError):
            raise ConfigError(f"{path} is not a trace that ray-omni saved") from None
