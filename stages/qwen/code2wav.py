"""The Qwen3 models' codec, carrying its state from chunk to chunk, so that a stream equals one decode of the whole."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

from omni import StageContext, Task
from omni.engine import Decoder, Graphed, Kernels, Weights, bucket, buckets, to_device
from omni.models import BatchSettings
from stages.qwen.codec import CodecState, QwenCodec
from stages.qwen.sizes import CODEC_GRAPHED_FRAMES, CODEC_STEP_FRAMES
from stages.qwen.spec import Code2WavSampling


class Code2WavCodec(QwenCodec):
    """A request's state is one flat tensor. A step's states are the rows of one buffer, which all graphs share."""

    def __init__(self, context: StageContext, config: Any, model: "Code2Wav") -> None:
        super().__init__(context)
        self.model = model
        self.kernels = model.decoder.kernels
        self.device = model.decoder.device
        self.groups = config.num_quantizers
        self.codes = config.codebook_size
        with torch.inference_mode():
            _, *state = self.model(*self._blank(1, 1))
        self._shapes = [each.shape[1:] for each in state]
        rows = min(bucket(context.settings(BatchSettings).max_batch), CODEC_STEP_FRAMES)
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
        sound, *after = self.model(codes, starts, *before)
        torch.cat([each.flatten(1) for each in after], 1, out=self.states[: len(codes)])
        return [sound.float()]

    def open(self, task: Task) -> None:
        task.state = CodecState(Code2WavSampling(**task.sampling))

    def stats(self) -> dict[str, Any]:
        return super().stats() | {
            "kernels": self.kernels.name,
            "kernel_fallbacks": self.kernels.fallbacks,
            "cuda_graphs": self._decode.complete,
        }

    def window(self, state: CodecState) -> int:
        """The frames of its next step."""
        sizes: list[int] = state.settings.chunk_frames
        return min(sizes[min(state.windows, len(sizes) - 1)], CODEC_STEP_FRAMES)

    def shape(self, task: Task) -> Hashable | None:
        state: CodecState = task.state
        if len(state.frames) - state.done < (1 if task.input_ended else self.window(state)):
            return None
        return self.window(state), state.carried is None

    def schedule(self, tasks: Sequence[Task]) -> list[Task]:
        batch = super().schedule(tasks)
        if not batch:
            return batch
        most = CODEC_STEP_FRAMES // self.window(batch[0].state)
        return batch[: bucket(most + 1) // 2]  # a power of two, so that no padding makes the step larger

    def decode(self, batch: Sequence[Task]) -> list[tuple[int, Tensor, Any]]:
        states: list[CodecState] = [task.state for task in batch]
        size = self.window(states[0])
        windows = [state.frames[state.done : state.done + size] for state in states]
        size = size if self.kernels.bucketed else max(map(len, windows))
        rows = bucket(len(batch)) if self.kernels.bucketed else len(batch)
        # A short last chunk is padded at its end, which a causal model does not see.
        codes = np.zeros((rows, size, self.groups), np.int64)
        starts = np.zeros(rows, np.int64)
        for row, (state, window) in enumerate(zip(states, windows, strict=True)):
            codes[row, : len(window)] = window
            starts[row] = state.done
        inputs = [to_device(torch.from_numpy(each), self.device) for each in (codes, starts)]
        if states[0].carried is not None:
            torch.stack([state.carried for state in states], out=self.states[: len(batch)])
            inputs.append(self.states)
        (sound,) = self._decode(*inputs)
        carried = torch.ops.aten.unbind_copy(self.states[: len(batch)])
        sound = sound.cpu()
        return [
            (state.done + len(window), sound[i, : sound.shape[1] - (size - len(window)) * self.model.hop], carried[i])
            for i, (state, window) in enumerate(zip(states, windows, strict=True))
        ]


class Code2Wav:
    """transformers' convolutions behind our decoder.

    The state is the attention window's keys and values, and the end of each convolution's input.
    The first chunk has none, and yields 555 samples fewer, which depend on the next frame.
    """

    def __init__(self, config: Any, weights: Weights, kernels: Kernels) -> None:
        self.decoder = Decoder(config, weights, kernels, "pre_transformer.", scaled=True)
        self.layers = weights.module(lambda: self.convolutions(config), "", kernels.dtype)
        for each in self.layers.modules():
            if isinstance(each, nn.Conv1d | nn.ConvTranspose1d):  # in the order in which `stream` reads it
                each.weight.data = each.weight.mT.contiguous().mT
        self.window: int = config.sliding_window
        self.hop = int(self.layers.total_upsample)

    def convolutions(self, config: Any) -> Any:
        model = modeling.Qwen3OmniMoeCode2Wav._from_config(config)
        del model.pre_transformer
        return model

    def embed(self, codes: Tensor, tails: Iterator[Tensor], following: list[Tensor]) -> Tensor:
        """[batch, frames, groups] -> the transformer's rows, [batch * frames, width]"""
        return self.layers.code_embedding(codes + self.layers.code_offset.view(-1)).mean(2).flatten(0, 1)

    def project(self, x: Tensor) -> Tensor:
        """The transformer's rows, as the convolutions take them."""
        return x

    def __call__(self, codes: Tensor, starts: Tensor, *state: Tensor) -> list[Tensor]:
        """codes [batch, frames, groups] -> [samples [batch, samples], *the next state], each with the batch first.

        `starts` [batch] counts the frames before these.
        """
        decoder = self.decoder
        (batch, frames, _) = codes.shape
        tails = iter(state[1:])
        following = list[Tensor]()
        x = self.embed(codes, tails, following)
        shape = (batch, len(decoder.layers), 2 * decoder.kv_heads, self.window - 1, decoder.head_dim)
        past = state[0] if state else x.new_zeros(shape)
        keys_at = starts[:, None] + torch.arange(1 - self.window, frames, device=x.device)  # [batch, past + frames]
        positions = keys_at[:, -frames:]
        behind = positions[:, :, None] - keys_at[:, None]
        mask = ((behind >= 0) & (behind < self.window) & (keys_at[:, None] >= 0))[:, None]
        kept = []

        def attend(layer: int, qkv: Tensor) -> Tensor:
            query, key_value = qkv.tensor_split([decoder.heads], 1)
            seen = torch.cat([past[:, layer], key_value.unflatten(0, (batch, frames)).transpose(1, 2)], 2)
            kept.append(seen[:, :, frames:])
            query = query.unflatten(0, (batch, frames)).transpose(1, 2)
            keys, values = seen.chunk(2, 1)
            out = F.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)
            return out.transpose(1, 2).reshape(batch * frames, -1)

        x = self.project(decoder(x, *decoder.rotary(positions.flatten()), attend)[0]).view(batch, frames, -1)
        for module in (self.layers.upsample, self.layers.decoder):
            x = stream(module, x, tails, following)
        return [x[:, :, 0].clamp(-1, 1), torch.stack(kept, 1), *following]


def stream(module: Any, x: Tensor, tails: Iterator[Tensor], following: list[Tensor]) -> Tensor:
    """Run `module` on x [batch, time, channels], with each convolution's last input in place of its padding.

    With the channels last, the convolutions take half the time, and many are plain matmuls.
    """

    def run(inner: Any, x: Tensor) -> Tensor:
        return stream(inner, x, tails, following)

    if isinstance(module, modeling.Qwen3OmniMoeCausalConvNet):
        conv = module.conv
        if not module.padding:
            return F.linear(x, conv.weight[:, :, 0], conv.bias)
        tail = next(tails, None)
        x = F.pad(x, (0, 0, module.padding, 0)) if tail is None else torch.cat([tail, x], 1)
        following.append(x[:, -module.padding :].clone())  # a view would keep all of x alive
        image, weight = (each[:, None].permute(0, 3, 1, 2) for each in (x, conv.weight.mT))
        return F.conv2d(image, weight, conv.bias, 1, 0, (1, module.dilation), conv.groups)[:, :, 0].mT
    if isinstance(module, modeling.Qwen3OmniMoeCausalTransConvNet):
        conv = module.conv
        if module.left_pad:  # its kernel spans two steps, so each output lies between two inputs
            tail = next(tails, None)
            following.append(x[:, -1:].clone())
            x = x if tail is None else torch.cat([tail, x], 1)
        x = x @ conv.weight.mT.flatten(1)  # [batch, time, kernel * outputs]
        if module.left_pad:
            own, spilt = x.chunk(2, 2)
            x = own[:, 1:] + spilt[:, :-1]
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
