"""What a request may set for the talker, by the kind of checkpoint."""

from typing import Literal

from pydantic import Field

from omni import TokenSampling
from stages.qwen.tts.checkpoint import TTSCheckpoint


class TTSSampling(TokenSampling):
    language: str = Field("auto", max_length=64)
    non_streaming_mode: bool | None = None  # whether all of an utterance's text comes before its sound
    # The code predictor's. It is greedy whenever the talker is.
    subtalker_temperature: float = Field(0.9, ge=0.01, le=10)
    subtalker_top_p: float = Field(1.0, gt=0, le=1)


class BaseSampling(TTSSampling):
    task_type: Literal["Base"] = "Base"


class SpeakerSampling(TTSSampling):
    """The 0.6B CustomVoice was not trained to follow instructions."""

    task_type: Literal["CustomVoice"] = "CustomVoice"


class InstructedSampling(SpeakerSampling):
    instructions: str = Field("", max_length=500)


class DesignSampling(TTSSampling):
    task_type: Literal["VoiceDesign"] = "VoiceDesign"
    instructions: str = Field("", max_length=500)


def sampling_of(checkpoint: TTSCheckpoint) -> type[TTSSampling]:
    if checkpoint.kind == "custom_voice":
        return SpeakerSampling if checkpoint.raw.get("tts_model_size") == "0b6" else InstructedSampling
    return BaseSampling if checkpoint.kind == "base" else DesignSampling
