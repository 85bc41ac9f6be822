"""A text of any length to a sound file, as one request whose text stays open."""

import codecs
import contextlib
import io
import json
import os
import re
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import av
import charset_normalizer
import numpy as np

import omni
from deployments.cli.options import note, progress_bar, sending
from omni.media.devices import Speaker
from omni.media.encode import CODECS, Resampler, format_of, pcm16
from omni.media.incremental import RATE

MAX_BYTES = 64 << 20
_PIECE = 2048  # characters in one `send`
_PICTURE_DATA = re.compile(r"(?<=;base64,)[\w+/=]+")  # which a talker that knows no markup would spell out
_AHEAD_SECONDS = 30  # of unplayed speech, beyond which no more text is sent
_CHECKED = 100_000  # characters; a longer text would hold up the talker, so it is checked as it is spoken


def read_text(file: BinaryIO, name: str) -> str:
    if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise omni.InvalidRequest(f"{name} is over {MAX_BYTES >> 20} MB; split it")
    text = charset_normalizer.from_bytes(data, threshold=1, cp_isolation=["utf_8", "utf_16", "utf_32"]).best()
    if text is None or "\0" in str(text):
        raise omni.InvalidRequest(f"{name} is not plain text in UTF-8 or UTF-16; save it as UTF-8")
    return "\n".join(str(text).splitlines())


def piped_text() -> Iterator[str]:
    """The standard input, as it comes."""
    read = partial(os.read, 0, _PIECE)  # a thread that waits in sys.stdin would abort Python's exit
    data = read()
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(json.detect_encoding(data))(), translate=True)
    try:
        while data:
            yield decoder.decode(data)
            data = read()
        yield decoder.decode(b"", final=True)
    except UnicodeError:
        raise omni.InvalidRequest("the standard input is not plain text in UTF-8 or UTF-16; send UTF-8") from None


def _with_script_check(client: omni.Client, text: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields with which the talker refuses a script that it has no voice for. `text` is checked at once."""
    checked = fields | {"sampling": {"talker": fields.get("sampling", {}).get("talker", {}) | {"check_scripts": True}}}
    try:
        with client.stream(inputs={"text": text}, modalities=["audio"], **checked):
            return checked
    except omni.InvalidRequest as error:
        if not str(error.param).startswith("sampling"):  # a talker without that setting reads every script itself
            raise
        return fields


def _speech(
    client: omni.Client, text: str | Iterable[str], fields: dict[str, Any], speaker: Speaker | None
) -> Generator[omni.Event, None, None]:
    """One request. Only if a talker's limit ends it, as Qwen3-TTS's does after three hours, another says the rest."""

    def pieces(start: int) -> Iterator[dict[str, str]]:
        sliced = (text[at : at + _PIECE] for at in range(start, len(text), _PIECE)) if isinstance(text, str) else text
        for piece in sliced:
            while speaker and speaker.player.in_hand(time.monotonic()) > _AHEAD_SECONDS:
                time.sleep(1)
                yield {"text": ""}  # so that the request is not idle
            yield {"text": piece}

    start = 0
    while True:
        ends = deque([start, start], 2)  # the last is how far the talker has read, and the other how far it has spoken
        with (
            client.stream(open=["text"], modalities=["audio"], live=bool(speaker), **fields) as call,
            sending(call, pieces(start), ends_on_interrupt=False) as events,
        ):
            for event in events:
                if isinstance(event, omni.AudioDelta):
                    event = replace(event, text_end=start + event.text_end)
                    ends.append(event.text_end)
                yield event
        was_cut = isinstance(event, omni.Done) and event.finish_reason == "length"
        if not (was_cut and isinstance(text, str) and ends[0] > start and text[ends[1] :].strip()):
            return
        start = ends[0]


def speak_to_file(
    client: omni.Client, text: str | Iterable[str], output: Path, fields: dict[str, Any], play: bool = False
) -> float:
    """Returns the seconds of speech. Until all is done it goes to a file beside `output`, which a failure leaves."""
    unfinished = output.with_suffix(f".unfinished{output.suffix}")
    whole = _PICTURE_DATA.sub("", text) if isinstance(text, str) else ""
    fields = _with_script_check(client, " " if whole.isascii() else whole[:_CHECKED], fields)
    warnings = dict[str, None]()
    samples = 0.0
    try:
        with (
            contextlib.closing(_SoundFile(unfinished, format_of(output))) as file,
            contextlib.closing(Speaker()) as speaker,
            contextlib.closing(_speech(client, whole or text, fields, speaker if play else None)) as events,
            progress_bar(output, total=len(whole) or None, unit=" characters") as bar,
        ):
            for event in events:
                if isinstance(event, omni.AudioDelta):
                    samples += file.write(event)
                    bar.update(max(0, event.text_end - bar.n))
                    if play:
                        speaker.play(event.samples, event.sample_rate)
                elif isinstance(event, omni.Done):
                    warnings |= dict.fromkeys(event.warnings)
                    if event.finish_reason == "length":
                        warnings["some speech was cut off by a limit"] = None
            if unplayed := speaker.finish():
                warnings[unplayed] = None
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
