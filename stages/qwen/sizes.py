"""How many parameters a part has, within a few percent, from its section of config.json and with no torch."""

from collections import defaultdict
from typing import Any


def parameters(part: str, config: dict[str, Any]) -> int:
    if part == "thinker":
        text = config["text_config"]
        return _decoder(text) + 2 * text["vocab_size"] * text["hidden_size"] + _encoders(config)
    if part == "talker" and "code_predictor_config" in config:
        text, predictor = config["text_config"], config["code_predictor_config"]
        tables = 2 * text["hidden_size"] * (text["vocab_size"] + config["num_code_groups"] * predictor["vocab_size"])
        return int(_decoder(text) + _decoder(predictor) + tables)
    if part == "talker":
        return int(_decoder(config) + config["vocab_size"] * (config["embedding_size"] + config["hidden_size"]))
    if part == "code2wav":
        width, channels = config["hidden_size"], config["decoder_dim"]
        table = config["codebook_size"] * config["num_quantizers"] * width
        return int(_decoder(config) + table + 20 * width**2 + 7 * width * channels + 18 * channels**2)
    flow, vocoder = config.get("dit_config", {}), config.get("bigvgan_config", {})
    width = flow.get("hidden_size", 1024)
    return int(
        14 * width**2 * flow.get("num_hidden_layers", 22) + 49 * vocoder.get("upsample_initial_channel", 1536) ** 2
    )


def _decoder(config: dict[str, Any]) -> int:
    c = defaultdict(int, {key: value for key, value in config.items() if isinstance(value, int)})
    head_dim = c["head_dim"] or c["hidden_size"] // c["num_attention_heads"]
    experts = (c["num_experts"] or c["num_local_experts"]) * c["moe_intermediate_size"]
    inner = experts + c["shared_expert_intermediate_size"] if experts else c["intermediate_size"]
    attention = 2 * head_dim * (c["num_attention_heads"] + c["num_key_value_heads"])
    return c["num_hidden_layers"] * c["hidden_size"] * (attention + 3 * inner)


def _encoders(config: dict[str, Any]) -> int:
    audio, vision = config["audio_config"], config["vision_config"]
    hearing = audio["encoder_layers"] * audio["d_model"] * (4 * audio["d_model"] + 2 * audio["encoder_ffn_dim"])
    width = vision["hidden_size"]
    return int(hearing + vision["depth"] * width * (4 * width + 3 * vision["intermediate_size"]))
