"""How large a part is, within a few percent, from its section of config.json and with no torch."""

import math
from typing import Any

from omni import Config
from omni.models import cache_bytes, decoder_parameters, language_model_parameters, weight_bytes
from stages.qwen.spec import Code2WavSettings

CODEC_STEP_FRAMES = 128  # of all requests in one step of a Qwen3 codec
CODEC_GRAPHED_FRAMES = 32  # a graph keeps its memory for good, and larger steps are bound by arithmetic
_CODEC_LIBRARIES = 150_000_000  # bytes of cuBLAS's and cuDNN's workspaces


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


def code2wav_working(codec: dict[str, Any], config: Config, voices: int = 0) -> int:
    """The bytes that a Qwen3 codec takes beside its weights: its states, its graphs and its largest step."""
    settings = config.settings("codec", Code2WavSettings)
    channels = codec["decoder_dim"]
    state = cache_bytes(codec, codec["sliding_window"], settings.dtype) + weight_bytes(100 * channels, settings.dtype)
    states = config.limits.max_requests + voices + 3 * settings.max_batch  # a step's are there three times more
    samples = math.prod([*codec["upsample_rates"], *codec["upsampling_ratios"]])
    frame = weight_bytes(7 * samples * channels >> len(codec["upsample_rates"]), settings.dtype)  # in the last block
    return states * state + (CODEC_STEP_FRAMES + CODEC_GRAPHED_FRAMES) * frame + _CODEC_LIBRARIES


def _encoders(config: dict[str, Any]) -> int:
    audio = config["audio_config"]
    vision = config["vision_config"]
    hearing = audio["encoder_layers"] * audio["d_model"] * (4 * audio["d_model"] + 2 * audio["encoder_ffn_dim"])
    width = vision["hidden_size"]
    return int(hearing + vision["depth"] * width * (4 * width + 3 * vision["intermediate_size"]))
