"""All that is known of a model before torch is imported: its files, its size, and whether the engine can run it."""

from omni.config import CheckpointSettings, KernelSettings
from omni.models import hub
from omni.models.architectures import SUPPORTED, check_supported
from omni.models.settings import (
    ENGINE_SETTINGS,
    THINKER_OUTPUTS,
    THINKER_SETTINGS,
    BatchSettings,
    EngineSettings,
    FrameSettings,
    ThinkerSettings,
)
from omni.models.sizes import (
    Sizing,
    cache_bytes,
    decoder_parameters,
    language_model_parameters,
    max_cache_bytes,
    ring_tokens,
    weight_bytes,
)
from omni.models.thinker import text_thinker_spec
from omni.models.threads import wait_passively

__all__ = [
    "ENGINE_SETTINGS",
    "SUPPORTED",
    "THINKER_OUTPUTS",
    "THINKER_SETTINGS",
    "BatchSettings",
    "CheckpointSettings",
    "EngineSettings",
    "FrameSettings",
    "KernelSettings",
    "Sizing",
    "ThinkerSettings",
    "cache_bytes",
    "check_supported",
    "decoder_parameters",
    "hub",
    "language_model_parameters",
    "max_cache_bytes",
    "ring_tokens",
    "text_thinker_spec",
    "wait_passively",
    "weight_bytes",
]  # fmt: skip
