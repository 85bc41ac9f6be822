"""How streams and pipelines show in Jupyter."""

import sys
import time
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from html import escape
from typing import Any, Protocol

from omni.errors import OmniError
from omni.graph.graph import Signature
from omni.types import html
from omni.types.events import AudioDelta, Event, TextDelta, collect

REFRESH_SECONDS = 0.1


class Closable(Protocol):
    def close(self) -> None: ...


_made_by: weakref.WeakKeyDictionary[Closable, tuple[str, int]] = weakref.WeakKeyDictionary()  # (cell, its run)


def close_with_cell(client: Closable) -> None:
    """Close what an earlier run of the running cell made, and remember `client` for the next."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return
    metadata = (getattr(shell, "parent_header", None) or {}).get("metadata", {})
    cell = metadata.get("cellId") or shell.history_manager.input_hist_raw[-1]  # not every front end names its cells
    for earlier, (other, run) in list(_made_by.items()):
        if other == cell and run != shell.execution_count:
            del _made_by[earlier]
            earlier.close()
    _made_by[client] = (cell, shell.execution_count)


def show_live(stream: AbstractContextManager[Iterable[Event]]) -> None:
    """Text as it comes, and then the whole reply. An interrupt cancels the request."""
    from IPython.display import display

    cell = display({"text/html": html.aside("…"), "text/plain": "…"}, raw=True, display_id=True)
    events: list[Event] = []
    text = ""
    seconds = 0.0
    shown = 0.0

    def show(markup: str) -> None:
        cell.update({"text/html": markup, "text/plain": text}, raw=True)

    try:
        with stream as coming:
            for event in coming:
                events.append(event)
                text += event.text if isinstance(event, TextDelta) and not event.choice else ""
                seconds += len(event.samples) / event.sample_rate if isinstance(event, AudioDelta) else 0
                if time.monotonic() - shown > REFRESH_SECONDS:
                    shown = time.monotonic()
                    show(html.text(text) + html.aside(f"{seconds:.1f} s of speech so far" if seconds else "…"))
    except (OmniError, KeyboardInterrupt) as error:
        show(html.text(text) + html.aside(str(error) or "Interrupted."))
    else:
        show(collect(events)._repr_html_() if events else html.aside("This stream has been read."))


def _replica(stats: dict[str, Any]) -> str:
    device = stats.get("device") or ("GPU" if stats.get("gpu_share") else "cpu")
    return f"replica {stats['replica']}: {device}, {stats['state']}"


def graph_html(signature: Signature, stats: dict[str, Any]) -> str:
    """A column for each step from the inputs, a box for each stage, and the edges that lead into it."""
    edges = [(*edge.split("->"), ", ".join(ports)) for edge, ports in signature.edges.items()]
    depths: dict[str, int] = {}
    for name in dict.fromkeys(stage["name"] for stage in stats["stages"]):
        depths[name] = max((depths[source] + 1 for source, target, _ in edges if target == name), default=0)

    def box(name: str) -> str:
        into = [html.aside(f"{source}: {ports} →") for source, target, ports in edges if target == name]
        replicas = [html.aside(_replica(each)) for each in stats["stages"] if each["name"] == name]
        frame = f'<div style="border:1px solid #8888;border-radius:8px;padding:6px 10px"><b>{escape(name)}</b>'
        arrows = f'<div style="max-width:9em">{"".join(into)}</div>'
        return f'<div style="display:flex;gap:8px;align-items:center">{arrows}{frame}{"".join(replicas)}</div></div>'

    columns = ["".join(box(name) for name in depths if depths[name] == depth) for depth in sorted(set(depths.values()))]
    inner = "".join(f'<div style="display:grid;gap:8px">{column}</div>' for column in columns)
    ends = html.aside(f"Takes {', '.join(signature.inputs)}; gives {', '.join(signature.outputs)}.")
    return f'<div style="display:flex;gap:8px;align-items:center;flex-wrap:wrap">{inner}</div>{ends}'
