"""Which checkpoints the decoder can run, judged from config.json alone."""

from typing import Any

from omni.errors import ConfigError, quote
from omni.models.quantization import scheme_of

SUPPORTED = ("llama", "qwen2", "qwen3")
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others change with a sequence's length


def check_supported(model: str, config: dict[str, Any]) -> None:
    if config.get("model_type") not in SUPPORTED:
        found = quote(config.get("model_type"))
        raise ConfigError(f"{model} has the architecture {found}; those supported are: {', '.join(SUPPORTED)}")
    scheme_of(model, config)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    features = {
        "sliding-window attention": config.get("use_sliding_window"),
        f"the activation {quote(config.get('hidden_act'))}": config.get("hidden_act", "silu") != "silu",
        f"the RoPE type {quote(rope_type)}": rope_type not in _ROPE_TYPES,
    }
    for feature, present in features.items():
        if present:
            raise ConfigError(f"{model} uses {feature}, which the decoder lacks; choose a checkpoint without")
