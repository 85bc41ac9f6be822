"""A thinker whose prompt has rows from the vision stage in the place of each picture."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoConfig

from omni import InvalidRequest, Payload, Task, transcribed
from omni.engine import ChatThinker, Generation, Inputs, Weights, Work, to_device

_SEPARATOR = "<fake_token_around_image>"
_IMAGE = "<image>"
_SOUNDTRACK = 'In the video, someone says: "{}"'


@dataclass(frozen=True)
class _ImageEmbeddings:
    rows: NDArray[np.int64]  # of the prompt, that come from tiles
    features: Tensor  # [those, width]
    digests: list[bytes]  # one for each of those

    def within(self, rows: range) -> slice:
        return slice(*np.searchsorted(self.rows, [rows.start, rows.stop]).tolist())


class SmolVLMThinker(ChatThinker):
    def checkpoint(self, folder: Path, device: torch.device) -> tuple[Any, Weights]:
        config = AutoConfig.from_pretrained(folder)
        self._image_token: int = config.image_token_id
        return config.text_config, Weights(folder, device).renamed(
            {"model.text_model.": "model.", "lm_head.": "lm_head."}
        )

    def prepare(self, task: Task, inputs: Payload) -> Payload:
        if (sight := inputs.get("image_embeds")) is None or not sight["digests"]:
            return super().prepare(task, inputs)
        each = len(sight["features"][0])
        pictures = iter(_in_order(inputs["messages"], sight["layouts"]))
        frames = {kind: iter(map(len, parts)) for kind, parts in sight["layouts"].items()}
        transcripts = iter(inputs.get("transcripts", ()))
        if sight.get("has_sound") and "soundtracks" not in inputs:
            task.warn("this listener does not hear videos; send the sound as an audio part")
        messages = _with_soundtracks(inputs["messages"], iter(inputs.get("soundtracks", ())))
        messages = [turn | {"content": _parts(turn["content"], frames, transcripts)} for turn in messages]
        prompt = list[int]()
        tiles = list[int]()
        for token in self.encode(task, messages, inputs.get("tools")):
            if token != self._image_token:
                prompt.append(token)
                continue
            first, rows, columns = next(pictures)
            tiles += range(first, first + rows * columns + 1)
            prompt += self.tokenizer.encode_markup(_markup(rows, columns, each))
        if len(tiles) != len(sight["digests"]):
            raise InvalidRequest("the model's chat template leaves out some of the pictures; send fewer", "messages")
        features = torch.cat([sight["features"][tile] for tile in tiles])
        digests = [sight["digests"][tile] for tile in tiles for _ in range(each)]
        state = self.begin(task, prompt, inputs)
        state.family = _ImageEmbeddings(np.flatnonzero(np.array(prompt) == self._image_token), features, digests)
        return {}

    def content(self, state: Generation, rows: range) -> bytes:
        """All rows of tiles have one token, so their hashes count too."""
        scene = state.family
        return state.token_bytes(rows) + (b"".join(scene.digests[scene.within(rows)]) if scene else b"")

    def embed(self, work: Sequence[Work]) -> Inputs:
        at = []
        features = []
        start = 0
        for task, rows, _ in work:
            if (scene := task.state.family) and len(own := scene.rows[part := scene.within(rows)]):
                at.append(own - rows.start + start)
                features.append(scene.features[part])
            start += len(rows)
        inputs = super().embed(work)
        device = self.decoder.device
        if not at:
            return inputs
        x = to_device(torch.cat(features), device).to(self.decoder.dtype)
        return replace(inputs, x=x, at=to_device(torch.from_numpy(np.concatenate(at)), device))


def _in_order(messages: Sequence[dict[str, Any]], layouts: dict[str, Any]) -> list[tuple[int, int, int]]:
    """Each picture and frame as the messages have them: its first tile, and its rows and columns."""
    kinds = [part["type"] for turn in messages for part in turn["content"] if part["type"] in layouts]
    if any(kinds.count(kind) != len(parts) for kind, parts in layouts.items()):
        raise InvalidRequest("give media as parts of the request's `messages`, not among its inputs", "inputs")
    placed = {kind: list[list[tuple[int, int, int]]]() for kind in layouts}
    first = 0
    for kind, parts in layouts.items():
        for part in parts:
            placed[kind].append([])
            for rows, columns in part:
                placed[kind][-1].append((first, rows, columns))
                first += rows * columns + 1
    return [picture for kind in kinds for picture in placed[kind].pop(0)]


def _with_soundtracks(messages: Sequence[dict[str, Any]], soundtracks: Iterator[str]) -> list[dict[str, Any]]:
    """What is said in a video follows its frames."""

    def with_words(part: dict[str, Any]) -> list[dict[str, Any]]:
        words = next(soundtracks, "") if part["type"] == "video" else ""
        return [part, {"type": "text", "text": _SOUNDTRACK.format(words)}] if words else [part]

    return [turn | {"content": [each for part in turn["content"] for each in with_words(part)]} for turn in messages]


def _parts(content: Sequence[dict[str, Any]], frames: Mapping[str, Iterator[int]], transcripts: Iterator[str]) -> Any:
    """Neighbouring texts and transcripts are one text, so that no control token can be typed in two halves."""
    parts: list[dict[str, Any]] = []
    for seen, run in groupby(content, lambda part: part["type"] in frames):
        if seen:
            parts += [{"type": "image"} for part in run for _ in range(next(frames[part["type"]]))]
        else:
            parts.append({"type": "text", "text": transcribed([{"content": list(run)}], transcripts)[0]["content"]})
    return parts or ""


def _markup(rows: int, columns: int, tokens: int) -> str:
    lines = (
        "".join(f"{_SEPARATOR}<row_{row + 1}_col_{column + 1}>{_IMAGE * tokens}" for column in range(columns)) + "\n"
        for row in range(rows)
    )
    return "".join(lines) + "\n" * bool(rows) + f"{_SEPARATOR}<global-img>{_IMAGE * tokens}{_SEPARATOR}"
