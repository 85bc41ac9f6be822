"""Qwen3-Omni's talker. It samples a frame's first code, and a small second decoder predicts the others."""

import torch
from torch import Tensor

from omni import StageContext, Task
from omni.engine import Decoder, choose_kernels, to_device
from omni.models import hub
from stages.qwen.omni.checkpoint import OmniCheckpoint
from stages.qwen.omni.checks import QWEN3_OPENING_TOKENS, TalkerPrompt
from stages.qwen.omni.talker import OmniTalker, OmniUtterance
from stages.qwen.predictor import CodePredictor, projection
from stages.qwen.talker import QWEN3_DEFAULTS


class Qwen3Talker(OmniTalker):
    frames_per_second = 12.5
    predictor: CodePredictor
    opening_tokens = QWEN3_OPENING_TOKENS
    special_tokens = 6
    prefills_early = True
    lost_steps = 1  # the reference never completes the frame of its last step

    def __init__(self, context: StageContext, checkpoint: OmniCheckpoint) -> None:
        self.config = config = checkpoint.config()
        kernels = choose_kernels(context)
        weights = checkpoint.weights(kernels.device)
        self.groups = config.num_code_groups
        self.codes = config.code_predictor_config.vocab_size
        self.text_width = config.thinker_hidden_size
        self.text_projection = projection(weights, kernels, "text")
        self.hidden_projection = projection(weights, kernels, "hidden")
        self.predictor = CodePredictor(context, config.code_predictor_config, weights, kernels)
        decoder = Decoder(config.text_config, weights, kernels, qk_norm=True, interleaved=True)
        generation = hub.read_json(checkpoint.fetch() / "generation_config.json")
        defaults = {name: generation.get(f"talker_{name}", value) for name, value in QWEN3_DEFAULTS.items()}
        super().__init__(context, decoder, weights, [config.codec_eos_token_id], defaults)

    def embed_prompt(self, task: Task[OmniUtterance], prompt: TalkerPrompt, span: range) -> Tensor:
        """The thinker's prompt, then nine opening tokens, of which the last six also carry a code."""
        start = len(prompt.embeds)
        opening = slice(max(0, span.start - start), max(0, span.stop - start))
        text = torch.cat([prompt.embeds[span.start : span.stop], self._opening_text(task, prompt)[opening]])
        media = prompt.is_media[span.start : span.stop].nonzero()[:, 0]
        codes = self._opening_codes(task)[max(0, opening.start - 3) : max(0, opening.stop - 3)]

        states = to_device(text.to(self.decoder.dtype), self.decoder.device)
        x = self.text_projection(states)
        if len(media):
            media = to_device(media, x.device)
            x.index_copy_(0, media, self.hidden_projection(states[media]))
        if len(codes):
            x[-len(codes) :].add_(self.predictor.first_table[to_device(codes, x.device)])
        return x

    def _opening_text(self, task: Task[OmniUtterance], prompt: TalkerPrompt) -> Tensor:
        """[9, thinker's width]: the assistant's header, padding under the speaker's codes, and the first token."""
        header, bos = prompt.special.split([3, 1])
        first = task.state.text[0].embeds if task.state.text else prompt.pad  # an early prefill stops short of it
        return torch.cat([header, prompt.pad.expand(4, -1), bos, first])

    def _opening_codes(self, task: Task[OmniUtterance]) -> Tensor:
        config = self.config
        thinking = [config.codec_nothink_id, config.codec_think_bos_id, config.codec_think_eos_id]
        return torch.tensor([*thinking, config.speaker_id[task.voice], config.codec_pad_id, config.codec_bos_id])

    def embed_frames(self, frames: Tensor, text: Tensor) -> Tensor:
        first, rest = self.predictor.embed(frames)
        return first + rest + self.text_projection(text)
