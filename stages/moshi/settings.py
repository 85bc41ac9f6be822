"""What a request and the config may set for the thinker."""

from pydantic import Field

from omni import Sampling
from omni.models import FrameSettings, KernelSettings

MAX_TOP_K = 256


class MoshiSettings(FrameSettings, KernelSettings):
    kv_cache_mb: float | None = Field(None, gt=0, le=1 << 20)


class MoshiSampling(Sampling):
    temperature: float = Field(0.7, ge=0, le=10)  # of the text
    top_k: int = Field(25, ge=1, le=MAX_TOP_K)
    audio_temperature: float | None = Field(None, ge=0, le=10)  # 0.8, or 0 if the text's is
    audio_top_k: int = Field(250, ge=1, le=MAX_TOP_K)


class PersonaSampling(MoshiSampling):
    instructions: str | None = Field(None, max_length=8192)  # its role; by default the config's system prompt
