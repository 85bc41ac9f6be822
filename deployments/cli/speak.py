"""A text of any length to a sound file. Only a few parts of its speech are in memory at a time."""

import bisect
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import av
import charset_normalizer
import numpy as np
import regex

import omni
from deployments.cli.options import note, progress_bar
from omni.media.encode import CODECS, Resampler, format_of, pcm16
from omni.media.incremental import RATE
from omni.media.sentences import sentence_breaks

MAX_BYTES = 64 << 20
PART = 1500
DICTATED_PART = 500  # characters in a request; fewer where a thinker reads them to its talker
LONGEST_PART = 32_000  # characters, where markup makes a part grow

# What may be markup from end to end. The talker decides that, and for it must get all of it in one request.
_UNCUT = regex.compile(
    r"(?s)\A---\n.*?\n---"  # front matter
    r"|(?m:^)(?:(?P<container>(?:[ \t>]|[-*+] |\d++[.)] ){2,}+|[-*+] |>)|[ \t]?)"  # a fenced block, in three lines
    r"(?P<fence>`{3,}+(?![^\n`]*+`)|~{3,}+(?= ?[\w{]))"
    r".*?(?:(?P=fence)[`~ \t]*+(?m:$)|(?=\n[^\s>`~])(?(container)|(?!))|\Z)"
    r"|<!--(?:(?!<!--).)*?-->|\A\s*+<think>.*?(?:</think>|\Z)"  # a comment, or reasoning at the start
    r"|<(?P<tag>think|script|style)\b(?:(?!<(?P=tag)\b).)*?</(?P=tag)>"  # an element that hides its content
    r"|(?P<pair>(?<!~)~~(?!~)|\$\$).{1,1000}?(?P=pair)|\\\[.{1,1000}?\\\]"  # struck text, or a formula
    r"|<[a-z][^<>]{0,1000}+>|\[[^][]{0,1000}+\]\([^()]*+\)|(?m:^)\|[^\n]{0,1000}+"  # a tag, a link, a table's row
)
_PICTURE_DATA = regex.compile(r"(?<=;base64,)[\w+/=]++")  # never spoken, and often too long for a part
_NOT_LATIN = regex.compile(r"(?V1)[\p{L}--\p{Latin}--\p{Common}]|&\#")


def read_text(file: BinaryIO, name: str) -> str:
    if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise omni.InvalidRequest(f"{name} is over {MAX_BYTES >> 20} MB; split it")
    text = charset_normalizer.from_bytes(data, threshold=1, cp_isolation=["utf_8", "utf_16", "utf_32"]).best()
    if text is None or "\0" in str(text):
        raise omni.InvalidRequest(f"{name} is not plain text in UTF-8 or UTF-16; save it as UTF-8")
    return "\n".join(str(text).splitlines())


def parts(text: str, most: int, markup: bool = False) -> Iterator[str]:
    """Cut inside a paragraph where it can, since the pause between two is made by the request that holds both.

    With `markup`, a part grows up to LONGEST_PART rather than end within a comment, a code block or the like.
    """
    start = 0
    edges = [edge for found in _UNCUT.finditer(text) for edge in found.span()] if markup else []
    while len(text) - start > most:
        window = text[start : start + most]
        ends = [cut.end for cut in sentence_breaks(window) if cut.ends_sentence and cut.end > most // 4]
        inside = [end for end in ends if window[end - 1] != "\n"]
        stop = start + (inside or ends or [window.rfind(" ") + 1 or most])[-1]
        passed = bisect.bisect_left(edges, stop)  # starts and ends alternate, so an odd number is within markup
        if passed % 2 and edges[passed] - start <= LONGEST_PART:
            stop = edges[passed]
        yield text[start:stop]
        start = stop
    yield text[start:]


def _check_scripts(client: omni.Client, texts: list[str], fields: dict[str, Any]) -> None:
    """Have the talker refuse a script that it has no voice for, before the first part is spoken."""
    checked = fields | {"sampling": {"talker": {"check_scripts": True}}}
    try:
        for part in filter(_NOT_LATIN.search, texts):
            with client.stream(inputs={"text": part}, modalities=["audio"], live=False, **checked):
                pass
    except omni.InvalidRequest as error:
        if not str(error.param).startswith("sampling"):  # a talker without that setting reads every script itself
            raise


def speak_to_file(client: omni.Client, text: str, output: Path, fields: dict[str, Any]) -> float:
    """Returns the seconds of speech. Until all is done it goes to a file beside `output`, which a failure leaves."""
    unfinished = output.with_suffix(f".unfinished{output.suffix}")
    dictated = client.signature().inputs.keys() >= {"text", "messages"}
    text = _PICTURE_DATA.sub("", text)
    split = parts(text, DICTATED_PART) if dictated else parts(text, PART, markup=True)
    texts = [part for part in split if part.strip()]
    _check_scripts(client, texts, fields)
    streams: Iterator[Iterable[omni.Event]] = (
        client.stream(inputs={"text": part}, modalities=["audio"], live=False, **fields) for part in texts
    )
    warnings = dict[str, None]()
    samples = 0.0
    try:
        with (
            contextlib.closing(_SoundFile(unfinished, format_of(output))) as file,
            progress_bar(output, total=len(texts), unit="part") as bar,
        ):
            # Taken in pairs, so that the next part's request runs while this one is written.
            for stream, _ in itertools.pairwise(itertools.chain(streams, [()])):
                for event in stream:
                    if isinstance(event, omni.AudioDelta):
                        samples += file.write(event)
                    elif isinstance(event, omni.Done):
                        warnings |= dict.fromkeys(event.warnings)
                        if event.finish_reason == "length":
                            warnings["some speech was cut off by a limit"] = None
                bar.update()
        if not samples:
            raise omni.InvalidRequest("; ".join(["the text has nothing that this voice can say", *warnings]))
        unfinished.replace(output)
    except (OSError, av.FFmpegError) as error:
        raise omni.OmniError(f"cannot write {output}: {error.strerror}") from None
    finally:
        if not samples:
            unfinished.unlink(missing_ok=True)
        elif unfinished.exists():
            note(f"The speech so far is in {unfinished}.")
    for warning in warnings:
        note(f"warning: {warning}")
    return samples / RATE


class _SoundFile:
    """Unlike a stream's encoder it can seek, so the header ends up with the length."""

    def __init__(self, path: Path, format: str) -> None:
        kind, codec = CODECS.get(format, ("wav", "pcm_s16le"))
        options = {"rf64": "auto"} if kind == "wav" else {}
        # FFmpeg writes it, since PyAV prints a traceback for each failed write to a Python file.
        # Without the protocol it would take one from a name such as "a:b.mp3".
        self._container: Any = av.open(f"file:{path}", "w", kind, container_options=options)
        self._stream: Any = self._container.add_stream(codec, RATE, layout="mono")
        self._resampler = Resampler(RATE)

    def write(self, delta: omni.AudioDelta) -> float:
        """Returns how many samples it makes."""
        self._encode(self._resampler.push(delta.samples, delta.sample_rate))
        return len(delta.samples) * RATE / delta.sample_rate

    def _encode(self, samples: Any) -> None:
        if len(samples):
            frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm16(samples), "<i2")[None], format="s16", layout="mono")
            frame.sample_rate = RATE
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._container:
            self._encode(self._resampler.flush())
            self._container.mux(self._stream.encode(None))
