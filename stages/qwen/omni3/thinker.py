"""Qwen3-Omni's thinker. Its talker reads the user's turns: text as embeddings, media as a middle layer's states."""

import torch
from torch import Tensor

from omni import InvalidRequest, StageContext
from omni.engine import States
from stages.qwen.omni.checks import QWEN3_OPENING_TOKENS
from stages.qwen.omni.media import VisualInput
from stages.qwen.omni.prompt import MediaInputs
from stages.qwen.omni.spec import Checkpoints
from stages.qwen.omni.thinker import OmniTask, OmniThinker, TalkerFeed
from stages.qwen.omni3.encoders import Qwen3AudioEncoder, Qwen3VisionEncoder

HEADER_TOKENS = 3  # <|im_start|>assistant\n


class Qwen3Thinker(OmniThinker):
    audio_encoder_type = Qwen3AudioEncoder
    vision_encoder_type = Qwen3VisionEncoder
    speaks_from_first_token = True

    def __init__(self, context: StageContext, checkpoints: Checkpoints) -> None:
        self.ids = checkpoints.talker.raw
        if checkpoints.talker.speaks:
            self.output_layers = (checkpoints.talker.section["accept_hidden_layer"],)
        super().__init__(context, checkpoints, qk_norm=True, interleaved=True)

    def talker_feed(self, marked: list[int], media: MediaInputs, tokens: list[int]) -> TalkerFeed:
        if marked[-HEADER_TOKENS:-1] != [self.ids["im_start_token_id"], self.ids["assistant_token_id"]]:
            raise InvalidRequest(
                "this chat template adds text to the reply's start, so ask for text alone", "modalities"
            )
        turns = torch.tensor(marked)[self._in_user_turns(marked)].tolist()
        if not turns:
            raise InvalidRequest("speech needs a user message; add one, or ask for text alone", "messages")
        # The reference does not tell its talker that a video has sound. It then places that video like
        # text, unless a picture follows. The speech depends on this, so we do the same.
        silent = [i for i, part in enumerate(media) if isinstance(part, VisualInput) and part.audio is None]
        turns += [self.ids["tts_pad_token_id"]] * QWEN3_OPENING_TOKENS
        prompt = self.expander.expand(turns, media, flat_from=max(silent, default=0))
        return TalkerFeed(self._in_user_turns(tokens), prompt.positions)

    def _in_user_turns(self, tokens: list[int]) -> Tensor:
        inside = False
        mask = []
        for token, following in zip(tokens, [*tokens[1:], None], strict=True):
            if token == self.ids["im_start_token_id"]:
                inside = following == self.ids["user_token_id"]
            mask.append(inside)
        return torch.tensor(mask)

    def talker_states(self, states: States, media: Tensor | None) -> Tensor:
        inner = states.layer_outputs[self.output_layers[0]]
        return states.x if media is None else states.x.index_copy(0, media, inner[media])

    def talker_special_tokens(self, task: OmniTask) -> list[int]:
        speech = [self.ids[f"tts_{name}_token_id"] for name in ("bos", "eos", "pad")]
        return [*task.state.prompt[-HEADER_TOKENS:], *speech]
