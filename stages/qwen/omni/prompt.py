"""Expand a prompt's media markers into tokens, and give every token its M-RoPE position: time, height and width."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni import InvalidRequest
from stages.qwen.omni.audio_encoder import AudioEncoder
from stages.qwen.omni.media import AudioInput, AudioWindow, VisualInput

Positions = NDArray[np.float32]  # [tokens, 3]
MediaInputs = Sequence[AudioInput | VisualInput]


@dataclass(eq=False)
class EncoderItem:
    """What an encoder takes as one: a window of audio, a picture or a pair of frames."""

    indices: Tensor  # of its tokens in the prompt, rising
    source: AudioWindow | NDArray[np.uint8]
    features: Tensor | None = None  # [1 + deepstack layers, tokens, width], while it is needed
    digest: bytes = b""  # of all that decides the features

    @cached_property
    def span(self) -> range:
        return range(int(self.indices[0]), int(self.indices[-1]) + 1)


@dataclass(frozen=True)
class ExpandedPrompt:
    tokens: list[int]
    positions: Positions
    items: list[EncoderItem]

    def items_in(self, span: range) -> list[EncoderItem]:
        if span.start >= len(self.tokens):
            return []
        return [item for item in self.items if item.span.start < span.stop and span.start < item.span.stop]


@dataclass(frozen=True)
class PromptExpander:
    config: Any  # the thinker's
    audio_encoder: AudioEncoder
    # Qwen2.5 rounds times down, interleaves a video with its audio in chunks of this many positions, and gives
    # their two opening marks one position. Qwen3 (None) keeps fractions, and interleaves token by token.
    chunk: int | None

    def expand(self, tokens: Sequence[int], media: MediaInputs, flat_from: int | None = None) -> ExpandedPrompt:
        """`tokens` has one marker for each of `media`. Those from `flat_from` on are placed like text."""
        config = self.config
        marker_ids = (config.audio_token_id, config.image_token_id, config.video_token_id)
        markers = [i for i, token in enumerate(tokens) if token in marker_ids]
        if len(markers) != len(media):
            raise InvalidRequest("the model's chat template does not give each media part one marker", "messages")
        out: list[int] = []
        positions: list[Positions] = []
        items: list[EncoderItem] = []
        position = np.float32(0)
        done = 0

        def add(ids: Sequence[int], offsets: Positions | None = None) -> None:
            nonlocal position
            if ids:
                out.extend(ids)
                positions.append(position + (_line(len(ids)) if offsets is None else offsets))
                position = positions[-1].max() + 1

        for number, (at, part) in enumerate(zip(markers, media, strict=True)):
            add(tokens[done:at])
            done = at + 1
            if isinstance(part, AudioInput):
                count = self.audio_encoder.tokens(part.frames)
                items += self._windows(len(out) + torch.arange(count), part)
                add([config.audio_token_id] * count)
                continue
            grid = self._grid(part)
            if part.audio is None:
                indices = len(out) + torch.arange(len(grid))
                add([tokens[at]] * len(grid), grid)
            else:
                same = np.full((1, 3), -1, np.float32) if self.chunk else None  # the position before
                add([config.audio_start_token_id], same)
                line = _line(self.audio_encoder.tokens(part.audio.frames))
                order = _interleave(grid[:, 0], line[:, 0], self.chunk)
                is_video = order < len(grid)
                indices = len(out) + torch.from_numpy(np.flatnonzero(is_video))
                items += self._windows(len(out) + torch.from_numpy(np.flatnonzero(~is_video)), part.audio)
                ids = np.where(is_video, config.video_token_id, config.audio_token_id).tolist()
                if flat_from is not None and number >= flat_from:
                    add(ids)
                else:
                    add(ids, np.concatenate([grid, line])[order])
                    # The reference goes on from the last run of tokens, not from the highest.
                    position = positions[-1][_last_run(is_video, order, grid, self.chunk) :].max() + 1
                add([config.audio_end_token_id])
                position -= 1 if self.chunk else 0
            items += map(EncoderItem, indices.chunk(len(part.slices)), part.slices)
        add(tokens[done:])
        return ExpandedPrompt(out, np.concatenate(positions), items)

    def _windows(self, indices: Tensor, audio: AudioInput) -> list[EncoderItem]:
        """A last window that is too short for a token is left out."""
        size = self.audio_encoder.window_frames
        windows = [AudioWindow(audio, range(at, min(at + size, audio.frames))) for at in range(0, audio.frames, size)]
        return list(map(EncoderItem, indices.split(self.audio_encoder.tokens(size)), windows))

    def _grid(self, visual: VisualInput) -> Positions:
        seconds = np.arange(len(visual.slices), dtype=np.float32) * np.float32(visual.seconds_per_slice or 0)
        times = seconds * self.config.position_id_per_seconds
        axes = np.meshgrid(np.floor(times) if self.chunk else times, *map(np.arange, visual.cells), indexing="ij")
        return np.stack(axes, -1).reshape(-1, 3).astype(np.float32)


def _line(count: int) -> Positions:
    return np.arange(count, dtype=np.float32)[:, None].repeat(3, 1)


def _interleave(video: NDArray[np.float32], audio: NDArray[np.float32], chunk: int | None) -> NDArray[np.intp]:
    """From their tokens' times, the order of the video's followed by the audio's, the video first among equals."""
    if chunk:
        video = _chunks(video, chunk)
        audio = audio // chunk
    return np.argsort(np.concatenate([video, audio]), kind="stable")


def _chunks(times: NDArray[np.float32], chunk: int) -> NDArray[np.float32]:
    """Each token's chunk. As in the reference it rises by one a token at most, however far the time jumps."""
    indices = np.arange(len(times), dtype=np.float32)
    return indices + np.minimum.accumulate(times // chunk - indices)


def _last_run(is_video: NDArray[np.bool_], order: NDArray[np.intp], grid: Positions, chunk: int | None) -> int:
    """Where the closing tokens of one kind begin; with chunks, those of the last chunk."""
    start = int(np.flatnonzero(is_video != is_video[-1])[-1]) + 1
    if chunk and is_video[-1]:
        chunks = _chunks(grid[:, 0], chunk)[order[start:]]
        start += int(np.argmax(chunks == chunks[-1]))
    return start


def mrope_positions(prompt_positions: Positions, span: range, from_highest: bool = False) -> Positions:
    """Past the prompt, positions go on from its last, or its highest; these differ after a video with audio."""
    known = prompt_positions[span.start : span.stop]
    if len(known) == len(span):
        return known
    last = prompt_positions.max() if from_highest else prompt_positions[-1, 0]
    past = len(prompt_positions) - 1
    later = last + np.arange(span.start + len(known) - past, span.stop - past, dtype=np.float32)
    return np.concatenate([known, later[:, None].repeat(3, 1)])
