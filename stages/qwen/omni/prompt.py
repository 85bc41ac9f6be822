"""Expand a prompt's media markers into rows, and give every row its place in time, height and width."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni import InvalidRequest
from stages.qwen.omni.media import AudioInput, AudioWindow, VisualInput

Positions = NDArray[np.float32]  # [rows, 3]


@dataclass(frozen=True)
class PromptFormat:
    """A family's ids and habits."""

    audio: int
    image: int
    video: int
    audio_start: int
    audio_end: int
    per_second: float  # positions
    audio_tokens: Callable[[int], int]  # from spectrogram frames
    audio_window: int  # frames
    # Qwen2.5 rounds times down, alternates a video with its sound in chunks of this many positions, and gives
    # their two opening marks one position. Qwen3 (None) keeps fractions, and alternates row by row.
    chunk: int | None


@dataclass(eq=False)
class EncoderItem:
    """What an encoder takes as one: a window of sound, a picture or a pair of frames."""

    rows: Tensor  # [tokens], rising
    source: AudioWindow | NDArray[np.uint8]
    features: Tensor | None = None  # [1 + deepstack layers, tokens, width], while it is needed
    digest: bytes = b""  # of all that decides the features

    @cached_property
    def span(self) -> range:
        return range(int(self.rows[0]), int(self.rows[-1]) + 1)


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    positions: Tensor  # [tokens, 3]
    items: list[EncoderItem]


def expand(
    tokens: Sequence[int], media: Sequence[AudioInput | VisualInput], rules: PromptFormat, flat_from: int | None = None
) -> Prompt:
    """`tokens` has one marker for each of `media`. Those from `flat_from` on are placed like text."""
    markers = [i for i, token in enumerate(tokens) if token in (rules.audio, rules.image, rules.video)]
    if len(markers) != len(media):
        raise InvalidRequest("the model's chat template does not give each media part one marker", "messages")
    out: list[int] = []
    places: list[Positions] = []
    items: list[EncoderItem] = []
    position = np.float32(0)
    done = 0

    def add(ids: Sequence[int], offsets: Positions | None = None) -> None:
        nonlocal position
        if ids:
            out.extend(ids)
            places.append(position + (_line(len(ids)) if offsets is None else offsets))
            position = places[-1].max() + 1

    for number, (at, part) in enumerate(zip(markers, media, strict=True)):
        add(tokens[done:at])
        done = at + 1
        if isinstance(part, AudioInput):
            count = rules.audio_tokens(part.frames)
            items += _windows(len(out) + torch.arange(count), part, rules)
            add([rules.audio] * count)
            continue
        grid = _grid(part, rules)
        flat = flat_from is not None and number >= flat_from
        if part.sound is None:
            rows = len(out) + torch.arange(len(grid))
            add([tokens[at]] * len(grid), grid)
        else:
            same = np.full((1, 3), -1, np.float32) if rules.chunk else None  # the position before
            add([rules.audio_start], same)
            line = _line(rules.audio_tokens(part.sound.frames))
            order = _alternate(grid[:, 0], line[:, 0], rules.chunk)
            seen = order < len(grid)
            rows = len(out) + torch.from_numpy(np.flatnonzero(seen))
            items += _windows(len(out) + torch.from_numpy(np.flatnonzero(~seen)), part.sound, rules)
            add(
                np.where(seen, rules.video, rules.audio).tolist(), None if flat else np.concatenate([grid, line])[order]
            )
            if not flat:  # the reference goes on from the last run of rows, not from the highest
                position = places[-1][_last_run(seen, order, grid, rules.chunk) :].max() + 1
            add([rules.audio_end])
            position -= bool(rules.chunk)
        items += map(EncoderItem, rows.chunk(len(part.slices)), part.slices)
    add(tokens[done:])
    return Prompt(out, torch.from_numpy(np.concatenate(places)), items)


def _windows(rows: Tensor, sound: AudioInput, rules: PromptFormat) -> list[EncoderItem]:
    """A last window that is too short for a token is left out."""
    frames = range(sound.frames)
    size = rules.audio_window
    parts = rows.split(rules.audio_tokens(size))
    return [EncoderItem(own, AudioWindow(sound, frames[at * size : (at + 1) * size])) for at, own in enumerate(parts)]


def _line(count: int) -> Positions:
    return np.arange(count, dtype=np.float32)[:, None].repeat(3, 1)


def _grid(visual: VisualInput, rules: PromptFormat) -> Positions:
    times = (
        np.arange(len(visual.slices), dtype=np.float32) * np.float32(visual.seconds_per_slice or 0) * rules.per_second
    )
    axes = np.meshgrid(np.floor(times) if rules.chunk else times, *map(np.arange, visual.cells), indexing="ij")
    return np.stack(axes, -1).reshape(-1, 3).astype(np.float32)


def _alternate(seen: NDArray[np.float32], heard: NDArray[np.float32], chunk: int | None) -> NDArray[np.intp]:
    """The order of the video's rows followed by the sound's, by time, the video first among equals."""
    if chunk:
        seen = _chunks(seen, chunk)
        heard = heard // chunk
    return np.argsort(np.concatenate([seen, heard]), kind="stable")


def _chunks(times: NDArray[np.float32], chunk: int) -> NDArray[np.float32]:
    """Each row's chunk. As in the reference it rises by one a row at most, however far the time jumps."""
    rows = np.arange(len(times), dtype=np.float32)
    return rows + np.minimum.accumulate(times // chunk - rows)


def _last_run(seen: NDArray[np.bool_], order: NDArray[np.intp], grid: Positions, chunk: int | None) -> int:
    """Where the closing rows of one kind begin; with chunks, those of the last chunk."""
    start = int(np.flatnonzero(seen != seen[-1])[-1]) + 1
    if chunk and seen[-1]:
        chunks = _chunks(grid[:, 0], chunk)[order[start:]]
        start += int(np.argmax(chunks == chunks[-1]))
    return start


def places(prompt_positions: Positions, rows: range, from_highest: bool = False) -> Positions:
    """[rows, 3]. Past the prompt, positions go on from its last, or its highest; a video with sound can part them."""
    known = prompt_positions[rows.start : rows.stop]
    if len(known) == len(rows):
        return known
    last = prompt_positions.max() if from_highest else prompt_positions[-1, 0]
    past = len(prompt_positions) - 1
    later = last + np.arange(rows.start + len(known) - past, rows.stop - past, dtype=np.float32)
    return np.concatenate([known, later[:, None].repeat(3, 1)])
