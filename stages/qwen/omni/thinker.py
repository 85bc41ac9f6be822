"""A thinker that hears and sees, and feeds a talker."""

import hashlib
import re
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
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
    Weights,
    Work,
    set_up_torch,
    to_device,
    to_host,
)
from omni.media import while_wanted
from stages.qwen.omni.audio_encoder import AudioEncoder
from stages.qwen.omni.media import AudioInput, AudioWindow, MediaReader, VisualInput
from stages.qwen.omni.prompt import EncoderItem, Positions, PromptFormat, expand, places
from stages.qwen.omni.spec import Checkpoints, ThinkerSampling
from stages.qwen.omni.vision_encoder import VisionEncoder

READ_ALOUD = "Read the text aloud."  # the user's turn for a text that comes with no conversation
VIDEO_PART = 0.75  # of the context; the rest is for sound, text and the reply
FIRST_AUDIO_SECONDS = 0.03  # the longest that decoding pauses for a reply's first sound
_SENTENCE_START = re.compile(r"(?<=\D[.!?])\s|(?<=[\n。！？])\S")


@dataclass
class TalkerFeed:
    """What the talker is owed."""

    kept: Tensor  # [prompt tokens] True for the rows that it reads
    positions: Tensor  # [its prompt's rows, 3]
    released: deque[tuple[int, int, bool]] = field(default_factory=deque)  # unsent: row, `chars`, `starts_sentence`
    fetched: dict[int, Tensor] = field(default_factory=dict)  # rows that came with a step's tokens; see `download`
    prompt_sent: bool = False
    rows_sent: int = 0
    chars: int = 0
    tail: str = ""  # the text's last characters


@dataclass
class Scene:
    positions: Positions  # [prompt tokens, 3]
    is_media: Tensor  # [prompt tokens]
    items: list[EncoderItem]
    feed: TalkerFeed | None


class OmniThinker(Thinker):
    """Sends the talker `plan` at once, `prompt` when its rows are known, and for each token a `row` and `chars`."""

    system_prompt: str | None = None  # the one that its talker needs
    needs_hidden = False  # whether a token's row comes from the step that takes it as input
    speaks_from_first_row = False  # whether the first sound needs no more of the reply
    rules: PromptFormat

    def __init__(self, context: StageContext, checkpoints: Checkpoints, **decoder_flags: bool) -> None:
        folder = checkpoints.thinker.fetch()
        self.config = checkpoints.thinker.config()
        self._device, dtype = set_up_torch(context)
        weights = checkpoints.thinker.weights(self._device)
        self.audio_encoder, self.vision_encoder = self.load_encoders(weights, dtype)
        self.config.text_config.tie_word_embeddings = getattr(self.config, "tie_word_embeddings", False)
        self.keeps_states = checkpoints.talker.speaks
        self._first_rows: dict[Task, float] = {}  # when each was sent, until its sound has been waited for
        self.rules = self.make_rules()
        self.reader = MediaReader(folder, context.limits, pads_to_longest=self.rules.chunk is None)
        super().__init__(context, folder, self.config.text_config, weights, **decoder_flags)

    def trial(self) -> None:
        self._encode_pixels(self.reader.largest_picture(self.context_length))

    def stats(self) -> dict[str, Any]:
        return super().stats() | {"cuda_graphs": self.runner.replay.complete and self.audio_encoder.graphed.complete}

    def load_encoders(self, weights: Weights, dtype: torch.dtype) -> tuple[AudioEncoder, VisionEncoder]:
        raise NotImplementedError

    def make_rules(self) -> PromptFormat:
        raise NotImplementedError

    def talker_feed(
        self, marked: list[int], media: Sequence[AudioInput | VisualInput], tokens: list[int]
    ) -> TalkerFeed:
        """`marked` is the prompt with one marker for each of `media`, and `tokens` the same expanded."""
        raise NotImplementedError

    def talker_rows(self, states: States, media: Tensor | None) -> Tensor:
        """[rows, width]: what the talker reads of a step. `media` lists the rows that came from an encoder."""
        raise NotImplementedError

    def talker_tokens(self, task: Task) -> list[int]:
        """Tokens whose embeddings the talker needs beside the rows, since it holds no table of its own."""
        raise NotImplementedError

    def prepare(self, task: Task, inputs: Payload) -> Payload:
        speaks = "row" in task.wanted
        messages = inputs.get("messages")
        if "text" in inputs:
            messages = messages or [{"role": "user", "content": [{"type": "text", "text": READ_ALOUD}]}]
        elif not messages:
            raise InvalidRequest("the thinker needs messages, or a text to say among the inputs", "messages")
        merged = [turn | {"content": _merge_text(turn["content"])} for turn in messages]
        marked = self.encode(task, merged, inputs.get("tools"), self.system_prompt if speaks else None)
        media = self._read_media(task, messages, inputs)
        prompt = expand(marked, media, self.rules)
        if "text" in inputs:
            task.sampling |= self._dictation(inputs["text"], len(prompt.tokens))
        state = self.begin(task, prompt.tokens, inputs, ThinkerSampling)
        for sound in dict.fromkeys(item.source.sound for item in prompt.items if isinstance(item.source, AudioWindow)):
            self.reader.transform(sound)
        is_media = torch.zeros(len(prompt.tokens), dtype=torch.bool)
        for item in prompt.items:
            is_media[item.rows] = True
            item.digest = self._digest(item.source) if self.scheduler.prefix_cache else b""
        feed = self.talker_feed(marked, media, prompt.tokens) if speaks else None
        state.family = Scene(prompt.positions.numpy(), is_media, prompt.items, feed)
        return {}

    def template_options(self, task: Task, constrained: bool) -> dict[str, Any]:
        """The checkpoints that speak do not think unasked, and a talker cannot read the empty block that says so."""
        unwritten = task.sampling.get("spoken") and not task.sampling.get("reasoning")
        return {} if unwritten else super().template_options(task, constrained)

    def _dictation(self, text: str, prompt: int) -> dict[str, Any]:
        """The settings that make `text` the whole reply, whatever the defaults are."""
        self.check_characters(len(text))
        forced = [*self.tokenizer.encode_text(text), self.end_tokens[0]]
        if prompt + len(forced) > self.capacity:
            raise self.too_long(f"the text and its prompt have {prompt + len(forced)} tokens", "shorten it")
        plain = {"min_tokens": 0, "stop": [], "stop_token_ids": [], "ignore_eos": False, "beam_width": 1, "n": 1}
        return plain | {"forced_tokens": forced, "max_tokens": len(forced), "response_format": None}

    def _digest(self, source: AudioWindow | NDArray[np.uint8]) -> bytes:
        values, lengths = (
            (source.mel, self.audio_encoder.lengths(source)) if isinstance(source, AudioWindow) else (source, ())
        )
        digest = hashlib.sha256(repr((values.shape, lengths)).encode())
        digest.update(np.ascontiguousarray(values).data)
        return digest.digest()

    def _read_media(
        self, task: Task, messages: Sequence[dict[str, Any]], inputs: Payload
    ) -> list[AudioInput | VisualInput]:
        kinds = [part["type"] for turn in messages for part in turn["content"] if part["type"] != "text"]
        if any(kinds.count(kind) != len(inputs.get(port, ())) for kind, port in MEDIA_INPUTS.items()):
            raise InvalidRequest("give media as parts of the request's `messages`, not among its inputs", "inputs")
        media: list[AudioInput | VisualInput] = []
        heard: list[AudioInput] = []
        with_sound = task.sampling.get("use_audio_in_video", True)
        cells = 0
        for at, kind in enumerate(while_wanted(kinds)):
            number = kinds[:at].count(kind)
            source = inputs[MEDIA_INPUTS[kind]][number]
            what = f"{kind} part {number + 1}"
            if kind == "audio":
                media.append(self.reader.read_audio(source, heard, what))
                continue
            share = int(VIDEO_PART * self.capacity / max(1, kinds.count("video")))
            visual = (
                self.reader.read_image(source, what)
                if kind == "image"
                else self.reader.read_video(source, share, heard if with_sound else None, what)
            )
            media.append(visual)
            cells += len(visual.slices) * visual.cells[0] * visual.cells[1]
            if cells > self.capacity:  # before more is decoded and held
                raise self.too_long(
                    f"the pictures and videos take at least {cells} tokens", "send fewer or smaller ones"
                )
        for warning in (warning for sound in heard for warning in sound.warnings):
            task.warn(warning)
        self.reader.measure(heard)
        return media

    def open(self, task: Task) -> None:
        if feed := task.state.family.feed:
            task.emit(plan={"rows": len(feed.positions), "max_tokens": task.state.max_tokens})
        super().open(task)

    def schedule(self, tasks: Sequence[Task]) -> list[Task]:
        batch = super().schedule(tasks)
        if early := [task for task in batch if self._knows_talker_prompt(task)]:
            for task in early:
                kept = compress(task.state.prompt, task.state.family.feed.kept.tolist())
                self._send_prompt(task, self.lookup(list(kept)))
                task.wake()
            return []  # so that the prompts go out before the step
        if batch and all(task.state.computed >= len(task.state.prompt) for task in batch):
            self._let_first_audio_out()
        return batch

    def _knows_talker_prompt(self, task: Task) -> bool:
        """Whether it is still to be sent, and is only embeddings. The talker can then read it while we do."""
        scene = task.state.family
        feed = task.state.family.feed
        if not feed or feed.prompt_sent or self.needs_hidden:
            return False
        return not scene.is_media[feed.kept].any()

    def _let_first_audio_out(self) -> None:
        """Stages on one GPU take turns, so our steps would hold up those that make a reply's first sound."""
        while self._first_rows:
            task, sent = self._first_rows.popitem()
            if task.first_audio:
                task.first_audio.wait(sent + FIRST_AUDIO_SECONDS - time.monotonic())

    def drop(self, task: Task) -> None:
        super().drop(task)
        self._first_rows.pop(task, None)

    def content(self, state: Generation, rows: range) -> bytes:
        """Media rows all have one token, so their content and position count too."""
        media = b"".join(item.digest for item in _items_in(state.family, rows))
        return state.token_bytes(rows) + places(state.family.positions, rows).tobytes() + media

    def embed(self, work: Sequence[Work]) -> Inputs:
        """An item is encoded when the prefill reaches it, so a step's work stays bounded."""
        at = []
        due = []
        start = 0
        for task, rows, _ in work:
            for item in _items_in(task.state.family, rows):
                first, last = torch.searchsorted(item.rows, torch.tensor([rows.start, rows.stop])).tolist()
                if first < last:
                    at.append(item.rows[first:last] - rows.start + start)
                    due.append((item, slice(first, last)))
            start += len(rows)
        features = self._features(due) if due else []
        positions = np.concatenate([places(task.state.family.positions, rows) for task, rows, _ in work])
        inputs = replace(super().embed(work), positions=positions)
        if not features:
            return inputs
        depth = max(map(len, features))
        media = torch.cat([torch.nn.functional.pad(each, (0, 0, 0, 0, 0, depth - len(each))) for each in features], 1)
        deepstack = media[1:] if depth > 1 else None
        return replace(inputs, x=media[0], at=to_device(torch.cat(at), media.device), deepstack=deepstack)

    def _features(self, due: Sequence[tuple[EncoderItem, slice]]) -> list[Tensor]:
        """For that part of each item, [1 + deepstack layers, rows, width]. Windows of sound are encoded together."""
        torch.set_num_threads(self.context.threads)  # until the step goes on
        windows = {
            item: item.source for item, _ in due if isinstance(item.source, AudioWindow) and item.features is None
        }
        for item, heard in zip(windows, self.audio_encoder(list(windows.values())), strict=True):
            item.features = heard[None]
        features = []
        for item, part in due:
            whole = self._encode_pixels(item.source) if item.features is None else item.features
            features.append(to_device(whole[:, part], self._device))
            item.features = whole
        for item, part in due:  # the rest waits on the host, since any number of items may be under way
            item.features = item.features.cpu() if item.features is not None and part.stop < len(item.rows) else None
        return features

    def _encode_pixels(self, pixels: Any) -> Tensor:
        return self.vision_encoder(*self.reader.patches(to_device(torch.from_numpy(pixels), self._device)))

    def keep(self, inputs: Inputs, states: States) -> None:
        """For every request, since a later one that speaks may reuse these rows."""
        if self.keeps_states:
            self.cache.states.index_copy_(0, states.slots, self.talker_rows(states, inputs.at))

    def download(self, pieces: Sequence[Piece], prediction: Prediction) -> list[int]:
        """The talker's rows come in the same copy, known by their place in the sequence or else by their token."""
        if not any(piece.task.state.family.feed for piece in pieces):
            return super().download(pieces, prediction)
        if self.needs_hidden:
            rows = self.cache.states.index_select(0, pieces[0].states.slots.index_select(0, prediction.rows))
        else:
            rows = self.runner.lookup(prediction.tokens)
        drawn, rows = to_host(prediction.tokens, rows)
        tokens = drawn.tolist()
        at = 0
        for piece in pieces:
            if (feed := piece.task.state.family.feed) and not piece.task.state.branches:
                feed.fetched[piece.span.stop - 1 if self.needs_hidden else tokens[at]] = rows[at : at + 1]
            at += len(piece.branches)
        return tokens

    def release(self, task: Task, release: Release, choice: int) -> None:
        super().release(task, release, choice)
        if feed := task.state.family.feed:
            feed.chars += len(release.text)
            first = len(task.state.prompt) + release.start
            starts = bool(_SENTENCE_START.match(feed.tail + release.text, len(feed.tail)))
            feed.tail = (feed.tail + release.text)[-2:]
            feed.released += [(first + at, feed.chars, starts and not at) for at in range(len(release.tokens))]

    def hand_on(self, piece: Piece) -> bool:
        task = piece.task
        state = piece.task.state
        feed = piece.task.state.family.feed
        while feed and feed.released:
            at, chars, starts_sentence = feed.released[0]
            if state.computed < (at + 1 if self.needs_hidden else len(state.prompt)):
                return False
            if not feed.prompt_sent:
                self._send_prompt(task, self._states(state, feed.kept.nonzero()[:, 0].tolist()))
            key = at if self.needs_hidden else state.tokens(range(at, at + 1))[0]
            if (row := feed.fetched.pop(key, None)) is None:  # of a forced reply, a replay or a beam search
                row = self._states(state, [at]) if self.needs_hidden else self.lookup([key])
            task.emit(row=row, chars=[chars], **{"starts_sentence": [True]} if starts_sentence else {})
            feed.released.popleft()
            feed.rows_sent += 1
            if feed.rows_sent == 1 and task.first_audio and self.speaks_from_first_row:
                self._first_rows[task] = time.monotonic()
        return True

    def _states(self, state: Generation, rows: list[int]) -> Tensor:
        return self.cache.states.index_select(0, self.cache.slots(rows, state.blocks))

    def _send_prompt(self, task: Task, rows: Tensor) -> None:
        scene = task.state.family
        feed = task.state.family.feed
        rows, extras = to_host(rows, self.lookup(self.talker_tokens(task)))
        is_media = scene.is_media[feed.kept]
        task.emit(prompt={"rows": rows, "is_media": is_media, "positions": feed.positions, "extras": extras})
        feed.prompt_sent = True


def _items_in(scene: Scene, rows: range) -> list[EncoderItem]:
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
