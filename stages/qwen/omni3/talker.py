"""Qwen3-Omni's talker. It samples a frame's first code, and a small second decoder predicts the others."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from omni import StageContext, Task
from omni.engine import Decoder, Piece, Prediction, choose_kernels, to_device
from omni.models import BatchSettings, hub
from stages.qwen.omni.checkpoint import OmniCheckpoint
from stages.qwen.omni.checks import QWEN3_OPENING_ROWS
from stages.qwen.predictor import CodePredictor, projection
from stages.qwen.talker import OmniTalker

_DEFAULTS = {"temperature": 0.9, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.05}  # the reference's


class Qwen3Talker(OmniTalker):
    frames_per_second = 12.5
    predictor: CodePredictor
    opening_rows = QWEN3_OPENING_ROWS
    extras = 6
    reads_ahead = True
    lost_steps = 1  # the reference never completes the frame of its last step

    def __init__(self, context: StageContext, checkpoint: OmniCheckpoint) -> None:
        self.config = config = checkpoint.config()
        kernels = choose_kernels(context)
        device = kernels.device
        dtype = kernels.dtype
        weights = checkpoint.weights(device)
        self.groups = config.num_code_groups
        self.codes = config.code_predictor_config.vocab_size
        self.text_width = config.thinker_hidden_size
        self.table = weights.take("model.codec_embedding.weight", dtype)
        self.from_text, self.from_hidden = (projection(weights, kernels, name) for name in ("text", "hidden"))
        self.predictor = CodePredictor(
            config.code_predictor_config, weights, kernels, context.settings(BatchSettings).max_batch
        )
        head = weights.take("codec_head.weight")
        decoder = Decoder(config.text_config, weights, kernels, qk_norm=True, interleaved=True)
        weights.check_all_used()
        stated = hub.read_json(checkpoint.fetch() / "generation_config.json")
        defaults = {name: stated.get(f"talker_{name}", value) for name, value in _DEFAULTS.items()}
        super().__init__(context, decoder, config.text_config, head, [config.codec_eos_token_id], defaults)
        self.predictor.warm_up(context.settings(BatchSettings).max_batch)

    def prompt_rows(self, task: Task, rows: range) -> Tensor:
        prompt = task.state.prompt
        user = to_device(prompt["rows"][rows.start : rows.stop], self.decoder.device).to(self.decoder.dtype)
        parts = []
        if len(user):
            is_media = to_device(prompt["is_media"][rows.start : rows.stop, None], user.device)
            parts.append(torch.where(is_media, self.from_hidden(user), self.from_text(user)))
        if len(user) < len(rows):
            turns = len(prompt["rows"])
            parts.append(self._opening(task)[max(0, rows.start - turns) : rows.stop - turns])
        return torch.cat(parts)

    def _opening(self, task: Task) -> Tensor:
        """[9, width]: the assistant's header, then the speaker and the first token."""
        config = self.config
        extras = task.state.prompt["extras"]  # the header's three, then start, end, padding
        first = task.state.text[0] if task.state.text else extras[5:]  # its row is not read until it has come
        text = torch.cat([extras[:3], extras[5:].expand(4, -1), extras[3:4], first])
        thinking = [config.codec_nothink_id, config.codec_think_bos_id, config.codec_think_eos_id]
        ids = torch.tensor([*thinking, config.speaker_id[task.voice], config.codec_pad_id, config.codec_bos_id])
        text, ids = (to_device(each, self.decoder.device) for each in (text, ids))
        return self.from_text(text) + F.pad(self.table[ids], (0, 0, 3, 0))

    def frame_rows(self, frames: Tensor, text: Tensor) -> Tensor:
        return self.table[frames[:, 0]] + self.predictor.embed(frames[:, 1:]) + self.from_text(text)

    def complete(self, pieces: Sequence[Piece], prediction: Prediction) -> Tensor:
        return self.predictor.complete(prediction, self.table)
