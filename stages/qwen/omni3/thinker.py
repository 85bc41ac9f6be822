"""Qwen3-Omni's thinker. Its talker reads the user's turns: text as embeddings, media as a middle layer's states."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

from omni import InvalidRequest, StageContext, Task
from omni.engine import States, Weights
from stages.qwen.omni.checks import QWEN3_OPENING_ROWS
from stages.qwen.omni.media import AudioInput, VisualInput
from stages.qwen.omni.prompt import PromptFormat, expand
from stages.qwen.omni.spec import Checkpoints
from stages.qwen.omni.thinker import OmniThinker, TalkerFeed
from stages.qwen.omni3.encoders import Qwen3AudioEncoder, Qwen3VisionEncoder

HEADER_TOKENS = 3  # <|im_start|>assistant\n


class Qwen3Thinker(OmniThinker):
    speaks_from_first_row = True

    def __init__(self, context: StageContext, checkpoints: Checkpoints) -> None:
        self.ids = checkpoints.talker.raw
        if checkpoints.talker.speaks:
            self.output_layers = (checkpoints.talker.section["accept_hidden_layer"],)
        super().__init__(context, checkpoints, qk_norm=True, interleaved=True)

    def load_encoders(self, weights: Weights, dtype: torch.dtype) -> tuple[Qwen3AudioEncoder, Qwen3VisionEncoder]:
        audio = partial(modeling.Qwen3OmniMoeAudioEncoder._from_config, self.config.audio_config)
        vision = partial(modeling.Qwen3OmniMoeVisionEncoder._from_config, self.config.vision_config)
        return (
            Qwen3AudioEncoder(weights.module(audio, "audio_tower.", dtype)),
            Qwen3VisionEncoder(weights.module(vision, "visual.", dtype)),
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
            chunk=None,
        )

    def talker_feed(
        self, marked: list[int], media: Sequence[AudioInput | VisualInput], tokens: list[int]
    ) -> TalkerFeed:
        if marked[-HEADER_TOKENS:-1] != [self.ids["im_start_token_id"], self.ids["assistant_token_id"]]:
            raise InvalidRequest(
                "this chat template adds text to the reply's start, so ask for text alone", "modalities"
            )
        own = torch.tensor(marked)[self._in_user_turns(marked)].tolist()
        if not own:
            raise InvalidRequest("speech needs a user message; add one, or ask for text alone", "messages")
        # The reference does not tell its talker that a video has sound. It then places that video like
        # text, unless a picture follows. The speech depends on this, so we do the same.
        silent = [i for i, part in enumerate(media) if isinstance(part, VisualInput) and part.sound is None]
        own += [self.ids["tts_pad_token_id"]] * QWEN3_OPENING_ROWS
        return TalkerFeed(self._in_user_turns(tokens), expand(own, media, self.rules, max(silent, default=0)).positions)

    def _in_user_turns(self, tokens: list[int]) -> Tensor:
        inside = False
        mask = []
        for token, following in zip(tokens, [*tokens[1:], None], strict=True):
            inside = following == self.ids["user_token_id"] if token == self.ids["im_start_token_id"] else inside
            mask.append(inside)
        return torch.tensor(mask)

    def talker_rows(self, states: States, media: Tensor | None) -> Tensor:
        inner = states.layer_outputs[self.output_layers[0]]
        return states.x if media is None else states.x.index_copy(0, media, inner[media])

    def talker_tokens(self, task: Task) -> list[int]:
        speech = [self.ids[f"tts_{name}_token_id"] for name in ("bos", "eos", "pad")]
        return [*task.state.prompt[-HEADER_TOKENS:], *speech]
