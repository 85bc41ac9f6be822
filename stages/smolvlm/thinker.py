"""A thinker whose prompt has the vision encoder's embeddings in the place of each image."""

from collections.abc import Iterator, Sequence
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
from stages.smolvlm.settings import EncodedImage

_SEPARATOR = "<fake_token_around_image>"
_IMAGE = "<image>"
_SOUNDTRACK = 'In the video, someone says: "{}"'


@dataclass(frozen=True)
class _ImageEmbeddings:
    positions: NDArray[np.int64]  # of the prompt's image tokens
    embeds: Tensor  # [image tokens, width]
    digests: list[bytes]  # for each image token, the hash of its tile

    def within(self, span: range) -> slice:
        """The image tokens that lie in a span of the prompt."""
        return slice(*np.searchsorted(self.positions, [span.start, span.stop]).tolist())


_State = Generation[_ImageEmbeddings]


class SmolVLMThinker(ChatThinker[_ImageEmbeddings]):
    def checkpoint(self, folder: Path, device: torch.device) -> tuple[Any, Weights]:
        config = AutoConfig.from_pretrained(folder)
        self._image_token: int = config.image_token_id
        weights = Weights(folder, device).renamed({"model.text_model.": "model.", "lm_head.": "lm_head."})
        return config.text_config, weights

    def prepare(self, task: Task[_State], inputs: Payload) -> Payload:
        vision = inputs.get("image_embeds")
        if vision is None or not any(vision["parts"].values()):
            return super().prepare(task, inputs)
        if vision["has_sound"] and "soundtracks" not in inputs:
            task.warn("this listener does not hear videos; send the sound as an audio part")
        messages, images = _with_placeholders(inputs, vision["parts"])
        templated = self.encode(task, messages, inputs.get("tools"))
        if templated.count(self._image_token) != len(images):
            raise InvalidRequest("the model's chat template leaves out some of the pictures; send fewer", "messages")
        tiles = [tile for image in images for tile in image["tiles"]]
        tile_tokens = len(tiles[0][1])
        grids = (image["grid"] for image in images)
        prompt = []
        for token in templated:
            if token == self._image_token:
                prompt += self.tokenizer.encode_markup(_markup(*next(grids), tile_tokens))
            else:
                prompt.append(token)
        self.begin(task, prompt, inputs).family = _ImageEmbeddings(
            positions=np.flatnonzero(np.array(prompt) == self._image_token),
            embeds=torch.cat([embeds for _, embeds in tiles]),
            digests=[digest for digest, _ in tiles for _ in range(tile_tokens)],
        )
        return {}

    def content(self, state: _State, span: range) -> bytes:
        """All image tokens have one id, so the hashes of their tiles count too."""
        digests = state.family.digests[state.family.within(span)] if state.family else []
        return state.token_bytes(span) + b"".join(digests)

    def embed(self, work: Sequence[Work[_State]]) -> Inputs:
        at = []  # the places of image tokens in the batch
        embeds = []
        start = 0
        for task, span, _ in work:
            if images := task.state.family:
                part = images.within(span)
                if part.start < part.stop:
                    at.append(images.positions[part] - span.start + start)
                    embeds.append(images.embeds[part])
            start += len(span)
        inputs = super().embed(work)
        if not at:
            return inputs
        x = to_device(torch.cat(embeds), self.decoder.device).to(self.decoder.dtype)
        return replace(inputs, x=x, at=to_device(torch.from_numpy(np.concatenate(at)), self.decoder.device))


def _with_placeholders(
    inputs: Payload, encoded: dict[str, list[list[EncodedImage]]]
) -> tuple[list[dict[str, Any]], list[EncodedImage]]:
    """The messages with an image part for each image or frame, and those images in order."""
    types = [part["type"] for turn in inputs["messages"] for part in turn["content"]]
    if any(types.count(kind) != len(parts) for kind, parts in encoded.items()):
        raise InvalidRequest("give media as parts of the request's `messages`, not among its inputs", "inputs")
    remaining = {kind: iter(parts) for kind, parts in encoded.items()}
    transcripts = iter(inputs.get("transcripts", ()))
    soundtracks = iter(inputs.get("soundtracks", ()))
    messages = []
    images = []
    for turn in inputs["messages"]:
        content = []
        for part in turn["content"]:
            if part["type"] not in remaining:
                content.append(part)
                continue
            frames = next(remaining[part["type"]])
            images += frames
            content += [{"type": "image"} for _ in frames]
            if part["type"] == "video" and (words := next(soundtracks, "")):
                content.append({"type": "text", "text": _SOUNDTRACK.format(words)})
        messages.append(turn | {"content": _join_texts(content, transcripts) or ""})
    return messages, images


def _join_texts(content: list[dict[str, Any]], transcripts: Iterator[str]) -> list[dict[str, Any]]:
    """Neighbouring texts and transcripts are one text, so that no control token can be typed in two halves."""
    parts: list[dict[str, Any]] = []
    for is_image, run in groupby(content, lambda part: part["type"] == "image"):
        if is_image:
            parts += run
        else:
            parts.append({"type": "text", "text": transcribed([{"content": list(run)}], transcripts)[0]["content"]})
    return parts


def _markup(rows: int, columns: int, tile_tokens: int) -> str:
    """What Idefics3's processor writes for one image: the grid of tiles, and then the whole."""
    tile = _IMAGE * tile_tokens
    grid = ""
    for row in range(rows):
        grid += "".join(f"{_SEPARATOR}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
    whole = f"{_SEPARATOR}<global-img>{tile}{_SEPARATOR}"
    return f"{grid}\n{whole}" if grid else whole
