"""What a request may set for the talker, by the kind of checkpoint."""

from typing import Literal

from pydantic import Field

from omni import TokenSampling


class SpeechSampling(TokenSampling):
    language: str = Field("auto", max_length=64)
    non_streaming_mode: bool | None = None  # whether all of a piece's text comes before its sound
    # The code predictor's. It is greedy whenever the talker is.
    subtalker_temperature: float = Field(0.9, ge=0.01, le=10)
    subtalker_top_p: float = Field(1.0, gt=0, le=1)


class BaseSampling(SpeechSampling):
    task_type: Literal["Base"] = "Base"


class SpeakerSampling(SpeechSampling):
    """The 0.6B CustomVoice was not trained to follow instructions."""

    task_type: Literal["CustomVoice"] = "CustomVoice"


class InstructedSampling(SpeakerSampling):
    instructions: str = Field("", max_length=500)


class DesignSampling(SpeechSampling):
    task_type: Literal["VoiceDesign"] = "VoiceDesign"
    instructions: str = Field("", max_length=500)


def sampling_of(kind: str, size: object) -> type[SpeechSampling]:
    speakers = SpeakerSampling if size == "0b6" else InstructedSampling
    return BaseSampling if kind == "base" else DesignSampling if kind == "voice_design" else speakers
