"""How large a part is, within a few percent, from its section of config.json and with no torch."""

from typing import Any

from omni.models import decoder_parameters, language_model_parameters


def parameters(part: str, config: dict[str, Any]) -> int:
    if part == "thinker":
        return language_model_parameters(config["text_config"]) + _encoders(config)
    if part == "talker" and "code_predictor_config" in config:
        text = config["text_config"]
        predictor = config["code_predictor_config"]
        tables = 2 * text["hidden_size"] * (text["vocab_size"] + config["num_code_groups"] * predictor["vocab_size"])
        return int(decoder_parameters(text) + decoder_parameters(predictor) + tables)
    if part == "talker":
        return int(
            decoder_parameters(config) + config["vocab_size"] * (config["embedding_size"] + config["hidden_size"])
        )
    if part == "code2wav":
        width = config["hidden_size"]
        channels = config["decoder_dim"]
        table = config["codebook_size"] * config["num_quantizers"] * width
        return int(decoder_parameters(config) + table + 20 * width**2 + 7 * width * channels + 18 * channels**2)
    flow = config.get("dit_config", {})
    vocoder = config.get("bigvgan_config", {})
    width = flow.get("hidden_size", 1024)
    return int(
        14 * width**2 * flow.get("num_hidden_layers", 22) + 49 * vocoder.get("upsample_initial_channel", 1536) ** 2
    )


def _encoders(config: dict[str, Any]) -> int:
    audio = config["audio_config"]
    vision = config["vision_config"]
    audio_tower = audio["encoder_layers"] * audio["d_model"] * (4 * audio["d_model"] + 2 * audio["encoder_ffn_dim"])
    width = vision["hidden_size"]
    return int(audio_tower + vision["depth"] * width * (4 * width + 3 * vision["intermediate_size"]))
