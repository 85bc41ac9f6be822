"""Qwen2.5-Omni's talker: one code a step, 50 a second."""

from functools import partial

import torch
from torch import Tensor

from omni import StageContext, Task
from omni.engine import Decoder, choose_kernels, fused, to_device
from stages.qwen.omni.checks import TalkerPrompt
from stages.qwen.omni.spec import Checkpoints
from stages.qwen.omni.talker import OmniTalker, OmniUtterance

_DEFAULTS = {"temperature": 0.9, "top_k": 40, "top_p": 0.8, "repetition_penalty": 1.05}  # the reference's


class Qwen25Talker(OmniTalker):
    groups = 1
    frames_per_second = 50
    opening_tokens = 2
    special_tokens = 3
    from_highest = True

    def __init__(self, context: StageContext, checkpoints: Checkpoints) -> None:
        config = checkpoints.talker.config()
        kernels = choose_kernels(context)
        weights = checkpoints.talker.weights(kernels.device)
        # The head has more ids than the codec's table; the reference can sample one and crash.
        self.codes = checkpoints.codec.section["dit_config"].get("num_embeds", 8193) + 1
        self.text_width = config.embedding_size
        self.table = weights.take("model.embed_tokens.weight", kernels.dtype)
        self.project = partial(kernels.matmul, linear=fused(weights, kernels, "thinker_to_talker_proj"))
        pad = config.tts_codec_pad_token_id
        self.penalized = [pad]  # the reference's prompt holds it, and it ends the speech too
        self._opening = torch.stack([self.table[pad], self.table[config.tts_codec_start_token_id]])
        ends = [pad, config.tts_codec_end_token_id]
        super().__init__(context, Decoder(config, weights, kernels), weights, ends, _DEFAULTS)

    def embed_prompt(self, task: Task[OmniUtterance], prompt: TalkerPrompt, span: range) -> Tensor:
        """The thinker's tokens, then the speaker and the first token."""
        start = len(prompt.embeds)
        x = to_device(prompt.embeds[span.start : span.stop], self.decoder.device).to(self.decoder.dtype)
        opening = to_device(torch.cat([prompt.special, task.state.text[0].embeds]), x.device) + self._opening
        return self.project(torch.cat([x, opening[max(0, span.start - start) : max(0, span.stop - start)]]))

    def embed_frames(self, frames: Tensor, text: Tensor) -> Tensor:
        return self.project(self.table[frames[:, 0]] + text)
