"""The codec of Qwen3-Omni and Qwen3-TTS as a graph sees it, with no torch."""

import math
from typing import Annotated, Any

from pydantic import Field

from omni import Config, Port, Sampling
from omni.models import BatchSettings, KernelSettings, cache_bytes, weight_bytes

TO_CODEC = {"codes": Port("int64", (-1, -1)), "text_ends": Port("list", optional=True)}
CODEC_STEP_FRAMES = 128  # of all requests in one step
CODEC_GRAPHED_FRAMES = 32  # a graph keeps its memory for good, and larger steps are bound by arithmetic
_CODEC_LIBRARIES = 150_000_000  # bytes of cuBLAS's and cuDNN's workspaces


class Code2WavSampling(Sampling):
    # The frames of each chunk, 80 ms each; the last repeats. These grow slowly enough that a talker
    # at 0.7 of real time leaves no gap.
    chunk_frames: list[Annotated[int, Field(ge=1, le=512)]] = Field(
        [1, 1, 1, 2, 2, 3, 4, 6, 8], min_length=1, max_length=64
    )


class Code2WavSettings(BatchSettings, KernelSettings):
    pass


def code2wav_working(codec: dict[str, Any], config: Config, voices: int = 0) -> int:
    """The bytes that it takes beside its weights: its states, its graphs and its largest step."""
    settings = config.settings("codec", Code2WavSettings)
    channels = codec["decoder_dim"]
    state = cache_bytes(codec, codec["sliding_window"], settings.dtype) + weight_bytes(100 * channels, settings.dtype)
    states = config.limits.max_requests + voices + 3 * settings.max_batch  # a step's are there three times more
    samples = math.prod([*codec["upsample_rates"], *codec["upsampling_ratios"]])
    frame = weight_bytes(7 * samples * channels >> len(codec["upsample_rates"]), settings.dtype)  # in the last block
    return states * state + (CODEC_STEP_FRAMES + CODEC_GRAPHED_FRAMES) * frame + _CODEC_LIBRARIES
