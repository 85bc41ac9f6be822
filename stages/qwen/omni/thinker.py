"""A thinker that takes audio, pictures and video, and feeds a talker."""

import hashlib
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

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
from stages.qwen.omni.audio_encoder import AudioEncoder
from stages.qwen.omni.media import AudioInput, AudioWindow, MediaReader, VisualInput
from stages.qwen.omni.prompt import EncoderItem, ExpandedPrompt, MediaInputs, Positions, PromptExpander, mrope_positions
from stages.qwen.omni.spec import Checkpoints, ThinkerSampling
from stages.qwen.omni.vision_encoder import VisionEncoder

READ_ALOUD = "Read the text aloud."  # the user's turn for a text that comes with no conversation
VIDEO_SHARE = 0.75  # of the context; the rest is for sound, text and the reply
FIRST_AUDIO_SECONDS = 0.03  # the longest that decoding pauses for a reply's first sound
_SENTENCE_START = re.compile(r"(?<=\D[.!?])\s|(?<=[\n。！？])\S")


class _PendingToken(NamedTuple):
    position: int
    text_end: int
    starts_sentence: bool


@dataclass
class TalkerFeed:
    """What has been sent to the talker, and what is still to be."""

    mask: Tensor  # [prompt tokens] True for those that it reads
    positions: Positions  # of its prompt
    pending: deque[_PendingToken] = field(default_factory=deque)
    downloaded: dict[int, Tensor] = field(default_factory=dict)  # embeddings that came with a step's tokens
    prompt_sent: bool = False
    tokens_sent: int = 0
    text_end: int = 0  # characters
    tail: str = ""  # the text's last two


@dataclass
class OmniState:
    prompt: ExpandedPrompt
    is_media: Tensor  # [prompt tokens]
    feed: TalkerFeed | None  # if the reply is spoken


OmniTask = Task[Generation[OmniState]]


class OmniThinker(Thinker[OmniState]):
    """Sends the talker `lengths` at once, `prompt` when its embeddings are known, and then each token's."""

    audio_encoder_type: type[AudioEncoder]
    vision_encoder_type: type[VisionEncoder]
    interleaves_in_chunks = False  # a video and its audio; see `PromptExpander.chunk`
    system_prompt: str | None = None  # the one that its talker needs
    needs_hidden = False  # whether what the talker gets of a token comes from the step that takes it as input
    speaks_from_first_token = False  # whether the first sound needs no more of the reply

    def __init__(self, context: StageContext, checkpoints: Checkpoints, **decoder_flags: bool) -> None:
        folder = checkpoints.thinker.fetch()
        config = checkpoints.thinker.config()
        self._device, dtype = set_up_torch(context)
        weights = checkpoints.thinker.weights(self._device)
        audio = partial(self.audio_encoder_type.tower_type._from_config, config.audio_config)
        vision = partial(self.vision_encoder_type.tower_type._from_config, config.vision_config)
        self.audio_encoder = self.audio_encoder_type(weights.module(audio, "audio_tower.", dtype))
        self.vision_encoder = self.vision_encoder_type(weights.module(vision, "visual.", dtype))
        config.text_config.tie_word_embeddings = getattr(config, "tie_word_embeddings", False)
        self.keeps_states = checkpoints.talker.speaks
        chunk = int(config.position_id_per_seconds * config.seconds_per_chunk) if self.interleaves_in_chunks else None
        self.expander = PromptExpander(config, self.audio_encoder, chunk)
        self.reader = MediaReader(folder, context.limits, pads_to_longest=chunk is None)
        super().__init__(context, folder, config.text_config, weights, **decoder_flags)

    def profile_run(self) -> None:
        self._encode_pixels(self.reader.largest_picture(self.context_length))

    def stats(self) -> dict[str, Any]:
        return super().stats() | {"cuda_graphs": self.runner.replay.complete and self.audio_encoder.graphed.complete}

    def talker_feed(self, marked: list[int], media: MediaInputs, tokens: list[int]) -> TalkerFeed:
        """`marked` is the prompt with one marker for each of `media`, and `tokens` the same expanded."""
        raise NotImplementedError

    def talker_states(self, states: States, media: Tensor | None) -> Tensor:
        """[tokens, width]: what the talker reads of a step. `media` lists the tokens that came from an encoder."""
        raise NotImplementedError

    def talker_special_tokens(self, task: OmniTask) -> list[int]:
        """The talker has no table of its own, so it is sent their embeddings. The last are the text's end and pad."""
        raise NotImplementedError

    def prepare(self, task: OmniTask, inputs: Payload) -> Payload:
        speaks = "token_embeds" in task.wanted
        messages = inputs.get("messages")
        if "text" in inputs:
            messages = messages or [{"role": "user", "content": [{"type": "text", "text": READ_ALOUD}]}]
        elif not messages:
            raise InvalidRequest("the thinker needs messages, or a text to say among the inputs", "messages")
        merged = [turn | {"content": _merge_text(turn["content"])} for turn in messages]
        marked = self.encode(task, merged, inputs.get("tools"), self.system_prompt if speaks else None)
        media, clips = self._read_media(task, messages, inputs)
        prompt = self.expander.expand(marked, media)
        if "text" in inputs:
            task.sampling |= self._forcing(inputs["text"], len(prompt.tokens))
        state = self.begin(task, prompt.tokens, inputs, ThinkerSampling)
        for clip in clips:  # only now that the prompt is known to fit
            self.reader.to_spectrogram(clip)
        is_media = torch.zeros(len(prompt.tokens), dtype=torch.bool)
        for item in prompt.items:
            is_media[item.indices] = True
            item.digest = self._digest(item.source) if self.scheduler.prefix_cache else b""
        state.family = OmniState(prompt, is_media, self.talker_feed(marked, media, prompt.tokens) if speaks else None)
        return {}

    def template_options(self, task: OmniTask, constrained: bool) -> dict[str, Any]:
        """The checkpoints that speak do not think unasked, and a talker cannot read the empty block that says so."""
        unwritten = task.sampling.get("spoken") and not task.sampling.get("reasoning")
        return {} if unwritten else super().template_options(task, constrained)

    def _forcing(self, text: str, prompt: int) -> dict[str, Any]:
        """The settings that make `text` the whole reply, whatever the defaults are."""
        self.check_characters(len(text))
        forced = [*self.tokenizer.encode_text(text), self.end_tokens[0]]
        if prompt + len(forced) > self.capacity:
            raise self.too_long(f"the text and its prompt have {prompt + len(forced)} tokens", "shorten it")
        plain = {"min_tokens": 0, "stop": [], "stop_token_ids": [], "ignore_eos": False, "beam_width": 1, "n": 1}
        return plain | {"forced_tokens": forced, "max_tokens": len(forced), "response_format": None}

    def _digest(self, source: AudioWindow | NDArray[np.uint8]) -> bytes:
        values = source.mel if isinstance(source, AudioWindow) else source
        lengths = self.audio_encoder.lengths(source) if isinstance(source, AudioWindow) else ()
        digest = hashlib.sha256(repr((values.shape, lengths)).encode())
        digest.update(np.ascontiguousarray(values).data)
        return digest.digest()

    def _read_media(
        self, task: OmniTask, messages: Sequence[dict[str, Any]], inputs: Payload
    ) -> tuple[MediaInputs, list[AudioInput]]:
        """The media parts in their order, and all the audio, the videos' too."""
        kinds = [part["type"] for turn in messages for part in turn["content"] if part["type"] != "text"]
        if any(kinds.count(kind) != len(inputs.get(port, ())) for kind, port in MEDIA_INPUTS.items()):
            raise InvalidRequest("give media as parts of the request's `messages`, not among its inputs", "inputs")
        given = enumerate(inputs.get("clips", ()), 1)
        clips = [self.reader.read_audio(clip.samples, f"audio part {number}") for number, clip in given]
        tracks = clips if task.sampling.get("use_audio_in_video", True) else None
        share = int(VIDEO_SHARE * self.capacity / max(1, kinds.count("video")))
        media: list[AudioInput | VisualInput] = []
        tokens = 0
        for at, kind in enumerate(while_wanted(kinds)):
            number = kinds[:at].count(kind)
            if kind == "audio":
                media.append(clips[number])
                continue
            what = f"{kind} part {number + 1}"
            if kind == "image":
                visual = self.reader.read_image(inputs["images"][number], what)
            else:
                visual = self.reader.read_video(inputs["videos"][number], share, tracks, what, task.warn)
            media.append(visual)
            tokens += len(visual.slices) * visual.cells[0] * visual.cells[1]
            if tokens > self.capacity:  # before more is decoded and held
                problem = f"the pictures and videos take at least {tokens} tokens"
                raise self.too_long(problem, "send fewer or smaller ones")
        self.reader.count_frames(clips)
        return media, clips

    def open(self, task: OmniTask) -> None:
        if feed := task.state.family.feed:
            task.emit(lengths={"prompt": len(feed.positions), "max_tokens": task.state.max_tokens})
        super().open(task)

    def schedule(self, tasks: Sequence[OmniTask]) -> list[OmniTask]:
        batch = super().schedule(tasks)
        sent = [self._send_prompt_early(task) for task in batch]
        if any(sent):
            return []  # so that the prompts go out before the step
        if batch and all(task.state.computed >= len(task.state.prompt) for task in batch):
            for task in batch:  # stages on one GPU take turns, so our step would hold up a reply's first sound
                task.make_way_for_audio()
        return batch

    def may_draft(self, task: OmniTask) -> bool:
        """A talker reads one token a frame, far slower than they are written."""
        return super().may_draft(task) and not task.state.family.feed

    def _send_prompt_early(self, task: OmniTask) -> bool:
        """If the talker's prompt is only embeddings, the two prefills can run side by side. True if it was sent."""
        feed = task.state.family.feed
        if not feed or feed.prompt_sent or self.needs_hidden or task.state.family.is_media[feed.mask].any():
            return False
        self._send_prompt(task, feed, self.lookup(list(compress(task.state.prompt, feed.mask.tolist()))))
        task.wake()
        return True

    def content(self, state: Generation[OmniState], span: range) -> bytes:
        """Media tokens all have one id, so their content and position count too."""
        prompt = state.family.prompt
        media = b"".join(item.digest for item in prompt.items_in(span))
        return state.token_bytes(span) + mrope_positions(prompt.positions, span).tobytes() + media

    def embed(self, work: Sequence[Work[Generation[OmniState]]]) -> Inputs:
        """An item is encoded when the prefill reaches it, so a step's work stays bounded."""
        at = []
        due = []
        positions = []
        start = 0
        for task, span, _ in work:
            positions.append(mrope_positions(task.state.family.prompt.positions, span))
            for item in task.state.family.prompt.items_in(span):
                first, last = torch.searchsorted(item.indices, torch.tensor([span.start, span.stop])).tolist()
                if first < last:
                    at.append(item.indices[first:last] - span.start + start)
                    due.append((item, slice(first, last)))
            start += len(span)
        inputs = replace(super().embed(work), positions=np.concatenate(positions))
        if not due:
            return inputs
        features = self._features(due)
        depth = max(map(len, features))
        media = torch.cat([torch.nn.functional.pad(part, (0, 0, 0, 0, 0, depth - len(part))) for part in features], 1)
        deepstack = media[1:] if depth > 1 else None
        return replace(inputs, x=media[0], at=to_device(torch.cat(at), media.device), deepstack=deepstack)

    def _features(self, due: Sequence[tuple[EncoderItem, slice]]) -> list[Tensor]:
        """For that part of each item, [1 + deepstack layers, tokens, width]. Windows of audio are encoded together."""
        torch.set_num_threads(self.context.threads)  # until the step goes on
        new = [item for item, _ in due if item.features is None]
        windows = {item: item.source for item in new if isinstance(item.source, AudioWindow)}
        for item, output in zip(windows, self.audio_encoder(list(windows.values())), strict=True):
            item.features = output[None]
        features = []
        for item, part in due:
            if item.features is None:
                item.features = self._encode_pixels(item.source)
            features.append(to_device(item.features[:, part], self._device))
        for item, part in due:  # the rest waits on the host, since any number of items may be under way
            item.features = item.features.cpu() if item.features is not None and part.stop < len(item.indices) else None
        return features

    def _encode_pixels(self, pixels: Any) -> Tensor:
        return self.vision_encoder(*self.reader.patches(to_device(torch.from_numpy(pixels), self._device)))

    def keep(self, inputs: Inputs, states: States) -> None:
        """For every request, since a later one that speaks may reuse these tokens."""
        if self.keeps_states:
            self.cache.states.index_copy_(0, states.slots, self.talker_states(states, inputs.at))

    def download(self, pieces: Sequence[Piece[Generation[OmniState]]], prediction: Prediction) -> list[int]:
        """The talker's embeddings come in the same copy, known by their position or else by their token."""
        if not any(piece.task.state.family.feed for piece in pieces):
            return super().download(pieces, prediction)
        if self.needs_hidden:
            embeds = self.cache.states.index_select(0, pieces[0].states.slots.index_select(0, prediction.rows))
        else:
            embeds = self.runner.lookup(prediction.tokens)
        sampled, embeds = to_host(prediction.tokens, embeds)
        tokens = sampled.tolist()
        at = 0
        for piece in pieces:
            feed = piece.task.state.family.feed
            if feed and not piece.task.state.branches:
                feed.downloaded[piece.span.stop - 1 if self.needs_hidden else tokens[at]] = embeds[at : at + 1]
            at += len(piece.branches) + len(piece.task.state.draft)
        return tokens

    def release(self, task: OmniTask, release: Release, choice: int) -> None:
        super().release(task, release, choice)
        if feed := task.state.family.feed:
            feed.text_end += len(release.text)
            first = len(task.state.prompt) + release.start
            starts_sentence = bool(_SENTENCE_START.match(feed.tail + release.text, len(feed.tail)))
            feed.tail = (feed.tail + release.text)[-2:]
            for at in range(len(release.tokens)):
                feed.pending.append(_PendingToken(first + at, feed.text_end, starts_sentence and at == 0))

    def send_to_talker(self, piece: Piece[Generation[OmniState]]) -> bool:
        task = piece.task
        state = task.state
        feed = state.family.feed
        while feed and feed.pending:
            at, text_end, starts_sentence = feed.pending[0]
            if state.computed < (at + 1 if self.needs_hidden else len(state.prompt)):
                return False
            if not feed.prompt_sent:
                self._send_prompt(task, feed, self._states(state, feed.mask.nonzero()[:, 0].tolist()))
            key = at if self.needs_hidden else state.tokens(range(at, at + 1))[0]
            embeds = feed.downloaded.pop(key, None)
            if embeds is None:  # in a forced reply, a replay or a beam search
                embeds = self._states(state, [at]) if self.needs_hidden else self.lookup([key])
            flag = {"starts_sentence": [True]} if starts_sentence else {}
            task.emit(token_embeds=embeds, text_end=[text_end], **flag)
            feed.pending.popleft()
            feed.tokens_sent += 1
            if feed.tokens_sent == 1 and self.speaks_from_first_token:
                task.expect_audio(FIRST_AUDIO_SECONDS)
        return True

    def _states(self, state: Generation[OmniState], positions: list[int]) -> Tensor:
        return self.cache.states.index_select(0, self.cache.slots(positions, state.blocks))

    def _send_prompt(self, task: OmniTask, feed: TalkerFeed, embeds: Tensor) -> None:
        embeds, special = to_host(embeds, self.lookup(self.talker_special_tokens(task)))
        is_media = task.state.family.is_media[feed.mask]
        positions = torch.from_numpy(feed.positions)
        task.emit(prompt={"rows": embeds, "is_media": is_media, "positions": positions, "special_embeds": special})
        feed.prompt_sent = True


def _merge_text(parts: Sequence[dict[str, Any]]) -> Any:
    """Join neighbouring texts, as the template would, so that no control token can be typed in two halves."""
    merged: list[dict[str, Any]] = []
    for part in parts:
        if merged and part["type"] == merged[-1]["type"] == "text":
            part = {"type": "text", "text": merged.pop()["text"] + part["text"]}
        merged.append(part)
    if len(merged) == 1 and merged[0]["type"] == "text":
        return merged[0]["text"]
    return merged or ""
