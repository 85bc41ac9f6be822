"""Qwen2.5-Omni's thinker. Its talker reads every row, as the embedding plus the final hidden state."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as modeling

from omni import StageContext, Task
from omni.engine import States, Weights
from stages.qwen.omni.media import AudioInput, VisualInput
from stages.qwen.omni.prompt import PromptFormat, expand
from stages.qwen.omni.spec import Checkpoints
from stages.qwen.omni.thinker import OmniThinker, TalkerFeed
from stages.qwen.omni2_5.encoders import Qwen25AudioEncoder, Qwen25VisionEncoder
from stages.qwen.omni2_5.voices import speakers


class Qwen25Thinker(OmniThinker):
    needs_hidden = True
    # The talker was trained under these very words.
    system_prompt = (
        "You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of perceiving auditory "
        "and visual inputs, as well as generating text and speech."
    )

    def __init__(self, context: StageContext, checkpoints: Checkpoints) -> None:
        super().__init__(context, checkpoints)
        if checkpoints.talker.speaks:
            self.speakers = speakers(checkpoints.talker)
            self.closing = [checkpoints.talker.section[f"tts_text_{name}_token_id"] for name in ("end", "pad")]

    def load_encoders(self, weights: Weights, dtype: torch.dtype) -> tuple[Qwen25AudioEncoder, Qwen25VisionEncoder]:
        audio = partial(modeling.Qwen2_5OmniAudioEncoder._from_config, self.config.audio_config)
        vision = partial(modeling.Qwen2_5OmniVisionEncoder._from_config, self.config.vision_config)
        return (
            Qwen25AudioEncoder(weights.module(audio, "audio_tower.", dtype)),
            Qwen25VisionEncoder(weights.module(vision, "visual.", dtype)),
        )

    def make_rules(self) -> PromptFormat:
        config = self.config
        return PromptFormat(
            config.audio_token_id,
            config.image_token_id,
            config.video_token_id,
            config.audio_start_token_id,
            config.audio_end_token_id,
            config.position_id_per_seconds,
            self.audio_encoder.tokens,
            self.audio_encoder.window_frames,
            chunk=int(config.position_id_per_seconds * config.seconds_per_chunk),
        )

    def talker_feed(
        self, marked: list[int], media: Sequence[AudioInput | VisualInput], tokens: list[int]
    ) -> TalkerFeed:
        with_opening = marked + self.closing  # any two rows of text: the speaker and the first token
        return TalkerFeed(torch.ones(len(tokens), dtype=torch.bool), expand(with_opening, media, self.rules).positions)

    def talker_rows(self, states: States, media: Tensor | None) -> Tensor:
        return states.hidden + (states.x if media is None else states.x.index_fill(0, media, 0))

    def talker_tokens(self, task: Task) -> list[int]:
        return [int(self.speakers[str(task.voice)]["bos_token"]), *self.closing]
