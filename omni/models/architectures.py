"""Which checkpoints the decoder can run, and how their families differ, judged from config.json alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from omni.errors import ConfigError, quote
from omni.models.quantization import scheme_of

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "su")  # "dynamic" changes with every token
# Keys that would change the arithmetic if they were set.
_UNFOLLOWED = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "per_layer_config",
)


@dataclass(frozen=True)
class Architecture:
    """What a family's modelling code does differently from Llama's, and its config does not say."""

    qk_norm: bool = False
    unit_offset: bool = False  # its norms multiply by 1 + weight
    post_norms: bool = False  # on the outputs of attention and of the MLP
    scaled_embeddings: bool = False  # by the root of the width
    gated_attention: bool = False  # q_proj also makes a gate for the result
    activation: Literal["silu", "gelu_pytorch_tanh"] = "silu"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    windows: bool = False  # whether it follows `sliding_window`
    multipliers: bool = False  # whether it follows Granite's four
    partial_rope: bool = False  # whether it follows `partial_rotary_factor`
    defaults: Mapping[str, Any] = field(default_factory=dict)  # sizes that released configs leave out

    @property
    def can_split(self) -> bool:
        """Among ranks. A fused matrix would have to be cut in several places."""
        return len(self.gate_up) > 1 and not self.gated_attention


_GEMMA3_SIZES = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
}
ARCHITECTURES = {
    "llama": Architecture(),
    "qwen2": Architecture(windows=True),
    "qwen3": Architecture(qk_norm=True, windows=True),
    "qwen3_moe": Architecture(qk_norm=True, windows=True),
    "qwen3_5_text": Architecture(qk_norm=True, unit_offset=True, gated_attention=True, partial_rope=True),
    "mistral": Architecture(windows=True),
    "ministral": Architecture(windows=True),
    "gemma3_text": Architecture(
        qk_norm=True,
        unit_offset=True,
        post_norms=True,
        scaled_embeddings=True,
        activation="gelu_pytorch_tanh",
        windows=True,
        defaults=_GEMMA3_SIZES,
    ),
    "phi3": Architecture(qkv=("qkv_proj",), gate_up=("mlp.gate_up_proj",), windows=True, partial_rope=True),
    "smollm3": Architecture(windows=True),
    "granite": Architecture(multipliers=True),
    # Granite 4.0, of which the dense checkpoints have neither experts nor Mamba layers.
    "granitemoehybrid": Architecture(
        gate_up=("shared_mlp.input_linear",), down="shared_mlp.output_linear", multipliers=True
    ),
}
# Checkpoints that also see, of which the language model alone is run.
MULTIMODAL = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text"}
SUPPORTED = (*ARCHITECTURES, *MULTIMODAL)


def architecture_of(model_type: str | None) -> Architecture:
    """The decoders within speech models are Llama's, with flags of their own."""
    return ARCHITECTURES.get(model_type or "", Architecture())


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's section of a config.json."""
    if (kind := config.get("model_type")) in MULTIMODAL:
        config = config.get("text_config", {}) | {"model_type": MULTIMODAL[kind]}
    return {**architecture_of(config.get("model_type")).defaults, **config}


def check_supported(model: str, config: dict[str, Any]) -> None:
    if config.get("model_type") not in SUPPORTED:
        found = quote(config.get("model_type"))
        raise ConfigError(f"{model} has the architecture {found}; those supported are: {', '.join(SUPPORTED)}")
    scheme_of(model, config)
    for feature in _lacking(text_config(config)):
        raise ConfigError(f"{model} uses {feature}, which the decoder lacks; choose a checkpoint without")


def _lacking(config: dict[str, Any]) -> Iterator[str]:
    kind = config["model_type"]
    architecture = ARCHITECTURES[kind]
    yield from (key for key in _UNFOLLOWED if config.get(key))
    yield from (f"{key}: false" for key in ("is_causal", "attn_output_gate") if config.get(key) is False)
    activation = config.get("hidden_activation" if kind == "gemma3_text" else "hidden_act", architecture.activation)
    if activation != architecture.activation:
        yield f"the activation {quote(activation)}"

    layers = config.get("layer_types") or config.get("layers_block_type") or ()
    if kind == "granitemoehybrid" and (config.get("num_local_experts") != 0 or not layers):
        yield "Granite's experts or Mamba layers"
    slides = config.get("sliding_window") and config.get("use_sliding_window", kind == "phi3")
    if kind in ("qwen3_moe", "phi3") and slides and FULL in layers:  # transformers slides in every layer even so
        yield "layer_types beside a sliding window"
    known = {FULL, "attention", *[SLIDING] * architecture.windows, *[LINEAR] * architecture.gated_attention}
    yield from (f"layers of the type {quote(each)}" for each in layers if each not in known)

    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    for rope in [stated[each] or {} for each in (FULL, SLIDING) if each in stated] or [stated]:
        if (rope_type := rope.get("rope_type", rope.get("type", "default"))) not in _ROPE_TYPES:
            yield f"the RoPE type {quote(rope_type)}"
        if rope_type in ("longrope", "su") and kind != "phi3":  # only Phi-3 rereads its context when the factors change
            yield f"the RoPE type {quote(rope_type)}"
        if (config | rope).get("partial_rotary_factor", 1) not in (1, None) and not architecture.partial_rope:
            yield "partial_rotary_factor"
