"""A thinker that hears and sees, and feeds a talker."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from omni import InvalidRequest, StageContext, Task
from omni.engine.autoregressive import Piece, Rows, set_up_torch
from omni.engine.graphs import to_device
from omni.engine.text import Release
from omni.engine.thinker import Thinker
from omni.payload import Payload
from omni.request import MEDIA_INPUTS
from stages.qwen.graph import Sources, ThinkerSampling
from stages.qwen.media import MediaReader, Sight, Sound
from stages.qwen.prompt import Item, Rules, expand, places

VIDEO_PART = 0.75  # of the context; the rest is for sound, text and the reply


@dataclass
class Handover:
    """What the talker is owed."""

    kept: Tensor  # [prompt tokens] True for the rows that it reads
    positions: Tensor  # [its prompt's rows, 3]
    prompt_rows: list[Tensor] = field(default_factory=list)
    reply_rows: deque[Tensor] = field(default_factory=deque)  # computed and not yet sent
    released: deque[tuple[int, int]] = field(default_factory=deque)  # not yet sent: (token, characters so far)
    chars: int = 0


@dataclass
class Scene:
    positions: Tensor  # [prompt tokens, 3]
    is_media: Tensor  # [prompt tokens]
    items: list[Item]  # those not yet passed
    handover: Handover | None


class OmniThinker(Thinker):
    """Sends the talker `plan` at once, `prompt` with the first token, and for each token a `row` and `chars`."""

    default_max_tokens = 2048
    system_prompt: str | None = None  # for speech, when the request has none
    needs_hidden = False  # whether a token's row comes from the step that takes it as input
    rules: Rules

    def __init__(self, context: StageContext, sources: Sources, audio: Any, vision: Any, **decoder_flags: bool) -> None:
        """`audio` and `vision` are transformers' encoder classes."""
        folder, self.config = sources.thinker.fetch(), sources.thinker.config()
        device, dtype = set_up_torch(context)
        weights = sources.thinker.weights(device)
        self.ears = weights.module(lambda: audio._from_config(self.config.audio_config), "audio_tower.", dtype)
        self.eyes = weights.module(lambda: vision._from_config(self.config.vision_config), "visual.", dtype)
        self.config.text_config.tie_word_embeddings = getattr(self.config, "tie_word_embeddings", False)
        super().__init__(context, folder, self.config.text_config, weights, **decoder_flags)
        self.rules = self.make_rules()
        self.reader = MediaReader(folder, sources.limits, pads_to_longest=self.rules.chunk is None)

    def make_rules(self) -> Rules:
        raise NotImplementedError

    def plan_handover(self, marked: list[int], media: Sequence[Sound | Sight], tokens: list[int]) -> Handover:
        """`marked` is the prompt with one marker for each of `media`, and `tokens` the same expanded."""
        raise NotImplementedError

    def talker_rows(self, piece: Piece, is_media: Tensor) -> Tensor:
        """[rows, width]: what the talker reads of a piece. `is_media` is [rows, 1]."""
        raise NotImplementedError

    def talker_tokens(self, task: Task) -> list[int]:
        """Tokens whose embeddings the talker needs beside the rows, since it holds no table of its own."""
        raise NotImplementedError

    def hear(self, spectrogram: Tensor, sound: Sound) -> Tensor:
        """[tokens, width]"""
        return self.ears(spectrogram, torch.tensor([sound.frames], device=spectrogram.device)).last_hidden_state

    def prepare(self, task: Task, inputs: Payload) -> Payload:
        speaks, messages = "row" in task.wanted, inputs["messages"]
        if speaks and self.system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": [{"type": "text", "text": self.system_prompt}]}, *messages]
        marked = self.encode([turn | {"content": _merge_text(turn["content"])} for turn in messages])
        media = self._read_media(task, messages, inputs)
        prompt = expand(marked, media, self.rules)
        state = self.begin(task, prompt.tokens, ThinkerSampling)
        is_media = torch.zeros(len(prompt.tokens), dtype=torch.bool)
        for item in prompt.items:
            is_media[item.rows] = True
        handover = self.plan_handover(marked, media, prompt.tokens) if speaks else None
        state.family = Scene(prompt.positions, is_media, prompt.items, handover)
        return {}

    def _read_media(self, task: Task, messages: Sequence[dict[str, Any]], inputs: Payload) -> list[Sound | Sight]:
        kinds = [part["type"] for turn in messages for part in turn["content"] if part["type"] != "text"]
        if any(kinds.count(kind) != len(inputs.get(port, ())) for kind, port in MEDIA_INPUTS.items()):
            raise InvalidRequest("give media as parts of the request's `messages`, not among its inputs", "inputs")
        media: list[Sound | Sight] = []
        heard: list[Sound] = []
        with_sound, cells = task.sampling.get("use_audio_in_video", True), 0
        for at, kind in enumerate(kinds):
            number = kinds[:at].count(kind)
            source, what = inputs[MEDIA_INPUTS[kind]][number], f"{kind} part {number + 1}"
            if kind == "audio":
                media.append(self.reader.hear(source, heard, what))
                continue
            share = int(VIDEO_PART * self.capacity / max(1, kinds.count("video")))
            sight = (
                self.reader.look(source, what)
                if kind == "image"
                else self.reader.watch(source, share, heard if with_sound else None, what)
            )
            media.append(sight)
            cells += len(sight.slices) * sight.cells[0] * sight.cells[1]
            if cells > self.capacity:  # before more is decoded and held
                raise self.too_long(
                    f"the pictures and videos take at least {cells} tokens", "send fewer or smaller ones"
                )
        self.reader.measure(heard)
        return media

    def open(self, task: Task) -> None:
        if handover := task.state.family.handover:
            task.emit(plan={"rows": len(handover.positions), "max_tokens": task.state.max_tokens})
        super().open(task)

    def embed(self, task: Task, rows: range) -> Rows:
        """An item is encoded when the prefill reaches it, so a step's work stays bounded."""
        scene: Scene = task.state.family
        x, deepstack = super().embed(task, rows).x, None
        for item in scene.items:
            first, last = torch.searchsorted(item.rows, torch.tensor([rows.start, rows.stop])).tolist()
            if first == last:
                continue
            if item.features is None:
                item.features = self._encode(item)
            at, features = to_device(item.rows[first:last] - rows.start, x.device), item.features[:, first:last]
            x[at] = features[0]
            if len(features) > 1:
                deepstack = x.new_zeros(len(features) - 1, *x.shape) if deepstack is None else deepstack
                deepstack[:, at] = features[1:]
        return Rows(x, places(scene.positions, rows), deepstack)

    def _encode(self, item: Item) -> Tensor:
        device, dtype = self.decoder.device, self.decoder.dtype
        if isinstance(item.source, Sound):
            return self.hear(to_device(self.reader.spectrogram(item.source), device).to(dtype), item.source)[None]
        patches, grid = self.reader.patches(to_device(torch.from_numpy(item.source), device))
        seen = self.eyes(patches.to(dtype), grid_thw=torch.tensor([[1, *grid]], device=device))
        return torch.stack([seen.pooler_output, *seen.get("deepstack_features", ())])

    def release(self, task: Task, release: Release) -> None:
        super().release(task, release)
        if handover := task.state.family.handover:
            handover.chars += len(release.text)
            handover.released += [(token, handover.chars) for token in release.tokens]

    def hand_on(self, piece: Piece) -> bool:
        task, scene, rows = piece.task, piece.task.state.family, piece.rows
        scene.items = [item for item in scene.items if item.rows[-1] >= rows.stop]
        handover: Handover | None = scene.handover
        if handover is None:
            return True
        is_media, kept = scene.is_media[rows.start : rows.stop], handover.kept[rows.start : rows.stop]
        if len(kept) or self.needs_hidden:
            mask = torch.nn.functional.pad(is_media, (0, len(rows) - len(is_media)))
            made = self.talker_rows(piece, to_device(mask, piece.x.device)[:, None]).cpu()
            if len(kept):
                handover.prompt_rows.append(made[: len(kept)][kept])
            handover.reply_rows += made[len(kept) :]
        while handover.released and (handover.reply_rows or not self.needs_hidden):
            token, chars = handover.released.popleft()
            if handover.prompt_rows:
                task.emit(prompt=self._talker_prompt(task, scene, handover))
                handover.prompt_rows = []
            row = handover.reply_rows.popleft()[None] if self.needs_hidden else self.lookup([token])
            task.emit(row=row, chars=[chars])
        return not handover.released

    def _talker_prompt(self, task: Task, scene: Scene, handover: Handover) -> Payload:
        return {
            "rows": torch.cat(handover.prompt_rows),
            "is_media": scene.is_media[handover.kept],
            "positions": handover.positions,
            "extras": self.lookup(self.talker_tokens(task)),
        }


def _merge_text(parts: Sequence[dict[str, Any]]) -> Any:
    """Join neighbouring texts, as the template would, so that no control token can be typed in two halves."""
    merged: list[dict[str, Any]] = []
    for part in parts:
        if merged and part["type"] == merged[-1]["type"] == "text":
            part = {"type": "text", "text": merged.pop()["text"] + part["text"]}
        merged.append(part)
    return merged[0]["text"] if [part["type"] for part in merged] == ["text"] else merged or ""
