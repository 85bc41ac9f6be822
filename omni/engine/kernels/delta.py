"""The gated delta rule, a linear attention with a state for each sequence, in plain torch."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.engine.model.linear import Norm

L2_EPS = 1e-6


@dataclass(frozen=True)
class DeltaRule:
    """One layer's small weights, in float32.

    A state is the convolution's last inputs [taps - 1, channels], and then a matrix [key_dim, value_dim] for each head.
    The channels are the queries, the keys and the values.
    """

    key_heads: int
    key_dim: int
    convolution: Tensor  # [taps, channels]
    decay: Tensor  # [heads]: -exp(A_log)
    step_bias: Tensor  # [heads]
    norm: Norm  # of each head's result

    @property
    def heads(self) -> int:
        return len(self.decay)

    @property
    def value_dim(self) -> int:
        return len(self.norm.weight)

    @property
    def taps(self) -> int:
        return len(self.convolution)

    @property
    def channels(self) -> int:
        return self.convolution.shape[1]

    @property
    def tail_width(self) -> int:
        return (self.taps - 1) * self.channels

    @property
    def state_width(self) -> int:
        return self.tail_width + self.heads * self.key_dim * self.value_dim


def delta_rule(qkvz: Tensor, gates: Tensor, rule: DeltaRule, states: Tensor, runs: tuple[Tensor, ...]) -> Tensor:
    """It reads `runs` on the host, so no CUDA graph can hold it."""
    mixed, z = qkvz.float().tensor_split([rule.channels], 1)
    write_gates, steps = gates.float().chunk(2, 1)
    strengths = write_gates.sigmoid()
    decays = (rule.decay * F.softplus(steps + rule.step_bias)).exp()
    out = torch.zeros_like(z).unflatten(1, (rule.heads, -1))
    for first, (count, read, write) in enumerate(torch.stack(runs, 1).tolist()):
        if not count:
            continue
        tail, state = states[read].tensor_split([rule.tail_width])
        inputs = torch.cat([tail.view(-1, rule.channels), mixed[first : first + count]])
        queries, keys, values = _heads(F.silu((inputs.unfold(0, rule.taps, 1) * rule.convolution.T).sum(2)), rule)
        state = state.view(rule.heads, rule.key_dim, rule.value_dim)
        for at, token in enumerate(range(first, first + count)):
            state = state * decays[token, :, None, None]
            error = values[at] - keys[at] @ state
            state = state + keys[at].mT * (error * strengths[token, :, None, None])
            out[token] = (queries[at] @ state).squeeze(1)
        states[write] = torch.cat([inputs[count:].flatten(), state.flatten()])
    normed = F.rms_norm(out, (rule.value_dim,), rule.norm.weight, rule.norm.eps)
    return (normed.flatten(1) * F.silu(z)).to(qkvz.dtype)


def _heads(mixed: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor, Tensor]:
    """[tokens, channels] -> queries, keys and values, each [tokens, heads, 1, dim]"""
    both, values = mixed.tensor_split([2 * rule.key_heads * rule.key_dim], 1)
    both = both.unflatten(1, (-1, 1, rule.key_dim))
    both = both * (both.square().sum(3, keepdim=True) + L2_EPS).rsqrt()
    queries, keys = both.repeat_interleave(rule.heads // rule.key_heads, 1).chunk(2, 1)
    return queries * rule.key_dim**-0.5, keys, values.unflatten(1, (rule.heads, 1, -1))
