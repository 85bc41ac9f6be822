"""Qwen2.5-Omni's thinker. Its talker reads every token, as the embedding plus the final hidden state."""

import torch
from torch import Tensor

from omni import StageContext
from omni.engine import States
from stages.qwen.omni.prompt import MediaInputs
from stages.qwen.omni.spec import Checkpoints
from stages.qwen.omni.thinker import OmniTask, OmniThinker, TalkerFeed
from stages.qwen.omni2_5.encoders import Qwen25AudioEncoder, Qwen25VisionEncoder
from stages.qwen.omni2_5.settings import speakers


class Qwen25Thinker(OmniThinker):
    audio_encoder_type = Qwen25AudioEncoder
    vision_encoder_type = Qwen25VisionEncoder
    interleaves_in_chunks = True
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

    def talker_feed(self, marked: list[int], media: MediaInputs, tokens: list[int]) -> TalkerFeed:
        with_opening = marked + self.closing  # any two ids of text stand for the speaker and the first token
        positions = self.expander.expand(with_opening, media).positions
        return TalkerFeed(torch.ones(len(tokens), dtype=torch.bool), positions)

    def talker_states(self, states: States, media: Tensor | None) -> Tensor:
        return states.hidden + (states.x if media is None else states.x.index_fill(0, media, 0))

    def talker_special_tokens(self, task: OmniTask) -> list[int]:
        return [int(self.speakers[str(task.voice)]["bos_token"]), *self.closing]
