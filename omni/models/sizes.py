"""How large a model is, within a few percent, from its config.json."""

from collections import defaultdict
from typing import Any


def weight_bytes(parameters: int, dtype: str | None = None) -> int:
    """With the stage's `dtype` setting. Without one, weights are kept in 16 bits."""
    return parameters * (4 if dtype == "float32" else 2)


def language_model_parameters(config: dict[str, Any]) -> int:
    """With its embeddings and its head, which may be held apart even where the two are tied."""
    return decoder_parameters(config) + 2 * int(config.get("vocab_size", 0) * config.get("hidden_size", 0))


def decoder_parameters(config: dict[str, Any]) -> int:
    c = _whole_numbers(config)
    experts = (c["num_experts"] or c["num_local_experts"]) * c["moe_intermediate_size"]
    inner = experts + c["shared_expert_intermediate_size"] if experts else c["intermediate_size"]
    attention = 2 * c["head_dim"] * (c["num_attention_heads"] + (c["num_key_value_heads"] or c["num_attention_heads"]))
    return c["num_hidden_layers"] * c["hidden_size"] * (attention + 3 * inner)


def cache_bytes(config: dict[str, Any], rows: int, dtype: str | None = None) -> int:
    """Of a decoder's keys and values for this many rows."""
    c = _whole_numbers(config)
    kv_heads = c["num_key_value_heads"] or c["num_attention_heads"]
    return weight_bytes(rows * c["num_hidden_layers"] * 2 * kv_heads * c["head_dim"], dtype)


def _whole_numbers(config: dict[str, Any]) -> defaultdict[str, int]:
    c = defaultdict(int, {key: value for key, value in config.items() if isinstance(value, int)})
    c["head_dim"] = c["head_dim"] or c["hidden_size"] // max(1, c["num_attention_heads"])
    return c
