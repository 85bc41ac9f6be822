"""Frames of codes to sound. A cloned voice goes on from its clip, whose frames are decoded once and never sent."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

from omni import InvalidRequest, Payload, StageContext
from omni.engine import Kernels, Weights, fused
from stages.qwen.code2wav import Code2Wav, Code2WavCodec, stream
from stages.qwen.codec import CodecState, CodecTask
from stages.qwen.tts.checkpoint import KEPT_VOICES, TTSCheckpoint, decoder_config

_REFERENCE_STEP = 16  # frames, so that other requests get their turns


class TTSCodec(Code2WavCodec):
    def __init__(self, context: StageContext, checkpoint: TTSCheckpoint) -> None:
        config = decoder_config(checkpoint.codec["decoder_config"])
        super().__init__(context, config, partial(checkpoint.weights, part="decoder"), _TTSCode2Wav)
        # Its transposed convolutions trim only their right ends. Omni's compute the same after a column of zeros.
        self._silence = torch.zeros_like(self.states[0])
        self._voices: LRUCache[bytes, Tensor] = LRUCache(KEPT_VOICES)

    def open(self, task: CodecTask[Tensor]) -> None:
        super().open(task)
        task.state.cache = self._silence

    def receive(self, task: CodecTask[Tensor], payload: Payload) -> None:
        state = task.state
        if "reference_codes" in payload:
            if state.frames:
                raise InvalidRequest("reference_codes must come once, before any codes", "inputs")
            super().receive(task, {"codes": payload["reference_codes"]})
            state.reference_frames = len(state.frames)
            self._reuse_voice(task)
        if "codes" in payload:
            super().receive(task, payload)

    def _reuse_voice(self, task: CodecTask[Tensor]) -> None:
        state = task.state
        if state.decoded < state.reference_frames and (cache := self._voices.get(_key(task))) is not None:
            state.decoded = state.reference_frames
            state.cache = cache

    def chunk_size(self, state: CodecState[Tensor]) -> int:
        if state.decoded < state.reference_frames:
            return min(_REFERENCE_STEP, state.reference_frames - state.decoded)
        return super().chunk_size(state)

    def step(self, batch: Sequence[CodecTask[Tensor]]) -> None:
        priming = [task for task in batch if task.state.decoded < task.state.reference_frames]
        super().step(batch)
        for task in priming:
            state = task.state
            if state.decoded == state.reference_frames and state.cache is not None:
                self._voices[_key(task)] = state.cache
            self._reuse_voice(task)  # another request may have got there first


def _key(task: CodecTask[Tensor]) -> bytes:
    return task.cache_salt + np.array(task.state.frames[: task.state.reference_frames], np.int16).tobytes()


class _TTSCode2Wav(Code2Wav):
    """Omni's, with summed codebooks and a convolution before the transformer, and a projection on each side of it."""

    def __init__(self, config: Any, weights: Weights, kernels: Kernels) -> None:
        super().__init__(config, weights, kernels)
        self._input_proj = fused(weights, kernels, "pre_transformer.input_proj")
        self._output_proj = fused(weights, kernels, "pre_transformer.output_proj")
        tables = []
        for half, count in (("first", 1), ("rest", config.num_quantizers - 1)):
            prefix = f"quantizer.rvq_{half}."
            weights.take(f"{prefix}input_proj.weight")  # only an encoder needs it
            output = weights.take(f"{prefix}output_proj.weight", torch.float32)[:, :, 0]
            for book in (f"{prefix}vq.layers.{i}._codebook." for i in range(count)):
                total, usage = (weights.take(book + name, torch.float32) for name in ("embedding_sum", "cluster_usage"))
                tables.append(total / usage.clamp(min=1e-5)[:, None] @ output.T)
        self._tables = torch.stack(tables).to(kernels.dtype)  # [groups, codes, codebook_dim]
        self._groups = torch.arange(len(tables), device=kernels.device)

    def convolutions(self, config: Any) -> Any:
        shape = {name: getattr(config, name) for name in ("decoder_dim", "upsample_rates", "upsampling_ratios")}
        model = super().convolutions(
            modeling.Qwen3OmniMoeCode2WavConfig(
                hidden_size=config.latent_dim, num_hidden_layers=0, codebook_size=1, **shape
            )
        )
        del model.code_embedding
        model.pre_conv = modeling.Qwen3OmniMoeCausalConvNet(config.codebook_dim, config.latent_dim, 3)
        return model

    def embed(self, codes: Tensor, tails: Iterator[Tensor], next_tails: list[Tensor]) -> Tensor:
        x = stream(self.layers.pre_conv, self._tables[self._groups, codes].sum(2), tails, next_tails)
        return self.decoder.kernels.matmul(x.flatten(0, 1).contiguous(), self._input_proj)

    def project(self, x: Tensor) -> Tensor:
        return self.decoder.kernels.matmul(x, self._output_proj)
