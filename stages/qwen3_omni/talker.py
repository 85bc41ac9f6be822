"""Qwen3-Omni's talker. It samples a frame's first code, and a small second decoder predicts the others."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omni import StageContext, Task, hub
from omni.engine.autoregressive import Piece, set_up_torch
from omni.engine.cache import bucket
from omni.engine.decoder import Decoder
from omni.engine.graphs import Graphed, to_device
from omni.engine.layers import Function, fused
from omni.engine.sampler import gumbel, is_greedy
from omni.engine.weights import Weights
from stages.qwen.checkpoint import Checkpoint
from stages.qwen.talker import Talker

_DEFAULTS = {"temperature": 0.9, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.05}  # the reference's
_PREDICTOR_TOP_K, _PREDICTOR_TOP_P = 50, 0.8  # fixed in the reference, at temperature 1


class Qwen3Talker(Talker):
    frames_per_second = 12.5
    lost_steps = 1  # the reference never completes the frame of its last step

    def __init__(self, context: StageContext, checkpoint: Checkpoint) -> None:
        self.config = config = checkpoint.config()
        device, dtype = set_up_torch(context)
        weights = checkpoint.weights(device)
        self.groups, self.codes = config.num_code_groups, config.code_predictor_config.vocab_size
        self.table = weights.take("model.codec_embedding.weight", dtype)
        self.from_text, self.from_hidden = (_projection(weights, dtype, name) for name in ("text", "hidden"))
        self.predictor = CodePredictor(config.code_predictor_config, weights, dtype)
        self._predict_rest = Graphed(self.predictor, device)
        head = fused(weights, dtype, "codec_head")
        decoder = Decoder(config.text_config, weights, dtype, qk_norm=True, interleaved=True)
        weights.check_all_used()
        stated = hub.read_json(checkpoint.fetch() / "generation_config.json")
        defaults = {name: stated.get(f"talker_{name}", value) for name, value in _DEFAULTS.items()}
        super().__init__(context, decoder, config.text_config, head, [config.codec_eos_token_id], defaults)
        with torch.inference_mode():
            self._predict_rest(
                self.table[:1], self.table[:1], torch.zeros(1, self.groups - 1, self.codes, device=device)
            )

    def prompt_rows(self, task: Task, rows: range) -> Tensor:
        prompt = task.state.prompt
        user = to_device(prompt["rows"][rows.start : rows.stop], self.decoder.device).to(self.decoder.dtype)
        parts = []
        if len(user):
            is_media = prompt["is_media"][rows.start : rows.stop, None]
            parts.append(torch.where(is_media, self.from_hidden(user), self.from_text(user)))
        if len(user) < len(rows):
            turns = len(prompt["rows"])
            parts.append(self._opening(task)[max(0, rows.start - turns) : rows.stop - turns])
        return torch.cat(parts)

    def _opening(self, task: Task) -> Tensor:
        """[9, width]: the assistant's header, then the speaker and the first token."""
        config, extras = self.config, task.state.prompt["extras"]  # the header's three, then start, end, padding
        text = torch.cat([extras[:3], extras[5:].expand(4, -1), extras[3:4], task.state.text[0]])
        thinking = [config.codec_nothink_id, config.codec_think_bos_id, config.codec_think_eos_id]
        ids = torch.tensor([*thinking, config.speaker_id[task.voice], config.codec_pad_id, config.codec_bos_id])
        return self.from_text(text) + F.pad(self.table[to_device(ids, text.device)], (0, 0, 3, 0))

    def frame_rows(self, frames: Tensor, text: Tensor) -> Tensor:
        return self.table[frames[:, 0]] + self.predictor.embed(frames[:, 1:]) + self.from_text(text)

    def complete(self, pieces: Sequence[Piece], first: Tensor) -> Tensor:
        count = len(pieces)
        padding = (0, 0, 0, bucket(count) - count if self.bucketed else 0)
        hidden = F.pad(torch.stack([piece.hidden[-1] for piece in pieces]), padding)
        noise = torch.zeros(len(hidden), self.groups - 1, self.codes, device=first.device)
        for row, piece in zip(noise, pieces, strict=False):
            if not is_greedy(piece.task.state.settings):
                row.copy_(gumbel(row, piece.task.seed_at(piece.rows.stop - piece.task.state.length, 1)))
        (rest,) = self._predict_rest(hidden, F.pad(self.table[first], padding), noise)
        return torch.cat([first[:, None], rest[:count]], 1)


class CodePredictor:
    """All of a frame's later codes in one call with fixed shapes, so that one CUDA graph holds the whole loop."""

    def __init__(self, config: Any, weights: Weights, dtype: torch.dtype) -> None:
        groups = range(config.num_code_groups - 1)
        self.decoder = Decoder(config, weights, dtype, "code_predictor.model.", qk_norm=True)
        self.heads = [fused(weights, dtype, f"code_predictor.lm_head.{i}") for i in groups]
        self.tables = torch.stack(
            [weights.take(f"code_predictor.model.codec_embedding.{i}.weight", dtype) for i in groups]
        )
        self._groups = torch.arange(len(groups), device=weights.device)

    def embed(self, codes: Tensor) -> Tensor:
        """[rows, groups - 1] -> the sum of their embeddings, [rows, width]"""
        return self.tables[self._groups, codes].sum(1)

    def __call__(self, hidden: Tensor, first: Tensor, noise: Tensor) -> list[Tensor]:
        """The talker's state and the first code's embedding, each [batch, width] -> [[batch, groups - 1]].

        noise [batch, groups - 1, codes] is Gumbel noise, or zero for a greedy request.
        """
        decoder, batch = self.decoder, hidden.shape[0]
        cache = hidden.new_empty(
            len(decoder.layers), batch, 2 * decoder.kv_heads, len(self.heads) + 1, decoder.head_dim
        )
        x, codes = torch.stack([hidden, first], 1), []  # [batch, new rows, width]
        for group, head in enumerate(self.heads):
            new, stop = x.shape[1], group + 2

            def attend(layer: int, query: Tensor, key_value: Tensor, new: int = new, stop: int = stop) -> Tensor:
                seen = cache[layer, :, :, :stop]
                seen[:, :, stop - new :] = key_value.unflatten(0, (batch, new)).transpose(1, 2)
                query = query.unflatten(0, (batch, new)).transpose(1, 2)
                keys, values = seen.chunk(2, 1)
                out = F.scaled_dot_product_attention(query, keys, values, is_causal=new > 1, enable_gqa=True)
                return out.transpose(1, 2).reshape(batch * new, -1)

            positions = torch.arange(stop - new, stop, device=x.device).repeat(batch)
            states = decoder(x.flatten(0, 1), positions, attend)[0].view(batch, new, -1)[:, -1]
            scores, ids = head(states.contiguous()).float().topk(min(_PREDICTOR_TOP_K, noise.shape[2]))
            shares = scores.softmax(1)
            scores = scores.masked_fill(shares.cumsum(1) - shares >= _PREDICTOR_TOP_P, -torch.inf)
            codes.append(ids.gather(1, (scores + noise[:, group].gather(1, ids)).argmax(1, keepdim=True)))
            x = F.embedding(codes[-1], self.tables[group])
        return [torch.cat(codes, 1)]


def _projection(weights: Weights, dtype: torch.dtype, name: str) -> Function:
    inner, outer = (fused(weights, dtype, f"{name}_projection.linear_fc{i}") for i in (1, 2))
    return lambda x: outer(F.silu(inner(x)))
