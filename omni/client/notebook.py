"""How replies, streams and pipelines show in Jupyter. All text is escaped, and none of it is read as TeX."""

import base64
import sys
import time
import weakref
from html import escape
from typing import TYPE_CHECKING, Any

from omni.errors import OmniError
from omni.graph.graph import Signature
from omni.types.events import Audio, AudioDelta, Event, Reply, TextDelta, collect

if TYPE_CHECKING:
    from omni.client.client import Client
    from omni.client.stream import Stream

REFRESH_SECONDS = 0.1
_WAV_SECONDS = 20  # a longer player holds MP3, to keep the notebook small

_made_by: weakref.WeakKeyDictionary["Client", tuple[str, int]] = weakref.WeakKeyDictionary()  # (cell, its run)


def close_with_cell(client: "Client") -> None:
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


def _text(text: str, style: str = "") -> str:
    return f'<div class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap;{style}">{escape(text)}</div>'


def _aside(text: str) -> str:
    return _text(text, "opacity:.7;font-size:90%")


def player_html(audio: Audio) -> str:
    from omni.media.encode import encode

    format, kind = ("wav", "wav") if audio.duration <= _WAV_SECONDS else ("mp3", "mpeg")
    data = base64.b64encode(encode(audio.samples, audio.sample_rate, format)).decode()
    return f'<audio controls src="data:audio/{kind};base64,{data}"></audio>'


def reply_html(reply: Reply) -> str:
    parts = [_aside(f"Heard: {reply.transcript}")] if reply.transcript is not None else []
    for choice in reply.choices:
        parts += [_text(choice.text), *(_aside(f"{call.name}({call.arguments})") for call in choice.tool_calls)]
    parts += [player_html(reply.audio)] if reply.audio else []
    facts = [f"{reply.usage.completion_tokens} tokens"] * bool(reply.usage.completion_tokens)
    facts += [f"first audio after {reply.timings.first_audio:.2f} s"] if reply.timings.first_audio else []
    facts += [f"{reply.timings.total:.2f} s in all", *(f"outputs[{name!r}]" for name in reply.outputs)]
    return "".join([*parts, _aside(", ".join(facts))])


def show_live(stream: "Stream") -> None:
    """Text as it comes, and then the whole reply. An interrupt cancels the request."""
    from IPython.display import display

    cell = display({"text/html": _aside("…"), "text/plain": "…"}, raw=True, display_id=True)
    events: list[Event] = []
    text, seconds, shown = "", 0.0, 0.0

    def show(html: str) -> None:
        cell.update({"text/html": html, "text/plain": text}, raw=True)

    try:
        with stream:
            for event in stream:
                events.append(event)
                text += event.text if isinstance(event, TextDelta) and not event.choice else ""
                seconds += len(event.samples) / event.sample_rate if isinstance(event, AudioDelta) else 0
                if time.monotonic() - shown > REFRESH_SECONDS:
                    shown = time.monotonic()
                    show(_text(text) + _aside(f"{seconds:.1f} s of speech so far" if seconds else "…"))
    except (OmniError, KeyboardInterrupt) as error:
        show(_text(text) + _aside(str(error) or "Interrupted."))
    else:
        show(reply_html(collect(events)) if events else _aside("This stream has been read."))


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
        into = [_aside(f"{source}: {ports} →") for source, target, ports in edges if target == name]
        replicas = [_aside(_replica(each)) for each in stats["stages"] if each["name"] == name]
        frame = f'<div style="border:1px solid #8888;border-radius:8px;padding:6px 10px"><b>{escape(name)}</b>'
        arrows = f'<div style="max-width:9em">{"".join(into)}</div>'
        return f'<div style="display:flex;gap:8px;align-items:center">{arrows}{frame}{"".join(replicas)}</div></div>'

    columns = ["".join(box(name) for name in depths if depths[name] == depth) for depth in sorted(set(depths.values()))]
    inner = "".join(f'<div style="display:grid;gap:8px">{column}</div>' for column in columns)
    ends = _aside(f"Takes {', '.join(signature.inputs)}; gives {', '.join(signature.outputs)}.")
    return f'<div style="display:flex;gap:8px;align-items:center;flex-wrap:wrap">{inner}</div>{ends}'
