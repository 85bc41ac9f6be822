"""What a stage on the engine declares: its settings and its outputs."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from omni.config import MAX_WIDTH, CheckpointSettings, KernelSettings, Name, Ranks, Settings
from omni.graph.ports import Port

MAX_ADAPTERS = 64

Quantization = Literal["int8", "int4"]
_AdapterName = Annotated[str, Field(pattern=r"^[\w-]{1,128}$")]


class BatchSettings(Settings):
    max_batch: int = Field(32, ge=1, le=1024)


class FrameSettings(CheckpointSettings, BatchSettings):
    kernels: Literal["auto", "torch", "numba", "triton"] = "auto"
    real_time: bool = True  # refuse a call that it could not keep up with


class EngineSettings(CheckpointSettings, KernelSettings, BatchSettings):
    kv_cache_mb: float | None = Field(None, gt=0, le=1 << 20)
    prefill_chunk: int = Field(256, ge=1, le=1 << 16)
    scheduler_policy: Literal["auto", "guaranteed_no_evict", "max_utilization"] = "auto"
    prefix_cache: bool = True


class ThinkerSettings(EngineSettings):
    max_beam_width: int = Field(8, ge=1, le=MAX_WIDTH)
    adapters: dict[_AdapterName, Name] = Field({}, max_length=MAX_ADAPTERS)  # a name for requests -> a hub id or folder
    quantize: Quantization | None = None
    tensor_parallel: Ranks = 1
    # auto, off, lookup, or a model. YAML reads a bare `off` as false.
    draft: Annotated[Name, BeforeValidator(lambda value: "off" if value is False else value)] = "auto"

    @property
    def draft_model(self) -> str | None:
        return None if self.draft in ("auto", "off", "lookup") else self.draft

    @property
    def max_sequences(self) -> int:
        """In one step. A request's beams run together, also if they are more than a batch."""
        return max(self.max_batch, self.max_beam_width)


ENGINE_SETTINGS = EngineSettings
THINKER_SETTINGS = ThinkerSettings
THINKER_OUTPUTS = {"text": Port("text", detailed=True), "tokens": Port("list")}
