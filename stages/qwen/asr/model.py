"""Qwen3-ASR's encoder, and the form of its prompts and replies."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoFeatureExtractor, AutoTokenizer
from transformers.models.qwen3_asr import modeling_qwen3_asr as modeling
from transformers.models.qwen3_asr.processing_qwen3_asr import LANGUAGE_CODE_TO_NAME, _parse_single_output

from omni import InvalidRequest, Task, quote
from omni.engine import ChatTokenizer, Weights
from stages.listening.activity import RATE, Samples
from stages.listening.ports import ListenerHints
from stages.qwen.omni.audio_encoder import ChunkedAudioEncoder
from stages.qwen.omni.media import AudioInput, AudioWindow

_MARK = "<asr_text>"  # a reply is "language NAME", this, and the words


class Encoder(ChunkedAudioEncoder):
    def __init__(self, folder: Path, config: Any, weights: Weights, dtype: torch.dtype) -> None:
        self._extractor = AutoFeatureExtractor.from_pretrained(folder)
        self._projector = weights.module(
            lambda: modeling.Qwen3ASRMultiModalProjector(config), "model.multi_modal_projector.", dtype
        )
        tower = weights.module(lambda: modeling.Qwen3ASREncoder(config.audio_config), "model.audio_tower.", dtype)
        tower.num_mel_bins = config.audio_config.num_mel_bins
        super().__init__(tower)

    def project(self, x: Tensor) -> Tensor:
        return self._projector(self.tower.ln_post(x))

    def encode(self, samples: Samples) -> Tensor:
        """[tokens, the decoder's width]"""
        features = self._extractor(samples, sampling_rate=RATE, padding=True, return_attention_mask=True)
        frames = range(int(features["attention_mask"].sum()))
        audio = AudioInput(
            features["input_features"][0].numpy(), longest=self.window_frames
        )  # chunks are always padded
        starts = frames[:: self.window_frames]
        return torch.cat(self([AudioWindow(audio, frames[start : start + self.window_frames]) for start in starts]))


class Prompter:
    def __init__(self, folder: Path, config: Any) -> None:
        self.tokenizer = ChatTokenizer(AutoTokenizer.from_pretrained(folder))
        self.audio_token: int = config.audio_token_id
        (self.mark,) = self.tokenizer.encode_markup(_MARK)

    def prompt(self, hints: ListenerHints) -> list[int]:
        """With one token for the audio."""
        system = [{"role": "system", "content": [{"type": "text", "text": hints.prompt}]}] if hints.prompt else []
        return self.tokenizer.encode_chat([*system, {"role": "user", "content": [{"type": "audio"}]}])

    def opening(self, task: Task, hints: ListenerHints) -> list[int]:
        """What a reply begins with, if its language is known."""
        asked = [hints.language] if hints.language else hints.languages
        codes = [name.split("-")[0].lower() for name in asked]
        for code in codes:
            if code not in LANGUAGE_CODE_TO_NAME:
                known = ", ".join(sorted(LANGUAGE_CODE_TO_NAME))
                raise InvalidRequest(f"the listener knows no language {quote(code)}; it knows: {known}", "language")
        if len(codes) > 1:
            task.warn("languages was not followed: this listener takes one language, or chooses among all")
        if len(codes) != 1:
            return []
        return [*self.tokenizer.encode_text(f"language {LANGUAGE_CODE_TO_NAME[codes[0]]}"), self.mark]

    def split(self, reply: list[int]) -> tuple[list[int], list[int]]:
        """Its opening, and its words."""
        start = reply.index(self.mark) + 1 if self.mark in reply else 0
        return reply[:start], reply[start:]

    def text(self, words: list[int]) -> str:
        """As transformers gives it, which also cuts a loop of 20 repeats down to one."""
        return str(_parse_single_output(_MARK + self.tokenizer.decode(words))["transcription"])
