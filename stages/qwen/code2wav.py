"""The Qwen3 models' codec, carrying its state from chunk to chunk, so that a stream equals one decode of the whole."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

from omni import StageContext
from omni.engine import Decoder, Graphed, Kernels, Weights, bucket, buckets, choose_kernels, to_device
from stages.qwen.codec import CodecState, CodecTask, DecodedChunk, QwenCodec
from stages.qwen.spec import CODEC_GRAPHED_FRAMES, CODEC_STEP_FRAMES, Code2WavSampling


class Code2WavCodec(QwenCodec[Tensor]):
    """A request's cache is one flat tensor. A step's caches are the rows of one buffer, which all graphs share."""

    def __init__(
        self, context: StageContext, config: Any, load: Callable[[torch.device], Weights], kind: type["Code2Wav"]
    ) -> None:
        super().__init__(context)
        self.kernels = choose_kernels(context)
        self.device = self.kernels.device
        weights = load(self.device)
        self.model = kind(config, weights, self.kernels)
        weights.check_all_used()
        self.groups = config.num_quantizers
        self.codes = config.codebook_size
        with torch.inference_mode():
            _, *state = self.model(*self._blank(1, 1))
        self._shapes = [part.shape[1:] for part in state]
        rows = min(bucket(self.max_batch), CODEC_STEP_FRAMES)
        self.states = state[0].new_empty(rows, sum(map(math.prod, self._shapes)))
        self._decode = Graphed(self._forward, self.device, [self.states])
        if self._decode.enabled:
            self._warm_up()

    def _blank(self, rows: int, frames: int) -> tuple[Tensor, Tensor]:
        codes = torch.zeros(rows, frames, self.groups, dtype=torch.long, device=self.device)
        return codes, codes.new_zeros(rows)

    @torch.inference_mode()
    def _warm_up(self) -> None:
        """Run each step of the default chunks, largest first, and capture the small ones. Others run eagerly."""
        sizes = Code2WavSampling().chunk_frames
        shapes = [(rows, size) for rows in buckets(len(self.states)) for size in set(sizes)]
        for rows, size in sorted(shapes, key=math.prod, reverse=True):
            if rows * size > CODEC_STEP_FRAMES:
                continue
            step = self._decode if rows * size <= CODEC_GRAPHED_FRAMES else self._forward
            step(*self._blank(rows, size), self.states)
            if size == sizes[0]:
                step(*self._blank(rows, size))
        self._decode.capturing = False

    def _forward(self, codes: Tensor, starts: Tensor, states: Tensor | None = None) -> list[Tensor]:
        """[samples]. The next states replace the first rows of `self.states`; first chunks read none."""
        before = []
        if states is not None:
            parts = states[: len(codes)].split([math.prod(shape) for shape in self._shapes], 1)
            before = [part.unflatten(1, shape) for part, shape in zip(parts, self._shapes, strict=True)]
        audio, *after = self.model(codes, starts, *before)
        torch.cat([part.flatten(1) for part in after], 1, out=self.states[: len(codes)])
        return [audio.float()]

    def open(self, task: CodecTask[Tensor]) -> None:
        task.state = CodecState(Code2WavSampling(**task.sampling).chunk_frames)

    def stats(self) -> dict[str, Any]:
        return super().stats() | {
            "kernels": self.kernels.name,
            "kernel_fallbacks": self.kernels.fallbacks,
            "cuda_graphs": self._decode.complete,
        }

    def chunk_size(self, state: CodecState[Tensor]) -> int:
        """The frames of its next step."""
        return min(state.next_chunk, CODEC_STEP_FRAMES)

    def shape(self, task: CodecTask[Tensor]) -> Hashable | None:
        state = task.state
        if len(state.frames) - state.decoded < (1 if task.input_ended else self.chunk_size(state)):
            return None
        return self.chunk_size(state), state.cache is None

    def schedule(self, tasks: Sequence[CodecTask[Tensor]]) -> list[CodecTask[Tensor]]:
        batch = super().schedule(tasks)
        if not batch:
            return batch
        most = CODEC_STEP_FRAMES // self.chunk_size(batch[0].state)
        return batch[: bucket(most + 1) // 2]  # a power of two, so that no padding makes the step larger

    def decode(self, batch: Sequence[CodecTask[Tensor]]) -> list[DecodedChunk[Tensor]]:
        states = [task.state for task in batch]
        size = self.chunk_size(states[0])
        chunks = [state.frames[state.decoded : state.decoded + size] for state in states]
        size = size if self.kernels.bucketed else max(map(len, chunks))
        rows = bucket(len(batch)) if self.kernels.bucketed else len(batch)
        # A short last chunk is padded at its end, which a causal model does not see.
        codes = np.zeros((rows, size, self.groups), np.int64)
        starts = np.zeros(rows, np.int64)
        for row, (state, chunk) in enumerate(zip(states, chunks, strict=True)):
            codes[row, : len(chunk)] = chunk
            starts[row] = state.decoded
        inputs = [to_device(torch.from_numpy(array), self.device) for array in (codes, starts)]
        if caches := [state.cache for state in states if state.cache is not None]:  # all have one, or none has
            torch.stack(caches, out=self.states[: len(batch)])
            inputs.append(self.states)
        (audio,) = self._decode(*inputs)
        caches = torch.ops.aten.unbind_copy(self.states[: len(batch)])
        audio = audio.cpu()
        decoded = []
        for row, (state, chunk) in enumerate(zip(states, chunks, strict=True)):
            samples = audio.shape[1] - (size - len(chunk)) * self.model.hop
            decoded.append(DecodedChunk(state.decoded + len(chunk), audio[row, :samples], caches[row]))
        return decoded


class Code2Wav:
    """transformers' convolutions after the engine's decoder.

    The state is the attention window's keys and values, and the end of each convolution's input.
    The first chunk has none, and yields 555 samples fewer, which depend on the next frame.
    """

    def __init__(self, config: Any, weights: Weights, kernels: Kernels) -> None:
        self.decoder = Decoder(config, weights, kernels, "pre_transformer.", scaled=True)
        self.layers = weights.module(lambda: self.convolutions(config), "", kernels.dtype)
        for module in self.layers.modules():
            if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):  # in the order in which `stream` reads it
                module.weight.data = module.weight.mT.contiguous().mT
        self.window: int = config.sliding_window
        self.hop = int(self.layers.total_upsample)

    def convolutions(self, config: Any) -> Any:
        model = modeling.Qwen3OmniMoeCode2Wav._from_config(config)
        del model.pre_transformer
        return model

    def embed(self, codes: Tensor, tails: Iterator[Tensor], next_tails: list[Tensor]) -> Tensor:
        """[batch, frames, groups] -> the transformer's input, [batch * frames, width]"""
        return self.layers.code_embedding(codes + self.layers.code_offset.view(-1)).mean(2).flatten(0, 1)

    def project(self, x: Tensor) -> Tensor:
        """The transformer's output, as the convolutions take them."""
        return x

    def __call__(self, codes: Tensor, starts: Tensor, *state: Tensor) -> list[Tensor]:
        """codes [batch, frames, groups] -> [samples [batch, samples], *the next state], each with the batch first.

        `starts` [batch] counts the frames before these.
        """
        decoder = self.decoder
        batch, frames, _ = codes.shape
        tails = iter(state[1:])
        next_tails = list[Tensor]()
        x = self.embed(codes, tails, next_tails)
        shape = (batch, len(decoder.layers), 2 * decoder.kv_heads, self.window - 1, decoder.head_dim)
        past = state[0] if state else x.new_zeros(shape)
        keys_at = starts[:, None] + torch.arange(1 - self.window, frames, device=x.device)  # [batch, past + frames]
        positions = keys_at[:, -frames:]
        behind = positions[:, :, None] - keys_at[:, None]
        mask = ((behind >= 0) & (behind < self.window) & (keys_at[:, None] >= 0))[:, None]
        kept = []

        def attend(layer: int, qkv: Tensor) -> Tensor:
            query, key_value = qkv.tensor_split([decoder.heads], 1)
            context = torch.cat([past[:, layer], key_value.unflatten(0, (batch, frames)).transpose(1, 2)], 2)
            kept.append(context[:, :, frames:])
            query = query.unflatten(0, (batch, frames)).transpose(1, 2)
            keys, values = context.chunk(2, 1)
            out = F.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)
            return out.transpose(1, 2).reshape(batch * frames, -1)

        x = self.project(decoder(x, *decoder.rotary(positions.flatten()), attend)[0]).view(batch, frames, -1)
        for module in (self.layers.upsample, self.layers.decoder):
            x = stream(module, x, tails, next_tails)
        return [x[:, :, 0].clamp(-1, 1), torch.stack(kept, 1), *next_tails]


def stream(module: Any, x: Tensor, tails: Iterator[Tensor], next_tails: list[Tensor]) -> Tensor:
    """Run `module` on x [batch, time, channels], with each convolution's last input in place of its padding.

    With the channels last, the convolutions take half the time, and many are plain matmuls.
    """

    def run(inner: Any, x: Tensor) -> Tensor:
        return stream(inner, x, tails, next_tails)

    if isinstance(module, modeling.Qwen3OmniMoeCausalConvNet):
        conv = module.conv
        if not module.padding:
            return F.linear(x, conv.weight[:, :, 0], conv.bias)
        tail = next(tails, None)
        x = F.pad(x, (0, 0, module.padding, 0)) if tail is None else torch.cat([tail, x], 1)
        next_tails.append(x[:, -module.padding :].clone())  # a view would keep all of x alive
        image, weight = (each[:, None].permute(0, 3, 1, 2) for each in (x, conv.weight.mT))
        return F.conv2d(image, weight, conv.bias, 1, 0, (1, module.dilation), conv.groups)[:, :, 0].mT
    if isinstance(module, modeling.Qwen3OmniMoeCausalTransConvNet):
        conv = module.conv
        if module.left_pad:  # its kernel spans two steps, so each output lies between two inputs
            tail = next(tails, None)
            next_tails.append(x[:, -1:].clone())
            x = x if tail is None else torch.cat([tail, x], 1)
        x = x @ conv.weight.mT.flatten(1)  # [batch, time, kernel * outputs]
        if module.left_pad:
            head, overlap = x.chunk(2, 2)
            x = head[:, 1:] + overlap[:, :-1]
        return x.view(len(x), -1, conv.out_channels).add_(conv.bias)
    if isinstance(module, modeling.Qwen3OmniMoeConvNeXtBlock):
        return x + module.gamma * module.pwconv2(module.act(module.pwconv1(module.norm(run(module.dwconv, x)))))
    if isinstance(module, modeling.Qwen3OmniMoeCode2WavDecoderResidualUnit):
        return run(module.conv2, run(module.act2, run(module.conv1, run(module.act1, x)))).add_(x)
    if isinstance(module, modeling.Qwen3OmniMoeSnakeBeta):  # in place, since a fresh tensor costs more than its sums
        wave = (x * module.alpha.exp()).sin_().square_()
        return torch.addcdiv(x, wave, module.beta.exp() + module.no_div_by_zero, out=wave)
    for inner in module.block if isinstance(module, modeling.Qwen3OmniMoeCode2WavDecoderBlock) else module:
        x = run(inner, x)
    return x
