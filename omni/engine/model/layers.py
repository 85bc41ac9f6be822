"""A decoder's layers: their weights, and the calls to `Kernels` of all but plain attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from omni.engine.kernels.base import Kernels, check_shape
from omni.engine.kernels.delta import DeltaRule
from omni.engine.model.linear import Linear, Norm
from omni.engine.model.loader import Loader, fused
from omni.engine.quantization.formats import INPUTS, OUTPUTS
from omni.errors import ConfigError
from omni.models.architectures import FULL, LINEAR, SLIDING, Architecture


def layer_types(config: Any, architecture: Architecture) -> list[str]:
    """A window that no context fills is no window."""
    window = getattr(config, "sliding_window", None) if architecture.windows else None
    slides = window and window < config.max_position_embeddings
    stated = getattr(config, "layer_types", None) or [SLIDING] * config.num_hidden_layers
    is_linear = architecture.gated_attention
    return [kind if (kind == SLIDING and slides) or (kind == LINEAR and is_linear) else FULL for kind in stated]


def read_norm(loader: Loader, name: str, eps: float, architecture: Architecture) -> Norm:
    weight = loader.weights.take(f"{name}.weight", torch.float32) + architecture.unit_offset
    return Norm(weight.to(loader.kernels.dtype), eps)


class Layer:
    def __init__(
        self, config: Any, architecture: Architecture, loader: Loader, prefix: str, index: int, kind: str, scaled: bool
    ) -> None:
        dtype = loader.kernels.dtype

        def norm(name: str) -> Norm:
            return read_norm(loader, prefix + name, config.rms_norm_eps, architecture)

        self.kind = kind
        self.attention_norm = norm("input_layernorm")
        self.mlp_norm = norm("post_attention_layernorm")
        self.post_norms: tuple[Norm | None, Norm | None] = (None, None)  # after attention, and after the MLP
        if architecture.post_norms:
            self.post_norms = (self.mlp_norm, norm("post_feedforward_layernorm"))
            self.mlp_norm = norm("pre_feedforward_layernorm")
        self.mixer: SelfAttention | LinearAttention
        if kind == LINEAR:
            self.mixer = LinearAttention(config, loader, f"{prefix}linear_attn.")
        else:
            self.mixer = SelfAttention(config, architecture, loader, f"{prefix}self_attn.")
        self.mlp: GatedMLP | Experts
        if _is_sparse(config, index):
            self.mlp = Experts(config, loader, f"{prefix}mlp.")
        else:
            gate_up = [prefix + name for name in architecture.gate_up]
            self.mlp = GatedMLP(loader, gate_up, prefix + architecture.down, architecture.activation)
        self.scales: list[Tensor | None] = [None, None]  # of the two residual branches
        if scaled:
            self.scales = [
                loader.weights.take(f"{prefix}{name}_layer_scale.scale", dtype) for name in ("self_attn", "mlp")
            ]
        elif architecture.multipliers:
            self.scales = [torch.full_like(self.mlp_norm.weight, config.residual_multiplier)] * 2


class SelfAttention:
    def __init__(self, config: Any, architecture: Architecture, loader: Loader, prefix: str) -> None:
        heads = config.num_attention_heads // loader.ranks
        names = [prefix + name for name in architecture.qkv]
        self.gate: Linear | None = None
        if architecture.gated_attention:  # each head's rows are its query's, and then its gate's
            both, *keys_values = (loader.matrix(name) for name in names)
            queries, gates = torch.arange(both.shape[0]).view(heads, 2, -1).transpose(0, 1).flatten(1)
            self.qkv = loader.joined([both[queries], *keys_values])
            self.gate = loader.joined([both[gates]])
        else:
            self.qkv = loader.linear(OUTPUTS, *names)
        self.out = loader.linear(INPUTS, f"{prefix}o_proj")
        self.qk_norm: Norm | None = None
        if architecture.qk_norm:
            eps = config.rms_norm_eps
            query, key = (read_norm(loader, f"{prefix}{name}_norm", eps, architecture).weight for name in "qk")
            kv_heads = config.num_key_value_heads // loader.ranks
            self.qk_norm = Norm(torch.cat([query.expand(heads, -1), key.expand(kv_heads, -1)]), eps)


class LinearAttention:
    """Gated DeltaNet."""

    def __init__(self, config: Any, loader: Loader, prefix: str) -> None:
        def take(name: str) -> Tensor:
            return loader.weights.take(prefix + name, torch.float32)

        self.qkvz = loader.linear(OUTPUTS, f"{prefix}in_proj_qkv", f"{prefix}in_proj_z")
        self.gates = fused(
            loader.weights, loader.kernels, f"{prefix}in_proj_b", f"{prefix}in_proj_a"
        )  # small, and touchy
        self.out = loader.linear(INPUTS, f"{prefix}out_proj")
        convolution = take("conv1d.weight").squeeze(1).T.contiguous()
        norm = Norm(take("norm.weight"), config.rms_norm_eps)
        keys = (config.linear_num_key_heads, config.linear_key_head_dim)
        self.rule = rule = DeltaRule(*keys, convolution, -take("A_log").exp(), take("dt_bias"), norm)
        check_shape(convolution[0], 2 * rule.key_heads * rule.key_dim + rule.heads * rule.value_dim)
        check_shape(rule.step_bias, rule.heads)

    def __call__(self, k: Kernels, x: Tensor, states: Tensor, runs: tuple[Tensor, ...]) -> Tensor:
        mixed = k.delta_rule(k.matmul(x, self.qkvz), k.matmul(x, self.gates), self.rule, states, runs)
        return k.matmul(mixed, self.out)


class GatedMLP:
    def __init__(self, loader: Loader, gate_up: Sequence[str], down: str, activation: str = "silu") -> None:
        self.gate_up = loader.linear(OUTPUTS, *gate_up)
        self.down = loader.linear(INPUTS, down)
        self._is_silu = activation == "silu"

    def __call__(self, k: Kernels, x: Tensor, adapters: Any = None, site: int = 0) -> Tensor:
        """`site` is that of its first matmul."""
        gate_up = adapted_matmul(k, x, self.gate_up, adapters, site)
        inner = k.silu_mul(gate_up) if self._is_silu else k.gelu_mul(gate_up)
        return adapted_matmul(k, inner, self.down, adapters, site + 1)


class Experts:
    def __init__(self, config: Any, loader: Loader, prefix: str) -> None:
        weights = loader.weights
        kernels = loader.kernels
        self.chosen: int = config.num_experts_per_tok
        self.normalised: bool = config.norm_topk_prob
        self.router = fused(weights, kernels, f"{prefix}gate")
        if self.router.outputs != config.num_experts:
            raise ConfigError(f"{prefix}gate has {self.router.outputs} experts, and config.json {config.num_experts}")
        experts = [f"{prefix}experts.{i}" for i in range(config.num_experts)]
        self.gate_up = loader.stacked(OUTPUTS, experts, "gate_proj", "up_proj")
        self.down = loader.stacked(INPUTS, experts, "down_proj")
        self.shared: GatedMLP | None = None
        if getattr(config, "shared_expert_intermediate_size", 0):
            *gate_up, down = (f"{prefix}shared_expert.{name}_proj" for name in ("gate", "up", "down"))
            self.shared = GatedMLP(loader, gate_up, down)
            self.shared_gate = fused(weights, kernels, f"{prefix}shared_expert_gate")

    def __call__(self, k: Kernels, x: Tensor, adapters: Any, site: int) -> Tensor:
        """No adapter has a part here; see `Decoder.shape_of`."""
        routes = k.route(x, k.matmul(x, self.router), self.chosen, self.normalised)
        outputs = k.routed_matmul(k.silu_mul(k.routed_matmul(routes.rows, self.gate_up, routes)), self.down, routes)
        if self.shared is None:
            return k.combine(outputs, routes, None, None)
        return k.combine(outputs, routes, self.shared(k, x), k.matmul(x, self.shared_gate))


def adapted_matmul(k: Kernels, x: Tensor, linear: Linear, adapters: Any, site: int) -> Tensor:
    out = k.matmul(x, linear)
    if adapters is not None:
        k.adapt(x, out, site, adapters)
    return out


def _is_sparse(config: Any, layer: int) -> bool:
    dense = layer in (getattr(config, "mlp_only_layers", None) or ())
    return bool(getattr(config, "num_experts", 0)) and not dense and (layer + 1) % config.decoder_sparse_step == 0
