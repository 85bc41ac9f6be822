"""How large a model is, within a few percent, from its config.json and the names of its tensors."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self

from omni.config import MAX_RANKS, StageConfig
from omni.errors import ConfigError
from omni.graph.protocol import Size
from omni.models import hub
from omni.models.architectures import FULL, LINEAR, architecture_of, text_config
from omni.models.quantization import QUANTIZE_BITS, QUANTIZE_GROUP, Scheme, quantized_layers, scheme_of
from omni.models.settings import Quantization, ThinkerSettings

_BLOCK_SIZE = 32  # the engine's
_SMALL_MODELS = range(10_000_000, 1_000_000_000)  # parameters in the layers


def weight_bytes(parameters: int, dtype: str | None = None) -> int:
    """With the stage's `dtype` setting. Without one, weights are kept in 16 bits."""
    return parameters * (4 if dtype == "float32" else 2)


def language_model_parameters(config: dict[str, Any]) -> int:
    """With its embeddings and its head, which may be held apart even where the two are tied."""
    return decoder_parameters(config) + 2 * int(config.get("vocab_size", 0) * config.get("hidden_size", 0))


def decoder_parameters(config: dict[str, Any]) -> int:
    c = _whole_numbers(config)
    experts = c["num_experts"] * c["moe_intermediate_size"]
    dense = c["shared_intermediate_size"] or c["intermediate_size"]
    inner = experts + c["shared_expert_intermediate_size"] if experts else dense
    attention = 2 * c["head_dim"] * (c["num_attention_heads"] + c["num_key_value_heads"])
    if architecture_of(config.get("model_type")).gated_attention:
        attention += c["head_dim"] * c["num_attention_heads"]
    keys, values = (c[f"linear_num_{part}_heads"] * c[f"linear_{part}_head_dim"] for part in ("key", "value"))
    layers = c["num_hidden_layers"]
    linear = (config.get("layer_types") or []).count(LINEAR)
    return c["hidden_size"] * ((layers - linear) * attention + linear * (2 * keys + 3 * values) + layers * 3 * inner)


def quantization_of(wanted: Quantization | None, config: dict[str, Any], layer: str) -> Quantization | None:
    """A small model suffers most from 4 bits, and costs least. So its touchiest matrices keep 8, as in Q4_K_M."""
    if wanted != "int4" or decoder_parameters(config) not in _SMALL_MODELS:
        return wanted
    index = int(layer.split("layers.")[1].split(".")[0])
    is_outer = min(index, config["num_hidden_layers"] - 1 - index) < config["num_hidden_layers"] / 16
    return "int8" if is_outer or layer.endswith(("q_proj", "k_proj", "v_proj", "down_proj")) else "int4"


def cache_bytes(config: dict[str, Any], rows: int, dtype: str | None = None) -> int:
    """Of a decoder's keys and values for this many tokens."""
    c = _whole_numbers(config)
    return weight_bytes(rows * c["num_hidden_layers"] * 2 * c["num_key_value_heads"] * c["head_dim"], dtype)


def ring_tokens(window: int, run: int) -> int:
    """That a stream's ring holds, in whole blocks: its window, and a step's `run` of tokens, wherever they begin."""
    return (math.ceil((window + run) / _BLOCK_SIZE) + 1) * _BLOCK_SIZE


def max_cache_bytes(config: dict[str, Any], settings: ThinkerSettings) -> int:
    """The most that a stage can fill; 0 if its config states no context."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    context = context_length(config.get("max_position_embeddings", 0), rope)
    return cache_bytes(config, settings.max_sequences * context, settings.dtype)


def context_length(max_positions: int, rope: dict[str, Any]) -> int:
    """YaRN is turned on by adding it to a config, whose max_position_embeddings then stays as it was."""
    rope = rope.get(FULL) or rope
    if rope.get("rope_type", rope.get("type")) != "yarn":
        return max_positions
    original = rope.get("original_max_position_embeddings") or max_positions
    return max(max_positions, int(original * (rope.get("factor") or 1)))


def _whole_numbers(config: dict[str, Any]) -> defaultdict[str, int]:
    c = defaultdict(int, {key: value for key, value in config.items() if isinstance(value, int)})
    c["head_dim"] = c["head_dim"] or c["hidden_size"] // max(1, c["num_attention_heads"])
    c["num_key_value_heads"] = c["num_key_value_heads"] or c["num_attention_heads"]
    c["num_experts"] = c["num_experts"] or c["num_local_experts"]
    return c


@dataclass(frozen=True)
class Sizing:
    """A `StageSpec.sizing` for a stage that is built on one decoder. It also refuses settings that cannot work."""

    config: dict[str, Any]  # the decoder's section of config.json
    others: int  # parameters outside the decoder's layers
    scheme: Scheme | None = None
    quantized: int = 0  # parameters
    quantized_bytes: int = 0

    @classmethod
    def read(cls, model: str, revision: str | None, config: dict[str, Any], parameters: int, *prefixes: str) -> Self:
        """`parameters` are all the stage's, and the names of its decoder's tensors start with one of `prefixes`."""
        others = parameters - decoder_parameters(config)
        if not (scheme := scheme_of(model, hub.read_config(model, revision))):
            return cls(config, others)
        if scheme.reordered and _whole_numbers(config)["num_experts"]:
            raise ConfigError(
                f"{model} has experts quantized with desc_act, which is not supported; choose one without"
            )
        if (tensors := hub.tensor_names(model, revision)) is None:
            layers = {"": decoder_parameters(config)}
        else:
            names = quantized_layers(tensors, prefixes or ("",))
            plain = {name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")} - set(names)
            widened = set(map(_matmul_of, plain))
            layers = {name: _parameters_of(name, config) for name in names if _matmul_of(name) not in widened}
        size = sum(count * scheme.bytes_per_weight(name) for name, count in layers.items())
        return cls(config, others, scheme if layers else None, sum(layers.values()), int(size))

    def __call__(self, name: str, stage: StageConfig) -> Size:
        settings = stage.read(ThinkerSettings, name)
        check_settings(name, settings, self.config, self.scheme)
        count = decoder_parameters(self.config)
        others = weight_bytes(self.others, settings.dtype)
        layers = weight_bytes(count - self.quantized, settings.dtype) + self.quantized_bytes
        if settings.quantize:
            head = self.config.get("vocab_size", 0) * self.config["hidden_size"]
            bits = 6 if settings.quantize == "int4" and count in _SMALL_MODELS else QUANTIZE_BITS[settings.quantize]
            layers = int(count * Scheme(bits, QUANTIZE_GROUP).bytes_per_weight(""))
            others += int(head * Scheme(8, QUANTIZE_GROUP).bytes_per_weight("")) - weight_bytes(head, settings.dtype)
        if draft := settings.draft_model:  # at 8 bits with scales; the thinker's own copy has half of that
            parameters = language_model_parameters(text_config(hub.read_config(draft))) or count
            others += parameters * 9 // 8
        return Size(others + layers, layers)


def _matmul_of(layer: str) -> str:
    """The same for layers that are fused or stacked. If one of those is not quantized, none stays so."""
    layer = re.sub(r"experts\.\d+", "experts", layer)
    layer = re.sub(r"(gate|up)_proj$", "gate_up", layer)
    return re.sub(r"[qkv]_proj$", "qkv", layer)


def _parameters_of(layer: str, config: dict[str, Any]) -> int:
    """0 for what is no projection in a decoder's layer."""
    c = _whole_numbers(config)
    *_, owner, kind = ["", *layer.split(".")]
    inner = "moe_" if owner.isdigit() else {"shared_expert": "shared_expert_"}.get(owner, "")
    widths = dict.fromkeys(["gate_proj", "up_proj", "down_proj"], c[f"{inner}intermediate_size"])
    widths |= dict.fromkeys(["q_proj", "o_proj"], c["num_attention_heads"] * c["head_dim"])
    widths |= dict.fromkeys(["k_proj", "v_proj"], c["num_key_value_heads"] * c["head_dim"])
    widths |= {"qkv_proj": widths["q_proj"] + 2 * widths["k_proj"], "gate_up_proj": 2 * widths["up_proj"]}
    return c["hidden_size"] * widths.get(kind, 0)


def check_settings(name: str, settings: ThinkerSettings, config: dict[str, Any], scheme: Scheme | None) -> None:
    """Whether a decoder can be quantized and split as `settings` ask. A split must cut no head and no group."""
    if settings.quantize and scheme:
        raise ConfigError(f"{name}.quantize is for a 16-bit checkpoint, and this one is quantized already; remove it")
    kind = config.get("model_type")
    if kind == "gemma3_text" and settings.dtype == "float16":
        raise ConfigError(f"Gemma 3's activations overflow in float16; set {name}.dtype to bfloat16 or float32")
    if settings.draft_model and LINEAR in (config.get("layer_types") or ()):
        raise ConfigError(f"a linear-attention layer cannot take back a draft; remove {name}.draft")
    if (ranks := settings.tensor_parallel) == 1:
        return
    if not architecture_of(kind).can_split:
        raise ConfigError(f"the fused matrices of {kind} cannot be split; remove {name}.tensor_parallel")
    if scheme and scheme.reordered:
        raise ConfigError(f"weights quantized with desc_act cannot be split; remove {name}.tensor_parallel")
    c = _whole_numbers(config)
    inner = ["moe_intermediate_size", "shared_expert_intermediate_size"] if c["num_experts"] else []
    if not inner or config.get("mlp_only_layers") or c["decoder_sparse_step"] > 1:
        inner.append("intermediate_size")
    widths = [c["num_attention_heads"] * c["head_dim"], *(c[key] for key in inner if c[key])]
    stored_group = max(8, scheme.group) if scheme else 1
    group = QUANTIZE_GROUP if settings.quantize else stored_group
    most = math.gcd(c["num_key_value_heads"], *(1 if width % group else width // group for width in widths))
    if most % ranks:
        counts = ", ".join(str(count) for count in range(1, MAX_RANKS + 1) if most % count == 0)
        groups = f" in groups of {group}" if group > 1 else ""
        raise ConfigError(
            f"{name}.tensor_parallel is {ranks}, but must divide its {c['num_key_value_heads']} KV heads and its "
            f"widths of {' and '.join(map(str, widths))}{groups}; these would do: {counts}"
        )
