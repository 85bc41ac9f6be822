"""A thinker that hears and sees, and feeds a talker."""

import hashlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni import MEDIA_INPUTS, InvalidRequest, Payload, StageContext, Task
from omni.engine import (
    Generation,
    Inputs,
    Piece,
    Prediction,
    Release,
    States,
    Thinker,
    Work,
    set_up_torch,
    to_device,
    to_host,
)
from omni.media import while_wanted
from stages.qwen.graph import Sources, ThinkerSampling
from stages.qwen.media import MediaReader, Sight, Sound
from stages.qwen.prompt import Item, Places, Rules, expand, places

READ_ALOUD = "Read the text aloud."  # the user's turn for a text that comes with no conversation
VIDEO_PART = 0.75  # of the context; the rest is for sound, text and the reply


@dataclass
class Handover:
    """What the talker is owed."""

    kept: Tensor  # [prompt tokens] True for the rows that it reads
    positions: Tensor  # [its prompt's rows, 3]
    released: deque[tuple[int, int]] = field(default_factory=deque)  # not yet sent: (its row, characters so far)
    fetched: dict[int, Tensor] = field(default_factory=dict)  # rows that came with a step's tokens; see `download`
    prompt_sent: bool = False
    chars: int = 0


@dataclass
class Scene:
    positions: Places  # [prompt tokens, 3]
    is_media: Tensor  # [prompt tokens]
    items: list[Item]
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
        self.keeps_states = sources.talker.speaks
        self._device, self._dtype = device, dtype
        self.rules = self.make_rules()
        self.reader = MediaReader(folder, sources.limits, pads_to_longest=self.rules.chunk is None)
        embed = self.eyes.patch_embed  # the same as its Conv3d, which can take seconds on a GPU
        embed.forward = partial(torch.nn.functional.linear, weight=embed.proj.weight.flatten(1), bias=embed.proj.bias)
        super().__init__(context, folder, self.config.text_config, weights, **decoder_flags)

    def trial(self) -> None:
        tokens = self.config.text_config.max_position_embeddings
        for source in self.reader.largest(tokens, self.rules.audio_tokens):
            self._encode(source)

    def make_rules(self) -> Rules:
        raise NotImplementedError

    def plan_handover(self, marked: list[int], media: Sequence[Sound | Sight], tokens: list[int]) -> Handover:
        """`marked` is the prompt with one marker for each of `media`, and `tokens` the same expanded."""
        raise NotImplementedError

    def talker_rows(self, states: States, media: Tensor | None) -> Tensor:
        """[rows, width]: what the talker reads of a step. `media` lists the rows that came from an encoder."""
        raise NotImplementedError

    def talker_tokens(self, task: Task) -> list[int]:
        """Tokens whose embeddings the talker needs beside the rows, since it holds no table of its own."""
        raise NotImplementedError

    def blank_frames(self, sound: Sound) -> int:
        """The length of a blank clip to encode beside this one, or 0."""
        return 0

    def hear(self, spectrogram: Tensor, sound: Sound) -> Tensor:
        """[tokens, width]"""
        return self.ears(spectrogram, torch.tensor([sound.frames], device=spectrogram.device)).last_hidden_state

    def prepare(self, task: Task, inputs: Payload) -> Payload:
        speaks, messages = "row" in task.wanted, inputs.get("messages")
        if "text" in inputs:
            messages = messages or [{"role": "user", "content": [{"type": "text", "text": READ_ALOUD}]}]
        elif not messages:
            raise InvalidRequest("the thinker needs messages, or a text to say among the inputs", "messages")
        if speaks and self.system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": [{"type": "text", "text": self.system_prompt}]}, *messages]
        merged = [turn | {"content": _merge_text(turn["content"])} for turn in messages]
        marked = self.encode(task, merged, inputs.get("tools"))
        media = self._read_media(task, messages, inputs)
        prompt = expand(marked, media, self.rules)
        if "text" in inputs:
            task.sampling |= self._dictation(inputs["text"], len(prompt.tokens))
        state = self.begin(task, prompt.tokens, inputs, ThinkerSampling)
        is_media = torch.zeros(len(prompt.tokens), dtype=torch.bool)
        for item in prompt.items:
            is_media[item.rows] = True
            item.digest = self._digest(item.source) if self.scheduler.prefix_cache else b""
        handover = self.plan_handover(marked, media, prompt.tokens) if speaks else None
        state.family = Scene(prompt.positions.numpy(), is_media, prompt.items, handover)
        return {}

    def template_options(self, task: Task) -> dict[str, Any]:
        """The checkpoints that speak do not think unasked, and a talker cannot read the empty block that says so."""
        unwritten = task.sampling.get("spoken") and not task.sampling.get("reasoning")
        return {} if unwritten else super().template_options(task)

    def _dictation(self, text: str, prompt: int) -> dict[str, Any]:
        """The settings that make `text` the whole reply, whatever the defaults are."""
        self.check_characters(len(text))
        forced = [*self.tokenizer.encode_text(text), self.end_tokens[0]]
        if prompt + len(forced) > self.capacity:
            raise self.too_long(f"the text and its prompt have {prompt + len(forced)} tokens", "shorten it")
        plain = {"min_tokens": 0, "stop": [], "stop_token_ids": [], "ignore_eos": False, "beam_width": 1, "n": 1}
        return plain | {"forced_tokens": forced, "max_tokens": len(forced), "response_format": None}

    def _digest(self, source: Sound | NDArray[np.uint8]) -> bytes:
        values = source.samples if isinstance(source, Sound) else source
        facts = (source.frames, source.padded, self.blank_frames(source)) if isinstance(source, Sound) else source.shape
        digest = hashlib.sha256(repr(facts).encode())
        digest.update(np.ascontiguousarray(values).data)
        return digest.digest()

    def _read_media(self, task: Task, messages: Sequence[dict[str, Any]], inputs: Payload) -> list[Sound | Sight]:
        kinds = [part["type"] for turn in messages for part in turn["content"] if part["type"] != "text"]
        if any(kinds.count(kind) != len(inputs.get(port, ())) for kind, port in MEDIA_INPUTS.items()):
            raise InvalidRequest("give media as parts of the request's `messages`, not among its inputs", "inputs")
        media: list[Sound | Sight] = []
        heard: list[Sound] = []
        with_sound, cells = task.sampling.get("use_audio_in_video", True), 0
        for at, kind in enumerate(while_wanted(kinds)):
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

    def content(self, state: Generation, rows: range) -> bytes:
        """Media rows all have one token, so their content and position count too."""
        media = b"".join(item.digest for item in _items_in(state.family, rows))
        return state.token_bytes(rows) + places(state.family.positions, rows).tobytes() + media

    def embed(self, work: Sequence[Work]) -> Inputs:
        """An item is encoded when the prefill reaches it, so a step's work stays bounded."""
        at, features, start = [], [], 0
        for task, rows, _ in work:
            for item in _items_in(task.state.family, rows):
                first, last = torch.searchsorted(item.rows, torch.tensor([rows.start, rows.stop])).tolist()
                if first == last:
                    continue
                if item.features is None:
                    torch.set_num_threads(self.context.threads)  # until the step goes on
                    item.features = self._encode(item.source)
                at.append(item.rows[first:last] - rows.start + start)
                features.append(to_device(item.features[:, first:last], self._device))  # [1 + deepstack, rows, width]
                # The rest waits on the host, since a GPU has room for one item and any number may be under way.
                item.features = item.features.cpu() if last < len(item.rows) else None
            start += len(rows)
        positions = np.concatenate([places(task.state.family.positions, rows) for task, rows, _ in work])
        inputs = replace(super().embed(work), positions=positions)
        if not features:
            return inputs
        depth = max(map(len, features))
        media = torch.cat([torch.nn.functional.pad(each, (0, 0, 0, 0, 0, depth - len(each))) for each in features], 1)
        deepstack = media[1:] if depth > 1 else None
        return replace(inputs, x=media[0], at=to_device(torch.cat(at), media.device), deepstack=deepstack)

    def _encode(self, source: Sound | NDArray[np.uint8]) -> Tensor:
        device, dtype = self._device, self._dtype
        if isinstance(source, Sound):
            return self.hear(to_device(self.reader.spectrogram(source), device).to(dtype), source)[None]
        patches, grid = self.reader.patches(to_device(torch.from_numpy(source), device))
        seen = self.eyes(patches.to(dtype), grid_thw=torch.tensor([[1, *grid]], device=device))
        return torch.stack([seen.pooler_output, *seen.get("deepstack_features", ())])

    def keep(self, inputs: Inputs, states: States) -> None:
        """For every request, since a later one that speaks may reuse these rows."""
        if self.keeps_states:
            self.cache.states.index_copy_(0, states.slots, self.talker_rows(states, inputs.at))

    def download(self, pieces: Sequence[Piece], prediction: Prediction) -> list[int]:
        """The talker's rows come in the same copy, known by their place in the sequence or else by their token."""
        if not any(piece.task.state.family.handover for piece in pieces):
            return super().download(pieces, prediction)
        if self.needs_hidden:
            rows = self.cache.states.index_select(0, pieces[0].states.slots.index_select(0, prediction.rows))
        else:
            rows = self.runner.lookup(prediction.tokens)
        drawn, rows = to_host(prediction.tokens, rows)
        tokens, at = drawn.tolist(), 0
        for piece in pieces:
            if (handover := piece.task.state.family.handover) and not piece.task.state.branches:
                handover.fetched[piece.rows.stop - 1 if self.needs_hidden else tokens[at]] = rows[at : at + 1]
            at += len(piece.branches)
        return tokens

    def release(self, task: Task, release: Release, info: dict[str, Any]) -> None:
        super().release(task, release, info)
        if handover := task.state.family.handover:
            handover.chars += len(release.text)
            first = len(task.state.prompt) + release.start
            handover.released += [(first + at, handover.chars) for at in range(len(release.tokens))]

    def hand_on(self, piece: Piece) -> bool:
        task, state, handover = piece.task, piece.task.state, piece.task.state.family.handover
        while handover and handover.released:
            at, chars = handover.released[0]
            if state.computed < (at + 1 if self.needs_hidden else len(state.prompt)):
                return False
            if not handover.prompt_sent:
                task.emit(prompt=self._talker_prompt(task, state.family, handover))
                handover.prompt_sent = True
            key = at if self.needs_hidden else state.tokens(range(at, at + 1))[0]
            if (row := handover.fetched.pop(key, None)) is None:  # of a forced reply, a replay or a beam search
                row = self._states(state, [at]) if self.needs_hidden else self.lookup([key])
            task.emit(row=row, chars=[chars])
            handover.released.popleft()
        return True

    def _states(self, state: Generation, rows: list[int]) -> Tensor:
        return self.cache.states.index_select(0, self.cache.slots(rows, state.blocks))

    def _talker_prompt(self, task: Task, scene: Scene, handover: Handover) -> Payload:
        kept = self._states(task.state, handover.kept.nonzero()[:, 0].tolist())
        rows, extras = to_host(kept, self.lookup(self.talker_tokens(task)))
        return {
            "rows": rows,
            "is_media": scene.is_media[handover.kept],
            "positions": handover.positions,
            "extras": extras,
        }


def _items_in(scene: Scene, rows: range) -> list[Item]:
    items = scene.items if rows.start < len(scene.is_media) else ()
    return [item for item in items if item.span.start < rows.stop and rows.start < item.span.stop]


def _merge_text(parts: Sequence[dict[str, Any]]) -> Any:
    """Join neighbouring texts, as the template would, so that no control token can be typed in two halves."""
    merged: list[dict[str, Any]] = []
    for part in parts:
        if merged and part["type"] == merged[-1]["type"] == "text":
            part = {"type": "text", "text": merged.pop()["text"] + part["text"]}
        merged.append(part)
    return merged[0]["text"] if [part["type"] for part in merged] == ["text"] else merged or ""
